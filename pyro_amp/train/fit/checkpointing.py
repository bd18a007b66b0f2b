"""The checkpoint of a `fit`: when it is saved, what it adds to the file, and whose run it holds."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path

import torch

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.files import StrPath, reserved
from pyro_amp._internal.python_state import is_scalar_tensor
from pyro_amp._internal.warnings import warn
from pyro_amp.train import optimizers
from pyro_amp.train.checkpoint.prediction import outline_guides
from pyro_amp.train.checkpoint.values import Holders, Mismatch, module_tensors
from pyro_amp.train.fit.fingerprint import Arguments, compare, constraint_fact, fingerprint
from pyro_amp.train.fit.old_checksums import digest, other_checksums
from pyro_amp.train.fit.options import Options
from pyro_amp.train.fit.sketch import differences, is_close, sketch, sketch_data
from pyro_amp.train.fit.variables import RunVariables
from pyro_amp.train.stepper import Stepper

_STEPS_BETWEEN_SAVES = 1000
_TRAINING_PER_SAVING = 20  # By default, the least time between saves, in times that one takes.


class Checkpoint:
    """The file of one call of `fit`.

    Attributes:
        every: A save can be due only when the count of steps is a multiple of this.
    """

    def __init__(self, path: StrPath, stepper: Stepper, options: Options) -> None:
        self._path, self._stepper, self._options = Path(path).absolute(), stepper, options
        self.every = options.checkpoint_every or _STEPS_BETWEEN_SAVES
        self._next_save = 0.0  # By the clock.
        self._is_same_objects = stepper.state.steps_taken > 0
        self._variables = RunVariables({**stepper.state.roots(), **self._given()})
        self._began = self._sketch_given()
        self._start = self._sketch_start()
        self._saved: dict = {}  # What the file says of its run, between loading and `verify`.
        self._saved_guides: dict = {}

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep other processes off the file, and raise now if it cannot be written."""
        group = self._stepper.group
        with ExitStack() as stack:
            group.together("fit", lambda: group.rank or stack.enter_context(reserved(self._path)))
            yield

    def is_due(self, steps: int) -> bool:
        if steps % self.every or self._options.checkpoint_every:
            return steps % self.every == 0
        return self._stepper.group.any(time.monotonic() >= self._next_save)

    def save(self, progress: dict, arguments: Arguments, is_last: bool) -> None:
        """Write the file. `arguments` are ones that a resume will be able to make again."""
        start, stepper, optim = time.monotonic(), self._stepper, self._stepper.parts.optim
        identity = {
            "fingerprint": fingerprint(stepper.state, arguments),
            # A rerun in this process gets the data as the run has left them.
            "given": [self._began, *([self._sketch_given()] if is_last else [])],
            "has_own_validation": callable(self._options.validation),
            "scheduler_interval": self._options.scheduler_interval,
            "start": self._start,
            "variables": self._variables.state_dict(),
            "settings": optimizers.settings(optim, optimizers.get_state(optim)),
            "group_size": stepper.group.size,
        }
        stepper.save(self._path, {**progress, **identity})
        self._next_save = (now := time.monotonic()) + _TRAINING_PER_SAVING * (now - start)

    @contextmanager
    def opened(self, may_go_back: bool) -> Iterator[dict | None]:
        """Load the file if there is one, and give the loop's progress as `save` got it.

        An error inside, as from `verify`, takes the load back.
        """
        stepper = self._stepper
        if not stepper.group.any(os.path.exists(self._path)):
            yield None
            return
        saved = stepper.read(self._path)
        # A file that is refused needs no other remarks.
        with (
            warnings.catch_warnings(record=True, action="always") as remarks,
            stepper.undone_on_error(self._given()),
        ):
            try:
                yield self._load(saved, may_go_back)
            except Mismatch as error:
                raise self._refusal([error.difference]) from None
        for remark in remarks:
            warnings.warn_explicit(remark.message, remark.category, remark.filename, remark.lineno)

    def _load(self, saved: dict, may_go_back: bool) -> dict:
        path, stepper, group = self._path, self._stepper, self._stepper.group
        if not may_go_back:
            self._compare_with_memory(saved)
        saved = _without_others_params(saved)
        self.refuse(lambda: _other_params(saved))
        fit, self._saved_guides = stepper.load(saved, path), saved.get("guides", {})
        if fit is None:  # Written by `SVI.save`.
            if self._options.loader is not None and stepper.state.steps_taken:
                warn(
                    f"{path} is from svi.save, which keeps no loader's position, so fit begins a "
                    "new epoch. For an exact resume, let fit write the file: pass checkpoint= "
                    "and checkpoint_every= from the start."
                )
            losses = (saved.get("report") or {}).get("losses", ())
            if len(losses) != stepper.state.steps_taken:  # Some were taken outside that `fit`.
                losses = torch.full((stepper.state.steps_taken,), math.nan)
            return {"losses": losses}
        self._saved = fit
        self._compare_settings(fit.get("settings", {}))
        interval = self._options.scheduler_interval
        if fit.get("scheduler_interval", interval) != interval:
            raise self._refusal([f"scheduler_interval, which was {fit['scheduler_interval']!r}"])
        is_divided_anew = fit.get("group_size", group.size) != group.size
        self.refuse(lambda: [] if is_divided_anew else other_checksums(fit, self._options))
        if isinstance(self._options.kwargs, MutableMapping):  # As release 0.2.0 saved them.
            self._options.kwargs.update(fit.get("kwargs", {}).get("changed", {}))
        if is_divided_anew:  # These were of other shards.
            position = fit["position"] and {**fit["position"], "last_batch": {}}
            return {**fit, "parts": {}, "unfinished": None, "position": position}
        self.refuse(lambda: self._other_start(fit.get("start"), saved))
        self._start = fit.get("start", self._start)
        if self._options.validation is not None and group.any(self._has_other_validation(fit)):
            if fit.get("held_out"):
                warn(
                    f"{path} was scored on another validation set, so fit forgets its held-out "
                    "losses and its best state. To keep them, pass the same set."
                )
            return _without_scores(fit)
        return fit

    def verify(
        self, arguments: Callable[..., Arguments], replay: Callable[[], tuple | None] | None
    ) -> None:
        """Finish the load, and raise if the file is of another program or other data.

        Args:
            arguments: Gives those for the model, with another batch if it is passed one.
            replay: Reads the loader's batch once more.
        """
        stepper, saved, self._saved = self._stepper, self._saved, {}
        is_divided_anew = saved.get("group_size") != stepper.group.size
        if "given" in saved and not is_divided_anew:
            self.refuse(lambda: self._other_data(saved["given"], "data"))
            self._began = {**self._began, "data": saved["given"][0]["data"]}
        try:
            stepper.prepare(*arguments())
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            if isinstance(error, Mismatch) or "fingerprint" not in saved:
                raise
            raise self._refusal([f"the model's run, which fails ({error})"]) from error
        if "fingerprint" in saved:
            self._variables.resume(saved["variables"], self._is_same_objects)
            runs = chain([arguments()], (arguments(replay and replay()) for _ in count()))
            self.refuse(lambda: compare(saved["fingerprint"], stepper.state, runs, is_divided_anew))
        # This much can be told without a fingerprint, as of a file from `SVI.save`.
        guides = outline_guides(stepper.state.modules())
        self.refuse(lambda: _other_latents(self._saved_guides, guides))

    def refuse(self, find_differences: Callable[[], list[str]]) -> None:
        """Raise on every rank if any of them finds that something differs from the file's run."""
        group = self._stepper.group
        by_rank = group.exchange(group.together("checking the checkpoint", find_differences))
        if found := list(dict.fromkeys(each for own in by_rank for each in own)):
            raise self._refusal(found)

    def _refusal(self, found: list[str]) -> ValueError:
        more = f"; and {len(found) - 6} more" if len(found) > 6 else ""
        return ValueError(
            f"{self._path} is from another model or other data, so fit cannot resume it. These "
            f"differ: {'; '.join(found[:6])}{more}. To start afresh, delete the file or name "
            "another checkpoint. To start from its values, call svi.load(path) and name another."
        )

    def _given(self) -> dict[str, object]:
        return {"args": self._options.args, "kwargs": self._options.kwargs}

    def _sketch_given(self) -> dict[str, dict]:
        """The fingerprint sees one batch or subsample, so the data are looked at too."""
        options = self._options
        keywords = {k: v for k, v in options.kwargs.items() if not is_scalar_tensor(v)}
        data = {f"args.{i}": v for i, v in enumerate(options.args) if not is_scalar_tensor(v)}
        if isinstance(options.loader, list | tuple):
            data["the number of batches"] = [len(options.loader)]
        return {
            "data": sketch_data({**data, "kwargs": keywords, "loader": options.loader}),
            "validation": sketch_data({"validation": options.validation}),
        }

    def _other_data(self, given: list[dict], key: str) -> list[str]:
        found = min((differences(each[key], self._began[key]) for each in given), key=len)
        return [f"the data in {path}" for path in found]

    def _has_other_validation(self, fit: dict) -> bool:
        if "given" not in fit:  # An earlier release's.
            return fit.get("validation") != digest(self._options.validation)
        is_other_kind = fit["has_own_validation"] != callable(self._options.validation)
        return is_other_kind or bool(self._other_data(fit["given"], "validation"))

    def _sketch_start(self) -> dict:
        """Sketch what the script has drawn before `fit`, and the tensors that a load overwrites."""
        holders = Holders(self._stepper.state.roots())
        tensors = module_tensors(holders.modules)
        tensors |= {path: vars(own)[key] for path, (own, key) in holders.attributes().items()}
        drawn = {path: sketch(t) for path, t in tensors.items() if t.requires_grad}
        return {
            "drawn": {**drawn, "": sketch(torch.get_rng_state())},
            "fixed": {path: sketch(t) for path, t in tensors.items() if not t.requires_grad},
        }

    def _other_start(self, start: dict | None, saved: dict) -> list[str]:
        """A buffer may differ as it was drawn anew; but not if all else was drawn as before."""
        if (
            start is None
            or self._is_same_objects
            or differences(start["drawn"], self._start["drawn"])
        ):
            return []
        here, left = self._start["fixed"], {**saved["module_tensors"], **saved["attributes"]}
        return [
            f"the tensor {path}"
            for path in differences(start["fixed"], here)
            if not (path in left and is_close(sketch(left[path]), here[path]))
        ]

    def _compare_with_memory(self, saved: dict) -> None:
        if saved["steps"] < (taken := self._stepper.state.steps_taken):
            raise ValueError(
                f"{self._path} is from step {saved['steps']}, but this SVI has taken {taken}, "
                "which resuming would lose. To keep them, name another checkpoint or call "
                "svi.save(path) first. To go back, call svi.load(path) first."
            )
        if saved["steps"] == taken:
            there = optimizers.saved_rates(saved["optimizer"])
            for name, rate in optimizers.saved_rates(
                optimizers.get_state(self._stepper.parts.optim)
            ).items():
                if there.get(name, rate) != rate:
                    return self._warn_of_rate(f"has the rate {there[name]}, not {rate}")

    def _compare_settings(self, saved: dict[str, dict]) -> None:
        for name, given in optimizers.settings(self._stepper.parts.optim, saved).items():
            old = saved.get(name, given)
            if keys := [key for key in {**given, **old} if given.get(key) != old.get(key)]:
                there, here = ({key: table.get(key) for key in keys} for table in (old, given))
                return self._warn_of_rate(f"began with {there}, not {here}")

    def _warn_of_rate(self, difference: str) -> None:
        warn(
            f"The optimizer in {self._path} {difference}, and fit continues with the file's. To "
            "use yours: svi.load(path), set svi.optim to a new one, and name another checkpoint."
        )


