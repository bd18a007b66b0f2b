"""How a loss is evaluated: in which precision, how often, and whether compiled."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.infer.util import torch_item
from pyro.poutine import Trace
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.jit import Applied, CompileStatus, Effect, Jit, Then, is_recording
from pyro_amp.objectives import compiling
from pyro_amp.objectives.evaluation import CompiledGradients, CompiledValue
from pyro_amp.objectives.faults import first_fault
from pyro_amp.objectives.passes import LossCall, as_floats, as_tensors, total, without_autocast
from pyro_amp.objectives.result import Outcome, StepResult
from pyro_amp.objectives.separate import Pass, separate_pass
from pyro_amp.precision.devices import float16_is_possible
from pyro_amp.precision.loss_scale import LossScale
from pyro_amp.precision.policy import Policy
from pyro_amp.precision.rounding import coarse_site


class Update(NamedTuple):
    """An optimizer's offer to run inside the compiled step."""

    # Is given all parameters, those with gradients, and for each the dimension of its rows if any.
    effect: Callable[[Iterable[Tensor], list[Tensor], list[int | None]], Effect | None]
    most_steps: int = 1
    schedules: Mapping[str, list] = {}  # The values of keyword arguments in those steps.


def _then(update: Update, picks_rows: bool) -> Then:
    def effect(template: Pass) -> Effect | None:
        params = template.params.values()
        if template.has_hooks or template.parts:
            return None
        for param in params:
            if param.grad is not None:
                return None
        if picks_rows and template.subsampled:  # The optimizer must find these rows itself.
            return None
        return update.effect(params, template.leaves, template.dims)

    if not update.schedules:
        return Then(effect, update.most_steps)
    paths = {f"args[2].kwargs[{name!r}]": values for name, values in update.schedules.items()}
    return Then(effect, update.most_steps, paths)


