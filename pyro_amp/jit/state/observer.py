"""Following a call instruction by instruction, to see which objects it reads, and how closely."""

import copy
import dataclasses
import gc
import operator
import sys
import sysconfig
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from importlib.util import resolve_name
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from pyro_amp._internal.garbage import gc_paused
from pyro_amp.jit import structure
from pyro_amp.jit.callers import module_of
from pyro_amp.jit.numbers import Number
from pyro_amp.jit.refusal import Refusal, summary
from pyro_amp.jit.state import trust
from pyro_amp.jit.state.chains import Chain, Step, Use, reads_of
from pyro_amp.jit.state.links import (
    ATTRIBUTE,
    FIELD,
    ITEM,
    MISSING,
    PLAIN,
    Link,
    attribute_links,
    fields_of,
)

CONTAINERS = (dict, list, tuple, deque, set, frozenset, bytearray, array, np.ndarray)
# These read attributes that no instruction spells out.
_REFLECTORS = (getattr, hasattr, setattr, vars, dir, operator.attrgetter, operator.methodcaller)
_REFLECTORS += (copy.copy, copy.deepcopy, dataclasses.asdict, dataclasses.astuple)  # type: ignore[assignment]
_REFLECTOR_IDS = frozenset(map(id, (*_REFLECTORS, dataclasses.replace)))
_REFLECTING_NAMES = frozenset({"__dict__", "__getattribute__"})
_ARRAY_LAYOUT = frozenset({"shape", "ndim", "size", "dtype"})
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
# Its methods run for each operation, and looking up their `self` would only cost time.
_OUR_COMPILER = "pyro_amp.jit."
Tracer = Callable[[FrameType, str, Any], "Tracer | None"]


class Copied(NamedTuple):
    """A container, and a shallow copy from before the call changed it."""

    container: Any
    contents: Any


def shallow_copy(container: Iterable) -> Iterable:
    """A copy made without running a subclass's code, as `copy.copy` would."""
    if isinstance(container, dict):
        return dict(dict.items(container))
    if isinstance(container, list):
        return list(container)
    return container if isinstance(container, tuple) else copy.copy(container)


