"""Noting the Python state that a model can reach, to tell what has changed and to put it back."""

import io
import operator
import random
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import pyro
import torch
from torch import Tensor, nn

from pyro_amp._internal._upstream import STORE_DICTS
from pyro_amp._internal.modules import global_names, is_installed, is_opaque, reachable
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import is_library

MISSING = object()
_MOST_COPIED = 2**18  # Larger arrays are taken for data, which a model does not write to.
# The kinds of random generator, each with how to read and how to set its state.
GENERATORS: dict[type, tuple[Callable, Callable]] = {
    # A generator takes its state only from the CPU, and `map_location` may have moved it.
    torch.Generator: (torch.Generator.get_state, lambda own, state: own.set_state(state.cpu())),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}
_TRANSPARENT = (dict, list, tuple, set, deque, FunctionType, MethodType, partial, SimpleNamespace)


class Variable(NamedTuple):
    """An attribute, an item, a global or a closure variable."""

    holder: dict | type | CellType
    key: Hashable

    def read(self) -> object:
        if isinstance(self.holder, CellType):
            with suppress(ValueError):  # Not assigned yet.
                return self.holder.cell_contents
            return MISSING
        table: Mapping = vars(self.holder) if isinstance(self.holder, type) else self.holder
        return table.get(self.key, MISSING)

    def write(self, value: object) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, type):
            setattr(self.holder, str(self.key), value)
        elif value is MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class PythonState:
    """What `roots` can reach, as it is now. Tensors are noted by identity, not by value.

    Objects of other libraries are left out: their threads and files would not go back with them.

    Attributes:
        variables: Each variable with its value, by a path of names.
        modules, generators: The torch modules and the random generators that were reached.
        has_iterator: Whether one was reached, which nothing can put back once it has advanced.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.variables: dict[str, tuple[Variable, object]] = {}
        self.modules: list[nn.Module] = []
        self.generators: list[object] = []
        self.has_iterator = False
        self._tables: list[tuple[dict, set]] = []  # With their keys.
        self._collections: list[tuple[list | deque | set, list]] = []  # With their items.
        self._fields: set[int] = set()  # The ids of those tables that hold an object's attributes.
        for path, value in reachable(roots, self._is_left_out):
            self._note(path, value)

    def _is_left_out(self, value: object) -> bool:
        if is_opaque(value):
            return True
        if type(value) in GENERATORS:
            self.generators.append(value)
        self.has_iterator |= isinstance(value, Iterator) and not isinstance(value, io.IOBase)
        kind = value if isinstance(value, type) else type(value)
        if isinstance(value, (nn.Module, *_TRANSPARENT)) or kind.__module__ == "__main__":
            return False
        is_pyros = str(kind.__module__).partition(".")[0] in ("pyro", "torch")
        return not is_pyros and (is_library(kind.__module__) or is_installed(kind.__module__))

    def _note(self, path: str, value: object) -> None:
        variables: list[Variable] = []
        if isinstance(value, FunctionType):
            code = value.__code__
            variables += map(Variable, value.__closure__ or (), code.co_freevars)
            if not is_library(value.__module__):
                names = dict.fromkeys([*global_names(code), *code.co_names])
                variables += [
                    Variable(value.__globals__, n) for n in names if n in value.__globals__
                ]
        elif isinstance(value, list | deque | set):
            self._collections.append((value, list(value)))
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            self._fields.update(id(own) for key, own in vars(value).items() if key[0] == "_")
        if isinstance(value, list | tuple) and len(value) < 64:  # They can change in place.
            items = ({index: item} for index, item in enumerate(value) if is_scalar_tensor(item))
            variables += [Variable(item, *item) for item in items]
        if isinstance(value, type):
            variables += [Variable(value, key) for key in vars(value) if not key.startswith("__")]
        elif isinstance(table := value if isinstance(value, dict) else _fields(value), dict):
            self._tables.append((table, set(table)))
            self._fields.update([] if table is value else [id(table)])
            variables += [Variable(table, key) for key in list(table)]
        for variable in variables:
            name = f"{path}.{variable.key}"
            while name in self.variables:
                name += "'"
            self.variables[name] = variable, variable.read()

    def changes(self, with_new_items: bool = True) -> list[Callable[[], object]]:
        """A function to undo each change since. New items of lists, dicts and sets may be left."""
        pairs = [pair for pair in self.variables.values() if pair[0].read() is not pair[1]]
        for table, keys in self._tables:
            if with_new_items or id(table) in self._fields:
                pairs += [(Variable(table, key), MISSING) for key in table.keys() - keys]
        undo: list[Callable[[], object]] = [partial(own.write, old) for own, old in pairs]
        for collection, items in self._collections:
            may_grow = not with_new_items and len(collection) > len(items)
            is_same = len(collection) == len(items) and all(map(operator.is_, collection, items))
            if not (is_same or may_grow):
                undo.append(partial(_refill, collection, items))
        return undo


def _fields(value: object) -> dict | None:
    return getattr(value, "__dict__", None)


def _refill(collection: list | deque | set, items: list) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


@contextmanager
def preserved(state: PythonState, with_new_items: bool = True) -> Iterator[Sandbox]:
    """A sandbox that also puts back `state`, with its small arrays, and the store's entries."""
    store = vars(pyro.get_param_store())
    tables = {name: dict(store[name]) for name in STORE_DICTS}

    def put_back() -> None:
        for undo in state.changes(with_new_items):
            undo()
        for name, entries in tables.items():
            store[name].clear()
            store[name].update(entries)

    with Sandbox(modules=state.modules) as sandbox:
        sandbox.on_roll_back(put_back)
        for value in {id(value): value for _, value in state.variables.values()}.values():
            if is_small_array(value, _MOST_COPIED):
                old = value.clone() if isinstance(value, Tensor) else value.copy()
                sandbox.on_roll_back(refill_array, value, old)
        for generator in state.generators:
            get_state, set_state = GENERATORS[type(generator)]
            sandbox.on_roll_back(set_state, generator, get_state(generator))
        yield sandbox


def is_small_array(value: object, most: int) -> TypeGuard[Tensor | np.ndarray]:
    """Whether this is an array of up to `most` numbers that no optimizer moves."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc" and value.size <= most
    if type(value) is not Tensor or value.requires_grad or value.is_nested or value.is_meta:
        return False
    return value.layout is torch.strided and value.numel() <= most


def refill_array(array: Any, values: Any) -> None:
    """Write into a tensor or a NumPy array, only if it differs: it may be expanded or read-only."""
    if array.shape == values.shape:
        are_nan = (array != array) & (values != values)
        if not ((array == values) | are_nan).all():
            (array.data if isinstance(array, Tensor) else array)[...] = values


def is_scalar_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether this is one number that no optimizer moves, such as a counter or a temperature."""
    return type(value) is Tensor and not value.requires_grad and value.numel() == 1
