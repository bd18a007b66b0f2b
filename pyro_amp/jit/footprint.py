"""What a run of a graph writes to its inputs, so that a trial copies no more than that."""

from typing import Any, Self

import torch
from torch import Tensor

from pyro_amp._internal.nested import find, map_leaves
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.graph import Graph, Value
from pyro_amp.jit.program import run

aten = torch.ops.aten


def _keys(graph: Graph) -> dict[int, Any]:
    """For each memory written to: the index of its writes if they all share one, or else None."""
    known = {value for op in graph.operations for value in op.results}
    layouts = {value.memory: value.layout for value in graph.inputs}
    keys: dict[int, Any] = {memory: None for op in graph.operations for memory in op.writes}
    for op in graph.effects:
        for memory in op.writes:
            is_put = op.func is aten.index_put_.default and op.args[0].layout == layouts.get(memory)
            key = op.args[1] if is_put and known.issuperset(find(Value, op.args[1])) else None
            keys[memory] = key if keys.get(memory, key) == key else None
    return keys


class Footprint:
    """The parts of `inputs` that the next run would change. On exit, they are put back."""

    def __init__(self, graph: Graph, inputs: list[Tensor]) -> None:
        keys = _keys(graph)
        parts = [(t, keys[v.memory]) for t, v in zip(inputs, graph.inputs) if v.memory in keys]
        wanted = list(dict.fromkeys(find(Value, [key for _, key in parts])))
        found: dict[Value, Tensor] = {}
        if wanted:
            start = Graph(graph.inputs, graph.operations, graph.checks, outputs=wanted)
            with Sandbox(buffers=None) as sandbox:
                sandbox.save(inputs[i] for i in start.written_inputs)
                flags, indices = run(REPLAY.compile(start), start, inputs)
            parts, found = [] if flags else parts, dict(zip(wanted, indices))
        self._parts = [(t.detach(), map_leaves(Value, found.get, key)) for t, key in parts]
        self._before = [part.clone() for part in self.read()]

    def read(self) -> list[Tensor]:
        return [tensor if key is None else aten.index(tensor, key) for tensor, key in self._parts]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for (tensor, key), before in zip(self._parts, self._before):
            if key is not None:
                aten.index_put_(tensor.data, key, before)
            elif not tensor.equal(before):
                tensor.data.copy_(before)
