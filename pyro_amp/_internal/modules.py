"""Finding the modules that a model reaches through closures, globals, attributes and containers."""

import dis
import functools
import logging
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import TypeVar

from pyro.infer import SVI
from pyro.optim import PyroOptim
from pyro.params.param_store import ParamStoreDict
from pyro.poutine import Trace
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from pyro_amp._internal._upstream import BOOKKEEPING
from pyro_amp._internal.warnings import is_library

Kind = TypeVar("Kind")
_SCALARS = (type(None), int, float, str, bytes)
_SEQUENCES: tuple[type[Iterable], ...] = (list, tuple, deque)
_OPAQUE = (*_SCALARS, Tensor, Trace, SVI, PyroOptim, Optimizer, DataLoader, ParamStoreDict)
_MACHINERY = tuple(f"pyro_amp.{n}" for n in "distributed jit launcher objectives train".split())
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
# Fields that lead on without adding to the path.
_PLUMBING = {
    FunctionType: ("__defaults__", "__kwdefaults__"),
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}


def find_modules(roots: Mapping[str, object]) -> dict[str, nn.Module]:
    """Find every module that `roots` can reach, by a path of names. Checkpoints hold the paths."""
    return by_path(reachable(roots), nn.Module)


def by_path(found: Iterable[tuple[str, object]], kind: type[Kind]) -> dict[str, Kind]:
    """Pick the instances of `kind`. Primes tell apart those that have the same path."""
    picked: dict[str, Kind] = {}
    for path, value in found:
        if isinstance(value, kind):
            while path in picked:
                path += "'"
            picked[path] = value
    return picked


def reachable(
    roots: Mapping[str, object], is_left_out: Callable[[object], bool] | None = None
) -> Iterator[tuple[str, object]]:
    """Give each object that `roots` can reach, with its path. Opaque ones are left out."""
    is_left_out = is_left_out or is_opaque
    seen: dict[int, object] = {}
    modules: set[str] = set()
    pending = deque(roots.items())
    installed: deque[tuple[str, object]] = deque()  # Followed last, so that other paths come first.
    while pending or installed:
        path, value = (pending or installed).popleft()
        if id(value) in seen:
            continue
        tree = value.named_modules(prefix=path) if isinstance(value, nn.Module) else [(path, value)]
        for path, part in tree:
            if id(part) in seen:
                continue
            seen[id(part)] = part
            if isinstance(part, nn.Module):
                while path in modules:
                    path += "'"
                modules.add(path)
            yield path, part
            for name, target in references(part):
                if not is_left_out(target):
                    pending.append((path if name is None else f"{path}.{name}", target))
            installed += ((f"{path}.{name}", target) for name, target in _package_globals(part))


@contextmanager
def eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put these modules in evaluation mode, and each back in its own mode afterwards."""
    modes = [(module, module.training) for module in modules]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def is_opaque(value: object) -> bool:
    """Whether a search for the user's state should not look inside `value`."""
    if isinstance(value, ModuleType | logging.Logger):
        return True
    if isinstance(value, type):
        return is_library(value.__module__)
    return isinstance(value, _OPAQUE) or str(type(value).__module__).startswith(_MACHINERY)


def is_installed(module_name: str) -> bool:
    """Whether this Python module belongs to an installed package, and not to the user's project."""
    return str(getattr(sys.modules.get(module_name), "__file__", "")).startswith(_INSTALLED)


def references(holder: object) -> Iterator[tuple[Hashable, object]]:
    """Give what `holder` refers to, each with its name in a path, or None."""
    if isinstance(holder, FunctionType):
        yield from _variables(holder)
    named: list[tuple[Hashable, object]] = []
    if isinstance(holder, dict):
        named += holder.items()
    for sequence in _SEQUENCES:
        if isinstance(holder, sequence):  # A subclass's own `__iter__` may shuffle or count.
            named += enumerate(sequence.__iter__(holder))
    for kind, fields in _PLUMBING.items():
        if isinstance(holder, kind):
            named += [(None, getattr(holder, field)) for field in fields]
    for key, value in list(getattr(holder, "__dict__", {}).items()):
        if isinstance(key, str) and not key.startswith("__") and key not in BOOKKEEPING:
            named.append((key, value))
    yield from ((None if isinstance(value, FunctionType) else key, value) for key, value in named)
    kinds = holder.__mro__ if isinstance(holder, type) else type(holder).__mro__
    kinds = tuple(kind for kind in kinds if not is_library(kind.__module__))
    for kind in kinds:
        slots = [k for k, v in vars(kind).items() if isinstance(v, MemberDescriptorType)]
        yield from ((None, getattr(holder, slot, None)) for slot in slots)
    yield from ((None, kind) for kind in kinds)


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents
    if not (is_library(function.__module__) or code.co_filename.startswith(_INSTALLED)):
        yield from _globals(function)


def _package_globals(function: object) -> Iterator[tuple[str, object]]:
    """Of an installed package's globals, those that may lead to a network: all would be slow."""
    if not isinstance(function, FunctionType) or is_library(function.__module__):
        return
    if function.__code__.co_filename.startswith(_INSTALLED):
        for name, value in _globals(function):
            is_own = _package(value) == _package(function) and not isinstance(value, type)
            may_hold = is_own or isinstance(value, dict | list | tuple)
            may_hold = may_hold and _uses_torch(function.__module__) and not is_opaque(value)
            if may_hold or isinstance(value, nn.Module):
                yield name, value


def _package(value: object) -> str:
    is_named = isinstance(value, ModuleType | FunctionType | type)
    owner = value if is_named else type(value)
    return str(owner.__name__ if isinstance(owner, ModuleType) else owner.__module__).split(".")[0]


@functools.cache
def _uses_torch(module_name: str) -> bool:
    values = list(getattr(sys.modules.get(module_name), "__dict__", {}).values())
    return any(_package(value) in ("torch", "pyro") for value in values)


def _globals(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name in global_names(code):
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType) and not is_library(value.__name__):
            yield from (item for item in list(vars(value).items()) if item[0] in code.co_names)
        else:
            yield name, value


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals that `code`, or a function defined in it, loads."""
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.extend(global_names(constant))
    return tuple(dict.fromkeys(names))
