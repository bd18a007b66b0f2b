"""Making a recorded graph smaller, for every back end."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from pyro_amp.jit.graph import Graph, Operation, Value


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


def simplified(graph: Graph) -> Graph:
    """The same inputs, results, writes and draws, from fewer operations."""
    wanted = [*graph.outputs, *(check.value for check in graph.checks)]
    needed = ancestry(graph.operations, wanted, [value.memory for value in graph.inputs])
    return replace(graph, operations=[graph.operations[i] for i in needed])
