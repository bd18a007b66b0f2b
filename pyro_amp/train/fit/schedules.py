"""What follows the step count: scheduled keywords, and a rate scheduler."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from types import SimpleNamespace

from pyro.optim import PyroLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pyro_amp._internal.warnings import warn
from pyro_amp.train.fit.batches import Batches
from pyro_amp.train.fit.report import Report
from pyro_amp.train.fit.sketch import Sketch, differences, sketch
from pyro_amp.train.stepper import Stepper

Value = float | Tensor


class Schedules:
    """Gives the values of scheduled keywords.

    It asks each function once for each step, a block ahead, and once for `last_step`. A resume asks
    again for a few of the steps that were taken.
    """

    def __init__(self, functions: Mapping[str, Callable[[int], Value]], last_step: int) -> None:
        self._functions = functions
        self._first = 0  # The step that the lists begin at.
        self._values: dict[str, list] = {name: [] for name in functions}
        self._used: dict[int, tuple[int, dict]] = {}  # The latest step of each bit length.
        self._final = {name: self._value(name, last_step) for name in functions}

    def _value(self, name: str, step: int) -> Value:
        value = self._functions[name](step)
        if not isinstance(value, Real | Tensor) or (isinstance(value, Real) and math.isnan(value)):
            raise ValueError(
                f"schedules[{name!r}] must give a number, not {value!r} at step {step}."
            )
        return value

    def upcoming(self, step: int, count: int) -> dict[str, list]:
        """Give `count` or more values of each keyword from `step` on, or up to an error."""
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

    def use(self, count: int) -> dict[str, Value]:
        """Note that `count` upcoming steps were taken, and return the values of the last."""
        step, used = self._first + count - 1, {k: v[count - 1] for k, v in self._values.items()}
        self._used[step.bit_length()] = step, used
        return used

    def sketches(self) -> dict[int, dict[str, Sketch]]:
        """Sketch the values of a few steps that were taken, the last among them."""
        used = self._used.values()
        return {step: {k: sketch(v * 1.0) for k, v in values.items()} for step, values in used}

    def resume(self, saved: dict[int, dict[str, Sketch]]) -> list[str]:
        """Take over a run's `sketches`, and name the schedules that now give other values."""
        for step in saved:
            used = {name: self._value(name, step) for name in self._functions}
            self._used[step.bit_length()] = step, used
        found: dict[str, str] = {}
        for step, now in self.sketches().items():
            for name in [*(now.keys() ^ saved[step].keys()), *differences(saved[step], now)]:
                found.setdefault(name, f"the schedule of {name!r} at step {step}")
        return list(found.values())

    def add_to(self, kwargs: Mapping[str, object]) -> dict[str, object]:
        """Add to `kwargs` the values of the run's last step."""
        return {**kwargs, **self._final}

    def latest(self) -> dict[str, Value]:
        """The values of the last step taken, or if that is not known, of the run's last."""
        return self._used[max(self._used)][1] if self._used else self._final

    def are_final(self, current: Mapping[str, Value]) -> bool:
        """Whether `current` holds the last step's values, to a thousandth."""
        pairs: list[tuple] = [(current[k] * 1.0, final * 1.0) for k, final in self._final.items()]
        close = (abs(now - final) <= 1e-3 * abs(final) + 1e-6 for now, final in pairs)
        return all(bool(each.all() if isinstance(each, Tensor) else each) for each in close)


class RateSchedule:
    """Steps a scheduler at `interval`, or without one, warns if nobody else does."""

    name = "scheduler"

    def __init__(
        self, stepper: Stepper, report: Report, interval: str | None, runs_user_code: bool
    ) -> None:
        self._stepper, self._report, self._interval = stepper, report, interval
        self._must_check = interval is None
        self._checks_at_once = not runs_user_code  # Nobody else could step it during the run.
        # The epochs stepped so far, and the index of this epoch's first loss.
        self.memory = SimpleNamespace(epochs=0, start=0)

    @property
    def needs_each_step(self) -> bool:
        """Whether the scheduler is due after every step, and cannot be stepped inside a block."""
        optim = self._stepper.parts.optim
        return self._interval == "step" and not getattr(optim, "can_be_stepped_ahead", False)

    def update_for(self) -> Callable | None:
        """What gives a block's update, if that must step the scheduler between its steps."""
        return self._stepper.parts.optim.scheduled_update if self._interval == "step" else None

    def after_steps(self, batches: Batches | None) -> None:
        """Step the scheduler, if it is due after a block's last step."""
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
        optim = self._stepper.parts.optim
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
