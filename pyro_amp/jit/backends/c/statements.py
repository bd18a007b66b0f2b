"""The few kinds of statement that every lowered operator is made of."""

import ctypes
import math
from collections.abc import Collection, Sequence, Set
from typing import Any, NamedTuple

import torch

from pyro_amp.jit.backends.c.expressions import is_faster_in_torch
from pyro_amp.jit.backends.c.views import (
    Ints,
    View,
    broadcast_shape,
    dense_strides,
    distinct,
    elementwise_plan,
    outermost_first,
)
from pyro_amp.jit.graph import Flags, Operation, Value

CONSTANTS = -1  # A memory. Temporary ones are numbered below it, and the graph's above.
C_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int64: ctypes.c_int64,
    torch.int32: ctypes.c_int32,
    torch.bool: ctypes.c_bool,
}
REDUCTIONS = ("sum", "max", "min")
_LONGEST_FLOAT32_SUM = 256
_LONGEST_RANGE = 2**17
Number = bool | int | float
Operand = View | Number


class Unsupported(Exception):
    """The operation is left to torch."""


class Statement(NamedTuple):
    """For each element of one shape, compute `code` from `operands`, then do `action`.

    - "store" it in `target`, or reduce it into `target` by "sum", "max" or "min";
    - "gather": store it, where the first operand is given as an address;
    - "put" it, or "add" it, as many elements past `target` as the first operand says;
    - "routine": not for each element; `code` calls matrices.h, which fills `target`;
    - "check": raise `flag` if it is true.

    `code` is a C expression, with `{0}` for the first operand, and functions for `dtype`.
    """

    action: str
    code: str
    dtype: torch.dtype
    operands: tuple[View, ...]
    target: View | None
    flag: int = 0
    start: View | None = None  # What a reduction's target must first be filled with.

    @property
    def shape(self) -> Ints:
        return self.operands[0].shape

    @property
    def reads(self) -> Sequence[View]:
        return self.operands

    @property
    def writes(self) -> Sequence[View]:
        return () if self.target is None else (self.target,)


class Call(NamedTuple):
    """An operation that torch runs, with the place of each operand and new result."""

    op: Operation
    places: dict[Value, View]
    reads: Sequence[View]
    writes: Sequence[View]


Step = Statement | Call


