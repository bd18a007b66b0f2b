"""Making the param store answer from overrides, beneath all handlers, and forget the call."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
from pyro.params.param_store import ParamStoreDict
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor
from torch.distributions import constraints, transform_to

from pyro_amp._internal._upstream import HANDLER_STACK, STORE_DICTS, store_param, stored_constraints
from pyro_amp._internal.params import ParamCollector

# Given a name, its initial value if any, and its constraint: the value to use, or None.
Layer = Callable[[str, Any, Any], Tensor | None]


class _Layers(threading.local):
    def __init__(self) -> None:
        self.active: list[Layer] = []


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
    """Pyro writes attributes on a param site's value, so give it a view of the caller's tensor."""
    view: Any = value.view_as(value)
    view.unconstrained = weakref.ref(original if original is not None and is_training() else view)
    return view


def _answer(name: str, init: Any, constraint: Any) -> Tensor | None:
    for layer in reversed(_layers.active):
        if (value := layer(name, init, constraint)) is not None:
            return value
    return None


class _LayeredStore(ParamStoreDict):
    def __getitem__(self, name: str) -> Tensor:
        value = _answer(name, None, None)
        return super().__getitem__(name) if value is None else value

    def __setitem__(self, name: str, new_constrained_value: Tensor) -> None:
        try:
            super().__setitem__(name, new_constrained_value)
        except RuntimeError:  # torch.func forbids making a leaf, and this one will be forgotten.
            if is_training():
                raise
            constraint = stored_constraints()[name]
            store_param(name, transform_to(constraint).inv(new_constrained_value), constraint)

    def setdefault(
        self, name: str, init_constrained_value: Any, constraint: Any = constraints.real
    ) -> Tensor:
        value = _answer(name, init_constrained_value, constraint)
        if value is None:
            return super().setdefault(name, init_constrained_value, constraint)
        return value


class _Installation:
    """Shared by nested and concurrent calls: the first sets it up, and the last takes it down."""

    lock = threading.Lock()
    users = 0
    saved: dict[str, Any] = {}


@contextmanager
def layered(layer: Layer) -> Iterator[None]:
    store, shared = pyro.get_param_store(), _Installation
    with shared.lock:
        if not shared.users:
            # Parameters first made in an SVI step must stay, or they could never train.
            forgotten = () if is_training() else STORE_DICTS
            shared.saved = {key: vars(store)[key] for key in forgotten}
            vars(store).update({key: value.copy() for key, value in shared.saved.items()})
            store.__class__ = _LayeredStore
        shared.users += 1
    _layers.active.append(layer)
    try:
        yield
    finally:
        _layers.active.remove(layer)
        with shared.lock:
            shared.users -= 1
            if not shared.users:
                store.__class__ = ParamStoreDict
                vars(store).update(shared.saved)
                shared.saved = {}
