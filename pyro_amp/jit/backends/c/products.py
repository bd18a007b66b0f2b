"""Rules for matrix products. Large ones are left to torch, whose BLAS packs them for the cache."""

import torch

from pyro_amp.jit.backends.c.operators import rule
from pyro_amp.jit.backends.c.schedule import SMALLEST_FUSED
from pyro_amp.jit.backends.c.statements import Builder, Statement, Unsupported
from pyro_amp.jit.backends.c.views import View

# In multiplications: up to the first a plain loop will do, and up to the second, tiles.
_TINY, _SMALL = 2**9, 2**20
_LARGEST_IN_LOOPS = 2**15
_THIN = 32
_LARGEST_CACHED = 2**17  # Elements.


def _tiled(b: Builder, left: View, right: View) -> View | None:
    """A call of product.h, for factors of the shape (batches, rows, columns, terms)."""
    batches, rows, columns, terms = left.shape
    is_dot = left.stride[3] == right.stride[3] == 1 and terms >= b.lanes
    if right.stride[2] == 1 and columns >= b.lanes:
        is_dot, width = False, min(3, -(-columns // b.lanes))
    elif is_dot and rows >= columns:
        width = min(3, columns)
    else:
        return None
    is_thin = min(rows, columns, terms) <= _THIN and columns * terms <= _LARGEST_CACHED
    if rows * columns * terms > _SMALL and not is_thin:
        return None
    target = b.new((batches, rows, columns, 1), torch.float32)
    code = f"{is_dot:d}, {1 if rows == 1 else 4}, {width}"
    b.steps.append(Statement("product", code, left.dtype, (left, right), target.expand(left.shape)))
    return target


@rule("mm", "bmm", "mv", "dot")
def _product(b: Builder, out: View, left: View, right: View) -> View:
    left = left.insert(0, (1,) * (3 - len(left.shape)))
    right = right.insert(1) if len(right.shape) == 1 else right
    right = right.insert(0, (1,) * (3 - len(right.shape)))
    shape = _, rows, columns, terms = *left.shape[:2], right.shape[2], left.shape[2]
    left, right = left.insert(2).expand(shape), right.permute([0, 2, 1]).insert(1).expand(shape)
    if terms <= 4 and out.size >= SMALLEST_FUSED:  # Written out, it fuses and is never stored.
        code = " + ".join(f"{{{2 * term}}} * {{{2 * term + 1}}}" for term in range(terms))
        factors = [side.narrow(3, term, 1) for term in range(terms) for side in (left, right)]
        return b.map(code, out.dtype, *factors)
    if out.dtype is torch.float32 and left.size > _TINY:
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
