"""`validation=`: a held-out loss, early stopping, and the best state."""

import math
from collections.abc import Callable
from numbers import Real
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from pyro_amp._internal.modules import eval_mode
from pyro_amp._internal.warnings import warn
from pyro_amp.train.fit.monitor import LastStep, Monitor, mean_loss, on_fixed_noise
from pyro_amp.train.fit.options import Options, kwargs_beside
from pyro_amp.train.fit.report import Report
from pyro_amp.train.fit.schedules import Schedules
from pyro_amp.train.stepper import Stepper

_DRAWS = 8  # The best state for a single draw of noise is one sd from the best for all.


class Validation(Monitor):
    """Takes a held-out loss after the first step, every 100, and later as the run grows by 10%."""

    name = "validation"

    def __init__(
        self, stepper: Stepper, report: Report, options: Options, schedules: Schedules
    ) -> None:
        super().__init__(stepper, report)
        self._given, self._patience = options.validation, options.patience
        self._schedules = schedules
        self.memory = SimpleNamespace(due=report.steps + 1, lowest=math.inf, best=None, misses=0)

    def _held_out_loss(self, kwargs: dict) -> float:
        kwargs = self._schedules.add_to(kwargs)  # Losses at changing values are not comparable.
        with eval_mode(self.stepper.state.modules().values()):
            try:
                if callable(self._given):
                    return self._own_loss(self._given)
                args = tuple(self._given or ())
                kwargs = kwargs_beside(args, self.stepper.parts.model, kwargs)
                return mean_loss(self.stepper, args, kwargs, _DRAWS)
            except Exception as error:
                error.add_note("This came from the held-out loss: check `validation`.")
                raise

    def _own_loss(self, function: Callable[[], float | Tensor]) -> float:
        """Call the user's function. Ranks take the mean of theirs, so that they stop together."""

        def call() -> float:
            loss = on_fixed_noise(self.stepper, function)
            if not isinstance(loss, Real | Tensor | np.ndarray) or math.prod(np.shape(loss)) != 1:
                raise TypeError(
                    "The function for validation must return one number, lower for a better fit; "
                    f"got {type(loss).__name__} of shape {tuple(np.shape(loss))}."
                )
            return float(loss.item() if isinstance(loss, Tensor | np.ndarray) else loss)

        group = self.stepper.group
        _, (total,) = group.tally("validation", call, lambda loss: [loss])
        return total / group.size

    def check(self, last: LastStep) -> bool:
        memory, steps = self.memory, self.report.steps
        if isinstance(self._given, tuple | list) and len(self._given) < len(last.args):
            raise ValueError(
                f"validation has {len(self._given)} of the model's {len(last.args)} positional "
                "arguments, so the held-out loss could be of no data. Give them all."
            )
        memory.due = (steps + steps // 10) // 100 * 100 + 100
        memory.misses = 0 if self._is_new_best(last) else memory.misses + last.schedules_are_final
        return memory.misses >= self._patience

    def _is_new_best(self, last: LastStep) -> bool:
        memory, report = self.memory, self.report
        try:
            loss = self._held_out_loss(last.kwargs)
        except (ValueError, RuntimeError):  # It worked before, so the parameters have exploded.
            if memory.best is None:
                raise
            loss = math.nan
        report.held_out = [pair for pair in report.held_out if pair[0] != report.steps]
        report.held_out.append((report.steps, loss))
        if is_best := loss < memory.lowest:
            memory.lowest, memory.best = loss, self.stepper.state.snapshot()
            report.best_step = report.steps
        return is_best

    def finish(self, last: LastStep) -> None:
        earlier = self.report.held_out
        if self._is_new_best(last):
            return
        if self.memory.best is None:
            warn("The held-out loss was never finite. Check the data in `validation`.")
            return
        self.stepper.state.go_back(self.memory.best)
        if self.report.best_step == self.report.steps:  # Averaging has made it worse since.
            self.report.held_out = earlier
