"""What `fit` adds to each step: invalid values are skipped and named, and a loss may be refused."""

import math
import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.warnings import warn
from pyro_amp.objectives.faults import first_fault
from pyro_amp.objectives.result import Outcome, StepResult
from pyro_amp.train.state import RunState

_MATRIX_REFUSAL = re.compile(
    r"Expected parameter (\w+) .* constraint (Positive(?:Semid|D)efinite|\w+Cholesky)", re.DOTALL
)


class Safeguards:
    """For the steps of one `fit`. `evaluate` runs the loss on given arguments.

    Attributes:
        loss_filter: If set, it sees each loss before the update, and False skips that.
    """

    def __init__(self, state: RunState, evaluate: Callable[[tuple, Mapping], object]) -> None:
        self.loss_filter: Callable[[float], bool] | None = None
        self._state, self._evaluate = state, evaluate
        # The last step's arguments, and its noise.
        self._last_attempt: tuple[tuple, Mapping, dict[str, Tensor]] | None = None
        self._bad_matrix: str | None = None  # What its error said, if it was of that kind.
        self._named: set[str] = set()

    def begin(self, args: tuple, kwargs: Mapping) -> None:
        """Note how a step starts, so that it can be run again to find a fault."""
        self._last_attempt, self._bad_matrix = (args, kwargs, random_state.torch_state()), None

    def as_invalid_step(self, error: Exception) -> StepResult | None:
        """A result in place of an error that a NaN or a bad matrix has caused; else None."""
        if not isinstance(error, ValueError | RuntimeError):
            return None
        self._bad_matrix = _bad_matrix(error)
        params = self._state.params or dict(stored_params())
        if not params or self._state.undo_load or self.find_fault() is None:
            return None
        return StepResult([math.nan], params, Outcome.INVALID)

    def accepts(self, loss: float) -> bool:
        return self.loss_filter is None or self.loss_filter(loss)

    def find_fault(self) -> str | None:
        """What was first not finite in the last step, found by running it again."""
        if self._last_attempt is None:
            return None
        args, kwargs, noise = self._last_attempt
        fault = first_fault(lambda: self._evaluate(args, kwargs), noise)
        return fault or self._bad_matrix

    def name_fault(self) -> None:
        """Warn of the last step's fault, once for each kind."""
        if (fault := self.find_fault()) is not None and fault not in self._named:
            self._named.add(fault)
            warn(f"Step {self._state.steps_taken} was not finite: {fault}.")


def _bad_matrix(error: Exception) -> str | None:
    """A description, if a factorisation failed or validation refused a matrix."""
    if isinstance(error, torch.linalg.LinAlgError):
        return f"a matrix could not be factorised ({str(error).partition(':')[0]})"
    if refusal := _MATRIX_REFUSAL.search(str(error)):
        return f"the matrix {refusal[1]} was refused as not {refusal[2]}"
    return None
