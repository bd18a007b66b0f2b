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
from pyro_amp.objectives.passes import Inspector, LossCall, as_tensors
from pyro_amp.objectives.separate import MutingStash, Params, Pass, separate_pass
from pyro_amp.precision.policy import Policy

Evaluate = Callable[[LossCall], Any]  # The eager way.
EAGER_CALLS = 32  # About what a capture costs, so that a few calls never pay for one.


class CompiledValue(Jit):
    """`loss`. It shares no graphs or counts with the step, whose results it cannot change."""

    def __init__(self, evaluate: Evaluate, trainers: list[Jit]) -> None:
        super().__init__(self._value_and_params, compiling.PYRO, must_be_finite=True)
        self._evaluate, self._trainers = evaluate, trainers

    def value(self, call: LossCall) -> Any:
        # torch hands other operators to a recorder in inference mode.
        if compiling.obstacle(needs_gradients=False) or torch.is_inference_mode_enabled():
            return self._evaluate(call)
        if self.tiers.calls < EAGER_CALLS and call.elbo.compile != "strict":
            self.tiers.calls += 1
            self.reason = f"the first {EAGER_CALLS} calls of `loss` run eagerly"
            return self._evaluate(call)
        loss, used = self(call.model, call.guide, call, torch.is_grad_enabled())
        compiling.report_params(used.by_name() if self.reason is None else {})
        return loss

    def _value_and_params(self, model: Any, guide: Any, call: LossCall, grad_mode: bool) -> tuple:
        with ParamCollector() as collector, compiling.recordable(call):
            return as_tensors(self._evaluate(call)), Params.of(collector.params)

    def report(self, refusal: Refusal) -> None:
        """Of a model that trains uncompiled, the user has been told."""
        self.reason = str(refusal)
        if all(jit.reason != self.reason for jit in self._trainers):
            super().report(refusal)


class CompiledGradients(Jit):
    """`differentiable_loss`: the graph gives the gradients too, and autograd hands them on."""

    def __init__(self, evaluate: Evaluate, inspect: Inspector) -> None:
        host = compiling.PYRO._replace(differentiates_later=True)
        super().__init__(self._pass, host, must_be_finite=True, fallback=self._with_its_graph)
        self._evaluate, self._inspect = evaluate, inspect

    def tensor(self, call: LossCall, may_use_float16: bool) -> Any:
        self.strict = call.elbo.compile == "strict"
        refusal = compiling.obstacle()
        if upstream.is_transforming():
            refusal = Refusal("the loss runs under torch.func", "Use `backward` where you can.")
        elif may_use_float16:  # Its gradients would be computed before a GradScaler could act.
            refusal = Refusal("differentiable_loss may use float16", "Use SVI, or bfloat16.")
        if refusal:
            return self.run_eager(refusal, call.model, call.guide, call)
        noise = random_state.torch_state()
        result = self(call.model, call.guide, call)
        if not isinstance(result, Pass):
            return result
        if result.loss.requires_grad or not result.leaves:  # Python has run, and left its graph.
            return result.loss
        compiling.report_params(result.params)
        result.mark_subsampled()
        again = partial(self._evaluate, call)
        return _KnownGradients.apply((result, again, noise), *result.leaves)

    def _with_its_graph(self, model: Callable, guide: Callable, call: LossCall) -> Any:
        """Leaves `backward` to the caller."""
        return self._evaluate(call)

    def _pass(self, model: Callable, guide: Callable, call: LossCall) -> Pass:
        def backward(policy: Policy, scale: None, stash: GradientStash, inspect: Inspector) -> Any:
            loss = call.differentiable(policy, inspect)
            if getattr(loss, "requires_grad", False):
                stash.hold_all(loss, policy.modules)
                loss.backward(retain_graph=True)
            return loss

        return separate_pass(call, None, None, self._inspect, backward=backward)


class _KnownGradients(torch.autograd.Function):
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
        with Sandbox(), poutine.block(), closing(MutingStash()) as stash:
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
