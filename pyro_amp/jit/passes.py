"""Making a recorded graph smaller, for every back end."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.nested import map_leaves
from pyro_amp.jit.graph import Check, Graph, Operation, Value

aten = torch.ops.aten
_UNINITIALISED = {aten.empty.memory_format, aten.empty_strided.default}
_RESHAPING = {aten.expand.default, aten.view.default, aten.alias.default}
# Asking whether a reduction gives this is asking whether every element is this.
_REDUCTIONS = {aten.all.default: True, upstream.is_all_true: True, aten.any.default: False}


def ancestry(
    operations: list[Operation],
    wanted: Iterable[Value],
    touched: Collection[int] = (),
    keep_order: bool = False,
) -> list[int]:
    """Positions of the random operations, and of all that they, `wanted` and `touched` need.

    `touched` are memories whose writes count. With `keep_order`, also of earlier readers of what
    those operations overwrite, which cannot be left to run later.
    """
    values = set(wanted)
    memories = {*touched, *(value.memory for value in values)}
    overwritten: set[int] = set()
    chosen = []
    for position in reversed(range(len(operations))):
        op = operations[position]
        read = {value.memory for value in op.operands}
        is_needed = op.is_random or values.intersection(op.results) or op.writes & memories
        if is_needed or (keep_order and read & overwritten):
            chosen.append(position)
            values.update(op.operands)
            memories |= read
            overwritten |= op.writes
    return chosen[::-1]


class _Renaming:
    """Values that turned out to equal earlier ones, and with them their views."""

    def __init__(self) -> None:
        self._values: dict[int, Value] = {}
        self._memories: dict[int, int] = {}

    def merge(self, later: Value, earlier: Value) -> None:
        self._values[later.index] = earlier
        self._memories[later.memory] = earlier.memory

    def __call__(self, value: Value) -> Value:
        if value.index not in self._values and value.memory in self._memories:
            self._values[value.index] = replace(value, memory=self._memories[value.memory])
        return self._values.get(value.index, value)

    def operation(self, op: Operation) -> Operation:
        if self._memories.keys().isdisjoint([v.memory for v in op.operands + op.results]):
            return op
        args, result = map_leaves(Value, self, op.args), map_leaves(Value, self, op.result)
        kwargs = {key: map_leaves(Value, self, item) for key, item in op.kwargs.items()}
        return Operation(op.func, args, kwargs, result, op.writes, op.is_random)


def _changes_nothing(op: Operation) -> bool:
    """Whether it gives the layout that it was given, as when a distribution broadcasts."""
    return op.func in _RESHAPING and op.result.layout == op.args[0].layout


def _without_repeats(graph: Graph) -> Graph:
    """Merge equal operations, of which validation and the two sides of an ELBO make many."""
    written = {memory for op in graph.operations for memory in op.writes}
    outputs = {value.memory for value in graph.outputs}
    own = written | outputs | {memory for op in graph.effects for memory in op.writes}
    rename, operations = _Renaming(), []
    seen: dict[tuple[upstream.OpOverload, str], Operation] = {}
    for op in map(rename.operation, graph.operations):
        if _changes_nothing(op) and op.result.memory not in outputs:
            rename.merge(op.result, op.args[0])
            continue
        is_pure = not (op.is_random or op.func in _UNINITIALISED) and bool(op.results)
        is_pure = is_pure and written.isdisjoint(value.memory for value in op.operands)
        if is_pure and own.isdisjoint(value.memory for value in op.results):
            earlier = seen.setdefault((op.func, repr((op.args, op.kwargs))), op)
            if earlier is not op:
                for pair in zip(op.results, earlier.results):
                    rename.merge(*pair)
                continue
        operations.append(op)
    checks = [check._replace(value=rename(check.value)) for check in graph.checks]
    negative = set(map(rename, graph.seen_negative))
    effects = list(map(rename.operation, graph.effects))
    return replace(
        graph, operations=operations, checks=checks, effects=effects, seen_negative=negative
    )


def _direct_checks(graph: Graph) -> list[Check]:
    """Look through the copies and reductions that led to a value that Python read."""
    makers = {
        op.result: (i, op) for i, op in enumerate(graph.operations) if isinstance(op.result, Value)
    }
    last_write = {memory: i for i, op in enumerate(graph.operations) for memory in op.writes}
    checks = []
    for value, expected in graph.checks:
        while value in makers:
            position, op = makers[value]
            is_reduction = op.func in _REDUCTIONS and _REDUCTIONS[op.func] is expected
            is_reduction = is_reduction and op.args[0].dtype is torch.bool
            if not (is_reduction or op.func is aten.clone.default) or value.memory in last_write:
                break
            if last_write.get(op.args[0].memory, -1) > position:
                break
            value = op.args[0]
        checks.append(Check(value, expected))
    return list(dict.fromkeys(checks))


def simplified(graph: Graph) -> Graph:
    """The same inputs, results, writes and draws, from fewer operations."""
    graph = _without_repeats(graph)
    checks = _direct_checks(graph)
    wanted = [*graph.outputs, *(check.value for check in checks)]
    wanted += [value for op in graph.effects for value in op.operands]
    needed = ancestry(graph.operations, wanted, [value.memory for value in graph.inputs])
    return replace(graph, operations=[graph.operations[i] for i in needed], checks=checks)