def _without_others_params(saved: dict) -> dict:
    """Leave out parameters that this run has not trained, if the store has values for them."""
    others = upstream.stored_params().keys() - saved["optimizer"].keys()
    others = {name for name in others if not name.startswith(upstream.BASELINE_PREFIX)}
    params = {name: value for name, value in saved["params"].items() if name not in others}
    paths = {path: name for path, name in saved["module_params"].items() if name not in others}
    return {**saved, "params": params, "module_params": paths}


def _other_params(saved: dict) -> list[str]:
    """Name the parameters that exist already, with another constraint or dtype than the file's."""
    found = []
    for name, leaf in upstream.stored_params().items():
        if name in saved["params"] and name in saved["constraints"]:
            there = constraint_fact(saved["constraints"][name])
            here = constraint_fact(upstream.stored_constraints()[name])
            if there[0] != here[0] or not is_close(there[1], here[1]):
                found.append(f"the constraint of {name!r}")
            if leaf.dtype != saved["params"][name].dtype:
                found.append(f"the dtype of {name!r}")
    return found


def _other_latents(saved: dict, now: dict) -> list[str]:
    """Name the sites that two sets of guides' outlines give another kind of support or dtype."""
    there, here = (
        {
            name: (constraint_fact(site["support"])[0], site["dtype"])
            for outline in chain(*guides.values())
            for name, site in (outline or {}).get("sites", {}).items()
            if not site["is_observed"]
        }
        for guides in (saved, now)
    )
    names = [name for name in there if here.get(name, there[name]) != there[name]]
    return [f"the support or dtype of site {name!r}" for name in names]


def _without_scores(fit: dict) -> dict:
    return {
        **fit,
        "held_out": [],
        "best_step": None,
        "reason": None if fit.get("reason") == "validation" else fit.get("reason"),
        "parts": {k: v for k, v in fit.get("parts", {}).items() if k != "validation"},
        "unfinished": fit.get("unfinished") and _without_scores(fit["unfinished"]),
    }
