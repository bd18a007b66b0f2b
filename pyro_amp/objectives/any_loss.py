"""`AmpLoss`: any of Pyro's losses, in mixed precision and optionally compiled."""

from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Literal

import torch
from pyro.infer import ELBO

from pyro_amp._internal._upstream import particle_traces
from pyro_amp.jit import Mode
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.objectives.wrapped import Routed, WrappedCall, routed

_OWN_ATTRIBUTES = {"wrapped", "routed", "function", "dtype", "autocast", "compile", "objective"}


class AmpLoss(AmpELBO):
    """Gives any loss the precision policy and the compiled step. The loss's own code runs.

    Other attributes, such as `num_particles`, are read from and written to the wrapped ELBO.

    Args:
        loss: An instance of any Pyro ELBO or of your subclass, or a function
            `loss(model, guide, *args, **kwargs)` that returns a tensor to minimise.
        dtype, autocast, compile: As for `AmpTraceELBO`.
    """

    call_type = WrappedCall

    def __init__(
        self,
        loss: ELBO | Callable,
        *,
        dtype: torch.dtype | None = None,
        autocast: Literal["layers", "all"] = "layers",
        compile: Mode = "auto",
    ) -> None:
        if isinstance(loss, type):
            raise TypeError(f"loss must be an instance: write AmpLoss({loss.__name__}()).")
        if isinstance(getattr(loss, "__self__", loss), AmpELBO):
            raise TypeError("This loss is pyro_amp's already. Give it dtype and compile directly.")
        if not callable(loss):
            raise TypeError(
                f"loss must be a Pyro ELBO or a function of a model, a guide and their arguments, "
                f"not a {type(loss).__name__}."
            )
        self._configure(dtype, autocast, compile)
        self._wrap(loss)

    def _wrap(self, loss: ELBO | Callable) -> None:
        self.wrapped = loss
        self.routed: ELBO | None = None  # The ELBO, if there is one, making its traces as ours do.
        self.function: Callable | None = loss  # What to call, if not that ELBO's usual methods.
        if isinstance(loss, ELBO):
            self.routed, self.function = routed(loss), None
        elif isinstance(loss, MethodType) and isinstance(elbo := loss.__self__, ELBO):
            self.routed = routed(elbo)
            is_inherited = getattr(type(elbo), loss.__name__, None) is loss.__func__
            own = MethodType(loss.__func__, self.routed)
            self.function = getattr(self.routed, loss.__name__) if is_inherited else own

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _OWN_ATTRIBUTES or self.routed is None:
            raise AttributeError(f"'AmpLoss' object has no attribute {name!r}")
        return getattr(getattr(self.wrapped, "__self__", self.wrapped), name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name in _OWN_ATTRIBUTES or hasattr(type(self), name) or self.routed is None
        object.__setattr__(self if is_own else self.routed, name, value)

    def __getstate__(self) -> dict:
        return {
            key: value for key, value in vars(self).items() if key not in ("routed", "function")
        }

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        self._wrap(self.wrapped)

    def _get_trace(self, model: Callable, guide: Callable, args: tuple, kwargs: dict) -> tuple:
        return next(iter(self._get_traces(model, guide, args, kwargs)))

    def _get_traces(self, model: Callable, guide: Callable, args: tuple, kwargs: dict) -> Iterator:
        return particle_traces(super(Routed, self.routed), model, guide, args, kwargs)

    def differentiable_loss(
        self, model: Callable, guide: Callable, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """The loss as a tensor to call `backward` on, if the wrapped ELBO has this method."""
        if self.function is None and not hasattr(self.routed, "differentiable_loss"):
            raise NotImplementedError(
                f"{type(self.wrapped).__name__} has no differentiable_loss. Use SVI, or call "
                "loss_and_grads, which fills `.grad`."
            )
        return super().differentiable_loss(model, guide, *args, **kwargs)
