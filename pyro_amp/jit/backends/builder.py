"""Writing operations as an fx graph that cannot assert, and keeps its flags on the device."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from pyro_amp._internal._upstream import INDEXING_BY_LIST
from pyro_amp._internal.nested import map_leaves
from pyro_amp.jit.graph import Check, Flags, Operation, Value
from pyro_amp.jit.hazards import ArgumentSanitizer

aten = torch.ops.aten


def _mask_filled_from_the_device(op: Operation) -> tuple[Value, int] | None:
    """The mask, and the dimensions after it, if `op` fills one with a number on an accelerator.

    torch would wait there, to count the mask or to read the number.
    """
    name = op.func.overloadpacket.__name__.removesuffix("_")
    if name not in (*INDEXING_BY_LIST, "masked_fill") or len(op.args) < 3:
        return None
    x, where, number, *accumulate = op.args
    if not isinstance(number, Value) or number.size != 1 or number.device.type == "cpu":
        return None
    if name == "masked_fill":
        return where, 0
    *skipped, mask = where
    is_mask = isinstance(mask, Value) and not mask.dtype.is_signed and mask.device == x.device
    if not is_mask or any(skipped) or any(accumulate[:1]):
        return None
    return mask, len(x.shape) - len(skipped) - len(mask.shape)


class FxBuilder:
    """Builds an fx graph from operations.

    The graph takes the flags so far and `inputs`, and gives the flags and its outputs.
    """

    allows_non_blocking = True

    def __init__(self, inputs: list[Value], device: torch.device) -> None:
        self.inputs, self.device, self.graph = inputs, device, fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.flags: Any = fx.Proxy(self.graph.placeholder("flags"), self._tracer)
        self.nodes = {value: self.graph.placeholder(f"x{i}") for i, value in enumerate(inputs)}
        # Apple's GPUs would read the source later, when it may have been freed.
        self._non_blocking = self.allows_non_blocking and device.type != "mps"
        self._sanitize = ArgumentSanitizer(self.proxy)
        self._is_on_host: list[bool] = []  # For each of its conditions, whether it may be.

    def proxy(self, item: object) -> Any:
        """The proxy for a `Value`, which is used like a tensor; anything else as it is."""
        return fx.Proxy(self.nodes[item], self._tracer) if isinstance(item, Value) else item

    def prepared(self, op: Operation) -> Operation:
        """`op` with harmless arguments, and with no wait for what it takes from the host."""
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
                args[2:] = [self._non_blocking]
            elif op.func.overloadpacket.__name__ == "_to_copy":
                kwargs = {**kwargs, "non_blocking": self._non_blocking}
            elif op.func.overloadpacket.__name__.removesuffix("_") in INDEXING_BY_LIST:
                args[1] = [None if i is None else self._sent(self.proxy(i)) for i in args[1]]
        return op._replace(args=tuple(args), kwargs=kwargs)

    def _sent(self, proxy: Tensor) -> Tensor:
        return proxy.to(self.device, non_blocking=self._non_blocking)

    def add(self, op: Operation) -> None:
        """Append an operation, in a form that neither asserts nor needlessly waits."""
        op = self.prepared(op)
        if (mask := _mask_filled_from_the_device(op)) is None:
            self.write(op)
        else:
            self._fill(op, *mask)

    def _fill(self, op: Operation, mask: Value, later_dims: int) -> None:
        """Append `x[mask] = number` as a `where`, which needs no wait."""
        x, number = self.proxy(op.args[0]), self.proxy(op.args[2])
        chosen = self.proxy(mask).bool().view((*mask.shape, *[1] * later_dims))
        filled = number.reshape(()).to(op.result.dtype).where(chosen, x)
        target = x if op.writes else x.new_empty_strided(op.result.shape, op.result.stride)
        self.nodes[op.result] = target.copy_(filled).node

    def write(self, op: Operation) -> None:
        """Append an operation just as it is."""
        args, kwargs = self._as_nodes(op.args), {k: self._as_nodes(v) for k, v in op.kwargs.items()}
        node = self.call(op, args, kwargs)
        if isinstance(op.result, Value):
            self.nodes[op.result] = node
            return
        for index, value in enumerate(op.result or ()):
            if isinstance(value, Value):
                self.nodes[value] = self.graph.call_function(operator.getitem, (node, index))

    def call(self, op: Operation, args: tuple, kwargs: dict) -> fx.Node:
        return self.graph.call_function(op.func, args, kwargs)

    def _as_nodes(self, item: object) -> Any:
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
            joined = torch.stack(parts)
            holds = (joined.isfinite() if flag is Flags.NOT_FINITE else joined).all()
            self.flags = self.flags.where(holds, self.flags | int(flag))

    def finish(self, outputs: list[Value]) -> Callable:
        """The finished graph, ready to call."""
        return self._module(outputs).forward  # Calling the module would run global hooks.

    def _module(self, outputs: list[Value]) -> fx.GraphModule:
        self.graph.output([self.flags.node, *map(self.nodes.get, outputs)])
        return fx.GraphModule(torch.nn.Module(), self.graph)
