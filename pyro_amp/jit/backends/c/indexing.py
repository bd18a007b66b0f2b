"""Rules for the operators that move elements. A bad index is flagged, and read as 0."""

from collections.abc import Sequence

import torch

from pyro_amp.jit.backends.c.operators import Option, positions, rule
from pyro_amp.jit.backends.c.statements import Builder, Number, Operand, Unsupported
from pyro_amp.jit.backends.c.views import View
from pyro_amp.jit.graph import Flags

Indices = Sequence[View | None]


def _offsets(b: Builder, x: View, dim: int, index: View, from_end: bool = False) -> View:
    """How many elements into `x` each index points. With `from_end`, it may be negative."""
    if index.dtype is torch.bool or not x.shape:
        raise Unsupported
    length = x.shape[dim]
    index = b.cast(index, torch.int64)
    if from_end:
        index = b.map("sel({0} < 0, {0} + {1}, {0})", torch.int64, index, length)
    b.check(Flags.BAD_INDEX, "outside({0}, {1})", index, length)
    return b.map("sel(outside({0}, {1}), 0, {0}) * {2}", torch.int64, index, length, x.stride[dim])


def _indexed(b: Builder, x: View, indices: Indices, from_end: bool = True) -> tuple[View, View]:
    """`x[indices]` as the place of each element if all indices were 0, and offsets from there."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    parts = [_offsets(b, x, dim, index, from_end) for dim, index in given.items()]
    offsets = parts[0]
    for part in parts[1:]:
        offsets = b.map("{0} + {1}", torch.int64, offsets, part)
    others = [dim for dim in range(len(x.shape)) if dim not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0
    trailing = (1,) * (len(others) - at)
    return x.permute(others).insert(at, offsets.shape), offsets.insert(len(offsets.shape), trailing)


def _along(b: Builder, x: View, dim: int, index: View) -> tuple[View, View]:
    """The same pair for `x.gather(dim, index)`."""
    if len(x.shape) != len(index.shape):
        raise Unsupported
    offsets = _offsets(b, x, dim, index)
    return x.narrow(dim, 0, 1, 0)._replace(shape=index.shape), offsets


def _selected(b: Builder, x: View, dim: int, index: View) -> tuple[View, View]:
    """The same pair for `x.index_select(dim, index)`."""
    return _indexed(b, x, [*[None] * len(x.shape[:dim]), index], from_end=False)


def _gather(b: Builder, start: View, offsets: View) -> View:
    return b.compute("{0}[{1}]", start.dtype, [start, offsets], action="gather")


def _writable(b: Builder, out: View, source: Operand) -> View:
    """In place, `out` is the source already."""
    return out if out == source else b.store(b.new(out.shape, out.dtype), source)


rule("index.Tensor")(lambda b, out, x, indices: _gather(b, *_indexed(b, x, indices)))
rule("gather")(lambda b, out, x, dim, index, _: _gather(b, *_along(b, x, dim, index)))
rule("index_select")(lambda b, out, x, dim, index: _gather(b, *_selected(b, x, dim, index)))
rule("embedding")(lambda b, out, x, index, *_: _gather(b, *_selected(b, x, 0, index)))


@rule("index_put", "_index_put_impl")
def _index_put(
    b: Builder, out: View, x: View, indices: Indices, values: View, adds: bool, *_: bool
) -> View:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype is torch.bool and values.size == 1 and not adds:
        mask = mask.insert(len(mask.shape), (1,) * (len(x.shape) - len(mask.shape)))
        return b.where(mask, values.fit(()), x, x.dtype)
    target = _writable(b, out, x)
    start, offsets = _indexed(b, target, indices)
    values = values.permute(range(len(values.shape))[-len(start.shape) :] if start.shape else ())
    b.scatter("add" if adds else "put", start, offsets, values.expand(start.shape))
    return target


@rule("index_add")
def _index_add(
    b: Builder, out: View, x: View, dim: int, index: View, y: View, scale: Number
) -> View:
    target = _writable(b, out, x)
    y = y if scale == 1 else b.map("{0} * {1}", x.dtype, y, scale)
    b.scatter("add", *_selected(b, target, dim, index), y)
    return target


def _scatter(
    b: Builder, out: View, x: View, dim: int, index: View, y: Operand, action: str
) -> View:
    target = _writable(b, out, x)
    if isinstance(y, View) and len(y.shape) != len(index.shape):
        raise Unsupported
    y = y._replace(shape=index.shape) if isinstance(y, View) else y
    b.scatter(action, *_along(b, target, dim, index), y)
    return target


rule("scatter.src", "scatter.value")(lambda *args: _scatter(*args, action="put"))  # type: ignore[misc]
rule("scatter_add")(lambda *args: _scatter(*args, action="add"))  # type: ignore[misc]


@rule("cat")
def _cat(b: Builder, out: View, parts: Sequence[View], dim: int) -> View:
    target, start = b.new(out.shape, out.dtype), 0
    for part in [part for part in parts if part.size]:
        b.store(target.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]
    return target


@rule("stack")
def _stack(b: Builder, out: View, parts: Sequence[View], dim: int) -> View:
    return _cat(b, out, [part.insert(dim % len(out.shape)) for part in parts], dim)


@rule("slice_backward")
def _slice_backward(
    b: Builder, out: View, grad: View, _: Sequence[int], dim: int, *ends: int
) -> View:
    target, chosen = _writable(b, out, 0), range(out.shape[dim])[slice(*ends)]
    b.store(target.narrow(dim, chosen.start, len(chosen), chosen.step), grad)
    return target


@rule("select_backward")
def _select_backward(
    b: Builder, out: View, grad: View, _: Sequence[int], dim: int, index: int
) -> View:
    start = index % out.shape[dim]
    return _slice_backward(b, out, grad, out.shape, dim, start, start + 1)


@rule("diagonal_backward")
def _diagonal_backward(b: Builder, out: View, grad: View, _: Sequence[int], *where: int) -> View:
    target = _writable(b, out, 0)
    diagonal = torch.empty(out.shape, device="meta").diagonal(*where)
    start = int(diagonal.storage_offset())
    b.store(target.laid_out(diagonal.shape, diagonal.stride(), start), grad)
    return target


rule("diag_embed")(lambda b, out, x, *where: _diagonal_backward(b, out, x, out.shape, *where))


@rule("constant_pad_nd")
def _pad(b: Builder, out: View, x: View, widths: Sequence[int], number: float) -> View:
    target = inside = _writable(b, out, number)
    for dim, before, after in zip(range(-1, -len(x.shape) - 1, -1), widths[::2], widths[1::2]):
        length = max(0, x.shape[dim] + min(before, 0) + min(after, 0))
        x, inside = (
            x.narrow(dim, max(-before, 0), length),
            inside.narrow(dim, max(before, 0), length),
        )
    b.store(inside, x)
    return target


@rule("repeat")
def _repeat(b: Builder, out: View, x: View, times: Sequence[int]) -> View:
    x = x.insert(0, (1,) * (len(times) - len(x.shape)))
    for dim in reversed(range(len(times))):
        x = x.insert(dim, (times[dim],))
    tiles = b.store(b.new(x.shape, x.dtype), x)
    return tiles.laid_out(out.shape, tiles.stride[1::2])


@rule("flip")
def _flip(b: Builder, out: View, x: View, dims: Sequence[int]) -> View:
    for dim in dims if x.shape else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return b.store(b.new(out.shape, out.dtype), x)


def _by_diagonal(b: Builder, out: View, code: str, diagonal: int) -> View:
    """Whether each column compares with its row, moved by `diagonal`, as `code` says."""
    column, row = positions(b, out.shape, -1), positions(b, out.shape, -2)
    return b.test(f"{{0}} {code} {{1}} + {{2}}", torch.int64, column, row, diagonal)


rule("tril")(lambda b, out, x, k: b.where(_by_diagonal(b, out, "<=", k), x, 0, x.dtype))
rule("triu")(lambda b, out, x, k: b.where(_by_diagonal(b, out, ">=", k), x, 0, x.dtype))
rule("eye", "eye.m")(lambda b, out, *_: _by_diagonal(b, out, "==", 0))
rule("arange")(lambda b, out, *_: positions(b, out.shape, 0))


@rule("arange.start", "arange.start_step")
def _arange(
    b: Builder, out: View, start: Number, end: Number, step: Number | torch.dtype | None, *_: Option
) -> View:
    step = step if isinstance(step, int | float) else 1  # The first overload has none.
    if not isinstance(start, int) or not isinstance(step, int):
        raise Unsupported
    return b.constant(range(start, start + step * out.size, step), out.dtype)