class Objective:
    """The state and the machinery behind one loss object."""

    def __init__(self, loss_scale: LossScale | None = None) -> None:
        self.loss_scale = loss_scale or LossScale()
        self._jit = Jit(self._pass, compiling.PYRO, must_be_finite=True, fallback=self._fallback)
        self._gradients = CompiledGradients(self._differentiable, self._advise)
        self._values = CompiledValue(self._value, [self._jit, self._gradients])
        self._detached = CompiledValue(self._differentiable, [self._jit, self._gradients])
        self._others = {
            "gradients": self._gradients,
            "values": self._values,
            "detached": self._detached,
        }
        self._passes = 0
        self._noise: dict[str, Tensor] = {}  # The random state before the last pass in Python.
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple:
        """Compiled code stays behind; a copy compiles again, from the cache."""
        return Objective, (self.loss_scale,)

    @property
    def status(self) -> CompileStatus:
        """Of the step; or if none has been taken, of what has been called instead."""
        used = (jit for jit in (self._jit, *self._others.values()) if jit.tiers.calls)
        return next(used, self._jit).status

    def expect(self, steps: int) -> None:
        """Announce the steps to come, which decide how much compiling is worth."""
        self._jit.expect(steps)

    def check(self, call: LossCall) -> None:
        """Compare the graph for this call with an eager step, and change nothing."""
        if call.elbo.compile and not compiling.obstacle():
            with without_autocast():
                scale = self.loss_scale.value if _may_use_float16(call) else None
                self._jit.check(call.model, call.guide, call, None, scale)

    def state_dict(self) -> dict[str, Any]:
        """The counts on which the choice of back end depends."""
        others = {name: jit.tiers.state_dict() for name, jit in self._others.items()}
        return {**self._jit.tiers.state_dict(), **others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._jit.tiers.load_state_dict(state)
        for name, jit in self._others.items():
            jit.tiers.load_state_dict(state.get(name, {}))

    def value(self, call: LossCall) -> Any:
        """The loss alone."""
        if upstream.any_autocast_enabled():
            with without_autocast():
                return self.value(call)
        return as_floats(self._values.value(call) if call.elbo.compile else self._value(call))

    def tensor(self, call: LossCall) -> Tensor:
        """The loss, for the caller to differentiate."""
        if upstream.any_autocast_enabled():
            with without_autocast():
                return self.tensor(call)
        if not call.elbo.compile:
            return self._differentiable(call)
        if torch.is_grad_enabled() or upstream.is_transforming():
            return self._gradients.tensor(call, _may_use_float16(call))
        return self._detached.value(call)

    def _value(self, call: LossCall) -> Any:
        return self._evaluate(call, call.value)

    def _differentiable(self, call: LossCall) -> Tensor:
        with without_autocast():
            return self._evaluate(call, call.differentiable)

    def _evaluate(self, call: LossCall, attempt: Callable[[Policy, Any], Any]) -> Any:
        self._jit.release_memory()
        self._gradients.release_memory()
        if not _may_use_float16(call):
            return attempt(call.policy(), self._advise)
        with Sandbox() as sandbox, call.surviving_float16() as policy:
            loss = attempt(policy, self._advise)
            if not policy.used_float16 or as_tensors(total(loss)).isfinite():
                sandbox.keep()
                return loss
        loss = attempt(Policy(torch.float32), self._advise)
        self._note_redone(total(loss))
        return loss

    def step(
        self, call: LossCall, plate: str | None = None, update: Update | None = None
    ) -> StepResult:
        """Add true gradients to `.grad`. The result has the rows of `plate`, if one is named.

        With `update`, a compiled step may go on to move the parameters, and take further steps.
        """
        if upstream.any_autocast_enabled():
            with without_autocast():
                return self.step(call, plate, update)
        if _may_use_float16(call):
            return self._step_in_float16(call, plate)
        if call.elbo.compile or call.picks_rows:
            result = self._separately(call, plate, None, update and _then(update, call.picks_rows))
            if not isinstance(result, Applied):
                return result if isinstance(result, StepResult) else self._deliver(call, result)
            *earlier, loss = result.numbers
            return StepResult(loss, result.template.params, Outcome.UPDATED, {}, earlier)
        return self._directly(call)

    def _directly(self, call: LossCall) -> StepResult:
        with ParamCollector() as collector:
            loss = call.backward(call.policy(), inspect=self._advise)
        return StepResult(as_floats(loss), collector.params, plates=collector.plates)

    def _pass(
        self, model: Callable, guide: Callable, call: LossCall, plate: str | None, scale: Any
    ) -> Pass:
        """The compiler remembers a refusal by the callables that come first."""
        self._noise = random_state.torch_state()
        return separate_pass(call, plate, scale, self._advise)

    def _fallback(
        self, model: Callable, guide: Callable, call: LossCall, plate: str | None, scale: Any
    ) -> Pass | StepResult:
        """Keeping gradients apart costs a tenth of a small step, so do it only where needed."""
        if scale is not None or call.picks_rows:
            return self._pass(model, guide, call, plate, scale)
        self._noise = random_state.torch_state()
        return self._directly(call)

    def _separately(
        self, call: LossCall, plate: str | None, scale: float | None, then: Then | None = None
    ) -> Any:
        args = call.model, call.guide, call, plate, scale
        if not call.elbo.compile:
            return self._pass(*args)
        jit = self._jit
        jit.strict = call.elbo.compile == "strict"
        if refusal := compiling.obstacle():
            return jit.run_eager(refusal, *args)
        try:
            result = jit(*args, then=then)
        except ValueError as error:  # Validation names a distribution's argument, not its site.
            error.add_note(f"pyro_amp: {_fault(call, self._noise)}.")
            raise
        if jit.reason is None:
            if not isinstance(result, Applied):
                compiling.report_params(result.params)
        elif scale is None and "fault" not in self._warned and not _is_finite(result):
            self._warn_once("fault", f"A step was not finite: {_fault(call, self._noise)}.")
        return result

    def _deliver(self, call: LossCall, result: Pass) -> StepResult:
        is_checked = result.deliver() and call.elbo.compile and self._jit.reason is None
        outcome = Outcome.FINITE if is_checked else Outcome.UNCHECKED
        return StepResult(
            as_floats(result.parts or result.loss), result.params, outcome, result.plates
        )

    def _step_in_float16(self, call: LossCall, plate: str | None) -> StepResult:
        """Lower the loss scale until the gradients fit. If the loss does not, use float32."""
        for scale in self.loss_scale.candidates():
            with Sandbox() as sandbox:
                sandbox.save(call.carried())
                result = self._separately(call, plate, scale)
                is_checked = call.elbo.compile and self._jit.reason is None
                if not result.used_float16 or is_checked or result.is_finite():
                    if result.used_float16:
                        self.loss_scale.worked_at(scale)
                    sandbox.keep()
                    return self._deliver(call, result)
            if not math.isfinite(torch_item(result.loss)):
                break
        result = separate_pass(call, plate, None, self._advise, torch.float32)
        self._note_redone(result.loss)
        return self._deliver(call, result)

    def _note_redone(self, loss: Any) -> None:
        if not is_recording() and math.isfinite(torch_item(loss)):
            self._warn_once(
                "overflow",
                "float16 could not hold this step, so it was redone in float32, which is slower. "
                "Standardise large inputs, wrap the layer in keep_float32, or use bfloat16.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def _advise(self, policy: Policy, model_trace: Trace, guide_trace: Trace) -> None:
        if is_recording():
            return
        for device in policy.slow_devices:
            self._warn_once(
                "device",
                f"Layers run in float32: this {device.type} device has no fast low-precision "
                "arithmetic. Pass dtype=torch.float32 to say that you expect this.",
            )
        self._passes += 1
        is_due = self._passes.bit_count() == 1 or self._passes % 1024 == 0  # It costs a sync.
        for dtype in set(policy.lowered.values()) if is_due or self._jit.reason is None else ():
            if site := coarse_site(model_trace, dtype):
                self._warn_once(
                    "rounding",
                    f"The location of site {site!r} comes from a {dtype} layer, whose rounding is "
                    "as large as the site's scale. Wrap that layer in keep_float32; "
                    "pyro_amp.audit names it.",
                )


def _is_finite(result: Pass | StepResult) -> bool:
    if isinstance(result, Pass):
        return result.is_finite()
    grads = [grad for param in result.params.values() if (grad := param.grad) is not None]
    return math.isfinite(total(result.loss)) and all_finite(grads)


def _may_use_float16(call: LossCall) -> bool:
    dtype = call.elbo.dtype
    return dtype is torch.float16 or (dtype is None and float16_is_possible())


def _fault(call: LossCall, start: dict[str, Tensor]) -> str:
    with poutine.block():
        fault = first_fault(lambda: call.value(call.policy()), start)
    return fault or "no single site is non-finite"
