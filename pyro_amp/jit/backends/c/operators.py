"""Operators that are more than one expression, put in terms of statements.

A rule takes the builder, the layout of the first result, and every argument of the operator. What
it returns is cast and fitted to the result, so it may ignore `keepdim` and `dtype`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from pyro_amp.jit.backends.c.pointwise import common_type
from pyro_amp.jit.backends.c.statements import Builder, Operand, Unsupported
from pyro_amp.jit.backends.c.views import View

RULES: dict[str, Callable] = {}
_MOST_RUNNING_TERMS = 2**14  # Each running sum is added up anew.
Dims = Sequence[int] | int | None
# Arguments about the result's form, which a rule reads from `out` instead.
Option = bool | torch.dtype | torch.layout | torch.device | None


def rule(*names: str) -> Callable[[Callable], Callable]:
    """For these overloads, and those that do the same in place."""

    def register(function: Callable) -> Callable:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def dimensions(x: View, dims: Dims = None) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return [dim % len(x.shape) for dim in dims] if x.shape else []


def positions(b: Builder, shape: Sequence[int], dim: int) -> View:
    """Each element's index along `dim`."""
    return b.constant(range(shape[dim]), torch.int64).insert(1, (1,) * len(shape[dim:][1:]))


rule("zeros", "zeros_like", "new_zeros", "zero")(lambda b, out, *_: 0)
rule("ones", "ones_like", "new_ones")(lambda b, out, *_: 1)
rule("scalar_tensor", "clone", "_to_copy")(lambda b, out, source, *_: source)
rule("full", "full_like", "fill.Scalar", "fill.Tensor", "copy")(lambda b, out, _, x, *rest: x)
rule("new_full")(lambda b, out, like, size, number, *_: number)
rule("where.self")(lambda b, out, condition, yes, no: b.where(condition, yes, no, out.dtype))
rule("masked_fill.Scalar", "masked_fill.Tensor")(
    lambda b, out, x, mask, value: b.where(mask, value, x, out.dtype)
)
rule("bitwise_not")(
    lambda b, out, x: b.map("{0} == 0" if x.dtype is torch.bool else "~{0}", x.dtype, x)
)


@rule("clamp", "clamp.Tensor")
def _clamp(b: Builder, out: View, x: View, low: Operand | None, high: Operand | None) -> View:
    code = "{0}" if low is None else "max({0}, {1})"
    limits = [limit for limit in (low, high) if limit is not None]
    code = code if high is None else f"min({code}, {{{len(limits)}}})"
    return b.map(code, common_type([x, *limits]), x, *limits)


def _times_log(code: str) -> Callable:
    def lower(b: Builder, out: View, x: Operand, y: Operand) -> View:
        log = b.map(code, out.dtype, y)  # Apart, so that it comes before broadcasting.
        return b.map("sel(({0} == 0) & ({1} == {1}), 0, {0} * {2})", out.dtype, x, y, log)

    return lower


rule("xlogy.Tensor")(_times_log("log({0})"))
rule("special_xlog1py")(_times_log("log1p({0})"))


@rule("log_sigmoid_forward")
def _log_sigmoid(b: Builder, out: View, x: View) -> tuple[View, View]:
    """The second result is what torch's backward expects."""
    small = b.map("exp(-abs({0}))", x.dtype, x)
    return b.map("min({0}, 0) - log1p({1})", x.dtype, x, small), small


rule("log_sigmoid_backward")(
    lambda b, out, *given: b.map("{0} * sel({1} < 0, 1, {2}) / (1 + {2})", out.dtype, *given)
)


@rule("binary_cross_entropy_with_logits")
def _cross_entropy(
    b: Builder, out: View, x: View, target: View, *options: View | int | None
) -> View:
    if options != (None, None, 0) or x.dtype is not target.dtype:
        raise Unsupported
    return b.map("(1 - {1}) * {0} - {2}", x.dtype, x, target, _log_sigmoid(b, out, x)[0])


def _reduction(action: str) -> Callable:
    def reduce(b: Builder, out: View, x: View, dims: Dims | torch.dtype = None, *_: Option) -> View:
        if dims == [] and out.dtype is torch.bool:
            raise Unsupported
        dims = None if isinstance(dims, torch.dtype) else dims
        return b.reduce(action, dimensions(x, dims), b.cast(x, out.dtype))

    return reduce


