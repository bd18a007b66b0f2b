"""Reading and setting the state and the rates of an optimizer, ours or Pyro's."""

import copy
from collections.abc import Iterator
from typing import Any

import pyro
from pyro.optim import PyroOptim

from pyro_amp._internal._upstream import waiting_state
from pyro_amp.optim import AmpOptim
from pyro_amp.optim.state import optimizer_of

# In a param group or a scheduler.
_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "max_lrs")


def get_state(optim: PyroOptim) -> dict[str, Any]:
    if isinstance(optim, AmpOptim):
        return optim.registry.get_state()
    state = {**waiting_state(optim), **optim.get_state()}
    if state.pop(None, None) and pyro.settings.get("module_local_params"):
        raise ValueError(
            "Pyro's optimizers cannot name module-local parameters. Use pyro_amp.optim."
        )
    return state


def replace_state(optim: PyroOptim, state: dict[str, Any]) -> None:
    if isinstance(optim, AmpOptim):
        optim.replace_state(state)
    else:  # Pyro's reads loaded state only for parameters that it has not met.
        optim.optim_objs.clear()
        waiting_state(optim).clear()
        optim.set_state(copy.deepcopy(state))


def rates(optim: PyroOptim) -> list[float]:
    """The present rate of each parameter that has been stepped, from the lowest up."""
    groups = (optimizer_of(stepper).param_groups[0] for stepper in optim.optim_objs.values())
    return sorted(float(group["lr"]) for group in groups if "lr" in group)


def scale_rates(optim: PyroOptim, factor: float) -> None:
    for table in _tables(optim):
        for key in table.keys() & _RATE_KEYS:
            old = table[key]
            table[key] = [rate * factor for rate in old] if isinstance(old, list) else old * factor


def _tables(optim: PyroOptim) -> Iterator[dict[str, Any]]:
    """The dicts that hold rates, in live optimizers and in state that is loaded but not used."""
    for stepper in optim.optim_objs.values():
        yield from optimizer_of(stepper).param_groups
        yield vars(stepper)
    waiting = optim.registry.waiting if isinstance(optim, AmpOptim) else waiting_state(optim)
    for state in waiting.values():
        yield from state.get("optimizer", state)["param_groups"]
        yield state.get("scheduler", {})
