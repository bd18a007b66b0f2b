"""Writing operations as an fx graph that cannot assert, and keeps its flags on the device."""

import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from pyro_amp._internal._upstream import INDEXING_BY_LIST
from pyro_amp._internal.nested import map_leaves
from pyro_amp.jit.graph import Check, Flags, Operation, Value
from pyro_amp.jit.hazards import ArgumentSanitizer

aten = torch.ops.aten


class Builder:
    """The result takes the flags so far and `inputs`, and gives the flags and its outputs."""

    def __init__(self, inputs: list[Value], device: torch.device) -> None:
        self.inputs, self.device, self.graph = inputs, device, fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.flags: Any = fx.Proxy(self.graph.placeholder("flags"), self._tracer)
        self.nodes = {value: self.graph.placeholder(f"x{i}") for i, value in enumerate(inputs)}
        self._may_queue = device.type != "mps"  # It would read the source later, perhaps freed.
        self._sanitize = ArgumentSanitizer(self.proxy)
        self._is_on_host: list[bool] = []  # For each of its conditions, whether it may be.

    def proxy(self, item: Any) -> Any:
        return fx.Proxy(self.nodes[item], self._tracer) if isinstance(item, Value) else item

    def prepared(self, op: Operation) -> Operation:
        """With harmless arguments, and no wait for what it takes from the host."""
        args, kwargs = list(self._sanitize(op.func, op.args)), op.kwargs
        self._sanitize.forget(op.writes)
        is_mixed = any(value.device != self.device for value in op.operands)
        self._is_on_host += [is_mixed] * (len(self._sanitize.conditions) - len(self._is_on_host))
        if (
            is_mixed
            and self.device.type != "cpu"
            and [v.device for v in op.results] == [self.device]
        ):
            if op.func is aten.copy_.default:
                args[2:] = [self._may_queue]
            elif op.func.overloadpacket.__name__ == "_to_copy":
                kwargs = {**kwargs, "non_blocking": self._may_queue}
            elif op.func.overloadpacket.__name__.removesuffix("_") in INDEXING_BY_LIST:
                args[1] = [None if i is None else self._sent(self.proxy(i)) for i in args[1]]
        return op._replace(args=tuple(args), kwargs=kwargs)

    def _sent(self, proxy: Any) -> Any:
        return proxy.to(self.device, non_blocking=self._may_queue)

    def add(self, op: Operation) -> None:
        self.write(self.prepared(op))

    def write(self, op: Operation) -> None:
        args, kwargs = self._as_nodes(op.args), {k: self._as_nodes(v) for k, v in op.kwargs.items()}
        node = self.call(op, args, kwargs)
        if isinstance(op.result, Value):
            self.nodes[op.result] = node
            return
        for index, value in enumerate(op.result or ()):
            if isinstance(value, Value):
                self.nodes[value] = self.graph.call_function(operator.getitem, (node, index))

    def call(self, op: Operation, args: tuple, kwargs: dict[str, Any]) -> fx.Node:
        return self.graph.call_function(op.func, args, kwargs)

    def _as_nodes(self, item: Any) -> Any:
        return map_leaves(fx.Proxy, lambda proxy: proxy.node, map_leaves(Value, self.proxy, item))

    def check(self, checks: Iterable[Check] = ()) -> None:
        """Add these to the flags, and whether any argument so far had to be made harmless."""
        found: dict[Flags, list] = defaultdict(list)
        for (flag, holds), is_on_host in zip(self._sanitize.conditions, self._is_on_host):
            found[flag].append(self._sent(holds.all()) if is_on_host else holds.all())
        for check in checks:
            x, is_here = self.proxy(check.value), check.value.device == self.device
            if check.expected is None:  # A sum is finite only if all its terms are.
                x = x.sum() if is_here else x.sum().isfinite().log()
            else:
                is_mask = check.expected is True and check.value.dtype is torch.bool
                x = x if is_mask else x == check.expected
                x = x.all() if check.value.shape else x
            found[check.flag].append(x if is_here else self._sent(x))
        for flag, parts in found.items():
            joined: Any = torch.stack(parts)
            holds = (joined.isfinite() if flag is Flags.NOT_FINITE else joined).all()
            self.flags = self.flags.where(holds, self.flags | int(flag))

    def finish(self, outputs: list[Value]) -> Any:
        self.graph.output([self.flags.node, *map(self.nodes.get, outputs)])
        return fx.GraphModule(torch.nn.Module(), self.graph)
