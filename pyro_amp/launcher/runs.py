"""The compiled forms of `SVI.step` and of an ELBO's methods. An eager call is Pyro's own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace

import pyro
import torch
from pyro.infer import SVI
from pyro.infer.util import zero_grads
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp.jit import Effect, Jit, budget
from pyro_amp.launcher import report
from pyro_amp.launcher.calls import Attachment, Place, StockCall, call_from, ignore_particle
from pyro_amp.launcher.updates import JoinedUpdate
from pyro_amp.objectives import compiling
from pyro_amp.objectives.evaluation import CompiledGradients, CompiledValue
from pyro_amp.objectives.passes import Loss, as_floats, total
from pyro_amp.objectives.separate import Pass

VERIFY_EVERY = 10
_UNDER_AUTOCAST = "the step runs under torch.autocast"
_NOT_FINITE = "the loss was not finite"


class Run(Attachment, ABC):
    """The calls of one method of one `SVI` or ELBO."""

    unit: str  # What the report calls them.
    jit: Jit

    def __init__(self, model: Callable) -> None:
        self._model, self._tally = model, report.tally_of(model, self.unit)
        self._wait = self._tally.start_run()
        self._was_finite, self._verifies = True, report.is_set(report.VERIFY)

    @abstractmethod
    def through_the_compiler(self, call: StockCall) -> Loss: ...

    def stock(self, call: StockCall) -> Loss:
        return call.run()

    def __call__(self, call: StockCall) -> Loss:
        if call.model is not self._model or not report.tallies:
            self._model, self._tally = call.model, report.tally_of(call.model, self.unit)
        tally, reporter = self._tally, self.jit.reporter
        if reason := self._obstacle():
            loss = self.stock(call)
        else:
            if self._verifies and tally.compiled >= VERIFY_EVERY * tally.comparisons:
                self._verify(call)
            loss, reason = self.through_the_compiler(call), reporter.reason
        tally.calls += 1
        tally.run_calls += 1
        if reason is None:
            tally.compiled += 1
            tally.run_compiled += 1
            tally.backends[reporter.backend] += 1
            tally.backend_failure = reporter.backend_failure or tally.backend_failure
        elif tally.reason is None or reason != budget.TOO_EARLY:
            tally.reason = reason
        self._was_finite = reason is None or _is_finite(loss)
        return loss

    def _obstacle(self) -> str | None:
        """Why the compiler should not even look at this call."""
        if upstream.any_autocast_enabled():
            return _UNDER_AUTOCAST
        if self._wait:
            self._wait -= 1
            return budget.TOO_EARLY
        return None if self._was_finite else _NOT_FINITE

    def _arguments(self, call: StockCall) -> tuple:
        return (call,)

    def _verify(self, call: StockCall) -> None:
        arguments, tally = self._arguments(call), self._tally
        if (results := self.jit.both_ways(*arguments)) is None:
            return
        losses = [total(result[0]) for result in results]
        tally.comparisons += 1
        tally.loss_difference = max(_difference(losses[:1], losses[1:]), tally.loss_difference)
        if isinstance(results[0], Pass):
            gradients = [list(result.gradients.values()) for result in results]
            tally.gradient_difference = max(_difference(*gradients), tally.gradient_difference or 0)
        self.jit.check(*arguments)  # It drops a graph that is off by more than rounding.


class StepRun(Run):
    """`SVI.step`, given Pyro's."""

    unit = "steps"

    def __init__(self, model: Callable, svi: SVI, stock_step: Callable) -> None:
        super().__init__(model)
        self.svi, self._stock_step, self._update = svi, stock_step, JoinedUpdate()
        self.jit = _pass_compiler(self.stock)

    def stock(self, call: StockCall) -> Loss:
        return call_from(
            Place.IN_A_STOCK_CALL, self._stock_step, (self.svi, *call.args), call.kwargs
        )

    def through_the_compiler(self, call: StockCall) -> Loss:
        result, losses = self.jit.run((call,), self._update_for)
        if losses:
            self._update.finish(self.svi.optim)
            return losses[0]
        if not isinstance(result, Pass):
            return result
        result.deliver()
        params = set(result.params.values())
        self.svi.optim(params)
        zero_grads(params)
        return as_floats(result.parts or result.loss)

    def _update_for(self, step: Pass) -> Effect | None:
        return self._update.effect_for(self.svi.optim, step)


class GradientsRun(Run):
    """`loss_and_grads`."""

    unit = "calls of loss_and_grads"

    def __init__(self, model: Callable) -> None:
        super().__init__(model)
        self.jit = _pass_compiler(self.stock)

    def through_the_compiler(self, call: StockCall) -> Loss:
        if not isinstance(result := self.jit(call), Pass):
            return result
        result.deliver()
        if self.jit.reporter.reason is None:
            compiling.report_params(result.params)
            _fill_in_reported_params()
        return as_floats(result.loss)


class TensorRun(Run):
    """`differentiable_loss`."""

    unit = "calls of differentiable_loss"
    jit: CompiledGradients

    def __init__(self, model: Callable) -> None:
        super().__init__(model)
        self.jit = CompiledGradients(StockCall.run, ignore_particle)  # type: ignore[arg-type]

    def through_the_compiler(self, call: StockCall) -> Loss:
        loss = self.jit.tensor(call, may_use_float16=False)
        _fill_in_reported_params()
        return loss


class ValueRun(Run):
    """`loss`."""

    unit = "calls of loss"
    jit: CompiledValue

    def __init__(self, model: Callable) -> None:
        super().__init__(model)
        self.jit = CompiledValue(StockCall.run, set())  # type: ignore[arg-type]

    def through_the_compiler(self, call: StockCall) -> Loss:
        loss = as_floats(self.jit.value(call))
        _fill_in_reported_params()
        return loss

    def _arguments(self, call: StockCall) -> tuple:
        return call, torch.is_grad_enabled()


def _pass_compiler(stock: Callable[[StockCall], Loss]) -> Jit:
    host = compiling.PYRO_WITH_GRADIENTS
    return Jit(StockCall.separate_pass, host, mode="auto", must_be_finite=True, eager=stock)


def _fill_in_reported_params() -> None:
    """A loop that traces the parameters may use their values, where `SVI` needs only a link."""
    store = pyro.get_param_store()
    for handler in (h for h in upstream.HANDLER_STACK if isinstance(h, TraceMessenger)):
        for name, site in handler.trace.nodes.items():
            if isinstance(link := site.get("value"), SimpleNamespace):
                site["value"] = store[name] if name in store else link.unconstrained()


def _is_finite(loss: Loss) -> bool:
    loss = total(loss)
    return bool(loss.isfinite().all()) if isinstance(loss, Tensor) else math.isfinite(loss)


@torch.no_grad()
def _difference(found: list, expected: list) -> float:
    """The norm of the difference over that of `expected`, of all tensors together."""
    if [t.shape for t in found] != [t.shape for t in expected]:
        return math.inf
    error = math.hypot(*((a.double() - b).norm() for a, b in zip(found, expected)))
    size = math.hypot(*(b.double().norm() for b in expected))
    return error and (error / size if size > 0 else math.inf)
