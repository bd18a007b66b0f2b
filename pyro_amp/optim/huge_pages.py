"""Huge pages for long tables, where each scattered row would need its own page looked up."""

import ctypes
import sys
from collections.abc import Iterable
from functools import lru_cache

from torch import Tensor

_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21


@lru_cache(maxsize=1024)  # A scheduler makes us come by in every step.
def _collapse(address: int, size: int) -> None:
    start = address + -address % _HUGE_PAGE
    if (length := (address + size - start) // _HUGE_PAGE * _HUGE_PAGE) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_COLLAPSE)


def use_huge_pages(values: Iterable[object]) -> None:
    """A hint, which keeps every address and value. Linux before 6.1 declines it."""
    for value in values if sys.platform == "linux" else ():
        if isinstance(value, Tensor) and value.is_cpu and value.is_contiguous():
            _collapse(value.data_ptr(), value.nbytes)
