"""References between Python objects, in a form that can be read, written and guarded."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cache
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pyro_amp._internal._upstream import BUFFERS, MODULES, PARAMETERS
from pyro_amp._internal.warnings import is_library

PLAIN = (type(None), int, float, complex, str, bytes, range, np.generic, torch.dtype, torch.device)
ITEM, FIELD, ATTRIBUTE = "{0}[{1}]", "{0}.__dict__[{1}]", "getattr({0}, {1})"
CALL = "getattr({0}, {1})()"
MISSING = object()


def same_value(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return type(first) is type(second) and isinstance(first, PLAIN) and repr(first) == repr(second)


@cache
def _reader(form: str) -> Any:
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
        return type(self.holder) is tuple or self.key in ("__self__", "__func__", "__closure__")

    def read(self) -> Any:
        with suppress(LookupError, AttributeError, ValueError):
            return _reader(self.form)(self.holder, self.key)
        return MISSING

    def write(self, value: Any) -> None:
        if self.form == ITEM:
            self.holder[self.key] = value
        elif self.form == FIELD and not isinstance(self.holder, type):
            vars(self.holder)[self.key] = value
        else:
            setattr(self.holder, self.key, value)


def is_library_class(kind: type) -> bool:
    return is_library(getattr(kind, "__module__", None))


def attribute_links(holder: Any, name: str, is_opaque: bool) -> Iterator[Link]:
    """Where `holder.name` is stored, found without running code of the user's.

    Of an opaque object, whose fields are not followed, properties count as stored too.
    """
    if name in (fields := getattr(holder, "__dict__", {})):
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
        is_stored |= is_opaque and isinstance(member, property) and is_library_class(kind)
        if is_stored and not isinstance(holder, type):
            yield Link(holder, ATTRIBUTE, name)
        elif not is_library_class(kind):
            yield Link(kind, FIELD, name)
        if not isinstance(member, FunctionType):  # Only a method may call on to its parents'.
            return
