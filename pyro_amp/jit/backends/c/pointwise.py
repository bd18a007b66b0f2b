"""Elementwise operators as C expressions, whose fields are named as in the operator's schema."""

import re
from collections.abc import Collection
from functools import cache, reduce

import torch

from pyro_amp.jit.backends.c.expressions import FLOATS, ONLY_SCALAR, WITH_VECTOR_FORM, functions_in
from pyro_amp.jit.backends.c.statements import Builder, Operand, Unsupported
from pyro_amp.jit.backends.c.views import View

_FOR_INTEGERS = {"sel", "max", "min", "abs", "mad"}
_PLAIN = (WITH_VECTOR_FORM | ONLY_SCALAR) - {"pow", "mod"}
_PLAIN |= {"abs", "sqrt", "floor", "ceil", "round", "trunc"}
FORMULAS = {
    **{name: name + "({self})" for name in sorted(_PLAIN)},
    # `mad` multiplies and adds with one rounding. It stands just where torch's kernels do that.
    "add": "mad({alpha}, {other}, {self})",
    "sub": "mad(-{alpha}, {other}, {self})",
    "rsub": "mad(-{alpha}, {self}, {other})",
    "mul": "{other} * {self}",
    "div": "{self} / {other}",
    "neg": "-{self}",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / sqrt({self})",
    "pow": "pow({self}, {exponent})",
    "remainder": "mod({self}, {other})",
    "sign": "sel({self} > 0, 1, sel({self} < 0, -1, 0))",
    "sgn": "sel({self} > 0, 1, sel({self} < 0, -1, 0))",
    "maximum": "max({self}, {other})",
    "minimum": "min({self}, {other})",
    "clamp_min": "max({self}, {min})",
    "clamp_max": "min({self}, {max})",
    "addcmul": "mad({value} * {tensor1}, {tensor2}, {self})",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "sel(abs({weight}) < num(0.5), mad({weight}, {end} - {self}, {self}),"
    " mad({weight} - 1, {end} - {self}, {end}))",
    "logaddexp": "max({self}, {other})"
    " + log1p(exp(sel({self} == {other}, 0, -abs({self} - {other}))))",
    "sigmoid": "1 / (1 + exp(-{self}))",
    "sigmoid_backward": "(1 - {output}) * {grad_output} * {output}",
    "tanh_backward": "mad(-{output}, {output}, 1) * {grad_output}",
    "relu": "max({self}, 0)",
    "threshold_backward": "sel({self} <= {threshold}, 0, {grad_output})",
    "leaky_relu": "sel({self} > 0, {self}, {negative_slope} * {self})",
    "silu": "{self} / (1 + exp(-{self}))",
    "softplus": "sel({beta} * {self} > {threshold}, {self}, log1p(exp({beta} * {self})) / {beta})",
    "softplus_backward": "sel({beta} * {self} > {threshold}, {grad_output},"
    " exp({beta} * {self}) * {grad_output} / (exp({beta} * {self}) + 1))",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
}
TESTS = {
    "eq": "{self} == {other}",
    "ne": "{self} != {other}",
    "lt": "{self} < {other}",
    "le": "{self} <= {other}",
    "gt": "{self} > {other}",
    "ge": "{self} >= {other}",
    "isnan": "{self} != {self}",
    "isinf": "({self} - {self} != 0) & ({self} == {self})",
    "logical_not": "{self} == 0",
    "logical_and": "({self} != 0) & ({other} != 0)",
    "logical_or": "({self} != 0) | ({other} != 0)",
}
_WITHOUT_ALPHA = {"add": "{self} + {other}", "sub": "{self} - {other}", "rsub": "{other} - {self}"}
_POWERS: dict[float, str] = {
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: "sqrt({self})",
    -0.5: "1 / sqrt({self})",
    -1: "1 / {self}",
    -2: "1 / ({self} * {self})",
    -3: "1 / {self} / {self} / {self}",
}


@cache
def _fields(formula: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(re.findall(r"\{(\w+)\}", formula)))


@cache
def _numbered(formula: str, ones: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Without the factors that are 1, and with its fields numbered; and their names."""
    for name in ones:
        shorter = formula.replace(f"{{{name}}} * ", "").replace(f" / {{{name}}}", "")
        formula = shorter if _fields(shorter) else formula
    names = _fields(formula)
    return formula.format(**{name: f"{{{i}}}" for i, name in enumerate(names)}), names


def common_type(operands: Collection[Operand]) -> torch.dtype:
    """torch's rule: tensors outrank 0-dim ones, and those numbers, unless of a lower kind."""
    dtypes = {item.dtype for item in operands if isinstance(item, View)}
    if len(dtypes) == 1 and dtypes.issubset(FLOATS):  # The usual case, in a tenth of the time.
        return dtypes.pop()
    ranked = []
    for item in operands:
        if isinstance(item, View):
            dtype, rank = item.dtype, 2 if item.shape else 1
        else:
            kinds = {bool: torch.bool, int: torch.int64}
            dtype, rank = kinds.get(type(item), torch.get_default_dtype()), 0
        ranked.append(((dtype.is_floating_point, dtype is not torch.bool, rank), dtype))
    best = max(rank for rank, _ in ranked)
    return reduce(torch.promote_types, [dtype for rank, dtype in ranked if rank == best])


def lower(b: Builder, name: str, arguments: dict[str, Operand], result_type: torch.dtype) -> View:
    """The statement for an elementwise operator. Raises `Unsupported` if it has no formula."""
    formula = FORMULAS.get(name) or TESTS.get(name)
    # An overload with other arguments, such as a rounding mode, means something else.
    if formula is None or arguments.keys() != set(_fields(formula)):
        raise Unsupported
    dtype = common_type(arguments.values())
    if name not in TESTS and not dtype.is_floating_point:
        dtype = result_type
    if name == "pow" and not isinstance(exponent := arguments["exponent"], View):
        formula = _POWERS.get(exponent, formula)
    elif name in _WITHOUT_ALPHA and b.number(arguments["alpha"]) == 1:
        formula = _WITHOUT_ALPHA[name]
    elif name == "remainder" and b.number(arguments["other"]) == 1:  # How counts are validated.
        formula = "{self} - floor({self})" if dtype.is_floating_point else "{self} & 0"
    ones = tuple([key for key, item in arguments.items() if b.number(item) == 1])
    code, names = _numbered(formula, ones)
    if not dtype.is_floating_point and ("/" in code or not functions_in(code) <= _FOR_INTEGERS):
        raise Unsupported  # So integer division, which can trap, is never printed.
    operands = [arguments[key] for key in names]
    if code == "{0}":
        return b.cast(operands[0], dtype)
    return (b.test if name in TESTS else b.map)(code, dtype, *operands)
