"""The state of every global random generator that a model may draw from."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

RandomState = dict[str, Any]


def _accelerator() -> str | None:
    if torch.cuda.is_initialized():
        return "cuda"
    return "mps" if _HAS_MPS else None


_HAS_MPS = torch.backends.mps.is_available()


def torch_state() -> dict[str, Tensor]:
    """The CPU's generator and the current accelerator's; reading them needs no sync."""
    state = {"cpu": torch.default_generator.get_state()}
    if kind := _accelerator():
        state[kind] = getattr(torch, kind).get_rng_state()
    return state


def set_torch_state(state: dict[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"])
    for kind in ("cuda", "mps"):
        if kind in state and getattr(torch, kind).is_available():
            getattr(torch, kind).set_rng_state(state[kind])


def same_torch_state(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


def host_state() -> tuple[Any, Any]:
    """Python's and NumPy's generators, as plain comparable data."""
    numpy_state: Any = np.random.get_state()
    name, keys, *rest = numpy_state
    return random.getstate(), (name, keys.tolist(), *rest)


def get_state() -> RandomState:
    return {"torch": torch_state(), "host": host_state()}


def set_state(state: RandomState) -> None:
    set_torch_state(state["torch"])
    python_state, numpy_state = state["host"]
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def seed_torch(value: int) -> None:
    torch.default_generator.manual_seed(value)
    if kind := _accelerator():
        getattr(torch, kind).manual_seed(value)


def seed(value: int) -> None:
    seed_torch(value)
    random.seed(value)
    np.random.seed(value % 2**32)
