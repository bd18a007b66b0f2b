"""Telling whether any of many dicts has changed, in about a microsecond."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from pyro_amp._internal._upstream import dict_version

# Up to Python 3.13, a dict's fourth word is a number that changes whenever the dict does (PEP 509).
_WORD, _VERSION_OFFSET = 8, 24


def _from_memory(dicts: Sequence[dict]) -> Callable[[], np.ndarray]:
    addresses = np.array([id(each) + _VERSION_OFFSET for each in dicts], dtype=np.int64)
    first = int(addresses.min())
    positions = (addresses - first) // _WORD
    words = (ctypes.c_uint64 * (int(positions.max()) + 1)).from_address(first)
    read = partial(np.ctypeslib.as_array(words).__getitem__, positions)
    # They must outlive the view of them. The array would hide them from the garbage collector.
    read.dicts = dicts  # type: ignore[attr-defined]
    return read


@cache
def _has_versions_in_memory() -> bool:
    if sys.version_info >= (3, 14) or sys.maxsize < 2**32:
        return False
    probe = {"key": 0}
    read = _from_memory([probe])
    before, probe["key"] = read(), 1
    return bool(before != read())


def versions_of(dicts: Sequence[dict]) -> Callable[[], np.ndarray]:
    """A function whose result stays the same for as long as none of `dicts` changes."""
    dicts = list(dicts)
    if dicts and _has_versions_in_memory():
        return _from_memory(dicts)
    return lambda: np.array(list(map(dict_version, dicts)), dtype=np.uint64)
