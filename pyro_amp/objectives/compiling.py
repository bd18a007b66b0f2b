"""What the compiler must be told of Pyro."""

import operator
import sys
import weakref
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import pyro
import torch
from pyro.infer import ELBO, Trace_ELBO
from pyro.infer.util import Dice
from pyro.poutine.messenger import Messenger
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal._upstream import (
    BOOKKEEPING,
    HANDLER_STACK,
    stored_constraints,
    stored_params,
)
from pyro_amp._internal.modules import is_opaque
from pyro_amp.jit import Host, Refusal, is_recording
from pyro_amp.objectives.passes import LossCall
from pyro_amp.precision.keep import regions

_VALIDATIONS = [
    part.is_validation_enabled for part in (pyro.distributions, pyro.infer, pyro.poutine.util)
]


def _settings() -> tuple:
    return *map(operator.call, _VALIDATIONS), regions.depth > 0


def _is_machinery(value: Any) -> bool:
    return is_opaque(value) and not isinstance(value, ELBO | Messenger)


PYRO = Host(_settings, lambda: [stored_params(), stored_constraints()], _is_machinery, BOOKKEEPING)


def _only_collects_params(handler: Any) -> bool:
    return type(handler) is TraceMessenger and handler.param_only


def obstacle(needs_gradients: bool = True) -> Refusal | None:
    """Why no graph can serve a step taken here."""
    for handler in HANDLER_STACK:
        if not (
            _only_collects_params(handler) or getattr(handler, "acts_on_new_params_only", False)
        ):
            cause = "the step runs inside a Pyro handler"
            return Refusal(cause, "Wrap the model or guide in it instead.")
    if needs_gradients and not torch.is_grad_enabled():
        return Refusal("gradients are off", "Remove no_grad.")
    return None


def report_params(params: dict[str, Tensor]) -> None:
    """Pyro's `SVI` learns the parameters from their sites, which a graph does not visit."""
    for handler in filter(_only_collects_params, HANDLER_STACK):
        for name, leaf in params.items():
            value = SimpleNamespace(unconstrained=weakref.ref(leaf))  # All that it asks for.
            handler.trace.add_node(name, type="param", name=name, value=value)


class _FixedShapeDice(TorchFunctionMode):
    """Dice drops terms of probability zero before a dot product. Zeroing them is the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_selecting = func in (Tensor.all, Tensor.masked_select)
        if is_selecting and sys._getframe(1).f_code is Dice.compute_expectation.__code__:
            return False if func is Tensor.all else args[0].where(args[1], 0.0).reshape(-1)
        return func(*args, **(kwargs or {}))


def recordable(call: LossCall) -> AbstractContextManager:
    may_use_dice = not isinstance(call.elbo, Trace_ELBO)
    return _FixedShapeDice() if may_use_dice and is_recording() else nullcontext()
