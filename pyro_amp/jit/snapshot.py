"""The Python state that a step may read, as it is at one moment."""

import copy
import functools
import pickle
import random
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from pyro_amp._internal._upstream import BOOKKEEPING
from pyro_amp._internal.modules import global_names, is_opaque
from pyro_amp._internal.warnings import is_library
from pyro_amp.jit.observer import Observer
from pyro_amp.jit.refusal import Refusal

_MOST_LINKS = 200_000
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
VALUES = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device, range, np.generic)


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

    def has_changed(self) -> bool:
        with suppress(LookupError, AttributeError, ValueError):  # It is gone.
            return not same_value(self.value, self.read())
        return True

    def write(self, value: Any) -> None:
        if self.form == ITEM:
            self.holder[self.key] = value
        elif self.form == FIELD and not isinstance(self.holder, type):
            vars(self.holder)[self.key] = value
        else:
            setattr(self.holder, self.key, value)


ITEM, FIELD, ATTRIBUTE = "{0}[{1}]", "{0}.__dict__[{1}]", "getattr({0}, {1})"


def links(holder: Any, names: Container[str] | None) -> Iterator[Link]:
    """What `holder` refers to. Of an object's attributes, only those in `names`, if given."""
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
    for key, value in list(getattr(holder, "__dict__", {}).items()):
        if not isinstance(key, str) or key.startswith("__") or key in BOOKKEEPING:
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


def address(link: Link) -> Hashable:
    return id(link.holder), link.form, link.key


def same_value(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return isinstance(first, VALUES) and type(first) is type(second) and bool(first == second)


def _is_out_of_sight(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return is_library(value.__name__)
    is_loss = hasattr(type(value), "loss_and_grads") and not hasattr(value, "optim")
    return isinstance(value, VALUES) or (is_opaque(value) and not is_loss)


class Snapshot:
    """Everything reachable from `roots` and from the globals of the code that `observer` saw."""

    def __init__(self, roots: Iterable, observer: Observer, ignored: Container = ()) -> None:
        self.links: list[Link] = []
        self.containers: list[tuple[Any, Any]] = []  # Each with a shallow copy.
        self.objects: list[Any] = []
        self._generators: list[tuple[Any, bytes]] = []
        self._labels: dict[int, str] = {}
        self._observer = observer
        names = observer.attribute_names()
        pending = deque(roots)
        seen: set[int] = set()
        noted: set[Hashable] = set()

        def note(link: Link) -> None:
            if address(link) not in noted and address(link) not in ignored:
                noted.add(address(link))
                self.links.append(link)
                self._labels.setdefault(id(link.value), self._label(link))
                pending.append(link.value)

        for code, namespace in observer.user_code():
            for name in filter(namespace.__contains__, global_names(code)):
                note(Link(namespace, ITEM, name, namespace[name]))
        while pending:
            value = pending.popleft()
            if id(value) in seen or _is_out_of_sight(value):
                continue
            seen.add(id(value))
            if isinstance(value, FunctionType):
                for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                    self._labels[id(cell)] = name
            if isinstance(value, _GENERATORS) and type(value) is not random.SystemRandom:
                self._generators.append((value, pickle.dumps(value)))
                continue
            if isinstance(value, dict | list | set | deque | np.ndarray):
                self.containers.append((value, copy.copy(value)))
            elif hasattr(value, "__dict__"):
                self.objects.append(value)
            pending.extend(user_classes(value))
            for link in links(value, names):
                note(link)
            if len(self.links) > _MOST_LINKS:
                raise Refusal(
                    "the model can reach too much Python data to watch for changes",
                    "Keep large data in tensors, and pass it as arguments.",
                )

    def _label(self, link: Link) -> str:
        is_name = isinstance(link.key, str) and link.key != "cell_contents"
        return link.key if is_name else self._labels.get(id(link.holder), "a variable")

    def undo_side_effects(self) -> tuple[Refusal | None, set[Hashable]]:
        """After a run: what it changed that a graph could not, and where it keeps scratch objects.

        Counters and lists are put back, since that run was not a step.
        """
        changed, scratch = [], set()
        for container, before in self.containers:
            if isinstance(container, np.ndarray):
                if container.tobytes() != before.tobytes():
                    changed.append(self._labels.get(id(container), "an array"))
                    container[...] = before
            elif len(container) != len(before):
                changed.append(self._labels.get(id(container), "a container"))
                container.clear()
                refill: Callable = getattr(container, "extend", None) or container.update
                refill(before)
        for link in filter(Link.has_changed, self.links):
            if isinstance(link.value, VALUES):
                changed.append(self._label(link))
                link.write(link.value)
            else:
                scratch.add(address(link))
        for generator, state in self._generators:
            if pickle.dumps(generator) != state:
                name = self._labels.get(id(generator), "random")
                return host_randomness(self._observer.line_naming(name)), scratch
        if not changed:
            return None, scratch
        refusal = Refusal(
            f"the model changes Python state, {changed[0]!r}, each time it runs",
            "Change it in the training loop instead.",
            self._observer.line_naming(changed[0]),
        )
        return refusal, scratch


def host_randomness(where: str | None) -> Refusal:
    return Refusal(
        "the model draws from Python's or NumPy's random numbers",
        "Draw with torch, or pass the draw as a tensor argument.",
        where,
    )
