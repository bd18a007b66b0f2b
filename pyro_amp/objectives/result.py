"""What a step gives back."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor


class Outcome(Enum):
    UNCHECKED = auto()  # The gradients are in `.grad`, and may be anything.
    FINITE = auto()  # They are in `.grad`, and known to be finite.
    UPDATED = auto()  # The parameters have moved.
    SKIPPED = auto()  # Something was not finite, so nothing has moved.


class StepResult(NamedTuple):
    """The loss, the unconstrained parameters used, and how far the step has got."""

    loss: float
    params: dict[str, Tensor]
    outcome: Outcome = Outcome.UNCHECKED
    plates: Mapping[str, tuple[int, Tensor]] = {}  # The full size and the rows of each.
    earlier_losses: Sequence[float] = ()  # If the objective has taken several whole steps.
