"""The private names of Pyro and Python that only the launcher uses. Each has a contract test."""

import inspect
import runpy
from collections.abc import Callable
from typing import Any

import pyro
from pyro.optim import PyroLRScheduler, PyroOptim
from pyro.optim.optim import _load_state_dict
from torch import Tensor

from pyro_amp._internal._upstream import waiting_state


def admit_to_optim(optim: Any, param: Tensor, make: Callable) -> None:
    """What a stock `PyroOptim` does on meeting a parameter, short of the step.

    `make(constructor, param, options)` builds the torch optimizer, unless a subclass has its way.
    """
    get_optim = getattr(optim._get_optim, "__func__", None)
    if get_optim not in (PyroOptim._get_optim, PyroLRScheduler._get_optim):
        made = optim._get_optim(param)
    else:
        made = make(optim.pt_optim_constructor, param, optim._get_optim_args(param))
        if get_optim is PyroLRScheduler._get_optim:
            made = optim.pt_scheduler_constructor(made, **optim.kwargs)
    optim.optim_objs[param], optim.grad_clip[param] = made, optim._get_grad_clip(param)
    name = pyro.get_param_store().param_name(param)
    if (state := waiting_state(optim).pop(name, None)) is not None:  # type: ignore[arg-type]
        _load_state_dict(made, state)


def clip_limits(optim: Any, param: Tensor) -> dict[str, float] | None:
    """How a stock `PyroOptim` clips this parameter's gradient. None if it is not in Pyro's way."""
    if (clip := optim.grad_clip[param]) is None:
        return {}
    is_pyros = getattr(clip, "__qualname__", "") == "PyroOptim._get_grad_clip.<locals>._clip_grad"
    if not (is_pyros and optim._clip_grad is PyroOptim._clip_grad):
        return None
    limits = inspect.getclosurevars(clip).nonlocals["grad_clip_args"]
    return {key: float(limit) for key, limit in limits.items() if limit is not None}


# What `python -m` itself calls. The public functions put the old `__main__` back before exit.
run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
