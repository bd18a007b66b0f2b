"""The Python state that a step may read, as it is at one moment."""

import copy
import random
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable
from types import FunctionType
from typing import Any

import numpy as np

from pyro_amp._internal.reach import SCALARS, Link, global_links, is_opaque, links, user_classes
from pyro_amp.jit.observer import Observer
from pyro_amp.jit.refusal import Refusal

_MOST_LINKS = 200_000
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
VALUES = (*SCALARS, np.generic)


def address(link: Link) -> Hashable:
    return id(link.holder), link.form, link.key


def same_value(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return isinstance(first, VALUES) and type(first) is type(second) and bool(first == second)


def _generator_state(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return repr([np.asarray(part).tolist() for part in generator.get_state()])
    return "" if isinstance(generator, random.SystemRandom) else repr(generator.getstate())


class Snapshot:
    """Everything reachable from `roots` and from the globals of the code that `observer` saw."""

    def __init__(self, roots: Iterable, observer: Observer, ignored: Container = ()) -> None:
        self.links: list[Link] = []
        self.containers: list[tuple[Any, Any]] = []  # Each with a shallow copy.
        self.objects: list[Any] = []
        self._generators: list[tuple[Any, str]] = []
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
            for link in global_links(code, namespace):
                note(link)
        while pending:
            value = pending.popleft()
            if id(value) in seen or is_opaque(value) or isinstance(value, VALUES):
                continue
            seen.add(id(value))
            if isinstance(value, FunctionType):
                for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                    self._labels[id(cell)] = name
            if isinstance(value, _GENERATORS):
                self._generators.append((value, _generator_state(value)))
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
        for link in self.links:
            try:
                now = link.read()
            except (LookupError, AttributeError):
                now = None
            if same_value(link.value, now):
                continue
            if isinstance(link.value, VALUES):
                changed.append(self._label(link))
                link.write(link.value)
            else:
                scratch.add(address(link))
        for generator, state in self._generators:
            if _generator_state(generator) != state:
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
