"""The lasting Python state that one observed run may have read, as it was before that run."""

import functools
import gc
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sized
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

from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.state import trust
from pyro_amp.jit.state.links import (
    ATTRIBUTE,
    CALL,
    FIELD,
    ITEM,
    MEMBER,
    MISSING,
    PLAIN,
    Link,
    attribute_links,
    fields_of,
    same_value,
)
from pyro_amp.jit.state.observer import CONTAINERS, Copied, Observer, functions_of, unknown_use
from pyro_amp.jit.state.vocabulary import vocabulary_of

_MOST_LINKS, _FEW_ITEMS = 200_000, 32
# These show what they hold to the garbage collector alone.
_WINDOWS: tuple[type, ...] = (
    type(functools.cache(len)),
    MappingProxyType,
    *map(type, ({}.keys(), {}.values(), {}.items())),
)
# What objects that are written in C refer to.
_MEMBERS = {
    kind: [vars(kind)[name] for name in names]
    for kind, names in {
        MethodType: ("__self__", "__func__"),
        BuiltinMethodType: ("__self__",),
        functools.partial: ("func", "args", "keywords"),
        property: ("fget",),
        staticmethod: ("__func__",),
        classmethod: ("__func__",),
    }.items()
}
_GETTERS = {weakref.ref: "__call__", ContextVar: "get"}


class Depth(IntEnum):
    """How much of an object may have been read."""

    NAMED = 0  # Just what the user's lines name.
    BY_LIBRARY = 1  # Any item, and any attribute whose name occurs in the code that ran.
    BY_USER = 2  # The same, and if it is an iterator or a random generator, it has advanced.


def referents(value: object) -> set[int]:
    return set(map(id, gc.get_referents(value)))


