"""Reading and setting the state and the rates of an optimizer, ours or Pyro's."""

import copy
from collections.abc import Iterable, Iterator

import pyro
from pyro.optim import PyroLRScheduler, PyroOptim

from pyro_amp._internal._upstream import waiting_state
from pyro_amp.optim import AmpOptim
from pyro_amp.optim.arguments import per_parameter
from pyro_amp.optim.state import optimizer_of, without_scheduler

# In a param group or a scheduler.
_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "max_lrs")
_CLASS = "<class>"  # Among the names of parameters.


def get_state(optim: PyroOptim) -> dict:
    """The state of each parameter by name, with what is loaded but not yet used."""
    if isinstance(optim, AmpOptim):
        return optim.registry.get_state()
    state = {**waiting_state(optim), **optim.get_state()}
    if state.pop(None, None) and pyro.settings.get("module_local_params"):
        raise ValueError(
            "Pyro's optimizers cannot name module-local parameters. Use pyro_amp.optim."
        )
    return state


def replace_state(optim: PyroOptim, state: dict) -> None:
    """Set the state, and forget that of any other parameter."""
    if isinstance(optim, AmpOptim):
        optim.replace_state(state)
    else:  # Pyro's reads loaded state only for parameters that it has not met.
        optim.optim_objs.clear()
        waiting_state(optim).clear()
        optim.set_state(copy.deepcopy(state))


def settings(optim: PyroOptim, names: Iterable[str]) -> dict[str, dict]:
    """The plain options that `optim` gives new parameters of these names; "" is the scheduler."""
    tables = {"": optim.kwargs if isinstance(optim, PyroLRScheduler) else {}}
    tables[_CLASS] = {"optimizer": getattr(optim.pt_optim_constructor, "__name__", "")}
    for name in (name for name in names if name and name != _CLASS):
        tables[name] = per_parameter(optim.pt_optim_args, name, "optim_args")
    return {
        name: {k: v for k, v in table.items() if _is_plain(v)} for name, table in tables.items()
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str)


def rates(optim: PyroOptim) -> list[float]:
    """The present rate of each parameter that has been stepped, from the lowest up."""
    groups = (optimizer_of(optim_obj).param_groups[0] for optim_obj in optim.optim_objs.values())
    return sorted(float(group["lr"]) for group in groups if "lr" in group)


def saved_rates(state: dict) -> dict[str, float | None]:
    """The rate of each parameter in the result of `get_state`."""
    return {
        name: without_scheduler(own)["param_groups"][0].get("lr") for name, own in state.items()
    }


def scale_rates(optim: PyroOptim, factor: float) -> None:
    """Multiply every learning rate, a scheduler's too, by `factor`."""
    for table in _tables(optim):
        for key in table.keys() & _RATE_KEYS:
            old = table[key]
            table[key] = [rate * factor for rate in old] if isinstance(old, list) else old * factor


def _tables(optim: PyroOptim) -> Iterator[dict]:
    """The dicts that hold rates, in live optimizers and in state that is loaded but not used."""
    for optim_obj in optim.optim_objs.values():
        yield from optimizer_of(optim_obj).param_groups
        yield vars(optim_obj)
    waiting = optim.registry.waiting if isinstance(optim, AmpOptim) else waiting_state(optim)
    for state in waiting.values():
        yield from without_scheduler(state)["param_groups"]
        yield state.get("scheduler", {})
