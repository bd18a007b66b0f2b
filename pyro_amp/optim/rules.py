"""The reference definition of each update rule, as plain tensor arithmetic.

The compiled step and row-wise updates run these very functions. The fused kernels of `kernels.py`
are tested against them. Every option is a coefficient, so a new rate needs no new graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

ParamGroup = dict[str, Any]  # A torch optimizer's options: "lr", "betas" and so on.
Coefficients = TypeVar("Coefficients", bound=tuple)
# The options that change which operations a rule makes, and not just their numbers.
SWITCHES = (
    "weight_decay",
    "decoupled_weight_decay",
    "amsgrad",
    "maximize",
    "momentum",
    "nesterov",
    "centered_variance",
)


class Rule(ABC, Generic[Coefficients]):
    """How one kind of optimizer moves a parameter, or some of its rows."""

    coefficients: type[Coefficients]  # A named tuple of tensors.

    @abstractmethod
    def moments(self, group: ParamGroup) -> list[str]:
        """The keys of the state that has the parameter's shape."""

    @abstractmethod
    def numbers(self, group: ParamGroup, steps: np.ndarray) -> dict[str, float | np.ndarray]:
        """The value of each coefficient: one for all of `steps`, or one for each.

        An option in `group` may likewise be an array.
        """

    @abstractmethod
    def for_rows(self, group: ParamGroup, c: Coefficients, ages: Tensor) -> Coefficients:
        """The coefficients of rows that have had `ages` updates, from those at step infinity."""

    @abstractmethod
    def apply(
        self,
        group: ParamGroup,
        c: Coefficients,
        param: Tensor,
        grad: Tensor,
        moments: Sequence[Tensor],
    ) -> None:
        """Update `param` and `moments` in place."""

    def table(self, group: ParamGroup, steps: np.ndarray) -> np.ndarray:
        """`numbers` with a row for each step, and a column for each coefficient."""
        numbers = self.numbers(group, steps)
        table = np.empty((len(steps), len(numbers)))
        for column, name in enumerate(self.coefficients._fields):  # type: ignore[attr-defined]
            table[:, column] = numbers[name]
        return table


class AdamCoefficients(NamedTuple):
    step_size: Tensor  # The rate, with the mean's bias correction.
    square_correction: Tensor
    decay: Tensor  # What multiplies the parameter: in place if decoupled, else into the gradient.
    one_minus_beta1: Tensor
    beta2: Tensor
    one_minus_beta2: Tensor
    eps: Tensor
    clip_limit: Tensor


class AdamRule(Rule[AdamCoefficients]):
    """torch's Adam and AdamW, or with `is_clipped`, Pyro's ClippedAdam.

    That one also clamps gradients, decays its rate, and adds eps before the bias correction.
    """

    coefficients = AdamCoefficients

    def __init__(self, is_clipped: bool = False) -> None:
        self._is_clipped = is_clipped

    def moments(self, group: ParamGroup) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]

    def numbers(self, group: ParamGroup, steps: np.ndarray) -> dict[str, float | np.ndarray]:
        rate, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
        size, root = 1 / (1 - beta1**steps), np.sqrt(1 - beta2**steps)
        if self._is_clipped and group["lrd"] != 1:
            rate = np.cumprod([rate, *[group["lrd"]] * len(steps)])[1:]
        if self._is_clipped:
            size, root = size * root, 1.0
        return {
            "step_size": rate * size,
            "square_correction": 1 / root,
            "decay": 1 - rate * decay if group.get("decoupled_weight_decay") else decay,
            "one_minus_beta1": 1 - beta1,
            "beta2": beta2,
            "one_minus_beta2": 1 - beta2,
            "eps": group["eps"],
            "clip_limit": group.get("clip_norm", 0.0),
        }

    def for_rows(self, group: ParamGroup, c: AdamCoefficients, ages: Tensor) -> AdamCoefficients:
        mean_bias = -(ages * (-c.one_minus_beta1).log1p()).expm1()
        square_bias = -(ages * (-c.one_minus_beta2).log1p()).expm1()
        if self._is_clipped:
            return c._replace(step_size=c.step_size * square_bias.sqrt() / mean_bias)
        return c._replace(step_size=c.step_size / mean_bias, square_correction=square_bias.rsqrt())

    def apply(
        self,
        group: ParamGroup,
        c: AdamCoefficients,
        param: Tensor,
        grad: Tensor,
        moments: Sequence[Tensor],
    ) -> None:
        mean, square = moments[:2]
        if group.get("maximize"):
            grad = -grad
        if self._is_clipped:
            grad = grad.minimum(c.clip_limit).maximum(-c.clip_limit)
        if group["weight_decay"] and group.get("decoupled_weight_decay"):
            param.mul_(c.decay)
        elif group["weight_decay"]:
            grad = grad + c.decay * param
        mean.add_((grad - mean) * c.one_minus_beta1)
        spread = grad - mean if group.get("centered_variance") else grad
        square.mul_(c.beta2).add_(c.one_minus_beta2 * spread * spread)
        if group.get("amsgrad"):
            square = moments[2].copy_(moments[2].maximum(square))
        param.sub_(c.step_size * mean / (square.sqrt() * c.square_correction + c.eps))


class SGDCoefficients(NamedTuple):
    rate: Tensor
    decay: Tensor
    momentum: Tensor
    one_minus_dampening: Tensor


class SGDRule(Rule[SGDCoefficients]):
    """torch's SGD."""

    coefficients = SGDCoefficients

    def moments(self, group: ParamGroup) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def numbers(self, group: ParamGroup, steps: np.ndarray) -> dict[str, float | np.ndarray]:
        return {
            "rate": group["lr"],
            "decay": group["weight_decay"],
            "momentum": group["momentum"],
            "one_minus_dampening": 1 - group["dampening"],
        }

    def for_rows(self, group: ParamGroup, c: SGDCoefficients, ages: Tensor) -> SGDCoefficients:
        # A first gradient is not dampened.
        return c._replace(one_minus_dampening=c.one_minus_dampening.where(ages > 1, 1.0))

    def apply(
        self,
        group: ParamGroup,
        c: SGDCoefficients,
        param: Tensor,
        grad: Tensor,
        moments: Sequence[Tensor],
    ) -> None:
        if group["maximize"]:
            grad = -grad
        if group["weight_decay"]:
            grad = grad + c.decay * param
        for velocity in moments:
            velocity.mul_(c.momentum).add_(c.one_minus_dampening * grad)
            grad = grad + c.momentum * velocity if group["nesterov"] else velocity
        param.sub_(c.rate * grad)


RULES: dict[type, Rule] = {
    torch.optim.Adam: AdamRule(),
    torch.optim.AdamW: AdamRule(),
    ClippedAdam: AdamRule(is_clipped=True),
    torch.optim.SGD: SGDRule(),
}
