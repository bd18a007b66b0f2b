"""The compiled loss for callers other than a step: as a number, and as a tensor with gradients."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.gradients import GradientStash
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import Jit, Refusal
from pyro_amp.objectives import compiling
from pyro_amp.objectives.passes import Inspector, Loss, LossCall, as_tensors, backward
from pyro_amp.objectives.separate import Params, Pass, separate_pass
from pyro_amp.objectives.stash import HookHoldingStash
from pyro_amp.precision.policy import Policy

EAGER_CALLS = 32  # About what a recording costs. So many are often all that a held-out loss gets.


class CompiledValue(Jit):
    """Compiles `loss`. It shares no graphs or counts with the step, so it cannot change that."""

    def __init__(self, evaluate: Callable[[LossCall], Loss], warned: set[str]) -> None:
        super().__init__(
            self._value_and_params, compiling.PYRO, must_be_finite=True, first_wait=EAGER_CALLS
        )
        self._evaluate = evaluate
        self.reporter.may_raise = False
        self.reporter.warned = warned  # What training has said is not said again.

    def value(self, call: LossCall) -> Loss:
        # torch hands other operators to a recorder in inference mode.
        if compiling.PYRO.obstacle() or torch.is_inference_mode_enabled():
            return self._evaluate(call)
        self.reporter.mode = call.elbo.compile
        loss, used = self(call, torch.is_grad_enabled())
        compiling.report_params(used.by_name() if self.reporter.reason is None else {})
        return loss

    def _value_and_params(self, call: LossCall, grad_mode: bool) -> tuple[Loss, Params]:
        with ParamCollector() as collector, compiling.recordable(call.elbo):
            return as_tensors(self._evaluate(call)), Params.of(collector.params)


class CompiledGradients(Jit):
    """Compiles `differentiable_loss`: the graph gives the gradients, and autograd hands them on."""

    def __init__(self, evaluate: Callable[[LossCall], Tensor], inspect: Inspector) -> None:
        host = compiling.PYRO_WITH_GRADIENTS._replace(differentiates_later=True)
        super().__init__(self._pass, host, must_be_finite=True, eager=evaluate)
        self._evaluate, self._inspect = evaluate, inspect

    def tensor(self, call: LossCall, may_use_float16: bool) -> Tensor:
        self.reporter.mode = call.elbo.compile
        if upstream.is_transforming():
            refusal = Refusal("the loss runs under torch.func", "Use `backward` where you can.")
            return self.run_eagerly((call,), refusal)
        if may_use_float16:  # Its gradients would be computed before a GradScaler could act.
            refusal = Refusal("differentiable_loss may use float16", "Use SVI, or bfloat16.")
            return self.run_eagerly((call,), refusal)
        noise = random_state.torch_state()
        result = self(call)
        if not isinstance(result, Pass):
            return result
        if result.loss.requires_grad or not result.leaves:  # Python has run, and left its graph.
            return result.loss
        compiling.report_params(result.params)
        result.mark_subsampled()
        again = partial(self._evaluate, call)
        return _KnownGradients.apply((result, again, noise), *result.leaves)

    def _pass(self, call: LossCall) -> Pass:
        def differentiate(
            policy: Policy, scale: None, stash: GradientStash, inspect: Inspector
        ) -> Loss:
            loss = call.differentiable(policy, inspect)
            if isinstance(loss, Tensor) and loss.requires_grad:
                backward([loss], policy, stash, None, retain_graph=True)
            return loss

        return separate_pass(call, None, None, self._inspect, backward=differentiate)


class _KnownGradients(torch.autograd.Function):
    """A loss whose gradients have been computed already."""

    @staticmethod
    def forward(ctx: Any, known: tuple, *leaves: Tensor) -> Tensor:
        ctx.known = known
        ctx.save_for_backward(*leaves)
        return known[0].loss.clone()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple:
        result, again, noise = ctx.known
        if not torch.is_grad_enabled():
            return None, *(gradient * seed for gradient in result.gradients.values())
        # `create_graph=True`: the gradients need a graph of their own, so Python runs again.
        leaves = ctx.saved_tensors
        with Sandbox(), poutine.block(), closing(HookHoldingStash()) as stash:
            random_state.set_torch_state(noise)
            loss = again()
            if not torch.isclose(loss, result.loss, rtol=1e-3, atol=1e-2):
                raise RuntimeError(
                    "The model changed between differentiable_loss and its second derivatives. "
                    "Take them first, or pass compile=False."
                )
            stash.hold(leaves)
            options = {"create_graph": True, "allow_unused": True}
            return None, *torch.autograd.grad(loss, leaves, seed, **options)
