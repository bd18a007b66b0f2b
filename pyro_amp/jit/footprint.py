"""What a run of a graph writes to its inputs, so that a trial copies no more than that."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_amp._internal.nested import find, map_leaves
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit.backends.base import run
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.graph import Graph, Value

aten = torch.ops.aten


def _keys(graph: Graph) -> dict[int, list | None]:
    """For each memory written to: the index of its writes if they all share one, or else None."""
    known = {value for op in graph.operations for value in op.results}
    layouts = {value.memory: value.layout for value in graph.inputs}
    keys: dict[int, list | None] = {memory: None for op in graph.operations for memory in op.writes}
    for op in graph.effects:
        for memory in op.writes:
            is_put = op.func is aten.index_put_.default and op.args[0].layout == layouts.get(memory)
            key = op.args[1] if is_put and known.issuperset(find(Value, op.args[1])) else None
            keys[memory] = key if keys.get(memory, key) == key else None
    return keys


def save_writes(sandbox: Sandbox, graph: Graph, inputs: list[Tensor]) -> Callable[[], list[Tensor]]:
    """Have `sandbox` put back what the next run changes. Gives a reader of those parts."""
    keys = _keys(graph)
    parts = [(t.detach(), keys[v.memory]) for t, v in zip(inputs, graph.inputs) if v.memory in keys]
    if wanted := list(dict.fromkeys(find(Value, [key for _, key in parts]))):
        start = Graph(graph.inputs, graph.operations, graph.checks, outputs=wanted)
        with Sandbox(random="torch", buffers=None) as trial:
            trial.save(inputs[position] for position in start.written_inputs)
            flags, indices = run(REPLAY.compile(start), start, inputs)
        found = dict(zip(wanted, indices))
        parts = [] if flags else [(t, map_leaves(Value, found.get, key)) for t, key in parts]
    for tensor, key in parts:
        if key is None:
            sandbox.save([tensor])
        else:
            sandbox.on_roll_back(aten.index_put_, tensor.data, key, aten.index(tensor, key))
    return lambda: [tensor if key is None else aten.index(tensor, key) for tensor, key in parts]
