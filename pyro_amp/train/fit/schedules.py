"""What follows the step count: scheduled keywords, and a rate scheduler."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from types import SimpleNamespace
from typing import Any

from pyro.optim import PyroLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pyro_amp._internal.warnings import warn
from pyro_amp.train.engine import Engine
from pyro_amp.train.fit.batches import Batches
from pyro_amp.train.fit.report import Report


class Schedules:
    """Asks each function once for each step, a block ahead, and once for `last_step`."""

    def __init__(self, functions: Mapping[str, Callable[[int], Any]], last_step: int) -> None:
        self._functions = functions
        self._first = 0  # The step that the lists begin at.
        self._values: dict[str, list] = {name: [] for name in functions}
        self._final = {name: self._value(name, last_step) for name in functions}

    def _value(self, name: str, step: int) -> Any:
        value = self._functions[name](step)
        if not isinstance(value, Real | Tensor) or (type(value) is float and math.isnan(value)):
            raise ValueError(
                f"schedules[{name!r}] must give a number, not {value!r} at step {step}."
            )
        return value

    def upcoming(self, step: int, count: int) -> dict[str, list]:
        """At least `count` values of each keyword, from `step` on."""
        for name, values in self._values.items():
            del values[: step - self._first if step >= self._first else None]
            values += [self._value(name, step + ahead) for ahead in range(len(values), count)]
        self._first = step
        return self._values

    def add_to(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """`kwargs` with the last step's values."""
        return {**kwargs, **self._final}

    def are_final(self, current: Mapping[str, Any]) -> bool:
        """Whether `current` holds the last step's values, to a thousandth."""
        pairs = ((current[name] * 1.0, final * 1.0) for name, final in self._final.items())
        close = (abs(now - final) <= 1e-3 * abs(final) + 1e-6 for now, final in pairs)
        return all(bool(each.all() if isinstance(each, Tensor) else each) for each in close)


class RateSchedule:
    """Steps a scheduler at `interval`, or without one, warns if nobody else does."""

    name = "scheduler"

    def __init__(
        self, engine: Engine, report: Report, interval: str | None, runs_user_code: bool
    ) -> None:
        self._engine, self._report, self._interval = engine, report, interval
        self._must_check = interval is None
        self._checks_at_once = not runs_user_code  # Nobody else could step it during the run.
        self.memory = SimpleNamespace(epochs=0, start=0)  # Those stepped, and where they ended.

    def after_steps(self, batches: Batches | None) -> None:
        if self._interval == "step" and not self._engine.state.skips.last_was_skipped:
            self._step(self._report.losses[-1:])
        elif self._must_check and self._checks_at_once:
            self._warn_if_unmoved()
        elif batches is not None:
            self.reach_epoch(batches.epochs_done)

    def reach_epoch(self, epoch: int) -> None:
        memory = self.memory
        while self._interval == "epoch" and memory.epochs < epoch:
            self._engine.group.together("ending an epoch")
            self._step(self._report.losses[memory.start :])
            memory.epochs, memory.start = memory.epochs + 1, self._report.steps

    def finish(self, last: object) -> None:
        if self._must_check:
            self._warn_if_unmoved()

    def _step(self, losses: list[float]) -> None:
        optim: Any = self._engine.parts.optim
        if optim.pt_scheduler_constructor is not ReduceLROnPlateau:
            optim.step()
        elif finite := [loss for loss in losses if math.isfinite(loss)]:
            optim.step(sum(finite) / len(finite))

    def _warn_if_unmoved(self) -> None:
        optim, self._must_check = self._engine.parts.optim, False
        schedulers = optim.optim_objs.values() if isinstance(optim, PyroLRScheduler) else ()
        if schedulers and not any(getattr(each, "last_epoch", 1) > 0 for each in schedulers):
            warn(
                "Nothing has stepped the scheduler, so the rate has not moved. Pass "
                "scheduler_interval='step' or 'epoch' to fit, unless you step it yourself."
            )
