"""The checkpoint of a `fit`: what it adds to the file, and whether a file is of this run."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from pyro.optim import PyroLRScheduler, PyroOptim

from pyro_amp._internal.files import StrPath, prepare_to_save
from pyro_amp._internal.warnings import warn
from pyro_amp.optim.arguments import per_parameter
from pyro_amp.train import optimizers
from pyro_amp.train.fit.digest import digest
from pyro_amp.train.fit.keywords import Keywords
from pyro_amp.train.fit.options import Options
from pyro_amp.train.stepper import Stepper


class Checkpoint:
    def __init__(self, path: StrPath, stepper: Stepper, options: Options) -> None:
        self._path, self._stepper, self._options = Path(path).absolute(), stepper, options
        self._data = digest([options.args, options.loader])
        self._held_out, self._keywords = digest(options.validation), Keywords(options.kwargs)

    def open(self, may_go_back: bool) -> dict[str, Any] | None:
        """Load the file if there is one, and return the loop's progress as `save` got it."""
        path, stepper, group = self._path, self._stepper, self._stepper.group
        group.together("fit", lambda: prepare_to_save(path) if group.rank == 0 else None)
        if not group.any(os.path.exists(path)):
            return None
        saved = stepper.read(path)
        if not may_go_back:
            self._compare_with_memory(saved)
        fit = stepper.load(saved, path)
        if fit is None:  # Written by `SVI.save`, which knows no losses.
            if self._options.loader is not None and stepper.state.steps_taken:
                warn(
                    f"{path} is from svi.save, which keeps no loader's position, so fit begins a "
                    "new epoch. For an exact resume, let fit write the file: pass checkpoint= "
                    "and checkpoint_every= from the start."
                )
            return {"losses": torch.full((stepper.state.steps_taken,), math.nan)}
        self._compare_settings(fit.get("settings", {}))
        has_same_keywords = "kwargs" not in fit or self._keywords.resume(fit["kwargs"])
        if fit.get("group_size", group.size) != group.size:  # These were of other shards.
            return {**fit, "parts": {}, "unfinished": None, "position": _unchecked(fit["position"])}
        if self._options.validation is not None and fit.get("validation") != self._held_out:
            if fit.get("held_out"):
                warn(
                    f"{path} was scored on another validation set, so fit forgets its held-out "
                    "losses and its best state. To keep them, pass the same set."
                )
            fit = _without_scores(fit)
        if fit.get("data", self._data) != self._data or not has_same_keywords:
            warn(
                f"{path} was trained on other data or arguments than these, and fit continues "
                "from it. To start afresh, delete it or name another checkpoint."
            )
            return {**fit, "position": _unchecked(fit["position"])}
        return fit

    def save(self, progress: dict[str, Any]) -> None:
        optim, group = self._stepper.parts.optim, self._stepper.group
        settings = _settings(optim, optimizers.get_state(optim))
        origin = {"data": self._data, "settings": settings, "group_size": group.size}
        given = {"kwargs": self._keywords.state_dict(), "validation": self._held_out}
        self._stepper.save(self._path, {**progress, **origin, **given})

    def _compare_with_memory(self, saved: dict[str, Any]) -> None:
        if saved["steps"] < (taken := self._stepper.state.steps_taken):
            raise ValueError(
                f"{self._path} is from step {saved['steps']}, but this SVI has taken {taken}, "
                "which resuming would lose. To keep them, name another checkpoint or call "
                "svi.save(path) first. To go back, call svi.load(path) first."
            )
        if saved["steps"] == taken:
            there = _rates(saved["optimizer"])
            for name, rate in _rates(optimizers.get_state(self._stepper.parts.optim)).items():
                if there.get(name, rate) != rate:
                    return self._warn_of_rate(f"has the rate {there[name]}, not {rate}")

    def _compare_settings(self, saved: dict[str, dict]) -> None:
        for name, given in _settings(self._stepper.parts.optim, saved).items():
            old = saved.get(name, given)
            if keys := [key for key in {**given, **old} if given.get(key) != old.get(key)]:
                there, here = ({key: table.get(key) for key in keys} for table in (old, given))
                return self._warn_of_rate(f"began with {there}, not {here}")

    def _warn_of_rate(self, difference: str) -> None:
        warn(
            f"The optimizer in {self._path} {difference}, and fit continues with the file's. To "
            "use yours: svi.load(path), set svi.optim to a new one, and name another checkpoint."
        )


def _without_scores(fit: dict[str, Any]) -> dict[str, Any]:
    return {
        **fit,
        "held_out": [],
        "best_step": None,
        "reason": None if fit.get("reason") == "validation" else fit.get("reason"),
        "parts": {k: v for k, v in fit.get("parts", {}).items() if k != "validation"},
        "unfinished": fit.get("unfinished") and _without_scores(fit["unfinished"]),
    }


def _unchecked(position: dict[str, Any] | None) -> dict[str, Any] | None:
    """Other batches are to be expected."""
    return position and {key: value for key, value in position.items() if key != "witness"}


def _rates(state: dict[str, Any]) -> dict[str, Any]:
    return {k: v.get("optimizer", v)["param_groups"][0].get("lr") for k, v in state.items()}


def _settings(optim: PyroOptim, names: Any) -> dict[str, dict]:
    """The plain options that `optim` gives new parameters of these names; "" is the scheduler."""
    tables = {"": optim.kwargs if isinstance(optim, PyroLRScheduler) else {}}
    for name in filter(None, names):
        tables[name] = per_parameter(optim.pt_optim_args, name, "optim_args")
    return {
        name: {k: v for k, v in table.items() if _is_plain(v)} for name, table in tables.items()
    }


def _is_plain(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple)
    return all(map(_is_plain, value)) if is_sequence else isinstance(value, int | float | str)
