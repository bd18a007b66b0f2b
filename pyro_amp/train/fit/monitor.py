"""What the parts that watch a run have in common."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from pyro_amp._internal import random_state
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.train import optimizers
from pyro_amp.train.fit.report import Report
from pyro_amp.train.stepper import Stepper


class LastStep(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    is_settled: bool  # Whether every schedule has reached its final value.


class Monitor:
    """Looks at the run only at counts that it has named, so the size of blocks never matters.

    All that it knows is in `memory`, as plain data that checkpoints hold. `memory.due` is the
    number of steps after which it next wants a `check`.
    """

    name: str  # Its key in a checkpoint, and the `reason` when it stops the run.
    memory: SimpleNamespace

    def __init__(self, stepper: Stepper, report: Report) -> None:
        self.stepper, self.report = stepper, report

    def check(self, last: LastStep) -> bool:
        """True stops the run."""
        raise NotImplementedError

    def finish(self, last: LastStep) -> None:
        """The run has ended."""

    def scale_rates(self, factor: float) -> None:
        optimizers.scale_rates(self.stepper.parts.optim, factor)
        self.report.rate_changes.append((self.report.steps, factor))


def on_fixed_noise(work: Callable[[], Any]) -> Any:
    """Run `work` on the same draws each time, and leave no trace."""
    with Sandbox(buffers="statistics"):
        random_state.seed(0)
        return work()


def mean_loss(stepper: Stepper, args: tuple, kwargs: dict, draws: int) -> float:
    losses = on_fixed_noise(lambda: [stepper.evaluate_loss(args, kwargs) for _ in range(draws)])
    return sum(losses) / draws
