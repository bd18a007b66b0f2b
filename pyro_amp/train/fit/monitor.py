"""What the parts that watch a run have in common."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

from pyro_amp._internal import random_state
from pyro_amp._internal.python_state import PythonState, preserved
from pyro_amp.train import optimizers
from pyro_amp.train.fit.report import Report
from pyro_amp.train.stepper import Stepper

Result = TypeVar("Result")


class LastStep(NamedTuple):
    """The arguments of the step that was just taken."""

    args: tuple
    kwargs: dict
    schedules_are_final: bool  # Whether every schedule has reached its final value.


class Monitor:
    """Watches a run, at counts of steps that it names, so that the size of blocks never matters.

    All that it knows is in `memory`, as plain data that checkpoints hold. `memory.due` is the
    number of steps after which it next wants a `check`.
    """

    name: str  # Its key in a checkpoint, and the `reason` when it stops the run.
    memory: SimpleNamespace

    def __init__(self, stepper: Stepper, report: Report) -> None:
        self.stepper, self.report = stepper, report

    def check(self, last: LastStep) -> bool:
        """Look at the run, and say whether to stop it."""
        raise NotImplementedError

    def finish(self, last: LastStep) -> None:
        """Make any last change, as the run has ended."""

    def scale_rates(self, factor: float) -> None:
        optimizers.scale_rates(self.stepper.parts.optim, factor)
        self.report.rate_changes.append((self.report.steps, factor))


def on_fixed_noise(stepper: Stepper, work: Callable[[], Result]) -> Result:
    """Run `work` on the same draws each time, and put back what it changes in the model."""
    # What the model has only added to a list or a dict, as to a log, stays.
    with preserved(PythonState(stepper.state.roots()), with_new_items=False):
        random_state.seed(0)
        return work()


def mean_loss(stepper: Stepper, args: tuple, kwargs: dict, draws: int) -> float:
    """Average the loss over `draws` draws of fixed noise."""
    losses = (stepper.evaluate_loss(args, kwargs) for _ in range(draws))
    return on_fixed_noise(stepper, lambda: sum(losses) / draws)
