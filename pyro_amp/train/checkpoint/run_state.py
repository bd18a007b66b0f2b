"""The whole state of an `SVI`, to and from a dict."""

import copy
from collections.abc import Callable
from typing import Any

import pyro
from pyro.optim import PyroOptim
from torch import nn

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import waiting_state
from pyro_amp._internal.files import plain
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.optim import AmpOptim
from pyro_amp.train.checkpoint.format import FORMAT, VERSION
from pyro_amp.train.checkpoint.values import Mismatch, Restoration, gather


class Checkpoints:
    """A load has two halves: what exists is set at once, and lazy state at the next step."""

    def __init__(self, svi: Any) -> None:
        self._svi = svi
        self.restoration: Restoration | None = None  # While some values are unclaimed.
        self.take_back: Callable[[], None] | None = None  # Between the two halves.
        self._module_arguments: list[nn.Module] = []

    @property
    def is_unsettled(self) -> bool:
        return self.take_back is not None

    def roots(self) -> dict[str, Any]:
        svi = self._svi
        return {"model": svi.model, "guide": svi.guide, "arguments": self._module_arguments}

    def state(self, fit_progress: dict[str, Any] | None = None) -> dict[str, Any]:
        state = {"format": FORMAT, "version": VERSION, **gather(self.roots(), self._svi._params)}
        if self.restoration is not None:
            self.restoration.add_unclaimed(state)
        return plain({**state, **self._training_state(), "fit": fit_progress})

    def load(self, state: dict[str, Any], source: Any) -> None:
        svi = self._svi
        earlier = copy.deepcopy(self._training_state())
        pending = self.restoration, self.take_back
        restoration = Restoration(state, source, self.roots(), svi._params)

        def take_back() -> None:
            restoration.undo()
            self._set_training_state(earlier)
            self.restoration, self.take_back = pending

        try:
            self._set_training_state(state)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            take_back()
            raise ValueError(f"Cannot load {source}: {error}") from error
        self.restoration, self.take_back = restoration, take_back

    def settle(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Finish a load, now that there are arguments with which to create lazy parameters."""
        given = (*args, *kwargs.values())
        self._module_arguments = [value for value in given if isinstance(value, nn.Module)]
        restoration, take_back = self.restoration, self.take_back
        if restoration is None or take_back is None:
            return
        used = self._svi._params
        try:
            restoration.claim_existing(self.roots(), {})
            if not (used and restoration.is_complete):
                try:
                    with restoration, ParamCollector() as collector:
                        self._svi._dry_run(args, kwargs)
                finally:
                    if restoration.mismatch is not None:
                        raise restoration.mismatch
                used = collector.params
                restoration.claim_existing(self.roots(), used)
        except Mismatch:
            take_back()
            raise
        restoration.commit()
        self.restoration, self.take_back = None if restoration.is_complete else restoration, None
        restoration.report_unclaimed()
        if absent := restoration.absent(used):
            warn(f"{restoration.source} has no value for {some_of(absent)}, which keep their own.")

    def _training_state(self) -> dict[str, Any]:
        svi = self._svi
        return {
            "optimizer": _optimizer_state(svi.optim),
            "loss": svi._elbo.state_dict() if isinstance(svi._elbo, AmpELBO) else {},
            "random": random_state.get_state(),
            "steps": svi.steps_taken,
            "skipped_steps": svi._skips.total,
        }

    def _set_training_state(self, state: dict[str, Any]) -> None:
        svi = self._svi
        _set_optimizer_state(svi.optim, state["optimizer"])
        if state["loss"] and isinstance(svi._elbo, AmpELBO):
            svi._elbo.load_state_dict(state["loss"])
        random_state.set_state(state["random"])
        svi.steps_taken, svi._skips.total = state["steps"], state["skipped_steps"]


def _optimizer_state(optim: PyroOptim) -> dict[str, Any]:
    if isinstance(optim, AmpOptim):
        return optim._registry.get_state()
    state = {**waiting_state(optim), **optim.get_state()}
    if state.pop(None, None) and pyro.settings.get("module_local_params"):
        raise ValueError(
            "Pyro's optimizers cannot name module-local parameters. Use pyro_amp.optim."
        )
    return state


def _set_optimizer_state(optim: PyroOptim, state: dict[str, Any]) -> None:
    if isinstance(optim, AmpOptim):
        optim._replace_state(state)
    else:  # Pyro's reads loaded state only for parameters that it has not met.
        optim.optim_objs.clear()
        waiting_state(optim).clear()
        optim.set_state(copy.deepcopy(state))
