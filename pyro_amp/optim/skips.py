"""What happens when gradients are not finite."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.amp import GradScaler

from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.warnings import some_of, warn

MAX_CONSECUTIVE_SKIPS = 50
# An ELBO can need a scale as low as 2**-11. Far below that, overflow is not the cause.
_SMALLEST_USEFUL_SCALE = 2.0**-24


class SkipCounter:
    """Counts skipped steps, warns of the first, and stops a run that only skips."""

    def __init__(self, limit: int | None = MAX_CONSECUTIVE_SKIPS) -> None:
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise ValueError(f"max_consecutive_skips must be 1 or more, or None; got {limit!r}.")
        self.limit = limit
        self.last_was_skipped = False
        self.total = self.in_a_row = 0
        self._warned = False

    def accept(self) -> None:
        """Note that an update was made."""
        self.last_was_skipped, self.in_a_row = False, 0

    def reject(self, params: Mapping[str, Tensor], scaler_is_searching: bool = False) -> None:
        """Note that an update was skipped. Warns the first time, and raises at the limit."""
        self.last_was_skipped = True
        self.total += 1
        self.in_a_row += not scaler_is_searching
        exhausted = self.limit is not None and self.in_a_row >= self.limit
        if self._warned and not exhausted:
            return
        names = [k for k, p in params.items() if p.grad is not None and not all_finite([p.grad])]
        cause = f"non-finite gradients in {some_of(names)}" if names else "an invalid value"
        try:
            if exhausted:
                raise FloatingPointError(
                    f"Skipped {self.in_a_row} steps in a row, the last for {cause}. Parameters "
                    "and optimizer state are those of the last good step. Check the data for NaN, "
                    "lower the learning rate, or raise max_consecutive_skips."
                )
            self._warned = True
            advice = (
                "That is normal while a GradScaler looks for its scale."
                if scaler_is_searching
                else "If it recurs, check the data for NaN or lower the learning rate."
            )
            warn(
                f"Skipped an update for {cause}. {advice} "
                "Further skips are only counted, in `skipped_steps`."
            )
        except Exception:
            # The caller will not get to zero these, and they would spoil every later step.
            for param in params.values():
                param.grad = None
            raise


class ScalerTarget:
    """Shows a GradScaler all parameters as one optimizer, so it reaches one verdict."""

    def __init__(self) -> None:
        self.param_groups: list[dict[str, list[Tensor]]] = []

    def step(self) -> bool:
        return True

    def unscale(self, scaler: GradScaler, params: list[Tensor]) -> bool:
        """Unscale in place, and say whether an overflow was part of the scaler's search."""
        if all(param.grad is None for param in params):
            params = [torch.zeros(1)]  # The scaler refuses to update without one gradient.
            params[0].grad = torch.zeros(1)
        self.param_groups = [{"params": params}]
        try:
            overflowed = not scaler.step(self)  # type: ignore[arg-type]
        finally:
            self.param_groups = []
        return overflowed and scaler.get_scale() > _SMALLEST_USEFUL_SCALE