class Observer:
    """A context that looks at what each instruction is about to read, unless its code is trusted.

    It stops at the first thing that it cannot account for, and leaves the cause in `unknown`.
    Objects are kept by their `id`, which keeps them alive.
    """

    def __init__(self, is_opaque: Callable[[object], bool]) -> None:
        self.is_opaque = is_opaque
        self.unknown: Refusal | None = None
        self.links: dict[int, dict[Hashable, Link]] = {}  # For each object, those that were used.
        self.roots: dict[int, object] = {}  # Namespaces, which are reached by no link.
        self.seen: dict[int, object] = {}
        self.measured: set[int] = set()  # Containers whose length was taken.
        self.handed_on: dict[int, str] = {}  # To code that we cannot follow, and on which line.
        self.received: set[int] = set()  # As arguments of watched functions.
        self.lines: dict[int, str] = {}  # Where each object was first written to.
        self.loose_names: set[str] = set()  # Attributes that were asked of we know not what.
        self.grad_owners: dict[int, Tensor] = {}  # Leaves whose `.grad` the call uses.
        self.uses_reflection = self.has_imported = False
        self.watched_code: dict[int, CodeType] = {}
        self.trusted_code: dict[int, tuple[CodeType, dict]] = {}  # Each with its globals.
        self.trusted_receivers: set[type] = set()  # The types of `self` in that code.
        # The value of each link, and the contents of each container, before the call changed them.
        self.first_values: dict[Hashable, tuple[Link, object]] = {}
        self.first_contents: dict[int, Copied] = {}
        self._trusted_methods: set[int] = set()  # The trusted code whose `self` is noted.
        self._kept_closures: set[int] = set()
        self._is_importing = self._has_seen_instructions = False

    def first_value(self, link: Link) -> Any:
        if (known := self.first_values.get(link.address)) is None:
            table = fields_of(link.holder) if link.form == FIELD else link.holder
            copied = self.first_contents.get(id(table)) if link.form in (FIELD, ITEM) else None
            source = link if copied is None else Link(copied.contents, ITEM, link.key)
            known = self.first_values[link.address] = link, source.read()
        return known[1]

    def contents(self, container: Iterable) -> Any:
        if id(container) not in self.first_contents:
            self.first_contents[id(container)] = Copied(container, shallow_copy(container))
        return self.first_contents[id(container)].contents

    def __enter__(self) -> Self:
        self._previous, self._pause = sys.gettrace(), ExitStack()
        self._pause.enter_context(gc_paused())  # Finalisers are not part of the call.
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants to hear of it beforehand.
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *exception: object) -> None:
        was_displaced = sys.gettrace() != self._on_call
        sys.settrace(self._previous)
        self._pause.close()
        if was_displaced or (self.watched_code and not self._has_seen_instructions):
            self.unknown = self.unknown or Refusal(
                "another tracer took over while the step was being watched", "Turn it off."
            )

    def _on_call(self, frame: FrameType, event: str, argument: None) -> Tracer | None:
        code = frame.f_code
        if self.unknown or self._is_importing:
            return None
        if (key := id(code)) not in self.trusted_code:
            if code.co_name == "<module>":  # A lazy import, which the next call will not make.
                self._is_importing = self.has_imported = True
                frame.f_trace_lines = False
                return self._on_import
            module = module_of(frame)
            if not (trust.is_trusted(module) or module.startswith("namedtuple_")):
                return self._watch(frame, module)
            self.trusted_code[key] = code, frame.f_globals
            if code.co_varnames[:1] == ("self",) and not module.startswith(_OUR_COMPILER):
                self._trusted_methods.add(key)
        if key in self._trusted_methods:
            self.trusted_receivers.add(type(receiver := frame.f_locals.get("self")))
            if code.co_name == "__call__" and not trust.is_trusted_class(type(receiver)):
                # A base class may give it passing attributes before the user's methods see it.
                self.contents(fields_of(receiver))
        return None

    def _watch(self, frame: FrameType, module: str) -> Tracer | None:
        if trust.is_standard_library(module) and not _is_called_by_watched_code(frame):
            return None  # What a trusted library does with it is that library's affair.
        code = frame.f_code
        if id(code) not in self.watched_code:
            self.watched_code[id(code)] = code
            self._ask_loosely(reads_of(code).loose_names, frame)
        self.received.update(map(id, frame.f_locals.values()))
        frame.f_trace = self._on_instruction  # Python 3.13 wants it before the next line.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._on_instruction

    def _on_import(self, frame: FrameType, event: str, argument: object) -> Tracer:
        self._is_importing = event != "return"
        return self._on_import

    def _on_instruction(self, frame: FrameType, event: str, argument: object) -> Tracer | None:
        if self.unknown:
            frame.f_trace_opcodes = False
        elif event == "opcode":
            self._has_seen_instructions = True
            for chain in reads_of(frame.f_code).chains.get(frame.f_lasti, ()):
                try:
                    self._follow(chain, frame)
                except Exception as error:  # It would be raised inside the user's code.
                    self.unknown = unwatchable(error)
        elif event == "return" and isinstance(argument, ModuleType) and frame.f_back:
            self._hand_on(argument, frame.f_back)
        return self._on_instruction

    def _mark(self, what: str, frame: FrameType) -> None:
        self.unknown = self.unknown or unknown_use(what, *_blame(frame))

    def _ask_loosely(self, names: Iterable[str], frame: FrameType) -> None:
        self.loose_names.update(names)
        self.uses_reflection |= not _REFLECTING_NAMES.isdisjoint(names)
        for name in trust.EXCEPT_NAMES.intersection(names):
            self._mark(name, frame)

    def _use(self, holder: object, links: list[Link]) -> object:
        """Note that `links` lead from `holder`, and give the present value of the first."""
        self._see(holder)
        for link in links:
            self.links.setdefault(id(holder), {})[link.address] = link
            self.first_value(link)
        return links[0].read() if links else MISSING

    def _see(self, value: object) -> None:
        if id(value) not in self.seen:
            self.seen[id(value)] = value
            if isinstance(value, ModuleType | type):
                self.roots[id(value)] = value
            else:
                self.contents(fields_of(value))

    def _base_of(self, chain: Chain, frame: FrameType) -> object:
        kind, name, _ = chain.base
        if kind == "local":
            return frame.f_locals.get(name, MISSING)
        if kind == "match":
            self.uses_reflection = True
        elif kind == "set shared":
            self._keep_closure(frame.f_code, name)
        elif kind == "unknown":
            self._mark(f"the instruction {name}", frame)
        elif kind == "import":
            return self._from(sys.modules, resolve_name(name, frame.f_globals.get("__package__")))
        elif (value := self._from(frame.f_globals, name)) is not MISSING:
            return value
        elif chain.use is not Use.OVERWRITTEN:
            return frame.f_builtins.get(name, MISSING)
        return MISSING

    def _keep_closure(self, code: CodeType, name: str) -> None:
        """Keep the variables of a function from outside the call that is about to change one."""
        if name not in code.co_freevars or id(code) in self._kept_closures:
            return
        self._kept_closures.add(id(code))
        if not self.is_made_in_the_call(code):
            for function in functions_of([code]):
                for cell in function.__closure__ or ():
                    self.first_value(Link(cell, ATTRIBUTE, "cell_contents"))

    def is_made_in_the_call(self, code: CodeType) -> bool:
        """Whether the function that defines this one has run too."""
        return any(c is code for outer in self.watched_code.values() for c in outer.co_consts)

    def _from(self, namespace: dict, name: str) -> object:
        self.roots[id(namespace)] = namespace
        return self._use(namespace, [Link(namespace, ITEM, name)])

    def _follow(self, chain: Chain, frame: FrameType) -> None:
        value, use = self._base_of(chain, frame), chain.use
        keys = [
            frame.f_locals.get(key.value, MISSING) if key.kind == "local" else key.value
            for _, key in chain.steps
        ]
        for position, (step, key) in enumerate(zip(chain.steps, keys)):
            if isinstance(value, np.ndarray) and step.kind == "attribute" and key in _ARRAY_LAYOUT:
                return
            found = self._look_up(value, step, key)
            if found is _ABSENT:
                return self._leave(chain.steps[position + 1 :], keys[position + 1 :], frame)
            if found is MISSING:
                self._leave(chain.steps[position:], keys[position:], frame)
                use = Use.ANY
                break
            if use is Use.OVERWRITTEN and position == len(keys) - 1:
                self.lines.setdefault(id(value), _line(frame))
            value = found
        if use is Use.ANY or (use is Use.LENGTH and not isinstance(value, CONTAINERS)):
            self._hand_on(value, frame)
        elif use is not Use.OVERWRITTEN and not _is_leaf(value):
            self._see(value)
            if use is Use.LENGTH:
                self.measured.add(id(value))

    def _leave(self, steps: list[Step], keys: list, frame: FrameType) -> None:
        """Account for the rest of a chain, which goes through values that are computed."""
        for step, key in zip(steps, keys):
            if step.kind in ("attribute", "getattr") and isinstance(key, str):
                self._ask_loosely([key], frame)
            else:
                self.loose_names.update(["get"] if step.kind == "get" else ())
                self._hand_on(key, frame)

    def _look_up(self, holder: Any, step: Step, key: object) -> object:
        """The stored value; `MISSING` if it is computed; or `_ABSENT` if there is surely none."""
        if isinstance(holder, Tensor) and isinstance(key, str):
            self._note_tensor(holder)
        if _is_leaf(holder):
            return MISSING
        if step.kind in ("attribute", "getattr") and isinstance(key, str):
            links = list(attribute_links(holder, key, self.is_opaque(holder)))
            if not links and isinstance(holder, ModuleType):
                links = [Link(holder, FIELD, key)]  # It may come to have one.
            value = self._use(holder, links)
            on_class = [link.read() for link in links if isinstance(link.holder, type)]
            return MISSING if any(hasattr(type(v), "__get__") for v in on_class) else value
        if type(holder) is dict and type(key) in (int, str):
            value = self._use(holder, [Link(holder, ITEM, key)])
            return _ABSENT if value is MISSING else value
        is_index = step.kind == "item" and type(holder) in (list, tuple) and type(key) is int
        if is_index and -len(holder) <= key < len(holder):  # type: ignore[operator]
            return self._use(holder, [Link(holder, ITEM, key)])
        return MISSING

    def _note_tensor(self, tensor: Tensor) -> None:
        """Keep its attributes as they are now, without keeping the tensor's memory."""
        self.contents(vars(tensor))

    def _hand_on(self, value: object, frame: FrameType) -> None:
        """Note that `value` goes to code that we cannot follow."""
        if isinstance(value, Tensor):
            self._note_tensor(value)
        if _is_leaf(value):
            return
        is_module = isinstance(value, ModuleType)
        for name in reads_of(frame.f_code).loose_names:  # `self.count += 1` is about to change it.
            for link in attribute_links(value, name, self.is_opaque(value)):
                self.first_value(link)
                if is_module and not isinstance(found := self._use(value, [link]), ModuleType):
                    self._hand_on(found, frame)
        if id(value) in self.handed_on:
            return
        self._see(value)
        self.handed_on[id(value)] = _line(frame)
        self.uses_reflection |= not _REFLECTOR_IDS.isdisjoint((id(value), id(type(value))))
        if what := trust.unknown_part(value):
            self._mark(what, frame)
        elif isinstance(value, CONTAINERS):
            self.contents(value)
            # The container may be a passing one, such as `args`, around lasting objects.
            for item in (structure.parts(value, structure.MOST_ITEMS) or {}).values():
                self._hand_on(item, frame)


