"""Following the user's code line by line, to see which objects it looks at, and how closely."""

import copy
import gc
import sys
from array import array
from collections import deque
from collections.abc import Callable, Hashable
from operator import attrgetter
from types import CodeType, FrameType, ModuleType
from typing import Any, Self

import numpy as np
from torch import Tensor

from pyro_amp._internal.warnings import is_library
from pyro_amp.jit import structure
from pyro_amp.jit.numbers import Number
from pyro_amp.jit.state.chains import ANY_NAME, Chain, Use, lines_of
from pyro_amp.jit.state.links import ITEM, MISSING, PLAIN, Link, attribute_links

CONTAINERS = (dict, list, tuple, deque, set, frozenset, bytearray, array, np.ndarray)
_REFLECTION = {"getattr", "hasattr", "setattr", "vars", "__dict__", "__getattribute__"}
_REFLECTION |= {"asdict", "astuple", "deepcopy"}
_ARRAY_LAYOUT = {"shape", "ndim", "size", "dtype"}


def shallow_copy(container: Any) -> Any:
    """Not `copy.copy` alone, which would run a subclass's code."""
    for kind in (dict, list):
        if isinstance(container, kind):
            return kind(container.items() if isinstance(container, dict) else container)
    return container if isinstance(container, tuple) else copy.copy(container)


