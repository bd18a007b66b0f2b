"""A call of one of Pyro's own losses, in the form that the compiler records."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.gradients import GradientStash
from pyro_amp.objectives.passes import Inspector, Loss, LossCall
from pyro_amp.objectives.separate import Pass, separate_pass
from pyro_amp.objectives.wrapped import StashedBackward, baselines, update_in_place
from pyro_amp.precision.policy import Policy


class Place(Enum):
    """Where a patched method is called from. Only the outermost call is compiled."""

    OUTSIDE = auto()
    IN_A_STOCK_CALL = auto()
    IN_A_PASS = auto()  # One that may be recorded, from which TorchScript would hide the model.


place = ContextVar("place", default=Place.OUTSIDE)


def call_from(where: Place, function: Callable, args: tuple, kwargs: dict) -> Loss:
    token = place.set(where)
    try:
        return function(*args, **kwargs)
    finally:
        place.reset(token)


class Attachment:
    """Kept in an attribute of one of Pyro's objects, so that both die together.

    A pickle or a deep copy has None in its place, and so loads without pyro_amp.
    """

    def __reduce__(self) -> tuple:
        return type(None), ()


@dataclass
class StockLoss:
    """Stands where our ELBOs do in a call. The loss is `function(*bound, model, guide, ...)`."""

    function: Callable
    bound: tuple

    dtype, autocast, compile = torch.float32, "layers", "auto"


class StockCall(LossCall):
    """Runs Pyro's code and nothing else, so that a recording holds just what Pyro would do."""

    __slots__ = ()
    elbo: StockLoss  # type: ignore[assignment]

    @classmethod
    def of(
        cls, loss: StockLoss, model: Callable, guide: Callable, args: tuple, kwargs: dict
    ) -> Self:
        return cls(loss, model, guide, args, kwargs)  # type: ignore[arg-type]

    def run(self, where: Place = Place.IN_A_STOCK_CALL) -> Loss:
        arguments = *self.elbo.bound, self.model, self.guide, *self.args
        return call_from(where, self.elbo.function, arguments, self.kwargs)

    def differentiable(self, policy: Policy, inspect: Inspector | None = None) -> Loss:
        # A reentrant checkpoint's leaves are found only through the modules that ran.
        with register_module_forward_pre_hook(lambda module, _: policy.modules.append(module)):
            return self.run(Place.IN_A_PASS)

    def backward(
        self,
        policy: Policy,
        scale: float | None = None,
        stash: GradientStash | None = None,
        inspect: Inspector | None = None,
    ) -> Loss:
        assert stash is not None
        averages = baselines()
        stash.hold(upstream.stored_params().values())  # A loss may also assign to `.grad`.
        with StashedBackward(stash, policy, None):
            loss = self.differentiable(policy)
        stash.include(upstream.stored_params().values())
        update_in_place(averages)
        for average in averages.values():  # Pyro's gradient for one goes with the old tensor.
            average.grad = None
        return upstream.tree_map_only(Tensor, Tensor.detach, loss)

    def separate_pass(self) -> Pass:
        return separate_pass(self, None, None, ignore_particle)


def ignore_particle(*particle: object) -> None:
    """The `Inspector` of a loss that has no advice to give."""
