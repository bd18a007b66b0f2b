"""Making the param store answer from overrides, beneath all handlers, and forget the call."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyro
from pyro.params.param_store import ParamStoreDict
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.distributions.constraints import Constraint

from pyro_amp._internal._upstream import HANDLER_STACK, STORE_DICTS, store_param, stored_constraints
from pyro_amp._internal.params import ParamCollector

InitialValue = Tensor | Callable[[], Tensor]
# Given a name, its initial value if any, and its constraint: the value to use, or None.
Layer = Callable[[str, InitialValue | None, Constraint | None], Tensor | None]


class _Layers(threading.local):
    """This thread's functional calls."""

    def __init__(self) -> None:
        self.active: list[Layer] = []
        self.copies: dict[str, dict] = {}  # Of the store's dicts, to be dropped after the call.


_layers = _Layers()


def is_training() -> bool:
    """Whether an SVI step is collecting parameters to update."""
    return any(
        handler.param_only
        if isinstance(handler, TraceMessenger)
        else isinstance(handler, ParamCollector)
        for handler in HANDLER_STACK
    )


def site_value(value: Tensor, original: Tensor | None) -> Tensor:
    """A view of the caller's tensor for a param site, since Pyro writes attributes on it."""
    view = value.view_as(value)
    leaf = original if original is not None and is_training() else view
    view.unconstrained = weakref.ref(leaf)  # type: ignore[attr-defined]
    return view


def _answer(name: str, init: InitialValue | None, constraint: Constraint | None) -> Tensor | None:
    for layer in reversed(_layers.active):
        if (value := layer(name, init, constraint)) is not None:
            return value
    return None


class _PerThread:
    """One of the store's dicts: this thread's copy if it has one, and otherwise the real one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, store: ParamStoreDict, owner: type) -> dict:
        return (_layers.copies or vars(store))[self._name]

    def __set__(self, store: ParamStoreDict, value: dict) -> None:
        (_layers.copies or vars(store))[self._name] = value


class _LayeredStore(ParamStoreDict):
    """The store's class during calls. In a thread that makes none, it acts as ever."""

    def __getitem__(self, name: str) -> Tensor:
        value = _answer(name, None, None)
        return super().__getitem__(name) if value is None else value

    def __setitem__(self, name: str, new_constrained_value: Tensor) -> None:
        try:
            super().__setitem__(name, new_constrained_value)
        except RuntimeError:  # torch.func forbids making a leaf, and this one will be forgotten.
            if not _layers.copies:
                raise
            constraint = stored_constraints()[name]
            store_param(name, transform_to(constraint).inv(new_constrained_value), constraint)

    def setdefault(
        self,
        name: str,
        init_constrained_value: InitialValue,
        constraint: Constraint = constraints.real,
    ) -> Tensor:
        value = _answer(name, init_constrained_value, constraint)
        if value is None:
            return super().setdefault(name, init_constrained_value, constraint)
        return value


for _name in STORE_DICTS:
    setattr(_LayeredStore, _name, _PerThread(_name))


class _Installation:
    """Shared by nested and concurrent calls: the first sets it up, and the last takes it down."""

    lock = threading.Lock()
    users = 0


@contextmanager
def layered(layer: Layer) -> Iterator[None]:
    """Within the block, this thread's store asks `layer` first, and then forgets what it got."""
    store, shared = pyro.get_param_store(), _Installation
    with shared.lock:
        store.__class__ = _LayeredStore
        shared.users += 1
        # Parameters first made in an SVI step must stay, or they could never train.
        if not _layers.active and not is_training():
            _layers.copies = {name: vars(store)[name].copy() for name in STORE_DICTS}
    _layers.active.append(layer)
    try:
        yield
    finally:
        _layers.active.remove(layer)
        if not _layers.active:
            _layers.copies = {}
        with shared.lock:
            shared.users -= 1
            if not shared.users:
                store.__class__ = ParamStoreDict
