"""Updates as plain tensor arithmetic, on a whole parameter or on some of its rows.

Every option is an input, so a new rate or momentum needs no new graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

Options = dict[str, Any]


def _adam_rates(options: Options, steps: np.ndarray) -> tuple:
    rate, (beta1, beta2), decay = options["lr"], options["betas"], options["weight_decay"]
    size, root = 1 / (1 - beta1**steps), np.sqrt(1 - beta2**steps)
    if "lrd" in options:  # Pyro's adds eps before the bias correction, and torch's after it.
        rate = np.cumprod([rate, *[options["lrd"]] * len(steps)])[1:]
        size, root = size * root, 1.0
    decay = 1 - rate * decay if options.get("decoupled_weight_decay") else decay
    fixed = 1 - beta1, beta2, 1 - beta2, options["eps"], options.get("clip_norm", 0.0)
    return rate * size, 1 / root, decay, *fixed


def _adam_aged(options: Options, rates: tuple, ages: Tensor) -> tuple:
    size, correction, decay, mean_share, beta2, square_share, *rest = rates
    warm, square = (-(ages * (-share).log1p()).expm1() for share in (mean_share, square_share))
    if "lrd" in options:
        size = size * square.sqrt()
    else:
        correction = square.rsqrt()
    return size / warm, correction, decay, mean_share, beta2, square_share, *rest


def _adam(options: Options, param: Tensor, grad: Tensor, moments: list, rates: tuple) -> None:
    size, correction, decay, mean_share, beta2, square_share, eps, limit = rates
    mean, square, *largest = moments
    if "lrd" in options:
        grad = grad.minimum(limit).maximum(-limit)
    if options["weight_decay"] and options.get("decoupled_weight_decay"):
        param.mul_(decay)
    elif options["weight_decay"]:
        grad = grad + decay * param
    mean.add_((grad - mean) * mean_share)
    spread = grad - mean if options.get("centered_variance") else grad
    square.mul_(beta2).add_(square_share * spread * spread)
    if largest:
        square = largest[0].copy_(largest[0].maximum(square))
    param.sub_(size * mean / (square.sqrt() * correction + eps))


def _sgd_rates(options: Options, steps: np.ndarray) -> tuple:
    return options["lr"], options["weight_decay"], options["momentum"], 1 - options["dampening"]


def _sgd_aged(options: Options, rates: tuple, ages: Tensor) -> tuple:
    """A first gradient is not dampened."""
    return *rates[:-1], rates[-1].where(ages > 1, 1.0)


def _sgd(options: Options, param: Tensor, grad: Tensor, moments: list, rates: tuple) -> None:
    rate, decay, momentum, share = rates
    if options["weight_decay"]:
        grad = grad + decay * param
    for velocity in moments:
        velocity.mul_(momentum).add_(share * grad)
        grad = grad + momentum * velocity if options["nesterov"] else velocity
    param.sub_(rate * grad)


class Rule(NamedTuple):
    moments: Callable[[Options], list[str]]
    rates: Callable[[Options, np.ndarray], tuple]  # Numbers, or one for each of these steps.
    aged: Callable[[Options, tuple, Tensor], tuple]  # From those at step infinity, for each row.
    apply: Callable[[Options, Tensor, Tensor, list, tuple], None]


_ADAM = Rule(
    lambda options: ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * options.get("amsgrad", 0)],
    _adam_rates,
    _adam_aged,
    _adam,
)
_SGD = Rule(
    lambda options: ["momentum_buffer"] * bool(options["momentum"]), _sgd_rates, _sgd_aged, _sgd
)
RULES = {
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    ClippedAdam: _ADAM,
    torch.optim.SGD: _SGD,
}
SWITCHES = (
    "weight_decay",
    "decoupled_weight_decay",
    "amsgrad",
    "maximize",
    "momentum",
    "nesterov",
    "centered_variance",
)
