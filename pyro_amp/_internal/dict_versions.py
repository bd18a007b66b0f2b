"""Telling whether any of many dicts has changed, in about a microsecond."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count

import numpy as np

from pyro_amp._internal._upstream import dict_version

Versions = Callable[[], np.ndarray]
# Up to Python 3.13, a dict's fourth word is a number that changes whenever the dict does (PEP 509).
# Its sixth points to its values, if they lie apart from its keys.
_WORD, _VERSION_OFFSET, _VALUES_OFFSET = 8, 24, 40
_HAS_THIS_LAYOUT = sys.maxsize > 2**32 and "t" not in getattr(sys, "abiflags", "")


def versions_of(dicts: Sequence[dict]) -> Versions:
    """A function whose result changes whenever one of `dicts` does, and seldom otherwise."""
    dicts = list(dicts)
    for each in dicts:
        _take_values_out_of_its_object(each)
    return (_working_reader() if dicts else _through_torch)(dicts)


def _take_values_out_of_its_object(fields: dict) -> None:
    """From Python 3.13 an object holds its attributes itself, and sets them past its dict."""
    may_be_inline = sys.version_info >= (3, 13) and _HAS_THIS_LAYOUT
    if may_be_inline and ctypes.c_void_p.from_address(id(fields) + _VALUES_OFFSET).value:
        fields[None] = None  # A key that is no string makes it a plain dict for good.
        del fields[None]


def _from_memory(dicts: Sequence[dict]) -> Versions:
    addresses = np.array([id(each) + _VERSION_OFFSET for each in dicts], dtype=np.int64)
    first = int(addresses.min())
    positions = (addresses - first) // _WORD
    words = (ctypes.c_uint64 * (int(positions.max()) + 1)).from_address(first)
    read = partial(np.ctypeslib.as_array(words).take, positions)
    # They must outlive the view of them. The array would hide them from the garbage collector.
    read.dicts = dicts  # type: ignore[attr-defined]
    return read


def _through_torch(dicts: Sequence[dict]) -> Versions:
    return lambda: np.array(list(map(dict_version, dicts)), dtype=np.uint64)


def _always_changed(dicts: Sequence[dict]) -> Versions:
    calls = count()
    return lambda: np.full(len(dicts), next(calls), dtype=np.uint64)


def _notices_assignments(reader: Callable[[Sequence[dict]], Versions]) -> bool:
    class Holder:
        value = 0

    holder = Holder()
    holder.value = 0
    _take_values_out_of_its_object(vars(holder))
    versions, seen = reader([vars(holder)]), set()
    for holder.value in range(1, 101):  # Enough for the interpreter to specialise it.
        seen.add(versions().tobytes())
    return len(seen) == 100


@cache
def _working_reader() -> Callable[[Sequence[dict]], Versions]:
    """The fastest way that is seen to work on this Python."""
    has_versions = sys.version_info < (3, 14) and _HAS_THIS_LAYOUT
    readers = [_from_memory, _through_torch] if has_versions else [_through_torch]
    return next(filter(_notices_assignments, readers), _always_changed)
