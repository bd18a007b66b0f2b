"""A group of statements as a kernel, which knows no sizes or addresses, and its arguments."""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import torch

from pyro_amp.jit.backends.c.expressions import (
    WITH_VECTOR_FORM,
    functions_in,
    is_same_in_vectors,
    lanes_of,
)
from pyro_amp.jit.backends.c.schedule import SMALLEST_FUSED, vector_type
from pyro_amp.jit.backends.c.statements import REDUCTIONS, Statement
from pyro_amp.jit.backends.c.views import Ints, View, merged

STRIDED = 2
_FEWEST_STAGED = 16  # Vectors in a row. In shorter rows, stages cost more than they save.
_SMALLEST_IN_VECTORS = 24  # Below this, sharing the scalar kernel saves more than vectors do.


class Line(NamedTuple):
    """A statement, with the position of each view among the kernel's."""

    action: str
    code: str
    dtype: torch.dtype
    operands: Ints
    target: int | None
    flag: int


class Effort(Enum):
    """How hard the compiler is to work on a kernel. Each name is a macro in scalar.h."""

    LIGHT = auto()
    USUAL = auto()
    HEAVY = auto()
    INTERLEAVED = auto()


class Kernel(NamedTuple):
    effort: Effort
    is_vector: bool
    real: torch.dtype | None  # What its vectors hold, or None if it needs neither kind of float.
    depth: int  # Of its loops.
    dtypes: tuple[torch.dtype, ...]
    # Each view's step in the innermost loop: 0, 1 or STRIDED, or None if it stays in a register.
    steps: tuple[int | None, ...]
    lines: tuple[Line, ...]
    is_staged: bool = False  # See stages.py.
    # The views that are the same in every row, if it is staged and one is a sum of columns.
    same_in_rows: frozenset[int] = frozenset()

    def scalar_twin(self) -> "Kernel | None":
        """For a small vector kernel, one that gives the same bits from the same arguments."""
        if not self.is_vector or self.effort is not Effort.LIGHT:
            return None
        for line in self.lines:
            if line.action not in ("store", "check") or not is_same_in_vectors(line.code):
                return None
        steps = tuple(step if step is None else STRIDED for step in self.steps)
        return self._replace(is_vector=False, real=None, steps=steps)


class Launch(NamedTuple):
    kernel: Kernel
    lengths: Ints
    views: list[tuple[View, Ints]]  # Those in memory, each with its step in every loop.


def launch(group: list[Statement], lanes: int, is_local: Callable[[int], bool]) -> Launch:
    """The kernel and arguments for a group. `is_local` says if no other group uses a memory."""
    first = group[0]
    if first.action == "routine":
        line = Line(first.action, first.code, first.dtype, (), None, 0)
        # Products of one row, and narrow ones, hold too few sums to gain from more effort.
        is_one_row = first.code.startswith("product") and first.shape[1] == 1
        is_thin = is_one_row or first.code.startswith("narrow_product")
        effort = Effort.USUAL if is_thin else Effort.HEAVY
        kernel = Kernel(effort, True, first.dtype, 4, (), (), (line,))
        return Launch(
            kernel, first.shape, [(v, v.stride) for v in (*first.operands, *first.writes)]
        )
    numbers: dict[View, int] = {}
    in_register = set()
    lines = []
    for action, code, dtype, operands, target, flag, _ in group:
        given = tuple([numbers.setdefault(view, len(numbers)) for view in operands])
        if (
            target
            and is_local(target.memory)
            and target not in numbers
            and action in ("store", "gather")
        ):
            in_register.add(target)
        number = target and numbers.setdefault(target, len(numbers))
        lines.append(Line(action, code, dtype, given, number, flag))
    views = [view for view in numbers if view not in in_register]
    strides = tuple([None if view in in_register else view.stride for view in numbers])
    dtypes = tuple([view.dtype for view in numbers])
    real = vector_type(group) if math.prod(first.shape) >= _SMALLEST_IN_VECTORS else None
    kernel, lengths, steps = _kernel(tuple(lines), dtypes, first.shape, strides, real, lanes)
    return Launch(kernel, lengths, list(zip(views, steps)))


@lru_cache(4096)  # Most small statements differ from an earlier one in their addresses alone.
def _kernel(
    lines: tuple[Line, ...],
    dtypes: tuple[torch.dtype, ...],
    shape: Ints,
    strides: tuple[Ints | None, ...],
    real: torch.dtype | None,
    float32_lanes: int,
) -> tuple[Kernel, Ints, list[Ints]]:
    """A kernel, the lengths of its loops, and the steps in them of each view that is in memory."""
    in_memory = {view: stride for view, stride in enumerate(strides) if stride is not None}
    loops = merged(shape, list(in_memory.values())) or [(1, (0,) * len(in_memory))]
    lanes = lanes_of(real or torch.float32, float32_lanes)
    long = [loop for loop in reversed(loops) if loop[0] >= lanes]
    is_special = real and not functions_in(lines[0].code).isdisjoint(WITH_VECTOR_FORM)
    is_large = math.prod(shape) >= SMALLEST_FUSED
    is_heavy = is_large and bool(len(lines) > 1 or is_special)
    effort = Effort.HEAVY if is_heavy else Effort.USUAL if is_large else Effort.LIGHT
    if is_vector := bool(long and real):
        inner = min(long, key=lambda loop: sum(step not in (0, 1) for step in loop[1]))
        loops = [*(loop for loop in loops if loop is not inner), inner]
    # Small scalar kernels would differ in their steps alone, and gain nothing by it.
    known = (0, 1) if is_vector or is_heavy else (0,) if lines[0].action in REDUCTIONS else ()
    inner_steps = {
        view: step if step in known else STRIDED for view, step in zip(in_memory, loops[-1][1])
    }
    steps = tuple(map(inner_steps.get, range(len(dtypes))))
    real = real if is_vector and real is not torch.bool else None
    kernel = Kernel(effort, is_vector, real, len(loops), dtypes, steps, lines)
    if is_heavy and is_vector and loops[-1][0] >= _FEWEST_STAGED * lanes:
        row_steps = loops[-2][1] if len(loops) > 1 else ()
        same = frozenset(view for view, step in zip(in_memory, row_steps) if not step)
        columns = {view for view in same if steps[view]}
        if any(line.action == "sum" and line.target in columns for line in lines):
            kernel = kernel._replace(same_in_rows=same)
        kernel = kernel._replace(is_staged=True, effort=Effort.INTERLEAVED)
    lengths, all_steps = zip(*loops)
    return kernel, lengths, list(zip(*all_steps))
