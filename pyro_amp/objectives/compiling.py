"""What the compiler must be told of Pyro."""

import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import torch
from pyro.infer import ELBO, Trace_ELBO
from pyro.infer.util import Dice
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal._upstream import (
    BOOKKEEPING,
    HANDLER_STACK,
    HANDLER_STACK_NAME,
    store_tables,
)
from pyro_amp._internal.modules import is_opaque
from pyro_amp.jit import Host, Refusal, is_recording
from pyro_amp.precision.keep import regions

_IN_A_HANDLER = Refusal("it runs inside a Pyro handler", "Wrap the model or guide in it instead.")
_NO_GRADIENTS = Refusal("gradients are off", "Remove no_grad.")
# A pass keeps its gradients apart. True during one access to a `.grad` that it has revealed.
is_grad_revealed = ContextVar("is_grad_revealed", default=False)


def _is_machinery(value: object) -> bool:
    return is_opaque(value) and not isinstance(value, ELBO | Messenger)


def _is_scratch(holder: object, name: str) -> bool:
    """Guides renew these in each call, for their own use."""
    return name == "plates" or (name == "trace" and isinstance(holder, GuideMessenger))


def _obstacle(needs_gradients: bool = False) -> Refusal | None:
    """Why no graph can serve a call that is made here."""
    for handler in HANDLER_STACK:
        collects_params = type(handler) is TraceMessenger and handler.param_only
        if not (collects_params or getattr(handler, "acts_on_new_params_only", False)):
            return _IN_A_HANDLER
    return _NO_GRADIENTS if needs_gradients and not torch.is_grad_enabled() else None


PYRO = Host(
    settings=[partial(getattr, regions, "depth")],
    tables=store_tables,
    obstacle=_obstacle,
    is_opaque=_is_machinery,
    ignored={*BOOKKEEPING, HANDLER_STACK_NAME},
    is_scratch=_is_scratch,
    allows_gradient_use=is_grad_revealed.get,
)
PYRO_WITH_GRADIENTS = PYRO._replace(obstacle=partial(_obstacle, True))


def param_sites(params: dict[str, Tensor]) -> dict[str, dict]:
    """A site for each parameter, with all that Pyro's `SVI` asks of one."""
    values = {name: SimpleNamespace(unconstrained=weakref.ref(p)) for name, p in params.items()}
    return {name: {"type": "param", "name": name, "value": value} for name, value in values.items()}


def report_sites(sites: dict[str, dict]) -> None:
    """Show these to Pyro's `SVI`, which learns the parameters from sites that a graph skips."""
    for handler in HANDLER_STACK:
        if type(handler) is TraceMessenger and handler.param_only:
            handler.trace.nodes.update(sites)  # type: ignore[arg-type]


def report_params(params: dict[str, Tensor]) -> None:
    if HANDLER_STACK:
        report_sites(param_sites(params))


class _FixedShapeDice(TorchFunctionMode):
    """Zeroes the terms of probability zero that Dice would drop before a dot product."""

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        is_selecting = func in (Tensor.all, Tensor.masked_select)
        if is_selecting and sys._getframe(1).f_code is Dice.compute_expectation.__code__:
            return False if func is Tensor.all else args[0].where(args[1], 0.0).reshape(-1)
        return func(*args, **(kwargs or {}))


def recordable(elbo: ELBO) -> AbstractContextManager:
    """A context in which this ELBO's shapes do not depend on values, if it is being recorded."""
    may_use_dice = not isinstance(elbo, Trace_ELBO)
    return _FixedShapeDice() if may_use_dice and is_recording() else nullcontext()
