"""All that a run needs to continue, to and from a dict."""

import copy
from collections.abc import Callable
from typing import Any

import pyro.infer
from pyro.optim import PyroOptim
from torch import Tensor, nn

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import waiting_state
from pyro_amp._internal.files import plain
from pyro_amp._internal.modules import find_modules
from pyro_amp._internal.params import ParamCollector
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.optim import AmpOptim
from pyro_amp.optim.skips import SkipCounter
from pyro_amp.train.checkpoint.format import FORMAT, VERSION
from pyro_amp.train.checkpoint.values import Mismatch, Restoration, gather


class RunState:
    """A load has two halves: what exists is set at once, and lazy state by `settle`.

    `parts` holds the model, guide, optimizer and loss, which a user may replace between steps.
    """

    def __init__(self, parts: pyro.infer.SVI, elbo: Any) -> None:
        if isinstance(elbo, type):
            raise TypeError(f"loss must be an instance: write loss={elbo.__name__}().")
        self.parts, self.elbo = parts, elbo
        self.steps_taken = 0
        self.params: dict[str, Tensor] = {}  # Those of the last step.
        self.restoration: Restoration | None = None  # While some loaded values are unclaimed.
        self.undo_load: Callable[[], None] | None = None  # Between the two halves.
        self._module_arguments: list[nn.Module] = []
        self._skips = SkipCounter()  # For Pyro's optimizers, which count none.

    @property
    def skips(self) -> SkipCounter:
        optim = self.parts.optim
        return optim.skips if isinstance(optim, AmpOptim) else self._skips

    def modules(self) -> dict[str, nn.Module]:
        model, guide = self.parts.model, self.parts.guide
        return find_modules({"model": model, "guide": guide, "arguments": self._module_arguments})

    def state_dict(self) -> dict[str, Any]:
        """This process's state. As with torch's, the tensors are not copies."""
        state = {"format": FORMAT, "version": VERSION, **gather(self.modules(), self.params)}
        if self.restoration is not None:
            self.restoration.add_unclaimed(state)
        return plain({**state, **self._training_state()})

    def load_state_dict(self, state: dict[str, Any], source: Any) -> None:
        """Take all of `state`, or on an error nothing. Messages call it `source`."""
        earlier = copy.deepcopy(self._training_state())
        pending = self.restoration, self.undo_load
        restoration = Restoration(state, source, self.modules(), self.params)

        def undo_load() -> None:
            restoration.undo()
            self._set_training_state(earlier)
            self.restoration, self.undo_load = pending

        try:
            self._set_training_state(state)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            undo_load()
            raise ValueError(f"Cannot load {source}: {error}") from error
        self.restoration, self.undo_load = restoration, undo_load

    def settle(self, args: tuple, kwargs: dict, dry_run: Callable[[tuple, dict], None]) -> None:
        """Finish a load, now that there are arguments with which to create lazy parameters."""
        given = (*args, *kwargs.values())
        self._module_arguments = [value for value in given if isinstance(value, nn.Module)]
        restoration, undo_load, used = self.restoration, self.undo_load, self.params
        if restoration is None or undo_load is None:
            return
        try:
            restoration.claim_existing(self.modules(), {})
            if not (used and restoration.is_complete):
                try:
                    with restoration, ParamCollector() as collector:
                        dry_run(args, kwargs)
                finally:
                    if restoration.mismatch is not None:
                        raise restoration.mismatch
                used = collector.params
                restoration.claim_existing(self.modules(), used)
        except Mismatch:
            undo_load()
            raise
        self.restoration, self.undo_load = None if restoration.is_complete else restoration, None
        restoration.commit(used)

    def _training_state(self) -> dict[str, Any]:
        return {
            "optimizer": _optimizer_state(self.parts.optim),
            "loss": self.elbo.state_dict() if isinstance(self.elbo, AmpELBO) else {},
            "random": random_state.get_state(),
            "steps": self.steps_taken,
            "skipped_steps": self.skips.total,
        }

    def _set_training_state(self, state: dict[str, Any]) -> None:
        _set_optimizer_state(self.parts.optim, state["optimizer"])
        if state["loss"] and isinstance(self.elbo, AmpELBO):
            self.elbo.load_state_dict(state["loss"])
        random_state.set_state(state["random"])
        self.steps_taken, self.skips.total = state["steps"], state["skipped_steps"]


def _optimizer_state(optim: PyroOptim) -> dict[str, Any]:
    if isinstance(optim, AmpOptim):
        return optim.registry.get_state()
    state = {**waiting_state(optim), **optim.get_state()}
    if state.pop(None, None) and pyro.settings.get("module_local_params"):
        raise ValueError(
            "Pyro's optimizers cannot name module-local parameters. Use pyro_amp.optim."
        )
    return state


def _set_optimizer_state(optim: PyroOptim, state: dict[str, Any]) -> None:
    if isinstance(optim, AmpOptim):
        optim.replace_state(state)
    else:  # Pyro's reads loaded state only for parameters that it has not met.
        optim.optim_objs.clear()
        waiting_state(optim).clear()
        optim.set_state(copy.deepcopy(state))