class Observer:
    """A context in which each line of the user's code is read just before it runs.

    Library code only leaves its name. Objects are kept by their `id`, which keeps them alive.
    """

    def __init__(self, is_opaque: Callable[[Any], bool]) -> None:
        self.is_opaque = is_opaque
        self.links: dict[int, dict[Hashable, Link]] = {}  # For each object, those that were used.
        self.roots: dict[int, Any] = {}  # Namespaces, which are reached by no link.
        self.seen: dict[int, Any] = {}
        self.measured: set[int] = set()
        self.handed_on: dict[int, str] = {}  # To code that we cannot follow, and on which line.
        self.received: set[int] = set()  # As arguments of the user's functions.
        self.loose_names: set[str] = set()
        self.uses_reflection = self._imports = False
        self.user_code: dict[int, CodeType] = {}
        self.library_code: dict[int, CodeType] = {}
        # The value of each link, and the contents of each container, before the run changed them.
        self.first_values: dict[Hashable, tuple[Link, Any]] = {}
        self.first_contents: dict[int, tuple[Any, Any]] = {}

    def first_value(self, link: Link) -> Any:
        if (known := self.first_values.get(link.address)) is None:
            contents = self.first_contents.get(id(link.holder)) if link.form == ITEM else None
            source = link if contents is None else link._replace(holder=contents[1])
            known = self.first_values[link.address] = link, source.read()
        return known[1]

    def contents(self, container: Any) -> Any:
        if id(container) not in self.first_contents:
            self.first_contents[id(container)] = container, shallow_copy(container)
        return self.first_contents[id(container)][1]

    def __enter__(self) -> Self:
        self._previous, self._collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # Finalisers are not part of the call.
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.settrace(self._previous)
        if self._collects:
            gc.enable()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Callable | None:
        code = frame.f_code
        if self._imports or id(code) in self.library_code:
            return None
        if code.co_name == "<module>":  # A lazy import, which the next call will not make.
            self._imports, frame.f_trace_lines = True, False
            return self._on_import
        module = frame.f_globals.get("__name__") or ""
        is_new_tuple = module.startswith("namedtuple_") and code.co_filename == "<string>"
        if is_new_tuple or is_library(module):
            self.library_code[id(code)] = code
            return None
        self.user_code[id(code)] = code
        self.uses_reflection |= not _REFLECTION.isdisjoint(code.co_names)
        self.received.update(map(id, frame.f_locals.values()))
        return self._on_line

    def _on_import(self, frame: FrameType, event: str, argument: Any) -> Callable:
        self._imports = event != "return"
        return self._on_import

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Callable:
        code = frame.f_code
        if event == "line" and (line := lines_of(code, code.co_filename).get(frame.f_lineno)):
            where = f"{code.co_filename}:{frame.f_lineno}"
            self.loose_names |= line.loose_names
            self.uses_reflection |= ANY_NAME in line.loose_names
            for chain in line.chains:
                self._follow(chain, frame, where, line.loose_names)
            for name in line.imports:
                self._note_import(name or frame.f_globals.get("__package__") or "", where)
        return self._on_line

    def _note_import(self, name: str, where: str) -> None:
        """The name may be relative, so take every module that it could mean."""
        for key, module in list(sys.modules.items()):
            if isinstance(module, ModuleType) and f".{key}".endswith(f".{name}"):
                self.roots[id(module)] = self.seen[id(module)] = module
                self.handed_on.setdefault(id(module), where)

    def _use(self, holder: Any, links: list[Link]) -> Any:
        """The present value of the first of `links`, which lead from `holder`."""
        self.seen[id(holder)] = holder
        if isinstance(holder, ModuleType | type):
            self.roots[id(holder)] = holder
        for link in links:
            self.links.setdefault(id(holder), {})[link.address] = link
            self.first_value(link)
        return links[0].read() if links else MISSING

    def _follow(self, chain: Chain, frame: FrameType, where: str, loose_names: set[str]) -> None:
        name = chain.base.value
        if chain.base.kind == "local":
            value = frame.f_locals.get(name, MISSING)
        elif name in (namespace := frame.f_globals):
            self.roots[id(namespace)] = namespace
            value = self._use(namespace, [Link(namespace, ITEM, name)])
        else:
            return
        use = chain.use
        for position, step in enumerate(chain.steps):
            key = frame.f_locals.get(step.value, MISSING) if step.kind == "local" else step.value
            if isinstance(value, np.ndarray) and step.kind == "attribute" and key in _ARRAY_LAYOUT:
                return
            found = self._look_up(value, key, step.kind == "attribute")
            if found is MISSING:
                rest = chain.steps[position:]
                loose_names = loose_names | {s.value for s in rest if s.kind == "attribute"}
                self.loose_names |= loose_names
                for local in (s.value for s in rest if s.kind == "local"):
                    self._hand_on(frame.f_locals.get(local), where, loose_names)
                use = Use.ANY
                break
            value = found
        if use is Use.ANY or (use is Use.LENGTH and not isinstance(value, CONTAINERS)):
            self._hand_on(value, where, loose_names)
        elif use is not Use.OVERWRITTEN and not _is_leaf(value):
            self.seen[id(value)] = value
            if use is Use.LENGTH:
                self.measured.add(id(value))

    def _look_up(self, holder: Any, key: Any, is_attribute: bool) -> Any:
        """MISSING if the answer is computed, and not stored."""
        if _is_leaf(holder):
            return MISSING
        if is_attribute:
            links = list(attribute_links(holder, key, self.is_opaque(holder)))
            value = self._use(holder, links)
            on_class = [link.read() for link in links if isinstance(link.holder, type)]
            return MISSING if any(hasattr(type(v), "__get__") for v in on_class) else value
        if type(holder) in (list, tuple) and type(key) is int:
            is_stored = -len(holder) <= key < len(holder)
        else:
            is_stored = type(holder) is dict and type(key) in (int, str) and key in holder
        return self._use(holder, [Link(holder, ITEM, key)]) if is_stored else MISSING

    def _hand_on(self, value: Any, where: str, loose_names: set[str]) -> None:
        if _is_leaf(value):
            return
        self.uses_reflection |= value is attrgetter or isinstance(value, attrgetter)
        for name in loose_names:  # `self.count += 1` is about to change it.
            for link in attribute_links(value, name, self.is_opaque(value)):
                self.first_value(link)
        if id(value) not in self.handed_on:
            self.seen[id(value)], self.handed_on[id(value)] = value, where
            if isinstance(value, CONTAINERS):
                self.contents(value)
                # The container may be a passing one, such as `args`, around lasting objects.
                for item in (structure.parts(value, structure.MOST_ITEMS) or {}).values():
                    self._hand_on(item, where, set())


def _is_leaf(value: Any) -> bool:
    return value is MISSING or type(value) is Number or isinstance(value, (Tensor, *PLAIN))