class Snapshot:
    """Walks from `arguments`, `tables` and the namespaces in use, as deep as `observer` saw fit.

    If it reaches something that cannot be accounted for, `unknown` says what.
    """

    def __init__(
        self, observer: Observer, arguments: Iterable, tables: Iterable, ignored: Collection[str]
    ) -> None:
        self.unknown = observer.unknown
        self.links: dict[Hashable, tuple[Link, Any]] = {}  # By address, each with its value.
        self.sizes: dict[int, tuple[Sized, int]] = {}  # Containers, and the `vars` of objects.
        self.fields: set[int] = set()  # Which of those are `vars`.
        self.copies: dict[int, Copied] = {}  # Containers that are compared whole.
        self.orders: dict[int, tuple[dict, list]] = {}  # Dicts that the user may go through.
        self.caches: list[tuple[object, list]] = []  # Cached functions and views, with contents.
        # Attributes that a tensor may have been asked for, and that its class does not have.
        self.tensor_names = {name for name in observer.loose_names if not hasattr(Tensor, name)}
        self.used_by_user: set[Hashable] = set()  # Addresses.
        self.reads_opaque = False
        self._observer, self._ignored = observer, ignored
        self._labels: dict[int, str] = {}
        trusted = tuple((code.co_qualname, code) for code, _ in observer.trusted_code.values())
        self._vocabulary = vocabulary_of(trusted, tuple(observer.watched_code.values()))
        self._pending: deque = deque((root, Depth.NAMED, None) for root in observer.roots.values())
        self._pending += [(table, Depth.BY_LIBRARY, None) for table in tables]
        self._pending += [(leaf, Depth.NAMED, None) for leaf in observer.grad_owners.values()]
        for value in arguments:
            is_followed = id(value) in observer.received and isinstance(value, CONTAINERS)
            self._pending.append((value, Depth.NAMED if is_followed else Depth.BY_LIBRARY, None))
        self._depths: dict[int, Depth] = {}
        self._closures: set[int] = set()  # The code of the functions that were reached.
        self._walk()
        self._pending += [(function, Depth.NAMED, None) for function in self._unreached_closures()]
        self._walk()
        self.touched = set(observer.seen)
        self.lines = observer.handed_on | observer.lines
        del self._observer, self._vocabulary, self._pending

    def _walk(self) -> None:
        observer, depths = self._observer, self._depths
        while self._pending and not self.unknown:
            value, depth, where = self._pending.popleft()
            if id(value) in observer.handed_on:
                depth, where = Depth.BY_USER, observer.handed_on[id(value)]
            if isinstance(value, PLAIN) or depths.get(id(value), -1) >= depth:
                continue
            depths[id(value)] = depth
            if isinstance(value, Tensor):
                self._tensor(value, where)
                continue
            if depth is not Depth.NAMED:
                self.unknown = _refusal_for(value, depth, where)
            for link in observer.links.get(id(value), {}).values():
                if link.key not in self._ignored:
                    self.used_by_user.add(link.address)
                    self._note(link, Depth.NAMED, where)
            if isinstance(value, CONTAINERS):
                self._container(value, depth, where)
            elif isinstance(value, FunctionType):
                self._function(value, where)
            self._object(value, depth, where)
            if len(self.links) > _MOST_LINKS:
                self.unknown = Refusal(
                    "the model reads too much Python data to watch for changes",
                    "Keep large data in tensors, and pass it as arguments.",
                )

    def _unreached_closures(self) -> list[FunctionType]:
        """Functions that ran with variables of their own, and that a library must have held."""
        observer = self._observer
        lost = [
            code
            for key, code in observer.watched_code.items()
            if set(code.co_freevars) - {"__class__"} and key not in self._closures
        ]
        lost = [code for code in lost if not (self.unknown or observer.is_made_in_the_call(code))]
        return functions_of(lost)

    def _tensor(self, tensor: Tensor, where: str | None) -> None:
        """Its values are the graph's affair, but `.grad` and the user's attributes are ours."""
        observer, fields = self._observer, vars(tensor)
        if observer.uses_reflection:
            self.tensor_names.update(name for name in fields if name[0] != "_")
        self.tensor_names.discard("unconstrained")  # Pyro's link from a value to its parameter.
        links = [Link(tensor, FIELD, name) for name in self.tensor_names.intersection(fields)]
        if id(tensor) in observer.grad_owners:
            links.append(Link(tensor, ATTRIBUTE, "grad"))
        for link in links:
            self._note(link, Depth.BY_USER, where)
        if links:
            self.sizes[id(fields)] = fields, len(fields)

    def _note(self, link: Link, depth: Depth, where: str | None, label: str | None = None) -> None:
        value = self._observer.first_value(link)
        self.links[link.address] = link, value
        if value is MISSING:
            return
        self._labels.setdefault(id(value), label or self.label(link))
        if depth is Depth.BY_USER:
            self.used_by_user.add(link.address)
        # An object that the run replaced matters only if the run looked at it first.
        if (
            id(value) in self._observer.seen
            or link.form in (ATTRIBUTE, MEMBER)
            or link.read() is value
        ):
            self._pending.append((value, depth, where))

    def label(self, item: object) -> str:
        """A name for a link or a container that the user will recognise."""
        if not isinstance(item, Link):
            return self._labels.get(id(item), "a variable")
        is_name = isinstance(item.key, str) and item.key != "cell_contents"
        return item.key if is_name else self.label(item.holder)

    def _container(self, container: Collection, depth: Depth, where: str | None) -> None:
        if depth is Depth.NAMED:
            if id(container) in self._observer.measured and not isinstance(container, np.ndarray):
                self.sizes[id(container)] = container, len(container)
            return
        contents = self._observer.contents(container)
        if isinstance(contents, np.ndarray) and contents.dtype == object:
            self._pending += [(item, depth, where) for item in contents.flat]
        if isinstance(contents, dict) and len(contents) > 1 and depth is Depth.BY_USER:
            self.orders[id(container)] = container, list(contents)  # type: ignore[assignment]
        items = contents.values() if isinstance(contents, dict) else contents
        has_keys = isinstance(container, dict | list | tuple | deque)
        if not has_keys or (len(items) > _FEW_ITEMS and all(isinstance(v, PLAIN) for v in items)):
            self.copies[id(container)] = Copied(container, contents)
            return
        self.sizes[id(container)] = container, len(contents)
        for key in contents if isinstance(contents, dict) else range(len(contents)):
            self._note(Link(container, ITEM, key), depth, where)

    def _function(self, function: FunctionType, where: str | None) -> None:
        code, depth = function.__code__, Depth.BY_LIBRARY
        self._closures.add(id(code))
        if not trust.is_trusted(function.__globals__.get("__name__")):
            self._note(Link(function, ATTRIBUTE, "__code__"), Depth.NAMED, where)  # On reloading.
            if id(code) not in self._observer.watched_code:
                return
            depth = Depth.NAMED  # Its own lines say what it does with its variables.
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._labels[id(cell)] = name
            self._note(link := Link(cell, ATTRIBUTE, "cell_contents"), depth, where)
            if depth is Depth.NAMED:
                self.used_by_user.add(link.address)
        for key in ("__defaults__", "__kwdefaults__") if depth is Depth.NAMED else ():
            self._note(Link(function, ATTRIBUTE, key), Depth.BY_LIBRARY, where)

    def _object(self, value: object, depth: Depth, where: str | None) -> None:
        observer, kind = self._observer, type(value)
        is_opaque = observer.is_opaque(value)
        is_code = isinstance(value, ModuleType | type | FunctionType)
        self.reads_opaque |= is_opaque and not is_code and id(value) in observer.seen
        for base in kind.__mro__:
            for member in _MEMBERS.get(base, ()):
                if not isinstance(member.__get__(value), ModuleType):
                    self._note(Link(value, MEMBER, member), depth, where)
            if base in _GETTERS:
                self._note(Link(value, CALL, _GETTERS[base]), depth, where)
        if isinstance(value, _WINDOWS) and depth:
            self.caches.append((value, held := gc.get_referents(value)))
            self._pending += [(item, depth, where) for item in held]
        if is_code and _is_library_code(value):
            return
        fields = fields_of(value)
        if kind.__dictoffset__ and not isinstance(value, ModuleType):  # A new one may hide another.
            before = observer.contents(fields) if isinstance(fields, dict) else fields
            self.sizes[id(fields)] = fields, len(before)
            self.fields.add(id(fields))
        classes = value.__mro__ if isinstance(value, type) else kind.__mro__
        user_classes = [kind for kind in classes if not trust.is_trusted_class(kind)]
        if user_classes and not isinstance(value, type):
            self._note(Link(value, ATTRIBUTE, "__class__"), Depth.NAMED, where)
        if depth is Depth.NAMED:
            return
        names = {*fields, *(name for kind in user_classes for name in vars(kind))}
        names |= observer.loose_names if is_opaque else set()
        for name in sorted(filter(str.__instancecheck__, names.difference(self._ignored))):
            deeper = self._depth_of(name, classes, bool(user_classes), is_opaque)
            for link in attribute_links(value, name, is_opaque) if deeper is not None else ():
                # An object's own class says which of its attributes a library may have read.
                found = observer.first_value(link)
                is_data = isinstance(found, CONTAINERS) or trust.unknown_part(found)
                self._note(link, deeper if is_data else max(deeper, Depth.BY_LIBRARY), where)  # type: ignore[arg-type, type-var]

    def _depth_of(self, name: str, classes: tuple, is_users: bool, is_opaque: bool) -> Depth | None:
        """How far an attribute may have been read, of an object that we could not follow."""
        observer = self._observer
        if name in observer.loose_names:
            return Depth.BY_USER
        is_module = issubclass(classes[0], ModuleType)
        if observer.uses_reflection and not name.startswith("__") and (is_module or not is_opaque):
            return Depth.BY_LIBRARY
        if is_opaque:
            return None
        if classes[0] is SimpleNamespace:  # Its `==` and `repr` read every field, in C.
            return Depth.NAMED
        if not self._vocabulary.may_have_read(name) or name in ("__dict__", "__weakref__"):
            return None
        # That torch's code says `.data` somewhere is no reason to compare the user's `self.data`.
        is_its_own = self._vocabulary.is_named_by(name, classes)
        return Depth.BY_LIBRARY if is_its_own or name[0] == "_" or not is_users else Depth.NAMED

    def changed_links(self) -> list[tuple[Link, object, object]]:
        """Each with its old and its present value."""
        found = [(link, old, link.read()) for link, old in self.links.values()]
        return [entry for entry in found if not same_value(*entry[1:])]


def _is_library_code(value: object) -> bool:
    if isinstance(value, FunctionType):
        return trust.is_trusted(value.__globals__.get("__name__"))
    return trust.is_trusted(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def _refusal_for(value: object, depth: Depth, where: str | None) -> Refusal | None:
    """Why a lasting object that was handed to other code cannot be accounted for, if so."""
    if what := trust.unknown_part(value):
        return unknown_use(what, where)
    if depth is Depth.BY_USER and isinstance(value, Iterator):
        return Refusal("the model advances an iterator", "Pass its item as an argument.", where)
    return None
