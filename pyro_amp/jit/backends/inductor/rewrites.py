"""Operations that Inductor runs faster when they are put differently."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyro_amp.jit.backends.builder import FxBuilder
from pyro_amp.jit.backends.inductor import special
from pyro_amp.jit.graph import Operation, Value

aten = torch.ops.aten
# Below this size, a polynomial saves less in running than it costs in compiling.
_WORTH_EXPANDING = 4096
_DIGAMMA = aten.digamma.default
_SPECIAL = {
    aten.lgamma.default: (special.lgamma_positive, special.lgamma),
    _DIGAMMA: (special.digamma_positive, special.digamma),
}
_COSTLY = {*_SPECIAL, aten.log.default, aten.exp.default, aten.log1p.default}


def _costly(builder: FxBuilder, op: Operation, may_be_negative: bool) -> Tensor | None:
    """Compute a costly function before its argument is broadcast, as distributions do first."""
    (value,) = op.args
    is_contiguous = torch.empty_strided(
        value.shape, op.result.stride, device="meta"
    ).is_contiguous()
    if 0 in value.stride and not is_contiguous:  # Later views rely on the result's strides.
        return None
    x, shape = builder.proxy(value), list(value.shape)
    for dim, stride in enumerate(value.stride):
        if stride == 0 and shape[dim] > 1:
            x, shape[dim] = x.narrow(dim, 0, 1), 1
    function: Callable = op.func
    # A CPU's own do not vectorise. Triton has an lgamma, but would leave digamma unfused.
    gains = value.dtype is torch.float32 and (value.device.type == "cpu" or op.func is _DIGAMMA)
    if op.func in _SPECIAL and gains and math.prod(shape) >= _WORTH_EXPANDING:
        # Should an argument turn negative later, the NaN has the step captured afresh.
        function = _SPECIAL[op.func][may_be_negative]
    result = function(x)
    if tuple(shape) != value.shape:
        # Given `expand`, Inductor would move the work back into the large loop.
        strides = torch.empty(shape, device="meta").expand(value.shape).stride()
        result = result.contiguous().as_strided(value.shape, strides)
        result = result.clone(memory_format=torch.contiguous_format)
    return result


def _is_large_matrix(value: object) -> bool:
    if not isinstance(value, Value) or len(value.shape) != 2 or min(value.shape) < 64:
        return False
    is_large = math.prod(value.shape) >= 2**16
    return is_large and value.device.type == "cpu" and value.dtype is torch.float32


def _sum_of_a_matrix(builder: FxBuilder, op: Operation) -> Tensor | None:
    """Sum by rows or as a product, since Inductor would walk columns against the cache."""
    x = builder.proxy(op.args[0])
    if op.func is aten.sum.default:
        return x.sum(-1).sum()
    # `get_float32_matmul_precision` raises once any of these newer settings has been used.
    is_exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    if list(op.args[1] or ()) in ([0], [-2]) and is_exact:
        return x.new_ones((1, op.args[0].shape[0])).mm(x).view(op.result.shape)
    return None


def _thin_product(builder: FxBuilder, op: Operation) -> Tensor | None:
    """Write out a product such as `one_hot(batch) @ effects`, so that it fuses."""
    inner = op.args[0].shape[1]
    if not 0 < inner <= 4:
        return None
    left, right = map(builder.proxy, op.args)
    terms = [left.narrow(1, k, 1) * right.narrow(0, k, 1) for k in range(inner)]
    return sum(terms[1:], terms[0]).contiguous()


def rewritten(builder: FxBuilder, op: Operation, seen_negative: set[Value]) -> Any:
    """A proxy for the result, or None to keep the operation as it is."""
    if op.func in _COSTLY:
        return _costly(builder, op, op.args[0] in seen_negative)
    if op.func is aten.remainder.Scalar and op.args[1] == 1 and op.result.dtype.is_floating_point:
        x = builder.proxy(op.args[0])  # How count data is checked; fmod is slow.
        return x - x.floor()
    if op.func in (aten.sum.default, aten.sum.dim_IntList) and not op.kwargs:
        return _sum_of_a_matrix(builder, op) if _is_large_matrix(op.args[0]) else None
    if op.func is aten.mm.default and _is_large_matrix(op.result):
        return _thin_product(builder, op)
    return None
