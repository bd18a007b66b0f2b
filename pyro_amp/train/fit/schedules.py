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
from pyro_amp.train.fit.batches import Batches
from pyro_amp.train.fit.digest import digest
from pyro_amp.train.fit.report import Report
from pyro_amp.train.stepper import Stepper


class Schedules:
    """Asks each function once for each step, a block ahead, and once for `last_step`.

    A resume asks again for a few of the steps that were taken.
    """

    def __init__(self, functions: Mapping[str, Callable[[int], Any]], last_step: int) -> None:
        self._functions = functions
        self._first = 0  # The step that the lists begin at.
        self._values: dict[str, list] = {name: [] for name in functions}
        self._used: dict[int, tuple[int, dict]] = {}  # The latest step of each bit length.
        self._final = {name: self._value(name, last_step) for name in functions}

    def _value(self, name: str, step: int) -> Any:
        value = self._functions[name](step)
        if not isinstance(value, Real | Tensor) or (type(value) is float and math.isnan(value)):
            raise ValueError(
                f"schedules[{name!r}] must give a number, not {value!r} at step {step}."
            )
        return value

    def upcoming(self, step: int, count: int) -> dict[str, list]:
        """`count` or more values of each keyword from `step` on, or those before an error."""
        for name, values in self._values.items():
            del values[: step - self._first if step >= self._first else None]
            try:
                while len(values) < count:
                    values.append(self._value(name, step + len(values)))
            except Exception:  # It comes again when its step does.
                if not values:
                    raise
        self._first = step
        return self._values

    def steps_before_jump(self, most: int) -> int | None:
        """How many upcoming steps, up to `most`, pass before a value changes by over a quarter."""
        for count in range(1, most + 1):
            for values in self._values.values():
                if count < len(values):
                    old, new = values[count - 1] * 1.0, values[count] * 1.0
                    is_jump = abs(new - old) > abs(old) / 4
                    if is_jump.any() if isinstance(is_jump, Tensor) else is_jump:
                        return count
        return None

    def use(self, count: int) -> dict[str, Any]:
        """Note that `count` upcoming steps were taken, and return the values of the last."""
        step, used = self._first + count - 1, {k: v[count - 1] for k, v in self._values.items()}
        self._used[step.bit_length()] = step, used
        return used

    def checksums(self) -> dict[int, dict[str, int]]:
        return {step: _checksums(used) for step, used in self._used.values()}

    def resume(self, checksums: dict[int, dict[str, int]]) -> None:
        for step in checksums:
            used = {name: self._value(name, step) for name in self._functions}
            self._used[step.bit_length()] = step, used
        if steps := [step for step, now in self.checksums().items() if now != checksums[step]]:
            warn(
                f"The checkpoint was trained with other schedules (they differ at step {steps[0]}),"
                " and fit continues from it. To start afresh, delete it or name another."
            )

    def add_to(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """`kwargs` with the last step's values."""
        return {**kwargs, **self._final}

    def are_final(self, current: Mapping[str, Any]) -> bool:
        """Whether `current` holds the last step's values, to a thousandth."""
        pairs = ((current[name] * 1.0, final * 1.0) for name, final in self._final.items())
        close = (abs(now - final) <= 1e-3 * abs(final) + 1e-6 for now, final in pairs)
        return all(bool(each.all() if isinstance(each, Tensor) else each) for each in close)


def _checksums(values: dict[str, Any]) -> dict[str, int]:
    return {name: digest(value * 1.0) for name, value in values.items()}


class RateSchedule:
    """Steps a scheduler at `interval`, or without one, warns if nobody else does."""

    name = "scheduler"

    def __init__(
        self, stepper: Stepper, report: Report, interval: str | None, runs_user_code: bool
    ) -> None:
        self._stepper, self._report, self._interval = stepper, report, interval
        self._must_check = interval is None
        self._checks_at_once = not runs_user_code  # Nobody else could step it during the run.
        self.memory = SimpleNamespace(epochs=0, start=0)  # Those stepped, and where they ended.

    def after_steps(self, batches: Batches | None) -> None:
        if self._interval == "step" and not self._stepper.state.skips.last_was_skipped:
            self._step(self._report.losses[-1:])
        elif self._must_check and self._checks_at_once:
            self._warn_if_unmoved()
        elif batches is not None:
            self.reach_epoch(batches.epochs_done)

    def reach_epoch(self, epoch: int) -> None:
        memory = self.memory
        while self._interval == "epoch" and memory.epochs < epoch:
            self._stepper.group.together("ending an epoch")
            self._step(self._report.losses[memory.start :])
            memory.epochs, memory.start = memory.epochs + 1, self._report.steps

    def finish(self, last: object) -> None:
        if self._must_check:
            self._warn_if_unmoved()

    def _step(self, losses: list[float]) -> None:
        optim: Any = self._stepper.parts.optim
        if optim.pt_scheduler_constructor is not ReduceLROnPlateau:
            optim.step()
        elif finite := [loss for loss in losses if math.isfinite(loss)]:
            optim.step(sum(finite) / len(finite))

    def _warn_if_unmoved(self) -> None:
        optim, self._must_check = self._stepper.parts.optim, False
        schedulers = optim.optim_objs.values() if isinstance(optim, PyroLRScheduler) else ()
        if schedulers and not any(getattr(each, "last_epoch", 1) > 0 for each in schedulers):
            warn(
                "Nothing has stepped the scheduler, so the rate has not moved. Pass "
                "scheduler_interval='step' or 'epoch' to fit, unless you step it yourself."
            )
