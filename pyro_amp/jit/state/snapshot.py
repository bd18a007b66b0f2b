"""The lasting Python state that one observed run may have read, as it was before that run."""

import functools
import gc
import io
import random
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextvars import ContextVar
from enum import IntEnum
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor

from pyro_amp._internal.warnings import is_library
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.state.links import (
    ATTRIBUTE,
    CALL,
    ITEM,
    MISSING,
    PLAIN,
    Link,
    attribute_links,
    is_library_class,
    same_value,
)
from pyro_amp.jit.state.observer import CONTAINERS, Observer

_MOST_LINKS, _FEW_ITEMS = 200_000, 32
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# These show what they hold to the garbage collector alone.
_WINDOWS: tuple[type, ...] = (
    type(functools.cache(len)),
    MappingProxyType,
    *map(type, ({}.keys(), {}.values(), {}.items())),
)
# What objects that are written in C refer to.
_HIDDEN: dict[Any, tuple[str, tuple[str, ...]]] = {
    MethodType: (ATTRIBUTE, ("__self__", "__func__")),
    BuiltinMethodType: (ATTRIBUTE, ("__self__",)),
    functools.partial: (ATTRIBUTE, ("func", "args", "keywords")),
    property: (ATTRIBUTE, ("fget",)),
    staticmethod | classmethod: (ATTRIBUTE, ("__func__",)),
    weakref.ref: (CALL, ("__call__",)),
    ContextVar: (CALL, ("get",)),
}


class Depth(IntEnum):
    """How much of an object may have been read."""

    NAMED = 0  # Just what the user's lines name.
    BY_LIBRARY = 1  # Any item, and any attribute whose name occurs in the code that ran.
    BY_USER = 2  # The same, and if it is an iterator or a random generator, it has advanced.


def referents(value: Any) -> set[int]:
    return set(map(id, gc.get_referents(value)))


