"""The state of every global random generator that a model may draw from."""

import random
import sys
import threading
import traceback
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pyro_amp._internal import accelerator

RandomState = dict[str, Any]  # What `get_state` gives, and checkpoints hold.
# Packages whose helper threads come with a progress bar, a notebook or a test runner.
_DRAW_NOTHING = sys.stdlib_module_names | {
    "IPython",
    "execnet",
    "ipykernel",
    "tornado",
    "tqdm",
    "zmq",
}


def torch_state() -> dict[str, Tensor]:
    """The generators of the CPU and of every accelerator; reading them needs no sync.

    The current device is named by its type alone, so that a run can resume on another.
    """
    state = {"cpu": torch.default_generator.get_state()}
    if found := accelerator.in_use():
        kind, module = found
        state[kind] = module.get_rng_state()
        if (count := module.device_count()) > 1:
            others = (index for index in range(count) if index != module.current_device())
            state |= {f"{kind}:{index}": module.get_rng_state(index) for index in others}
    return state


def set_torch_state(state: dict[str, Tensor]) -> None:
    """Restore torch's generators, passing over devices that this machine lacks."""
    # A generator takes its state only from the CPU, and `map_location` may have moved it.
    torch.set_rng_state(state["cpu"].cpu())
    for name in sorted(state.keys() - {"cpu"}, reverse=True) if len(state) > 1 else ():
        kind, _, index = name.partition(":")
        module = getattr(torch, kind, None)
        if module is not None and int(index or 0) < module.device_count():
            module.set_rng_state(state[name].cpu(), *([int(index)] if index else []))


def same_torch_state(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


def host_state() -> tuple[tuple, tuple]:
    """Python's and NumPy's generators, as plain comparable data."""
    name, keys, *rest = cast(tuple, np.random.get_state())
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
    if found := accelerator.in_use():
        (getattr(found[1], "manual_seed_all", None) or found[1].manual_seed)(value)


def seed(value: int) -> None:
    """Seed the generators that a `Sandbox` would put back."""
    seed_torch(value)
    if not is_shared():
        random.seed(value)
        np.random.seed(value % 2**32)


def is_shared() -> bool:
    """Whether another thread may draw from Python's and NumPy's generators, as a loader's can.

    They must then never be rewound, or it would get the same numbers twice.
    """
    if threading.active_count() == 1:
        return False
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = (traceback.walk_stack(frame) for frame in frames.values())
    modules = {frame.f_globals.get("__name__") or "" for stack in stacks for frame, _ in stack}
    packages = {module.partition(".")[0] for module in modules}
    return "concurrent" in packages or not packages <= _DRAW_NOTHING
