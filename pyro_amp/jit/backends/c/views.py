"""Where a tensor's elements lie, and the arithmetic of views."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import mul
from typing import NamedTuple

import torch

from pyro_amp.jit.graph import Value

Ints = tuple[int, ...]


class View(NamedTuple):
    """Elements of a numbered memory. `offset` and `stride` count elements."""

    memory: int
    offset: int
    shape: Ints
    stride: Ints
    dtype: torch.dtype

    @staticmethod
    def of(value: Value) -> "View":
        return View(value.memory, value.offset, value.shape, value.stride, value.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """How many bytes its memory must have."""
        last = sum(map(mul, self.shape, self.stride)) - sum(self.stride)
        return 0 if 0 in self.shape else (self.offset + last + 1) * self.dtype.itemsize

    def laid_out(self, shape: Iterable[int], stride: Iterable[int], shift: int = 0) -> "View":
        return View(self.memory, self.offset + shift, tuple(shape), tuple(stride), self.dtype)

    def expand(self, shape: Sequence[int]) -> "View":
        if self.shape == shape:
            return self
        kept = [0 if length == 1 else step for length, step in zip(self.shape, self.stride)]
        return self.laid_out(shape, [0] * (len(shape) - len(kept)) + kept)

    def permute(self, dims: Sequence[int]) -> "View":
        """A dimension that is left out stays at its first element."""
        return self.laid_out([self.shape[d] for d in dims], [self.stride[d] for d in dims])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        shape, stride = list(self.shape), list(self.stride)
        shape[dim], stride[dim] = length, stride[dim] * step
        return self.laid_out(shape, stride, start * self.stride[dim])

    def insert(self, dim: int, lengths: Ints = (1,)) -> "View":
        """With new dimensions along which nothing changes."""
        shape = self.shape[:dim] + lengths + self.shape[dim:]
        return self.laid_out(shape, self.stride[:dim] + (0,) * len(lengths) + self.stride[dim:])

    def fit(self, shape: Ints) -> "View":
        """Dimensions of length 1 are added or dropped, or failing that, broadcast."""
        if self.shape == shape:
            return self
        if self.size != math.prod(shape):
            return self.expand(shape)
        steps = iter([step for length, step in zip(self.shape, self.stride) if length != 1])
        return self.laid_out(shape, [0 if length == 1 else next(steps) for length in shape])


def broadcast_shape(views: Sequence[View]) -> Ints:
    shape = [1] * max(len(view.shape) for view in views)
    for view in views:
        for dim, length in enumerate(view.shape, len(shape) - len(view.shape)):
            if length != 1:
                shape[dim] = length
    return tuple(shape)


def outermost_first(view: View) -> list[int]:
    """Its dimensions longer than 1, in the order of memory, unless broadcasting hides that."""
    dims = [dim for dim, length in enumerate(view.shape) if length != 1]
    if len(dims) > 1 and all(view.stride[dim] for dim in dims):
        dims.sort(key=lambda dim: -abs(view.stride[dim]))
    return dims


def merged(shape: Ints, strides: Sequence[Ints]) -> list[tuple[int, Ints]]:
    """The fewest loops that walk all these alike: each one's length, and its step in each."""
    loops: list[tuple[int, Ints]] = []
    for length, steps in zip(shape, zip(*strides)):
        if loops and loops[-1][1] == tuple(step * length for step in steps):
            length *= loops.pop()[0]
        loops.append((length, steps))
    return loops


def translated(part: View, whole: View, stand_in: View) -> View | None:
    """The view that is to `stand_in` what `part` is to `whole`, if strides can say it."""
    if part.dtype is not whole.dtype:
        return None
    if part == whole:
        return stand_in
    dims = outermost_first(whole)
    whole, stand_in = whole.permute(dims), stand_in.permute(dims)
    loops = merged(whole.shape, [whole.stride, stand_in.stride])
    reach = [0] * len(loops)
    moves = []
    for times, distance in [(1, part.offset), *zip((n - 1 for n in part.shape), part.stride)]:
        move, rest = 0, distance if times > 0 else 0
        for position, (_, (step, other_step)) in enumerate(loops):
            count, rest = divmod(rest, step)
            reach[position] += count * times
            move += count * other_step
        if rest:
            return None
        moves.append(move)
    if any(far >= length for far, (length, _) in zip(reach, loops)):
        return None
    return stand_in.laid_out(part.shape, moves[1:], moves[0])


def distinct(views: Sequence[View]) -> tuple[View, ...]:
    """Views of one shape, cut to one element in each dimension along which none varies."""
    varies = map(any, zip(*[view.stride for view in views]))
    shape = tuple([length if flag else 1 for length, flag in zip(views[0].shape, varies)])
    if 1 not in shape:
        return tuple(views)
    return tuple(
        view.laid_out(shape, [0 if n == 1 else step for n, step in zip(shape, view.stride)])
        for view in views
    )


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Ints:
    """Strides with no gaps, for dimensions in this order from the outermost. Others get 0."""
    stride, size = [0] * len(shape), 1
    for dim in reversed(order):
        stride[dim], size = size, size * shape[dim]
    return tuple(stride)


class ElementwisePlan(NamedTuple):
    """How to walk operands together, and where their results go."""

    loops: Ints  # Their lengths, without dimensions along which no operand varies.
    steps: list[Ints]  # Of each operand, in each loop.
    target_steps: Ints
    size: int
    result: tuple[Ints, Ints]  # Its shape and strides, after broadcasting.


@lru_cache(4096)  # A graph has many operations, and few combinations of layouts.
def elementwise_plan(layouts: tuple[tuple[Ints, Ints], ...]) -> ElementwisePlan:
    """The plan for operands of these shapes and strides. The result is ordered as the fullest."""
    operands = [View(0, 0, shape, stride, torch.bool) for shape, stride in layouts]
    shape = broadcast_shape(operands)
    views = distinct([view.expand(shape) for view in operands])
    leader = max(views, key=lambda view: sum(map(bool, view.stride)))
    order = outermost_first(leader)
    target = leader._replace(stride=dense_strides(leader.shape, order))
    steps, walked = [view.permute(order).stride for view in views], target.permute(order)
    result = shape, target.expand(shape).stride
    return ElementwisePlan(walked.shape, steps, walked.stride, target.size, result)
