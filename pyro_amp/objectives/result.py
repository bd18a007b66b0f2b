"""What a loss gives back for a step."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor


class Outcome(Enum):
    """How far a step has got."""

    UNCHECKED = auto()  # The gradients are in `.grad`, and may be anything.
    FINITE = auto()  # They are in `.grad`, and known to be finite.
    UPDATED = auto()  # The graph has made the update that its caller gave it.
    INVALID = auto()  # There are no gradients to use, so the step is to be skipped.


class StepResult(NamedTuple):
    losses: list[float]  # More than one only if the graph has taken several whole steps.
    params: dict[str, Tensor]  # The unconstrained ones that were used.
    outcome: Outcome = Outcome.UNCHECKED
    plates: Mapping[str, tuple[int, Tensor]] = {}  # The full size and the rows of each.

    @property
    def loss(self) -> float:
        return self.losses[-1]