_ABSENT = object()


def functions_of(codes: list[CodeType]) -> list[FunctionType]:
    """The functions that have this code. A frame does not tell, so this searches all objects."""
    holders = gc.get_referrers(*codes) if codes else []
    return [holder for holder in holders if isinstance(holder, FunctionType)]


def unwatchable(error: Exception) -> Refusal:
    return Refusal(f"the model's state cannot be watched ({summary(error)})", "Simplify it.")


def unknown_use(what: str, where: str | None, through: str | None = None) -> Refusal:
    """The refusal for a step that uses something which cannot be accounted for."""
    if what.endswith("_seed"):
        return Refusal("the model sets or reads a random seed", "Do it before training.", where)
    if what.startswith(("numpy.random", "_random.")):
        return Refusal(
            "the model draws from Python's or NumPy's random numbers",
            "Draw with torch, or pass the draw as a tensor argument.",
            where,
        )
    what = what if through is None else f"{through}, and so {what}"
    return Refusal(
        f"the model uses {what}, which a graph can neither repeat nor check",
        "Use it in the training loop, and pass in what the model needs.",
        where,
    )


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _blame(frame: FrameType) -> tuple[str, str | None]:
    """The user's line that led here, or else the package's; and what that line called."""
    frames: list[FrameType] = []
    while frame is not None:
        if frame.f_trace_opcodes and frame.f_trace:
            frames.append(frame)
        frame = frame.f_back  # type: ignore[assignment]
    own = [f for f in frames if not trust.is_standard_library(module_of(f))]
    blamed = next((f for f in own if not f.f_code.co_filename.startswith(_INSTALLED)), None)
    blamed = blamed or next(iter(own or frames), sys._getframe())
    inner = frames[: frames.index(blamed)] if blamed in frames else []
    through = inner[-1].f_code.co_qualname if inner else None
    return _line(blamed), through


def _is_called_by_watched_code(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller is not None and caller.f_trace is None:
        module = module_of(caller)
        if module.partition(".")[0] not in trust.PURE_MODULES:
            return False
        caller = caller.f_back
    return caller is not None


def _is_leaf(value: object) -> bool:
    return value is MISSING or type(value) is Number or isinstance(value, (Tensor, *PLAIN))
