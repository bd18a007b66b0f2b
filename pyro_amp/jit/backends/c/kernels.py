"""A group of statements as a kernel, which knows no sizes or addresses, and its arguments."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from pyro_amp.jit.backends.c.expressions import lanes_of
from pyro_amp.jit.backends.c.schedule import SMALLEST_FUSED, float_type, is_vectorisable
from pyro_amp.jit.backends.c.statements import Statement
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


class Kernel(NamedTuple):
    is_heavy: bool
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


class Launch(NamedTuple):
    kernel: Kernel
    lengths: Ints
    views: list[tuple[View, Ints]]  # Those in memory, each with its step in every loop.


def launch(group: list[Statement], lanes: int, is_local: Callable[[int], bool]) -> Launch:
    """The kernel and arguments for a group. `is_local` says if no other group uses a memory."""
    numbers: dict[View, int] = {}
    in_register = set()
    lines = []
    for action, code, dtype, operands, target, flag, _ in group:
        given = tuple([numbers.setdefault(view, len(numbers)) for view in operands])
        is_new = target is not None and target not in numbers and action in ("store", "gather")
        if is_new and target is not None and is_local(target.memory):
            in_register.add(target)
        number = target and numbers.setdefault(target, len(numbers))
        lines.append(Line(action, code, dtype, given, number, flag))
    views = [view for view in numbers if view not in in_register]
    if group[0].action == "routine":
        views = [*group[0].operands, *group[0].writes]
        line = lines[0]._replace(operands=(), target=None)
        kernel = Kernel(True, True, line.dtype, 4, (), (), (line,))
        return Launch(kernel, group[0].shape, [(view, view.stride) for view in views])
    loops = merged(group[0].shape, [view.stride for view in views]) or [(1, (0,) * len(views))]
    real = next(filter(None, map(float_type, group)), None)
    lanes = lanes_of(real or torch.float32, lanes)
    long = [loop for loop in reversed(loops) if loop[0] >= lanes]
    size = math.prod(group[0].shape)
    is_heavy = size >= SMALLEST_FUSED and len(group) > 1
    is_vector = bool(long) and size >= _SMALLEST_IN_VECTORS and is_vectorisable(group[0])
    if is_vector:
        inner = min(long, key=lambda loop: sum(step not in (0, 1) for step in loop[1]))
        loops = [*(loop for loop in loops if loop is not inner), inner]
    # Small scalar kernels would differ in their steps alone, and gain nothing by it.
    known = (0, 1) if is_vector or is_heavy else (0,) if group[0].start else ()
    steps = {view: step if step in known else STRIDED for view, step in zip(views, loops[-1][1])}
    dtypes = tuple([view.dtype for view in numbers])
    classes = tuple(map(steps.get, numbers))
    real = real if is_vector else None
    kernel = Kernel(is_heavy, is_vector, real, len(loops), dtypes, classes, tuple(lines))
    if is_heavy and is_vector and loops[-1][0] >= _FEWEST_STAGED * lanes:
        row_steps = loops[-2][1] if len(loops) > 1 else ()
        same = frozenset(numbers[view] for view, step in zip(views, row_steps) if not step)
        sums = (line.target for line in lines if line.action == "sum")
        has_column_sums = any(target in same and classes[target] for target in sums)
        kernel = kernel._replace(
            is_staged=True, same_in_rows=same if has_column_sums else frozenset()
        )
    lengths, strides = zip(*loops)
    return Launch(kernel, lengths, list(zip(views, zip(*strides))))
