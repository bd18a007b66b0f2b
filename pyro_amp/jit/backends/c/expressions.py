"""What the functions of the headers allow an expression to do."""

import re
from functools import cache

import torch

FLOATS = (torch.float32, torch.float64)
WITH_VECTOR_FORM = {"exp", "expm1", "log", "log1p", "tanh", "lgamma", "digamma"}  # In special.h.
ONLY_SCALAR = {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "erf", "erfc"}
ONLY_SCALAR |= {"pow", "mod"}
_VECTORISED_BY_TORCH = (WITH_VECTOR_FORM | ONLY_SCALAR) - {"lgamma", "digamma"}
_MOST_CALLS_OF_LIBM = 1024


@cache
def functions_in(code: str) -> frozenset[str]:
    return frozenset(re.findall(r"(\w+)\(", code))


@cache
def has_vector_form(code: str, dtype: torch.dtype) -> bool:
    if dtype is torch.bool:  # A vector holds true as -1, which only these operators treat right.
        return re.fullmatch(r"(\{\d+\}|[0&|^ ()]|[=!]=)*", code) is not None
    return dtype in FLOATS and functions_in(code).isdisjoint(ONLY_SCALAR)


@cache
def is_same_in_vectors(code: str) -> bool:
    """Whether it has only operations that give the same bits in a vector as one by one."""
    return re.fullmatch(r"(\{\d+\}|sel|[-+*/<>=!&|^(), 01])*", code) is not None


def lanes_of(dtype: torch.dtype, float32_lanes: int) -> int:
    """How many elements of this dtype a vector holds."""
    return float32_lanes // 2 if dtype is torch.float64 else float32_lanes


def is_faster_in_torch(code: str, dtype: torch.dtype, size: int) -> bool:
    if size <= _MOST_CALLS_OF_LIBM or has_vector_form(code, dtype):
        return False
    return not functions_in(code).isdisjoint(_VECTORISED_BY_TORCH)
