"""How far apart two values of the parameters are, in posterior sds."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from pyro_amp._internal.gradients import leaves_of
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.train.fit.monitor import LastStep, mean_loss
from pyro_amp.train.fit.sites import guide_moments
from pyro_amp.train.stepper import Stepper

_MAGNIFICATION = 30  # Of a move, so that its effect on the loss stands above rounding.


def flatten(params: list[Tensor]) -> Tensor:
    with torch.no_grad():
        parts = [torch.view_as_real(p) if p.is_complex() else p for p in params]
        return torch.cat([part.reshape(-1).to(params[0].device) for part in parts])


@torch.no_grad()
def assign(params: list[Tensor], flat: Tensor) -> None:
    parts = [torch.view_as_real(p) if p.is_complex() else p for p in params]
    for part, values in zip(parts, flat.split([part.numel() for part in parts])):
        part.copy_(values.view(part.shape))


@contextmanager
def _set_to(params: list[Tensor], flat: Tensor) -> Iterator[None]:
    with Sandbox(random=False, buffers=None) as sandbox:
        sandbox.save(params)
        assign(params, flat)
        yield


def loss_at(
    stepper: Stepper, last: LastStep, params: list[Tensor], flat: Tensor, draws: int
) -> float:
    try:
        with _set_to(params, flat), warnings.catch_warnings(action="ignore"):
            return mean_loss(stepper, last.args, last.kwargs, draws)
    except (ValueError, RuntimeError):  # So far out that the model refuses it.
        return math.inf


def ruler(
    stepper: Stepper, last: LastStep, params: list[Tensor], centre: Tensor
) -> Callable[[Tensor], float]:
    """A function from a move away from `centre` to its size, which all ranks agree on.

    The guide's means and sds measure the parameters that they depend on, and the largest change
    counts. The others, such as point estimates, have no sd but the one that the curvature of the
    loss implies, which gives a root mean square.
    """
    with _set_to(params, centre):
        moments = guide_moments(stepper, last.args, last.kwargs)
    shown = {id(leaf) for pair in moments.values() for part in pair for leaf in leaves_of(part)}
    is_hidden = flatten([torch.full_like(p, id(p) not in shown) for p in params]) != 0

    def size(move: Tensor) -> float:
        with _set_to(params, centre + move):
            moved = guide_moments(stepper, last.args, last.kwargs)
        sizes = [_shift(pair, moved.get(name)) for name, pair in moments.items()]
        hidden = move * is_hidden * _MAGNIFICATION
        if count := max(stepper.group.exchange(int(hidden.count_nonzero()))):
            # On common noise, a second difference is the move's square in the loss's curvature.
            loss = partial(loss_at, stepper, last, params, draws=2)
            bend = loss(centre + hidden) + loss(centre - hidden) - 2 * loss(centre)
            sizes.append(
                math.sqrt(abs(bend) / count) / _MAGNIFICATION if bend == bend else math.inf
            )
        return max(stepper.group.exchange(max(sizes, default=0.0)))

    return size


def _shift(before: tuple[Tensor, Tensor], after: tuple[Tensor, Tensor] | None) -> float:
    if after is None or after[0].shape != before[0].shape:
        return math.inf
    changes = torch.maximum((after[0] - before[0]).abs(), (after[1] - before[1]).abs())
    return (changes / before[1]).nan_to_num(0.0, math.inf).max().item()
