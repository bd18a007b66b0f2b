"""Running a loss that is not ours, such as any of Pyro's ELBOs, by its own code."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cache
from inspect import getattr_static
from typing import Any

import pyro.infer
import torch
from pyro.infer import ELBO, TraceTailAdaptive_ELBO
from pyro.poutine import Trace
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.gradients import GRADIENT_HOOK_SETTERS, GradientStash
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import accesses_grad, is_recording
from pyro_amp.objectives.compiling import is_grad_revealed
from pyro_amp.objectives.masks import MaskedValues
from pyro_amp.objectives.passes import Inspector, Loss, LossCall, backward, total
from pyro_amp.precision.policy import Policy

NO_VALUE = 0.0  # In place of the infinity that `TraceTailAdaptive_ELBO` reports for every step.
JIT_CLASSES = tuple(kind for name, kind in vars(pyro.infer).items() if name.startswith("JitTrace"))
_GET_GRAD = getattr_static(Tensor, "grad").__get__
_running: ContextVar[tuple[Any, Policy, Inspector | None]] = ContextVar("running")


class Routed:
    """Goes in front of an ELBO's class, to make its traces as our own ELBOs make theirs."""

    def _get_traces(self, model: Callable, guide: Callable, args: tuple, kwargs: dict) -> Iterator:
        owner, policy, inspect = _running.get()
        for pair in LossCall(owner, model, guide, args, kwargs).traces(policy, inspect):
            before = baselines()
            yield pair
            update_in_place(before)


@cache
def _routed_class(kind: type) -> type:
    bases = [kind]
    for jit in (jit for jit in JIT_CLASSES if issubclass(kind, jit)):
        # TorchScript would hide the step from us, so its methods give way to the plain ones.
        names = ("differentiable_loss", "loss_and_grads")
        plain = {name: getattr(jit.__base__, name) for name in names if name in vars(jit)}
        without = type(jit.__name__, (jit,), {**plain, "__module__": __name__})
        bases = [without] if kind is jit else [kind, without]
    return type(kind.__name__, (Routed, *bases), {"__module__": __name__})


def routed(elbo: ELBO) -> ELBO:
    """The ELBO with `Routed` in its class. The two share attributes, and so see each change."""
    result: ELBO = object.__new__(_routed_class(type(elbo)))
    result.__dict__ = vars(elbo)
    return result


def baselines() -> dict[str, Tensor]:
    """The decaying averages that `TraceGraph_ELBO` keeps in the param store."""
    stored = upstream.stored_params().items()
    return {name: leaf for name, leaf in stored if name.startswith(upstream.BASELINE_PREFIX)}


def update_in_place(before: dict[str, Tensor]) -> None:
    """Pyro stores a new tensor in every step, which no graph or optimizer could follow."""
    for name, old in before.items():
        new = upstream.stored_params()[name].detach()
        if upstream.stored_params()[name] is not old and new.shape == old.shape:
            # One bad batch must not spoil the average for good.
            old.detach().copy_(new.where(new.isfinite(), old.detach()))
            upstream.store_param(name, old, upstream.stored_constraints()[name])


def _is_trained(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad


class StashedBackward(TorchFunctionMode):
    """Hands the loss's backward passes to our `backward`, and shows it all of `.grad`."""

    def __init__(self, stash: GradientStash, policy: Policy, scale: float | None) -> None:
        super().__init__()
        self._stash, self._policy, self._scale = stash, policy, scale

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        options = dict(kwargs or {})
        if func in GRADIENT_HOOK_SETTERS and _is_trained(args[0]):
            # A hook that the loss may remove again must run now, on the revealed `.grad`.
            self.__torch_function__(_GET_GRAD, types, args[:1])
        elif accesses_grad(func) and _is_trained(args[0]):
            self._stash.reveal(leaf := args[0])
            if self._scale is not None and self._policy.used_float16:
                self._stash.note_overflow(leaf)
            token = is_grad_revealed.set(True)
            try:
                return func(*args, **options)
            finally:
                is_grad_revealed.reset(token)
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **options)
        gradients = options.pop("grad_tensors", options.pop("gradient", None))
        if self._scale is not None:
            options["retain_graph"] = True  # For a second try.
        outputs = upstream.tree_leaves(args[0])
        backward(outputs, self._policy, self._stash, self._scale, gradients, **options)
        return None


class WrappedCall(LossCall):
    """A call of an `AmpLoss`, which runs the wrapped ELBO's methods, or the wrapped function."""

    __slots__ = ()
    elbo: Any  # An `AmpLoss`, which imports this module.

    def _run(self, method: str, policy: Policy, inspect: Inspector | None) -> Loss:
        owner, arguments = self.elbo, (self.model, self.guide, *self.args)
        if owner.routed is None:
            with policy, MaskedValues():
                loss = owner.function(*arguments, **self.kwargs)
            if inspect is not None:
                inspect(policy, Trace(), Trace())
            return loss
        token = _running.set((owner, policy, inspect))
        try:
            return (owner.function or getattr(owner.routed, method))(*arguments, **self.kwargs)
        finally:
            _running.reset(token)

    def value(self, policy: Policy, inspect: Inspector | None = None) -> Loss:
        return self._run("loss", policy, inspect)

    def differentiable(self, policy: Policy, inspect: Inspector | None = None) -> Loss:
        return self._run("differentiable_loss", policy, inspect)

    def backward(
        self,
        policy: Policy,
        scale: float | None = None,
        stash: GradientStash | None = None,
        inspect: Inspector | None = None,
    ) -> Loss:
        if stash is not None:  # A loss may also assign to `.grad`.
            stash.hold(upstream.stored_params().values())
        with (
            Sandbox(random=False, buffers="statistics") as statistics,
            nullcontext() if stash is None else StashedBackward(stash, policy, scale),
        ):
            loss = self._run("loss_and_grads", policy, inspect)
            if self.elbo.function is not None and isinstance(loss, Tensor) and loss.requires_grad:
                loss.backward(retain_graph=True)
            loss = upstream.tree_map_only(Tensor, Tensor.detach, loss)
            if isinstance(self.elbo.routed, TraceTailAdaptive_ELBO) and loss == math.inf:
                loss = NO_VALUE
            if is_recording() or math.isfinite(total(loss)):
                statistics.keep()
        if stash is not None:
            stash.include(upstream.stored_params().values())
        for average in baselines().values():  # Pyro's gradient for one goes with the old tensor.
            average.grad = None
        return loss

    def reported(self, losses: list[float]) -> list[float]:
        has_no_value = isinstance(self.elbo.routed, TraceTailAdaptive_ELBO)
        return [math.inf if has_no_value and loss == NO_VALUE else loss for loss in losses]

    def carried(self) -> list[Tensor]:
        return list(baselines().values())
