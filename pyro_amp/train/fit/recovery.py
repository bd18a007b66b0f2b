"""`recover=True`: back to the last good state, and on at a lower rate."""

import math
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from pyro_amp._internal.warnings import warn
from pyro_amp.train.fit.monitor import LastStep, Monitor
from pyro_amp.train.fit.report import Report
from pyro_amp.train.fit.sites import costliest_site
from pyro_amp.train.stepper import Stepper

# What each recovery does to the rate. The first may be due to one bad batch, and so is mild.
_FACTORS = (1 / 2, 1 / 4, 1 / 4, 1 / 4, 1 / 4, 1 / 4)


def is_blow_up(error: Exception) -> bool:
    is_refusal = isinstance(error, ValueError) and "to satisfy the constraint" in str(error)
    return is_refusal or isinstance(error, FloatingPointError)


class Recovery(Monitor):
    """Judges the losses since its last check against the last ones that were good.

    Trouble shows in the loss only after it has begun. So a state is a `candidate` at first, and
    is `good` once the steps that followed it were.
    """

    name = "recovery"

    def __init__(self, stepper: Stepper, report: Report) -> None:
        super().__init__(stepper, report)
        self.memory = SimpleNamespace(good=None, candidate=None, level=None, spread=0.0)
        self.memory.before_jump = False
        self._begin_window()

    def _begin_window(self) -> None:
        memory, steps = self.memory, self.report.steps
        memory.start, memory.due = steps, steps + max(50, steps // 20)
        memory.skipped = self.stepper.state.skips.total

    @property
    def loss_filter(self) -> Callable[[float], bool] | None:
        """Refuses a loss that leaps, after a recovery: a corrupt batch comes again each epoch."""
        return self._allows if self.memory.level is None or self.report.recoveries else None

    def _allows(self, loss: float) -> bool:
        memory = self.memory
        if memory.level is None and math.isfinite(loss):  # Lazy parameters exist only now.
            memory.good = memory.good or self.stepper.state.snapshot()
            memory.level, memory.spread = loss, abs(loss)
        return memory.level is None or not loss > self._highest_loss()

    def expect_jump(self) -> None:
        """A schedule is about to jump: judge the losses so far, then take a new yardstick."""
        self.memory.due, self.memory.before_jump = self.report.steps, True

    def _highest_loss(self) -> float:
        """Far beyond noise: refusing the tail of the noise would bias the posterior."""
        return self.memory.level + 100 * (abs(self.memory.level) + self.memory.spread + 1)

    def check(self, last: LastStep) -> bool:
        memory = self.memory
        if not self.recover_if_needed(last):
            losses = np.array(self.report.losses[memory.start :])
            usual = losses[:0] if memory.level is None else losses[losses <= self._highest_loss()]
            if len(usual) > 9:
                low, memory.level, high = np.quantile(usual, [0.1, 0.5, 0.9]).tolist()
                memory.spread, memory.good = high - low, memory.candidate or memory.good
                memory.candidate = self.stepper.state.snapshot()
            self._begin_window()
        if memory.before_jump:
            memory.level, memory.before_jump = None, False
        return False

    def recover_if_needed(self, last: LastStep) -> bool:
        if self.memory.good is None or not (cause := self._trouble(last.schedules_are_final)):
            return False
        self._recover(cause, last)
        return True

    def _trouble(self, schedules_are_final: bool) -> str | None:
        memory = self.memory
        losses = np.array(self.report.losses[memory.start :])
        skipped = self.stepper.state.skips.total - memory.skipped
        if skipped > max(len(losses) / 2, 25):
            return f"{skipped} of {len(losses)} steps were skipped"
        if memory.level is None or not len(finite := losses[np.isfinite(losses)]):
            return None
        if not self.report.recoveries and finite.max() > self._highest_loss():
            return f"the loss leapt from {memory.level:.4g} to {finite.max():.4g}"
        # A schedule may well raise the loss.
        allowance = (
            (0.5 if schedules_are_final else 10) * abs(memory.level) + 10 * memory.spread + 10
        )
        if len(finite) >= 10 and (level := np.median(finite)) > memory.level + allowance:
            return f"the loss rose from {memory.level:.4g} to {level:.4g}"
        return None

    def recover_from(self, error: Exception, last: LastStep) -> bool:
        """Whether the error is one that a blow-up causes, and has been dealt with."""
        is_stuck, is_alone = isinstance(error, FloatingPointError), self.stepper.group.size == 1
        # Only the rank that met a refused value would know of it.
        if self.memory.good is None or not (is_stuck or is_blow_up(error) and is_alone):
            return False
        notes = "".join(f" ({note.removesuffix('.')})" for note in getattr(error, "__notes__", ()))
        cause = "steps kept being skipped" if is_stuck else "validation refused a value"
        self._recover(cause + notes, last)
        return True

    def _recover(self, cause: str, last: LastStep) -> None:
        memory, report, state = self.memory, self.report, self.stepper.state
        if is_hopeless := len(report.recoveries) >= len(_FACTORS):
            site = costliest_site(self.stepper, last.args, last.kwargs)
        state.go_back(memory.good)
        if is_hopeless:
            raise FloatingPointError(
                f"Gave up after {len(report.recoveries)} recoveries: {cause}, and {site} was most "
                "at fault. Check its data and its scale. The parameters are the last good ones."
            )
        factor = _FACTORS[len(report.recoveries)]
        self.scale_rates(factor)
        report.recoveries.append((report.steps, cause))
        self.stepper.prepare(last.args, last.kwargs)
        memory.good, memory.candidate = state.snapshot(), None
        self._begin_window()
        warn(
            f"By step {report.steps}, {cause}. Going on from the last good state, at {factor:g} "
            "times the rate."
        )
