"""Running the graph of one draw for many at once, less what the wanted results do not need."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from typing import TypeVar

import torch
from torch import Tensor

from pyro_amp._internal._upstream import UNSAFE_VIEW, set_vmap_warnings
from pyro_amp._internal.nested import find, map_leaves
from pyro_amp.jit.graph import Check, Flags, Graph, Operation, Value
from pyro_amp.jit.hazards import ArgumentSanitizer, require

T = TypeVar("T")
aten = torch.ops.aten
# A block's tensors together hold at most about this many elements, unless one draw needs more.
BLOCK_ELEMENTS, MOST_DRAWS = 2**22, 256
_VIEWS = ("aten.view.default", UNSAFE_VIEW)


def block_size(elements_per_draw: int) -> int:
    """How many draws to make at once."""
    return max(1, min(MOST_DRAWS, BLOCK_ELEMENTS // max(elements_per_draw, 1)))


def _needed(operations: list[Operation], wanted: Iterable[Value]) -> list[Operation]:
    """The operations that lead to `wanted`. Draws may go too: Pyro's stream is not followed."""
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


def _vmap(
    one_draw: Callable[[Tensor, dict[int, Tensor]], T], feeds: Mapping[int, Tensor], count: int
) -> T:
    """Call `one_draw` for `count` draws at once, with a batched token and a row of each feed."""
    set_vmap_warnings(False)  # Where it has no rule it loops, and asks for a bug report.
    try:
        with torch.no_grad():
            return torch.vmap(one_draw, randomness="different")(torch.empty(count), dict(feeds))
    finally:
        set_vmap_warnings(True)


def _passes(tensor: Tensor, check: Check) -> Tensor:
    return tensor.isfinite() if check.expected is None else tensor.eq(check.expected)


def _hold(checks: Iterable[Check], results: Mapping[Value, Tensor]) -> bool:
    return all(_passes(results[check.value], check).all() for check in checks)


class Batched:
    """Gives the values `wanted` for a block of draws.

    Args:
        verdicts: Those of validation. The ones that need no more than `wanted` does are checked.
        is_caught: Whether the model acts on a verdict, which must then be checked at any cost.
        fed: The positions of the inputs that differ from draw to draw.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: list[Value],
        verdicts: list[Value],
        is_caught: Callable[[Value], bool],
        fed: Collection[int],
    ) -> None:
        self._graph = graph
        self._varying = varying = {graph.inputs[position].memory for position in fed}
        for op in graph.operations:
            if op.is_random or any(value.memory in varying for value in op.operands):
                varying.update(op.writes, (value.memory for value in op.results))
        self.may_branch = any(check.value.memory in varying for check in graph.checks)
        known = set(_new_values(_needed(graph.operations, wanted)))
        costly: set[int] = set()  # The memories that take more than comparing what is known.
        for op in graph.operations:
            extra = (v for v in _new_values([op]) if v not in known and v.memory in varying)
            is_costly = any(value.dtype is not torch.bool for value in extra)
            if is_costly or any(value.memory in costly for value in op.operands):
                costly.update(op.writes, (value.memory for value in op.results))
        verdicts = [v for v in verdicts if v.memory in varying]
        verdicts = [v for v in verdicts if v.memory not in costly or is_caught(v)]
        self._checks = [*graph.checks, *(Check(verdict, True) for verdict in verdicts)]
        self._results = [*wanted, *(check.value for check in self._checks)]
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
            results = self._results_of(inputs, {i: feed[:1] for i, feed in feeds.items()}, 1)
        except (RuntimeError, IndexError):
            return False
        # The graph may have been recorded for data that sent Python another way.
        return _hold((c for c in self._checks if c.value.memory not in varying), results)

    def run(
        self, inputs: list[Tensor], feeds: Mapping[int, Tensor], count: int
    ) -> tuple[dict[Value, Tensor], int] | None:
        """Make `count` draws, one to a row of each feed and result. None if an operator raises.

        Also says how many come before the first in which Python would go another way.
        """
        try:
            results = self._results_of(inputs, feeds, count)
        except (RuntimeError, IndexError):
            if self.may_branch or self._graph.device.type == "cpu":
                return None  # Python may avoid this error, or catch it.
            raise  # In Python, an accelerator would assert.
        if _hold(self._checks, results):
            return results, count
        passed = (_passes(results[c.value], c).reshape(count, -1).all(1) for c in self._checks)
        return results, min([*flags.tolist(), False].index(False) for flags in passed)

    def noise(
        self, inputs: list[Tensor], feeds: Mapping[int, Tensor], count: int
    ) -> list[list[Tensor | None]]:
        """For each draw of such a run, what its random operators give until it goes another way.

        An operator that the run leaves out has None.
        """
        drawn: list[Value] = []
        checks = {check.value: check for check in self._checks}

        def one_draw(token: Tensor, rows: dict[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
            tensors, found = self._inputs_of(inputs, rows), []

            def passes(values: Iterable[Value]) -> Tensor:
                holds = (_passes(tensors[v], checks[v]).all().cpu() for v in values if v in checks)
                return reduce(torch.logical_and, holds, torch.tensor(True, device="cpu"))

            is_on_path = passes(self._graph.inputs)
            with suppress(RuntimeError, IndexError):
                for op in self._operations:
                    self._apply(op, tensors, token, ArgumentSanitizer())
                    if op.is_random:
                        drawn.append(op.results[-1])
                        found.append((tensors[op.results[-1]].clone(), is_on_path))
                    is_on_path = is_on_path & passes(op.results)
            return [(token, token), *found]  # vmap needs at least one result.

        found = _vmap(one_draw, feeds, count)[1:]
        by_value = {v: (noise, flags.tolist()) for v, (noise, flags) in zip(drawn, found)}
        columns = [by_value.get(op.results[-1]) for op in self._graph.operations if op.is_random]
        return [[c[0][i] if c and c[1][i] else None for c in columns] for i in range(count)]

    def _inputs_of(self, inputs: list[Tensor], rows: dict[int, Tensor]) -> dict[Value, Tensor]:
        return {value: rows.get(i, inputs[i]) for i, value in enumerate(self._graph.inputs)}

    def _results_of(
        self, inputs: list[Tensor], feeds: Mapping[int, Tensor], count: int
    ) -> dict[Value, Tensor]:
        hazards: list[tuple[Operation, Flags, Tensor]] = []  # An accelerator would assert on these.

        def one_draw(token: Tensor, rows: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            tensors = self._inputs_of(inputs, rows)
            for op in self._operations:
                self._apply(op, tensors, token, sanitize := ArgumentSanitizer())
                hazards.extend((op, flag, holds.all()) for flag, holds in sanitize.conditions)
            return [tensors[value] for value in self._results], [holds for *_, holds in hazards]

        results, held = _vmap(one_draw, feeds, count)
        for (op, flag, _), holds in zip(hazards, held):
            require(op.func, flag, holds)
        return dict(zip(self._results, results))

    def _apply(
        self,
        op: Operation,
        tensors: dict[Value, Tensor],
        token: Tensor,
        sanitize: ArgumentSanitizer,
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
        results = func(*(args if is_on_host else sanitize(func, args)), **kwargs)
        for value, tensor in zip(op.results, find(Tensor, [results])):
            if value.index in self._written and value.index in self._varying:
                is_blank = func in (aten.empty.memory_format, aten.empty_strided.default)
                tensor = for_each_draw(tensor) if is_blank else for_each_draw(tensor).copy_(tensor)
            tensors[value] = tensor
        for value in op.operands:
            if self._last_reader[value] is op:
                tensors.pop(value, None)
