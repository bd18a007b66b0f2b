"""Running the graph of one draw for many at once, less what the wanted results do not need."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pyro_amp._internal._upstream import UNSAFE_VIEW, set_vmap_warnings
from pyro_amp._internal.nested import find, map_leaves
from pyro_amp.jit.graph import Flags, Graph, Operation, Value
from pyro_amp.jit.hazards import ArgumentSanitizer, require

aten = torch.ops.aten
# A block's tensors together hold at most about this many elements, unless one draw needs more.
BLOCK_ELEMENTS, MOST_DRAWS = 2**22, 256
_VIEWS = ("aten.view.default", UNSAFE_VIEW)


def block_size(elements_per_draw: int) -> int:
    return max(1, min(MOST_DRAWS, BLOCK_ELEMENTS // max(elements_per_draw, 1)))


def _needed(operations: list[Operation], wanted: Iterable[Value]) -> list[Operation]:
    """Unlike a training step, this may leave out draws: it need not follow Pyro's stream."""
    values = set(wanted)
    memories, chosen = {value.memory for value in values}, []
    for op in reversed(operations):
        if values.intersection(op.results) or op.writes & memories:
            chosen.append(op)
            values.update(op.operands)
            memories.update(value.memory for value in op.operands)
    return chosen[::-1]


def _new_values(operations: list[Operation]) -> list[Value]:
    return [value for op in operations for value in op.results if value.memory == value.index]


def _hold(checks: list[Any], results: dict[Value, Tensor]) -> bool:
    return all(results[check.value].eq(check.expected).all() for check in checks)


class Batched:
    """Gives `wanted` for a block of draws, and those of `tests` that look only at what they need.

    `fed` are the positions of the inputs that differ from draw to draw.
    """

    def __init__(
        self, graph: Graph, wanted: list[Value], tests: list[Value], fed: Collection[int]
    ) -> None:
        self._graph = graph
        self._varying = varying = {graph.inputs[position].memory for position in fed}
        for op in graph.operations:
            if op.is_random or any(value.memory in varying for value in op.operands):
                varying.update(op.writes, (value.memory for value in op.results))
        known = set(_new_values(_needed(graph.operations, wanted)))

        def is_cheap(test: Value) -> bool:
            extra = set(_new_values(_needed(graph.operations, [test]))) - known
            return all(v.dtype is torch.bool or v.memory not in varying for v in extra)

        tests = [test for test in tests if test.memory in varying and is_cheap(test)]
        self._results = [*wanted, *tests, *(check.value for check in graph.checks)]
        self._operations = _needed(graph.operations, self._results)
        self._written = {memory for op in self._operations for memory in op.writes}
        self._last_reader: dict = {value: op for op in self._operations for value in op.operands}
        self._last_reader |= dict.fromkeys(self._results)
        sizes = [v.size for v in _new_values(self._operations) if v.memory in varying]
        self.block_size = block_size(sum(sizes))

    def is_possible(self, inputs: list[Tensor], feeds: Mapping[int, Tensor]) -> bool:
        """Not if a draw restores random state, depends on strides, or has what vmap lacks."""
        graph, varying = self._graph, self._varying
        if any(op.is_random and op.func.namespace != "aten" for op in graph.operations):
            return False
        if any(
            "as_strided" in str(op.func) and op.args[0].memory in varying for op in self._operations
        ):
            return False
        try:
            results = self._vmapped(inputs, {i: feed[:1] for i, feed in feeds.items()}, 1)
        except (RuntimeError, IndexError):
            return False
        # The graph may have been recorded for data that sent Python another way.
        return _hold(
            [check for check in graph.checks if check.value.memory not in varying], results
        )

    def run(self, inputs: list[Tensor], feeds: Mapping[int, Tensor], count: int) -> dict | None:
        """Each feed and result has `count` rows. None if in a draw Python would go another way."""
        checks = self._graph.checks
        try:
            results = self._vmapped(inputs, feeds, count)
        except (RuntimeError, IndexError):
            if any(check.value.memory in self._varying for check in checks):
                return None  # That other way may be there to avoid this error.
            raise
        return results if _hold(checks, results) else None

    def _vmapped(self, inputs: list[Tensor], feeds: Mapping[int, Tensor], count: int) -> dict:
        hazards: list[tuple[Any, Flags, Tensor]] = []  # An accelerator would assert on these.

        def one_draw(token: Tensor, rows: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            tensors = {value: rows.get(i, inputs[i]) for i, value in enumerate(self._graph.inputs)}
            for op in self._operations:
                self._apply(op, tensors, token, sanitize := ArgumentSanitizer())
                hazards.extend((op.func, flag, holds.all()) for flag, holds in sanitize.conditions)
            return [tensors[value] for value in self._results], [holds for *_, holds in hazards]

        set_vmap_warnings(False)  # Where it has no rule it loops, and asks for a bug report.
        try:
            with torch.no_grad():
                tokens = torch.empty(count)
                results, held = torch.vmap(one_draw, randomness="different")(tokens, dict(feeds))
        finally:
            set_vmap_warnings(True)
        for (func, flag, _), holds in zip(hazards, held):
            require(func, flag, holds)
        return dict(zip(self._results, results))

    def _apply(
        self, op: Operation, tensors: dict[Value, Tensor], token: Tensor, sanitize: ArgumentSanitizer
    ) -> None:
        def for_each_draw(tensor: Tensor) -> Tensor:
            return token.new_empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)

        def operand(value: Value) -> Tensor:
            tensor = tensors[value]
            # An operator that vmap does not know to be random would draw once for all.
            is_shared = op.is_random and value.memory not in self._varying
            return for_each_draw(tensor).copy_(tensor) if is_shared else tensor

        func = op.func
        if str(func) in _VIEWS and op.args[0].memory not in self._written:
            func = aten.reshape.default  # A batch may be laid out unlike the recorded draw.
        kwargs = {key: map_leaves(Value, operand, item) for key, item in op.kwargs.items()}
        args = map_leaves(Value, operand, op.args)
        is_on_host = all(value.device.type == "cpu" for value in op.operands)
        results: Any = func(*(args if is_on_host else sanitize(func, args)), **kwargs)
        for value, tensor in zip(op.results, find(Tensor, [results])):
            if value.index in self._written and value.index in self._varying:
                is_blank = func in (aten.empty.memory_format, aten.empty_strided.default)
                tensor = for_each_draw(tensor) if is_blank else for_each_draw(tensor).copy_(tensor)
            tensors[value] = tensor
        for value in op.operands:
            if self._last_reader[value] is op:
                tensors.pop(value, None)