class Snapshot:
    """Walks from `arguments`, `tables` and the namespaces in use, as deep as `observer` saw fit."""

    def __init__(
        self, observer: Observer, arguments: Iterable, tables: Iterable, ignored: Collection[str]
    ) -> None:
        self.links: dict[Hashable, tuple[Link, Any]] = {}  # By address, each with its value.
        self.sizes: dict[int, tuple[Any, int]] = {}  # Containers, and the `vars` of objects.
        self.copies: dict[int, tuple[Any, Any]] = {}  # Containers that are compared whole.
        self.orders: dict[int, tuple[dict, list]] = {}  # Dicts that the user may go through.
        self.caches: list[tuple[Any, list]] = []  # Cached functions and views, with what they hold.
        self.used_by_user: set[Hashable] = set()  # Addresses.
        self.reads_opaque = False
        self._observer, self._ignored = observer, ignored
        self._labels: dict[int, str] = {}
        self._library_names: set[str] = set()
        self._names_by_class: dict[str, set[str]] = defaultdict(set)
        for code in observer.library_code.values():
            names = [*code.co_names, *(c for c in code.co_consts if isinstance(c, str))]
            self._library_names.update(names)
            self._names_by_class[code.co_qualname.partition(".")[0]].update(names)
        self._library_names.update(code.co_name for code in observer.user_code.values())
        self._pending: deque = deque((root, Depth.NAMED, None) for root in observer.roots.values())
        self._pending += [(table, Depth.BY_LIBRARY, None) for table in tables]
        for value in arguments:
            is_followed = id(value) in observer.received and isinstance(value, CONTAINERS)
            self._pending.append((value, Depth.NAMED if is_followed else Depth.BY_LIBRARY, None))
        self._walk()
        self.touched = set(observer.seen)
        self.lines = observer.handed_on
        del self._observer, self._library_names, self._names_by_class

    def _walk(self) -> None:
        observer, depths = self._observer, {}  # type: ignore[var-annotated]
        while self._pending:
            value, depth, where = self._pending.popleft()
            if id(value) in observer.handed_on:
                depth, where = Depth.BY_USER, observer.handed_on[id(value)]
            if isinstance(value, (Tensor, *PLAIN)) or depths.get(id(value), -1) >= depth:
                continue
            depths[id(value)] = depth
            if depth is Depth.BY_USER:
                _refuse_streams(value, where)
            for link in observer.links.get(id(value), {}).values():
                self.used_by_user.add(link.address)
                self._note(link, Depth.NAMED, where)
            if isinstance(value, CONTAINERS):
                self._container(value, depth, where)
            elif isinstance(value, FunctionType):
                self._function(value, where)
            self._object(value, depth, where)
            if len(self.links) > _MOST_LINKS:
                raise Refusal(
                    "the model reads too much Python data to watch for changes",
                    "Keep large data in tensors, and pass it as arguments.",
                )

    def _note(self, link: Link, depth: Depth, where: str | None, label: str | None = None) -> None:
        value = self._observer.first_value(link)
        if value is MISSING:
            return
        self.links[link.address] = link, value
        self._labels.setdefault(id(value), label or self.label(link))
        if depth is Depth.BY_USER:
            self.used_by_user.add(link.address)
        # An object that the run replaced matters only if the run looked at it first.
        if id(value) in self._observer.seen or link.form == ATTRIBUTE or link.read() is value:
            self._pending.append((value, depth, where))

    def label(self, item: Any) -> str:
        """A name for a link or a container that the user will recognise."""
        if not isinstance(item, Link):
            return self._labels.get(id(item), "a variable")
        is_name = isinstance(item.key, str) and item.key != "cell_contents"
        return item.key if is_name else self.label(item.holder)

    def _container(self, container: Any, depth: Depth, where: str | None) -> None:
        if depth is Depth.NAMED:
            if id(container) in self._observer.measured and not isinstance(container, np.ndarray):
                self.sizes[id(container)] = container, len(container)
            return
        contents = self._observer.contents(container)
        if isinstance(contents, np.ndarray) and contents.dtype == object:
            self._pending += [(item, depth, where) for item in contents.flat]
        if isinstance(contents, dict) and len(contents) > 1 and depth is Depth.BY_USER:
            self.orders[id(container)] = container, list(contents)
        items = contents.values() if isinstance(contents, dict) else contents
        has_keys = isinstance(container, dict | list | tuple | deque)
        if not has_keys or (len(items) > _FEW_ITEMS and all(isinstance(v, PLAIN) for v in items)):
            self.copies[id(container)] = container, contents
            return
        self.sizes[id(container)] = container, len(contents)
        for key in contents if isinstance(contents, dict) else range(len(contents)):
            self._note(Link(container, ITEM, key), depth, where)

    def _function(self, function: FunctionType, where: str | None) -> None:
        code, depth = function.__code__, Depth.BY_LIBRARY
        if not is_library(function.__globals__.get("__name__")):
            self._note(Link(function, ATTRIBUTE, "__code__"), Depth.NAMED, where)  # On reloading.
            if id(code) not in self._observer.user_code:
                return
            depth = Depth.NAMED  # Its own lines say what it does with its variables.
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._labels[id(cell)] = name
            self._note(link := Link(cell, ATTRIBUTE, "cell_contents"), depth, where)
            if depth is Depth.NAMED:
                self.used_by_user.add(link.address)
        for key in ("__defaults__", "__kwdefaults__") if depth is Depth.NAMED else ():
            self._note(Link(function, ATTRIBUTE, key), Depth.BY_LIBRARY, where)

    def _object(self, value: Any, depth: Depth, where: str | None) -> None:
        observer, kind = self._observer, type(value)
        is_opaque = observer.is_opaque(value)
        is_code = isinstance(value, ModuleType | type | FunctionType)
        self.reads_opaque |= is_opaque and not is_code and id(value) in observer.seen
        for hiding, (form, keys) in _HIDDEN.items():
            for key in keys if isinstance(value, hiding) else ():
                if not isinstance(getattr(value, "__self__", None), ModuleType):
                    self._note(Link(value, form, key), depth, where)
        if isinstance(value, _WINDOWS) and depth:
            self.caches.append((value, held := gc.get_referents(value)))
            self._pending += [(item, depth, where) for item in held]
        if is_code and _is_library_code(value):
            return
        fields = getattr(value, "__dict__", None)
        if fields is not None and not isinstance(value, ModuleType):  # A new one may hide another.
            self.sizes[id(fields)] = fields, len(fields)
        classes = value.__mro__ if isinstance(value, type) else kind.__mro__
        user_classes = [kind for kind in classes if not is_library_class(kind)]
        if user_classes and not isinstance(value, type):
            self._note(Link(value, ATTRIBUTE, "__class__"), Depth.NAMED, where)
        if depth is Depth.NAMED:
            return
        names = {*(fields or ()), *(name for kind in user_classes for name in vars(kind))}
        names |= observer.loose_names if is_opaque else set()
        for name in sorted(filter(str.__instancecheck__, names.difference(self._ignored))):
            deeper = self._depth_of(name, classes, bool(user_classes), is_opaque)
            for link in attribute_links(value, name, is_opaque) if deeper is not None else ():
                is_data = isinstance(observer.first_value(link), CONTAINERS)
                self._note(link, deeper if is_data else max(deeper, Depth.BY_LIBRARY), where)  # type: ignore[arg-type, type-var]

    def _depth_of(self, name: str, classes: tuple, is_users: bool, is_opaque: bool) -> Depth | None:
        """How far an attribute may have been read, of an object that we could not follow."""
        observer = self._observer
        if name in observer.loose_names:
            return Depth.BY_USER
        if is_opaque:
            return None
        if observer.uses_reflection and not name.startswith("__"):
            return Depth.BY_LIBRARY
        if classes[0] is SimpleNamespace:  # Its `==` and `repr` read every field, in C.
            return Depth.NAMED
        if name not in self._library_names or name in ("__dict__", "__weakref__"):
            return None
        # That torch's code says `.data` somewhere is no reason to compare the user's `self.data`.
        is_its_own = any(name in self._names_by_class.get(kind.__name__, ()) for kind in classes)
        is_shared = is_users or classes[0].__module__ == "argparse"
        return Depth.BY_LIBRARY if is_its_own or name[0] == "_" or not is_shared else Depth.NAMED

    def changed_links(self) -> list[tuple[Link, Any, Any]]:
        """Each with its old and its present value."""
        found = [(link, old, link.read()) for link, old in self.links.values()]
        return [entry for entry in found if not same_value(*entry[1:])]


def _is_library_code(value: Any) -> bool:
    return is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def _refuse_streams(value: Any, where: str | None) -> None:
    if isinstance(value, _GENERATORS):
        raise host_randomness(where)
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        raise Refusal("the model advances an iterator", "Pass its item as an argument.", where)


def host_randomness(where: str | None) -> Refusal:
    return Refusal(
        "the model draws from Python's or NumPy's random numbers",
        "Draw with torch, or pass the draw as a tensor argument.",
        where,
    )
