"""The Python state that a model can reach: closures, globals, attributes and containers."""

import dis
import functools
import logging
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import ELBO, SVI
from pyro.nn import PyroModule
from pyro.optim import PyroOptim
from pyro.poutine import Trace
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_amp._internal._upstream import BOOKKEEPING
from pyro_amp._internal.warnings import is_library

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range)
_OPAQUE = (Tensor, Trace, SVI, PyroOptim, torch.optim.Optimizer, DataLoader, logging.Logger)
_OUR_OWN = frozenset({"_ordinary", "_compiled"})


class Link(NamedTuple):
    """One reference from `holder`. `form` is the Python expression that reads it."""

    holder: Any
    form: str
    key: Any
    value: Any

    @property
    def is_fixed(self) -> bool:
        """Whether Python forbids changing it."""
        return isinstance(self.holder, tuple | MethodType) or self.key == "__closure__"

    def read(self) -> Any:
        if self.form == ITEM:
            return self.holder[self.key]
        if self.form == FIELD:
            return vars(self.holder)[self.key]
        return getattr(self.holder, self.key)

    def write(self, value: Any) -> None:
        if self.form == ITEM:
            self.holder[self.key] = value
        elif self.form == FIELD and not isinstance(self.holder, type):
            vars(self.holder)[self.key] = value
        else:
            setattr(self.holder, self.key, value)


ITEM, FIELD, ATTRIBUTE = "{0}[{1}]", "{0}.__dict__[{1}]", "getattr({0}, {1})"


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.extend(global_names(constant))
    return tuple(dict.fromkeys(names))


def global_links(code: CodeType, namespace: dict[str, Any]) -> Iterator[Link]:
    for name in global_names(code):
        if name in namespace:
            yield Link(namespace, ITEM, name, namespace[name])


def is_opaque(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return is_library(value.__name__)
    if isinstance(value, type):
        return is_library(value.__module__)
    return isinstance(value, SCALARS + _OPAQUE) or value is pyro.get_param_store()


def links(holder: Any, names: Container[str] | None) -> Iterator[Link]:
    """What `holder` refers to. Of an object's attributes, only those in `names`, if given."""
    if is_opaque(holder):
        return
    if isinstance(holder, dict):
        yield from (Link(holder, ITEM, key, value) for key, value in list(holder.items()))
    elif isinstance(holder, list | tuple | deque):
        yield from (Link(holder, ITEM, index, value) for index, value in enumerate(holder))
    elif isinstance(holder, CellType):
        with suppress(ValueError):  # Not assigned yet.
            yield Link(holder, ATTRIBUTE, "cell_contents", holder.cell_contents)
    elif isinstance(holder, FunctionType):
        yield from _attributes(holder, "__closure__", "__defaults__", "__kwdefaults__")
    elif isinstance(holder, MethodType):
        yield from _attributes(holder, "__self__", "__func__")
    elif isinstance(holder, functools.partial):
        yield from _attributes(holder, "func", "args", "keywords")
    ignored = BOOKKEEPING if isinstance(holder, PyroModule) else ()
    ignored = _OUR_OWN if isinstance(holder, ELBO) else ignored
    for key, value in list(getattr(holder, "__dict__", {}).items()):
        if not isinstance(key, str) or key.startswith("__") or key in ignored:
            continue
        if isinstance(value, MemberDescriptorType) or (names is not None and key not in names):
            continue
        yield Link(holder, FIELD, key, value)
    for kind in type(holder).__mro__:
        if not is_library(kind.__module__):
            slots = [k for k, v in vars(kind).items() if isinstance(v, MemberDescriptorType)]
            yield from _attributes(holder, *(k for k in slots if names is None or k in names))


def _attributes(holder: Any, *keys: str) -> Iterator[Link]:
    for key in keys:
        if (value := getattr(holder, key, None)) is not None:
            yield Link(holder, ATTRIBUTE, key, value)


def user_classes(value: Any) -> list[type]:
    kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
    return [kind for kind in kinds if not is_library(kind.__module__)]