class Builder:
    """Appends statements to `steps`. Equal ones are computed once."""

    def __init__(self, changing: Set[int], lanes: int) -> None:
        self.lanes = lanes  # How many floats a vector holds.
        self.steps: list[Step] = []
        self.sizes: dict[int, int] = {}  # Of each memory, in bytes.
        self.constants = bytearray()
        self._changing = changing  # The memories that are written more than once.
        self._known: dict[tuple, View] = {}
        self._numbers: dict[int, Number | None] = {}  # By position in `constants`.

    def take_steps(self) -> list:
        steps, self.steps = self.steps, []
        return steps

    def _new_memory(self, size: int) -> int:
        memory = CONSTANTS - 1 - len(self.sizes)
        self.sizes[memory] = size
        return memory

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        memory = self._new_memory(math.prod(shape) * dtype.itemsize)
        return View(memory, 0, tuple(shape), dense_strides(shape, range(len(shape))), dtype)

    def constant(self, numbers: Number | range, dtype: torch.dtype) -> View:
        """A number, or a range of them."""
        is_range = isinstance(numbers, range)
        key = repr(numbers), dtype
        if key not in self._known:
            if isinstance(numbers, complex) or len(_many(numbers)) > _LONGEST_RANGE:
                raise Unsupported
            items = [*map(float if dtype.is_floating_point else _whole(dtype), _many(numbers))]
            start = len(self.constants)
            self.constants += bytes((C_TYPES[dtype] * len(items))(*items))
            self.constants += bytes(-len(self.constants) % 8)
            shape, stride = ((len(items),), (1,)) if is_range else ((), ())
            self._known[key] = View(CONSTANTS, start // dtype.itemsize, shape, stride, dtype)
            self._numbers[start] = items[0] if len(items) == 1 else None
        return self._known[key]

    def number(self, operand: Operand) -> Number | None:
        """What all its elements are, or None if that is not known now."""
        if not isinstance(operand, View):
            return operand
        is_constant = operand.memory == CONSTANTS
        return self._numbers.get(operand.offset * operand.dtype.itemsize) if is_constant else None

    def cast(self, operand: Operand, dtype: torch.dtype) -> View:
        if not isinstance(operand, View):
            return self.constant(operand, dtype)
        if operand.dtype is dtype:
            return operand
        if operand.dtype is torch.bool:
            return self.compute("sel({0}, 1, 0)", dtype, [operand])
        code = "{0} != 0" if dtype is torch.bool else "{0}"
        return self.compute(code, operand.dtype, [operand], dtype)

    def map(self, code: str, dtype: torch.dtype, *operands: Operand) -> View:
        return self.compute(code, dtype, [self.cast(operand, dtype) for operand in operands])

    def test(self, code: str, dtype: torch.dtype, *operands: Operand) -> View:
        return self.compute(code, dtype, [self.cast(item, dtype) for item in operands], torch.bool)

    def where(self, condition: View, yes: Operand, no: Operand, dtype: torch.dtype) -> View:
        operands = [self.cast(condition, torch.bool), self.cast(yes, dtype), self.cast(no, dtype)]
        return self.compute("sel({0}, {1}, {2})", dtype, operands)

    def compute(
        self,
        code: str,
        dtype: torch.dtype,
        operands: Sequence[View],
        result_type: torch.dtype | None = None,
        action: str = "store",
    ) -> View:
        """Along a dimension where no operand varies, this computes one element."""
        plan = elementwise_plan(tuple([view[2:4] for view in operands]))
        if is_faster_in_torch(code, dtype, plan.size):
            raise Unsupported
        views = tuple(
            [
                View(view.memory, view.offset, plan.loops, steps, view.dtype)
                for view, steps in zip(operands, plan.steps)
            ]
        )
        result_type = result_type or dtype
        key = action, code, dtype, result_type, views
        target = self._known.get(key)
        if target is None or not self._changing.isdisjoint([view.memory for view in views]):
            memory = self._new_memory(plan.size * result_type.itemsize)
            self._known[key] = target = View(memory, 0, plan.loops, plan.target_steps, result_type)
            self.steps.append(Statement(action, code, dtype, views, target))
        return View(target.memory, 0, *plan.result, result_type)

    def copy(self, source: View) -> View:
        return self.compute("{0}", source.dtype, [source])

    def store(self, target: View, source: Operand) -> View:
        if not target.size:
            return target
        source = self.cast(source, target.dtype).fit(target.shape)
        if source != target:
            if source.memory == target.memory:
                source = self.copy(source)
            statement = Statement("store", "{0}", target.dtype, (source,), target)
            self._add(statement, outermost_first(target))
        return target

    def reduce(self, action: str, dims: Collection[int], *factors: View) -> View:
        """Of the product of `factors`. The dimensions stay, with length 1."""
        shape, dtype = broadcast_shape(factors), factors[0].dtype
        code = " * ".join(f"{{{position}}}" for position in range(len(factors)))
        count = math.prod(shape[dim] for dim in dims)
        if count == 1:
            return self.map(code, dtype, *factors) if len(factors) > 1 else factors[0]
        is_long = action == "sum" and dtype is torch.float32 and count > _LONGEST_FLOAT32_SUM
        kept = [1 if dim in dims else length for dim, length in enumerate(shape)]
        target = self.new(kept, torch.float64 if is_long else dtype)
        views = tuple(view.expand(shape) for view in factors)
        start = self.constant(_neutral(action, dtype), target.dtype)
        statement = Statement(action, code, dtype, views, target.expand(shape), start=start)
        self._add(statement, outermost_first(views[0]))
        return self.cast(target, dtype)

    def fill(self, totals: View, start: View) -> None:
        """Each element of a reduction's target, once."""
        self.store(distinct([totals])[0], start)

    def partial_totals(self, reduction: Statement, count: int) -> tuple[View, int]:
        """The first of `count` targets that are reduced into its own, and their distance."""
        assert reduction.target is not None
        final = reduction.target
        size = self.sizes[final.memory] // final.dtype.itemsize
        totals = self.new((count, size), final.dtype)
        target = final.laid_out((count, size), (0, 1))
        combine = reduction._replace(
            code="{0}", dtype=final.dtype, operands=(totals,), target=target
        )
        self._add(combine, outermost_first(totals))
        return final._replace(memory=totals.memory), size

    def scatter(self, action: str, target: View, offsets: View, source: Operand) -> None:
        source = self.cast(source, target.dtype).fit(target.shape)
        if source.memory == target.memory:
            source = self.copy(source)
        operands = offsets.expand(target.shape), source
        statement = Statement(action, "{1}", target.dtype, operands, target)
        self._add(statement, [dim for dim, length in enumerate(target.shape) if length != 1])

    def check(self, flag: Flags, code: str, view: View, *numbers: Operand) -> None:
        views = distinct([view, *(self.cast(n, view.dtype).expand(view.shape) for n in numbers)])
        statement = Statement("check", code, view.dtype, views, None, int(flag))
        if statement not in self._known or view.memory in self._changing:
            self._known[statement] = view
            self._add(statement, outermost_first(views[0]))

    def _add(self, statement: Statement, dims: Sequence[int]) -> None:
        """With one order of dimensions for all, statements that can share a loop look alike."""
        action, code, dtype, operands, target, flag, start = statement
        if len(dims) != 1 or len(statement.shape) != 1:
            operands = tuple([view.permute(dims) for view in operands])
            target = target and target.permute(dims)
        self.steps.append(Statement(action, code, dtype, operands, target, flag, start))


def _many(numbers: Number | range) -> Sequence:
    return numbers if isinstance(numbers, range) else [numbers]


def _whole(dtype: torch.dtype) -> type:
    return bool if dtype is torch.bool else int


def _neutral(action: str, dtype: torch.dtype) -> float:
    if action == "sum" or dtype is torch.bool:
        return action == "min"
    if dtype.is_floating_point:
        return math.inf if action == "min" else -math.inf
    return torch.iinfo(dtype).max if action == "min" else torch.iinfo(dtype).min
