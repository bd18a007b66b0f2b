"""Writing a tape's operations into an fx graph."""

import operator
from typing import Any

import torch
from torch import fx

from pyro_amp._internal._upstream import tree_map_only
from pyro_amp.jit.tape import Operation, Value


class Builder:
    def __init__(self, inputs: list[Value]) -> None:
        self.graph = fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.nodes = {value: self.graph.placeholder(f"x{i}") for i, value in enumerate(inputs)}
        self.conditions: list[Any] = []  # Proxies that must be true everywhere.
        self.clamped: dict[tuple[Value, int, int], fx.Node] = {}

    def proxy(self, value: Value) -> Any:
        return fx.Proxy(self.nodes[value], self.tracer)

    def add(self, op: Operation) -> None:
        args, kwargs = tree_map_only(Value, self.nodes.__getitem__, (op.args, op.kwargs))
        node = self.graph.call_function(op.func, args, kwargs)
        if isinstance(op.result, Value):
            self.nodes[op.result] = node
            return
        for index, value in enumerate(op.result or ()):
            if isinstance(value, Value):
                self.nodes[value] = self.graph.call_function(operator.getitem, (node, index))

    def finish(self, outputs: list[fx.Node]) -> fx.GraphModule:
        self.graph.output(outputs)
        return fx.GraphModule(torch.nn.Module(), self.graph)
