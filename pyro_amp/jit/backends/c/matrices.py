"""Rules for products and triangular matrices. Large ones are left to torch's BLAS."""

import torch

from pyro_amp.jit.backends.c.expressions import FLOATS, lanes_of
from pyro_amp.jit.backends.c.operators import positions, rule
from pyro_amp.jit.backends.c.schedule import SMALLEST_FUSED
from pyro_amp.jit.backends.c.statements import Builder, Statement, Unsupported
from pyro_amp.jit.backends.c.views import View, merged

# In multiplications: up to the first a plain loop will do, and up to the second, tiles.
_TINY, _SMALL = 2**9, 2**20
_LARGEST_IN_LOOPS = 2**15
_THIN, _NARROW = 32, 64
_LARGEST_TRIANGLE, _TRIANGLE_WORK = 8, 2**15  # Rows, or else multiplications in all batches.
_LARGEST_CACHED = 2**17  # Elements.


def _tiled(b: Builder, left: View, right: View) -> View | None:
    """A call of matrices.h, for factors of the shape (batches, rows, columns, terms)."""
    batches, rows, columns, terms = left.shape
    lanes = lanes_of(left.dtype, b.lanes)
    is_dot = left.stride[3] == right.stride[3] == 1 and terms >= lanes
    if right.stride[2] == 1 and columns >= lanes:
        is_dot, width = False, -(-columns // lanes)
        if rows > 1 or width > 6:  # A single row has the registers to be done in one pass.
            width = min(3, width)
    elif is_dot and rows >= columns:
        width = min(3, columns)
    else:
        return None
    is_thin = min(rows, columns, terms) <= _THIN and columns * terms <= _LARGEST_CACHED
    if rows * columns * terms > _SMALL and not is_thin:
        return None
    target = b.new((batches, rows, columns, 1), left.dtype)
    code = f"product(row, bases, {is_dot:d}, {1 if rows == 1 else 4}, {width})"
    if is_dot and columns == 1 and rows >= 4 and terms <= _NARROW and lanes >= 4:
        code = f"narrow_product(row, bases, {(terms - 1) // lanes})"
    b.steps.append(Statement("routine", code, left.dtype, (left, right), target.expand(left.shape)))
    return target


@rule("mm", "bmm", "mv", "dot")
def _product(b: Builder, out: View, left: View, right: View) -> View:
    left = left.insert(0, (1,) * (3 - len(left.shape)))
    right = right.insert(1) if len(right.shape) == 1 else right
    right = right.insert(0, (1,) * (3 - len(right.shape)))
    shape = _, rows, columns, terms = *left.shape[:2], right.shape[2], left.shape[2]
    left, right = left.insert(2).expand(shape), right.permute([0, 2, 1]).insert(1).expand(shape)
    if terms <= 4 and out.size >= SMALLEST_FUSED:  # Written out, it fuses and is never stored.
        code = "{0} * {1}"
        for term in range(1, terms):
            code = f"mad({{{2 * term}}}, {{{2 * term + 1}}}, {code})"
        factors = [side.narrow(3, term, 1) for term in range(terms) for side in (left, right)]
        return b.map(code, out.dtype, *factors)
    if out.dtype in FLOATS and left.size > _TINY:
        # With a wide matrix and a vector, a plain loop is as fast, and fuses with what feeds it.
        matrix = left if columns == 1 else right
        is_wide = any(n >= 256 and step == 1 for n, step in zip(shape, matrix.stride))
        if min(rows, columns) == 1 and (is_wide or rows == columns):
            return b.reduce("sum", [3], matrix, right if matrix is left else left)
        if result := _tiled(b, left, right):
            return result
        swap = [0, 2, 1, 3]
        if result := _tiled(b, right.permute(swap), left.permute(swap)):
            return result.permute(swap)
    if left.size > _LARGEST_IN_LOOPS:
        raise Unsupported
    return b.reduce("sum", [3], left, right)


@rule("addmm", "addmv")
def _product_plus(b: Builder, out: View, x: View, left: View, right: View, *factors: float) -> View:
    if factors != (1, 1):
        raise Unsupported
    return b.map("{0} + {1}", out.dtype, _product(b, out, left, right).fit(out.shape), x)


def _triangular(b: Builder, code: str, views: list[View]) -> None:
    """A call of matrices.h, which writes to the last of these stacks of matrices."""
    *batch, rows, columns = views[0].shape
    views = [view.expand((*batch, *view.shape[-2:])) for view in views]
    loops = merged(tuple(batch), [view.stride[:-2] for view in views])
    loops = [loop for loop in loops if loop[0] > 1]
    if len(loops) > 2 or (rows > _LARGEST_TRIANGLE and views[0].size * rows > _TRIANGLE_WORK):
        raise Unsupported
    lengths, steps = zip(*[(1, (0,) * len(views))] * (2 - len(loops)), *loops)
    *operands, target = (
        view.laid_out((*lengths, rows, columns), (*own, *view.stride[-2:]))
        for view, own in zip(views, zip(*steps))
    )
    code = code.format("float" if target.dtype is torch.float32 else "double")
    b.steps.append(Statement("routine", code, target.dtype, tuple(operands), target))


def _transposed(x: View) -> View:
    return x.permute([*range(len(x.shape) - 2), -1, -2])


def _reversed(x: View, dim: int) -> View:
    return x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)


@rule("linalg_solve_triangular")
def _solve(b: Builder, out: View, a: View, y: View, upper: bool, left: bool, unit: bool) -> View:
    """Every case is a lower matrix on the left, transposed or read backwards."""
    result = x = b.new(out.shape, out.dtype)
    a, y = b.cast(a, out.dtype), b.cast(y, out.dtype).expand(out.shape)
    if not left:
        a, y, x, upper = _transposed(a), _transposed(y), _transposed(x), not upper
    if upper:
        a, y, x = _reversed(_reversed(a, -1), -2), _reversed(y, -2), _reversed(x, -2)
    _triangular(b, f"solve_{{}}(row, bases, {unit:d})", [y, a, x])
    return result


@rule("linalg_cholesky_ex")
def _cholesky(b: Builder, out: View, a: View, upper: bool, raises: bool) -> tuple[View, View]:
    """The second result is the number of the first bad pivot, or 0."""
    if upper or raises:
        raise Unsupported
    lower, rows = b.new(out.shape, out.dtype), out.shape[-1]
    _triangular(b, "cholesky_{}(row, bases)", [a, lower])
    pivots = lower.laid_out(out.shape[:-1], (*lower.stride[:-2], rows + 1))
    is_good = b.test("{0} > 0", out.dtype, pivots)
    bad = b.where(is_good, rows, positions(b, pivots.shape, -1), torch.int64)
    first = b.reduce("min", [len(pivots.shape) - 1], bad)
    return lower, b.map("sel({0} == {1}, 0, {0} + 1)", torch.int64, first, rows)
