"""One parameter's optimizer state, in Pyro's format."""

import copy
import inspect
from dataclasses import dataclass
from typing import Self

from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor
from torch.optim import Optimizer, SparseAdam, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from pyro_amp._internal._upstream import is_transformed_by_dct, mark_stepped
from pyro_amp.optim.batches import SEPARABLE, bare_method
from pyro_amp.optim.row_wise import AGES

# Beside "scheduler" and "optimizer": the arguments of schedule steps still to be taken.
MISSED = "missed_steps"
OptimObj = Optimizer | LRScheduler  # What Pyro keeps for each parameter in `optim_objs`.
_SCHEDULER_OPTIONS = {
    option
    for kind in vars(lr_scheduler).values()
    if isinstance(kind, type) and issubclass(kind, LRScheduler)
    for option in inspect.signature(kind).parameters
}


def optimizer_of(optim_obj: OptimObj) -> Optimizer:
    """The optimizer itself, or the one inside a scheduler."""
    return getattr(optim_obj, "optimizer", optim_obj)  # type: ignore[arg-type]


def has_momentum(param: Tensor, optim_obj: OptimObj | None) -> bool:
    """Whether a step without a gradient still moves the parameter."""
    if optim_obj is None:
        return False
    optimizer = optimizer_of(optim_obj)
    state = optimizer.state.get(param, {})
    return bool(state) and AGES not in state and not isinstance(optimizer, SparseAdam)


def state_of(optim_obj: OptimObj) -> dict:
    """Its state as Pyro saves it. The tensors are not copies."""
    optimizer = optimizer_of(optim_obj)
    saved = bare_method(type(optimizer), "state_dict")(optimizer)
    saved["state"] = {index: state for index, state in saved["state"].items() if state}
    if optimizer is optim_obj:
        return saved
    return {"scheduler": optim_obj.state_dict(), "optimizer": saved}


def without_scheduler(state: dict) -> dict:
    """The optimizer's own part of what `state_of` gave."""
    return state.get("optimizer", state)


def moments_of(state: dict) -> dict:
    """What the optimizer has gathered about its parameter, from the result of `state_of`."""
    return without_scheduler(state)["state"].get(0, {})


def _bridge_pyro_versions(optimizer: ClippedAdam, problem: str) -> None:
    """Only Pyro 1.9.2 has `centered_variance`: it needs the key, and 1.9.1 would ignore it."""
    options = optimizer.param_groups[0]
    if "centered_variance" in optimizer.defaults:
        options.setdefault("centered_variance", False)
    elif options.get("centered_variance"):
        raise ValueError(f"{problem} uses centered_variance. Upgrade to Pyro 1.9.2 to load it.")


def load_state(optim_obj: OptimObj, state: dict, name: str, param: Tensor) -> None:
    """Load what `state_of` gave, or raise `ValueError` if it is of another kind or shape."""
    optimizer = optimizer_of(optim_obj)
    state = copy.deepcopy(state)  # torch would go on writing into the caller's tensors.
    problem = f"The saved optimizer state of {name!r}"
    if ("scheduler" in state) != (optimizer is not optim_obj):
        had = "with" if "scheduler" in state else "without"
        raise ValueError(f"{problem} was made {had} a scheduler. Load it into the same kind.")
    # Filling in defaults, as torch does on loading, fails on another optimizer's state.
    wrong_kind = ValueError(
        f"{problem} is not that of a {type(optimizer).__name__}. Use the optimizer that saved it."
    )
    try:
        bare_method(type(optimizer), "load_state_dict")(optimizer, without_scheduler(state))
    except KeyError as error:
        raise wrong_kind from error
    if isinstance(optimizer, ClippedAdam):
        _bridge_pyro_versions(optimizer, problem)
    if not optimizer.defaults.keys() - {"differentiable"} <= optimizer.param_groups[0].keys():
        raise wrong_kind
    if type(optimizer) in SEPARABLE and not is_transformed_by_dct(param):
        for key, value in optimizer.state.get(param, {}).items():
            is_moment = isinstance(value, Tensor) and value.dim() and not key.endswith("_var")
            if is_moment and value.shape != param.shape[: value.dim() if key == AGES else None]:
                raise ValueError(
                    f"{problem} has shape {tuple(value.shape)}, but the parameter has "
                    f"{tuple(param.shape)}. Load the state that was saved with this model."
                )
    if optimizer is not optim_obj:
        # A scheduler would take another's options, and give those of one name its own meaning.
        if _SCHEDULER_OPTIONS & (optim_obj.state_dict().keys() ^ state["scheduler"].keys()):
            raise ValueError(
                f"{problem} is not that of a {type(optim_obj).__name__}. Use the scheduler that "
                "saved it."
            )
        optim_obj.load_state_dict(state["scheduler"])
        mark_stepped(optimizer)
        for args, kwargs in state.get(MISSED, ()):
            optim_obj.step(*args, **kwargs)


@dataclass
class DetachedOptimizer:
    """An optimizer cut loose from its parameter, so that it does not keep that alive."""

    optim_obj: OptimObj
    limits: dict[str, float]
    state: dict | None = None

    def detach(self, param: Tensor) -> Self:
        optimizer = optimizer_of(self.optim_obj)
        optimizer.param_groups[0]["params"] = []
        self.state = optimizer.state.pop(param, None)
        return self

    def attach(self, param: Tensor) -> None:
        optimizer = optimizer_of(self.optim_obj)
        optimizer.param_groups[0]["params"] = [param]
        if self.state is not None:
            optimizer.state[param] = self.state