_sum = rule("sum", "sum.dim_IntList")(_reduction("sum"))
rule("max", "amax", "any", "any.dim", "any.dims")(_reduction("max"))
rule("min", "amin", "all", "all.dim", "all.dims")(_reduction("min"))


@rule("count_nonzero", "count_nonzero.dim_IntList")
def _count_nonzero(b: Builder, out: View, x: View, dims: Dims) -> View:
    return _sum(b, out, b.cast(x, torch.bool), dims)


@rule("mean", "mean.dim")
def _mean(b: Builder, out: View, x: View, *options: Dims | Option) -> View:
    return b.map("{0} / {1}", out.dtype, _sum(b, out, x, *options), x.size // out.size)


def _with_index(
    action: str, b: Builder, out: View, x: View, dim: int, _: bool
) -> tuple[View, View]:
    if not x.shape:
        raise Unsupported
    top = b.reduce(action, dimensions(x, dim), x)
    is_top = b.test("({0} == {1}) | ({0} != {0})", x.dtype, x, top)
    index = b.where(is_top, positions(b, x.shape, dim), x.shape[dim], torch.int64)
    return top, b.reduce("min", dimensions(x, dim), index)


rule("max.dim")(partial(_with_index, "max"))
rule("min.dim")(partial(_with_index, "min"))


@rule("linalg_vector_norm")
def _norm(b: Builder, out: View, x: View, order: float, dims: Dims, *_: Option) -> View:
    x = b.cast(x, out.dtype)
    if order == 2:
        return b.map("sqrt({0})", x.dtype, b.reduce("sum", dimensions(x, dims), x, x))
    if order not in (1, math.inf):
        raise Unsupported
    action = "sum" if order == 1 else "max"
    return b.reduce(action, dimensions(x, dims), b.map("abs({0})", x.dtype, x))


@rule("cumsum")
def _running_sum(b: Builder, out: View, x: View, dim: int, _: Option) -> View:
    if not x.shape or x.size * x.shape[dim] > _MOST_RUNNING_TERMS:
        raise Unsupported
    (dim,) = dimensions(x, dim)
    terms = x.insert(dim, (x.shape[dim],))
    sides = [positions(b, terms.shape, side) for side in (dim, dim + 1)]
    counts = b.test("{0} >= {1}", torch.int64, *sides)
    return b.reduce("sum", [dim + 1], b.where(counts, terms, 0, out.dtype))


def _exponentials(b: Builder, x: View, shift: View, dims: Dims) -> tuple[View, View]:
    """exp(x - shift), and its sum."""
    terms = b.map("exp({0} - {1})", x.dtype, x, shift)
    return terms, b.reduce("sum", dimensions(x, dims), terms)


@rule("logsumexp")
def _logsumexp(b: Builder, out: View, x: View, dims: Dims, _: bool) -> View:
    x = b.cast(x, out.dtype)
    top = b.map("sel({0} - {0} == 0, {0}, 0)", x.dtype, b.reduce("max", dimensions(x, dims), x))
    return b.map("log({0}) + {1}", x.dtype, _exponentials(b, x, top, dims)[1], top)


@rule("_softmax")
def _softmax(b: Builder, out: View, x: View, dim: int, _: bool) -> View:
    top = b.reduce("max", dimensions(x, dim), x)
    return b.map("{0} / {1}", x.dtype, *_exponentials(b, x, top, dim))


@rule("_log_softmax")
def _log_softmax(b: Builder, out: View, x: View, dim: int, _: bool) -> View:
    top = b.reduce("max", dimensions(x, dim), x)
    log_total = b.map("log({0})", x.dtype, _exponentials(b, x, top, dim)[1])
    return b.map("{0} - {1} - {2}", x.dtype, x, top, log_total)


@rule("_softmax_backward_data")
def _softmax_backward(b: Builder, out: View, grad: View, y: View, dim: int, _: Option) -> View:
    total = b.reduce("sum", dimensions(y, dim), grad, y)
    return b.map("({0} - {1}) * {2}", y.dtype, grad, total, y)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(b: Builder, out: View, grad: View, y: View, dim: int, _: Option) -> View:
    total = b.reduce("sum", dimensions(y, dim), grad)
    return b.map("{0} - exp({1}) * {2}", y.dtype, grad, y, total)
