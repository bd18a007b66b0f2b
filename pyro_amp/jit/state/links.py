"""References between Python objects, in a form that can be read, written and guarded."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cache
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pyro_amp._internal._upstream import BUFFERS, MODULES, PARAMETERS
from pyro_amp.jit.state.trust import is_trusted_class

PLAIN = (type(None), int, float, complex, str, bytes, range, np.generic, torch.dtype, torch.device)
# The forms of a link: Python expressions of its holder and its key.
ITEM, FIELD, ATTRIBUTE = "{0}[{1}]", "{0}.__dict__[{1}]", "getattr({0}, {1})"
CALL = "getattr({0}, {1})()"
MEMBER = "{1}.__get__({0})"  # What an object written in C holds for good, by its descriptor.
MISSING = object()


def same_value(first: object, second: object) -> bool:
    """Whether they are one object, or equal plain values of one type."""
    if first is second:
        return True
    return type(first) is type(second) and isinstance(first, PLAIN) and repr(first) == repr(second)


@cache
def _reader(form: str) -> Callable:
    return eval(f"lambda holder, key: {form.format('holder', 'key')}")


class Link(NamedTuple):
    """One reference from `holder`. `form` is the Python expression that reads it."""

    holder: Any
    form: str
    key: Any

    @property
    def address(self) -> Hashable:
        return id(self.holder), self.form, self.key

    @property
    def is_fixed(self) -> bool:
        """Whether Python forbids changing it."""
        return type(self.holder) is tuple or self.form == MEMBER

    def read(self) -> Any:
        """Its present value, or `MISSING`."""
        try:
            return _reader(self.form)(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):
            return MISSING

    def write(self, value: object) -> None:
        """Give it a value, or with `MISSING`, delete it."""
        if self.form == ITEM or (self.form == FIELD and not isinstance(self.holder, type)):
            table = self.holder if self.form == ITEM else vars(self.holder)
            if value is MISSING:
                table.pop(self.key, None)
            else:
                table[self.key] = value
        elif value is MISSING:
            with suppress(AttributeError):
                delattr(self.holder, self.key)
        else:
            setattr(self.holder, self.key, value)


def attribute_links(holder: object, name: str, is_opaque: bool) -> Iterator[Link]:
    """Where `holder.name` is stored, found without running code of the user's.

    Of an opaque object, whose fields are not followed, properties count as stored too.
    """
    if name in (fields := fields_of(holder)):
        yield Link(holder, FIELD, name)
    elif isinstance(holder, nn.Module):
        tables = [fields[key] for key in (PARAMETERS, BUFFERS, MODULES) if key in fields]
        yield from (Link(table, ITEM, name) for table in tables if name in table)
    if isinstance(holder, ModuleType):
        return
    for kind in holder.__mro__[1:] if isinstance(holder, type) else type(holder).__mro__:
        if (member := vars(kind).get(name, MISSING)) is MISSING:
            continue
        is_stored = isinstance(member, MemberDescriptorType) and not name.startswith("__")
        is_stored |= is_opaque and isinstance(member, property) and is_trusted_class(kind)
        if is_stored and not isinstance(holder, type):
            yield Link(holder, ATTRIBUTE, name)
        elif not is_trusted_class(kind):
            yield Link(kind, FIELD, name)
        if not isinstance(member, FunctionType):  # Only a method may call on to its parents'.
            return


def fields_of(holder: object) -> dict:
    """Its `__dict__`, without asking a `__getattr__` for one; or else an empty dict."""
    has_fields = type(holder).__dictoffset__ or isinstance(holder, threading.local)
    return vars(holder) if has_fields else {}
