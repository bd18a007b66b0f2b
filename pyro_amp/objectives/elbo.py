"""Pyro's ELBOs, in mixed precision and optionally compiled."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from pyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from pyro.poutine import Trace
from pyro.util import warn_if_nan
from torch import Tensor

from pyro_amp._internal.moved import register_old_modules
from pyro_amp.jit import CompileStatus, Mode, check_mode
from pyro_amp.objectives import estimators
from pyro_amp.objectives.objective import Objective
from pyro_amp.objectives.passes import LossCall
from pyro_amp.precision.devices import LOW_DTYPES
from pyro_amp.precision.loss_scale import LossScale


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype not in (None, torch.float32, *LOW_DTYPES):
        raise ValueError(
            f"dtype must be torch.bfloat16, torch.float16, torch.float32, or None to pick what is "
            f"fast on the device; got {dtype!r}. A float64 model stays float64 with any of them."
        )


def _noting_nan(loss: float) -> float:
    return loss if loss == loss else warn_if_nan(loss, "loss")  # type: ignore[call-overload]


class AmpELBO(ELBO):
    """What our losses share.

    Takes Pyro's arguments, and then:

    Args:
        dtype: The low-precision type. None picks what is fast on the tensors' device, and
            `torch.float32` turns low precision off.
        autocast: "layers" lowers only big network layers; "all" lowers every product in the model
            and the guide.
        compile: "auto" compiles the loss and its gradients where that is safe and likely to pay,
            and is quiet otherwise. True compiles sooner and on any device, and warns once if it
            cannot. "strict" compiles at once, or raises `CompileError`. False never compiles.
    """

    call_type: type[LossCall] = LossCall

    def __init__(
        self,
        num_particles: int = 1,
        max_plate_nesting: float = math.inf,
        max_iarange_nesting: int | None = None,
        vectorize_particles: bool = False,
        strict_enumeration_warning: bool = True,
        ignore_jit_warnings: bool = False,
        jit_options: dict | None = None,
        retain_graph: bool | None = None,
        tail_adaptive_beta: float = -1.0,
        *,
        dtype: torch.dtype | None = None,
        autocast: Literal["layers", "all"] = "layers",
        compile: Mode = "auto",
    ) -> None:
        self._configure(dtype, autocast, compile)
        super().__init__(
            num_particles,
            max_plate_nesting,
            max_iarange_nesting,
            vectorize_particles,
            strict_enumeration_warning,
            ignore_jit_warnings,
            jit_options,
            retain_graph,
            tail_adaptive_beta,
        )

    def _configure(self, dtype: torch.dtype | None, autocast: str, compile: Mode) -> None:
        check_dtype(dtype)
        if autocast not in ("layers", "all"):
            raise ValueError(
                f"autocast must be 'layers' or 'all', not {autocast!r}. "
                "To turn low precision off, pass dtype=torch.float32."
            )
        check_mode(compile)
        self.dtype, self.autocast, self.compile = dtype, autocast, compile
        self.objective = Objective()

    @property
    def compile_status(self) -> CompileStatus:
        """Whether the last step, or without steps the last loss, ran compiled, and if not, why."""
        return self.objective.status if self.compile else CompileStatus(False, "compile=False", 0)

    def loss(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> float:
        """An estimate of the negative ELBO."""
        return _noting_nan(self.objective.value(self.call_type(self, model, guide, args, kwargs)))

    def differentiable_loss(
        self, model: Callable, guide: Callable, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The loss as a tensor to call `backward` on. It is never scaled."""
        return self.objective.tensor(self.call_type(self, model, guide, args, kwargs))

    def loss_and_grads(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> float:
        """Add the true, unscaled gradients to each parameter's `.grad`, and return the loss."""
        call = self.call_type(self, model, guide, args, kwargs)
        return _noting_nan(self.objective.accumulate(call))

    def state_dict(self) -> dict[str, float]:
        """The float16 loss scale, and how long it has held."""
        scale = self.objective.loss_scale
        return {"scale": scale.value, "clean_steps": scale.clean_steps}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state.keys() != {"scale", "clean_steps"} or not 0 < state["scale"] < math.inf:
            raise ValueError(f"Expected what an ELBO's state_dict() returned, got {state!r}.")
        self.objective.loss_scale = LossScale(float(state["scale"]), int(state["clean_steps"]))

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        if vars(self).pop("_compiled", None):  # As release 0.1.0 pickled it.
            self.objective = Objective(vars(self).pop("_ordinary").loss_scale)


class AmpTraceELBO(AmpELBO, Trace_ELBO):
    """`Trace_ELBO` in mixed precision. See `AmpELBO` for the arguments."""

    def _differentiable_loss_particle(self, model_trace: Trace, guide_trace: Trace) -> tuple:
        return estimators.trace_terms(model_trace, guide_trace)


class AmpTraceMeanFieldELBO(AmpELBO, TraceMeanField_ELBO):
    """`TraceMeanField_ELBO` in mixed precision. See `AmpELBO` for the arguments."""

    def _differentiable_loss_particle(self, model_trace: Trace, guide_trace: Trace) -> tuple:
        return estimators.mean_field_terms(model_trace, guide_trace)


class AmpTraceEnumELBO(AmpELBO, TraceEnum_ELBO):
    """`TraceEnum_ELBO` in mixed precision. See `AmpELBO` for the arguments."""

    def _differentiable_loss_particle(self, model_trace: Trace, guide_trace: Trace) -> tuple:
        return estimators.enumerated_terms(model_trace, guide_trace)


register_old_modules(
    {k.__name__: k for k in (AmpTraceELBO, AmpTraceMeanFieldELBO, AmpTraceEnumELBO)}
)
