"""How a loss is evaluated: in which precision, how often, and whether compiled."""

import math
from collections.abc import Callable

import torch
from pyro import poutine
from pyro.poutine import Trace
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.jit import CompileStatus, Effect, Jit, is_recording
from pyro_amp.objectives import compiling
from pyro_amp.objectives.accumulation import Accumulations
from pyro_amp.objectives.evaluation import CompiledGradients, CompiledValue
from pyro_amp.objectives.faults import first_fault
from pyro_amp.objectives.passes import (
    Inspector,
    Loss,
    LossCall,
    as_floats,
    as_tensors,
    total,
    without_autocast,
)
from pyro_amp.objectives.result import Outcome, StepResult
from pyro_amp.objectives.separate import Pass, separate_pass
from pyro_amp.precision.devices import float16_is_possible
from pyro_amp.precision.loss_scale import LossScale
from pyro_amp.precision.policy import Policy
from pyro_amp.precision.rounding import coarse_site


class Objective:
    """The state and the machinery behind one loss object."""

    def __init__(self, loss_scale: LossScale | None = None) -> None:
        self.loss_scale = loss_scale or LossScale()
        self._jit: Jit[Pass | StepResult] = Jit(
            self._separate_pass,
            compiling.PYRO_WITH_GRADIENTS,
            must_be_finite=True,
            eager=self._eager_pass,
        )
        self._gradients = CompiledGradients(self._differentiable, self._advise)
        warned = self._gradients.reporter.warned = self._jit.reporter.warned
        self._values = CompiledValue(self._value, warned)
        self._detached = CompiledValue(self._differentiable, warned)
        self._others: dict[str, Jit] = {
            "gradients": self._gradients,
            "values": self._values,
            "detached": self._detached,
        }
        self._accumulations = Accumulations()
        self._passes = 0
        self._picks_float16 = False  # Whether `dtype=None` has met a layer that is fastest in it.
        self._noise: dict[str, Tensor] = {}  # The random state before the last eager pass.
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple:
        """Leave compiled code behind; a copy compiles again, from the cache."""
        return Objective, (self.loss_scale,)

    @property
    def status(self) -> CompileStatus:
        """That of the step; or if none has been taken, of what has been called instead."""
        used = (jit for jit in (self._jit, *self._others.values()) if jit.tiers.calls)
        return next(used, self._jit).reporter.status

    def expect(self, steps: int) -> None:
        """Announce the steps to come, which decide how much compiling is worth."""
        self._jit.tiers.expect(steps)

    def check(self, call: LossCall) -> None:
        """Compare the graph for this call with an eager step, and change nothing."""
        if call.elbo.compile:
            with without_autocast():
                is_scaled = call.elbo.dtype is torch.float16 or self._picks_float16
                self._jit.check(call, None, self.loss_scale.value if is_scaled else None)

    def state_dict(self) -> dict:
        """The counts that decide what is compiled when, and for which back end."""
        others = {name: jit.state_dict() for name, jit in self._others.items()}
        return {**self._jit.state_dict(), **others, "picks_float16": self._picks_float16}

    def load_state_dict(self, state: dict) -> None:
        self._jit.load_state_dict(state)
        self._picks_float16 = state.get("picks_float16", False)
        for name, jit in self._others.items():
            jit.load_state_dict(state.get(name, {}))

    def step(
        self,
        call: LossCall,
        plate: str | None = None,
        update_for: Callable[[Pass], Effect | None] | None = None,
        most: int = 1,
        upcoming: LossCall | None = None,
    ) -> StepResult:
        """Add true gradients to `.grad`; or, inside a graph, take up to `most` whole steps.

        Args:
            plate: One whose rows the result is to have.
            update_for: Gives what a graph is to do with its gradients, such as an optimizer's
                update. If it does that, the outcome is `UPDATED`.
            upcoming: `call` with a `Feed` for each argument that differs between the steps.
        """
        if upstream.any_autocast_enabled():
            with without_autocast():
                return self.step(call, plate, update_for, most, upcoming)
        if call.elbo.dtype is torch.float16 or (self._picks_float16 and call.elbo.dtype is None):
            return self._step_in_float16(call, plate)
        jit, args = self._jit, (call, plate, None)
        if not call.elbo.compile:
            return self._deliver(call, self._eager_pass(*args))
        jit.reporter.mode = call.elbo.compile
        try:
            result, losses = jit.run(args, update_for, most, upcoming and (upcoming, plate, None))  # type: ignore[arg-type]
        except ValueError as error:  # Validation names a distribution's argument, not its site.
            if jit.reporter.mode != "auto":
                error.add_note(f"pyro_amp: {self._fault(call)}.")
            raise
        if losses:
            return StepResult(call.reported(losses), result.params, Outcome.UPDATED)
        is_told = (
            jit.reporter.reason is None or jit.reporter.mode == "auto" or "fault" in self._warned
        )
        if not is_told and not _is_finite(result):
            self._warn_once("fault", f"A step was not finite: {self._fault(call)}.")
        return self._deliver(call, result)

    def accumulate(self, call: LossCall) -> float:
        """Add true gradients to `.grad`, inside the graph where that can be, and give the loss."""
        return self.step(call, None, self._accumulations.for_step).loss

    def _separate_pass(self, call: LossCall, plate: str | None, scale: float | None) -> Pass:
        """Compute the loss and gradients without touching `.grad`. This is what is compiled."""
        self._noise = random_state.torch_state()
        return separate_pass(call, plate, scale, self._advise)

    def _eager_pass(
        self, call: LossCall, plate: str | None, scale: float | None
    ) -> Pass | StepResult:
        """Where it can be done, add to `.grad` directly, which saves a tenth of a small step."""
        if scale is not None or call.picks_rows:
            return self._separate_pass(call, plate, scale)
        self._noise = random_state.torch_state()
        with ParamCollector() as collector:
            loss = call.backward(call.policy(may_pick_float16=False), inspect=self._advise)
        return StepResult([as_floats(loss)], collector.params, Outcome.UNCHECKED, collector.plates)

    def _deliver(self, call: LossCall, result: Pass | StepResult) -> StepResult:
        """Put a pass's gradients in `.grad`, unless they are there."""
        if isinstance(result, StepResult):
            return result._replace(losses=call.reported(result.losses))
        if is_compiled := call.elbo.compile and self._jit.reporter.reason is None:
            compiling.report_params(result.params)
        outcome = Outcome.FINITE if result.deliver() and is_compiled else Outcome.UNCHECKED
        losses = call.reported([as_floats(result.parts or result.loss)])
        return StepResult(losses, result.params, outcome, result.plates)

    def _step_in_float16(self, call: LossCall, plate: str | None) -> StepResult:
        """Lower the loss scale until the gradients fit. If the loss does not, use float32."""
        self._jit.reporter.mode = call.elbo.compile
        take_pass = self._jit if call.elbo.compile else self._separate_pass
        earlier = _marks_of_gradients()
        for scale in self.loss_scale.candidates():
            with Sandbox() as sandbox:
                sandbox.save(call.carried())
                result = take_pass(call, plate, scale)
                assert isinstance(result, Pass)
                is_checked = call.elbo.compile and self._jit.reporter.reason is None
                if not result.used_float16 or is_checked or result.is_finite():
                    if result.used_float16:
                        self.loss_scale.worked_at(scale)
                    sandbox.keep()
                    return self._deliver(call, result)
            if _marks_of_gradients() - earlier:
                raise RuntimeError(
                    "The model changes `.grad` itself, and redoing a step that overflowed float16 "
                    "would repeat that. Use AmpLoss(Trace_ELBO()), or another dtype."
                )
            if not math.isfinite(result.loss.item()):
                break
        result = separate_pass(call, plate, None, self._advise, torch.float32)
        self._note_redone(result.loss)
        return self._deliver(call, result)

    def value(self, call: LossCall) -> float:
        """The loss alone."""
        with without_autocast():
            return as_floats(self._values.value(call) if call.elbo.compile else self._value(call))

    def tensor(self, call: LossCall) -> Tensor:
        """The loss, for the caller to differentiate."""
        with without_autocast():
            if not call.elbo.compile:
                return self._differentiable(call)
            if torch.is_grad_enabled() or upstream.is_transforming():
                return self._gradients.tensor(call, _may_use_float16(call))
            return self._detached.value(call)  # type: ignore[return-value]

    def _value(self, call: LossCall) -> Loss:
        return self._evaluate(call, call.value)

    def _differentiable(self, call: LossCall) -> Tensor:
        with without_autocast():
            return self._evaluate(call, call.differentiable)  # type: ignore[return-value]

    def _evaluate(self, call: LossCall, attempt: Callable[[Policy, Inspector], Loss]) -> Loss:
        """Run the loss eagerly, and again in float32 if float16 could not hold it."""
        self._jit.tiers.release_memory()
        self._gradients.tiers.release_memory()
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

    def _fault(self, call: LossCall) -> str:
        with poutine.block():
            fault = first_fault(lambda: call.value(call.policy()), self._noise)
        return fault or "no single site is non-finite"

    def _note_redone(self, loss: Loss) -> None:
        if not is_recording() and math.isfinite(as_floats(loss)):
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
        """Note what precision a particle had, and warn if that is too coarse for a site."""
        self._picks_float16 |= policy.wanted_float16
        if not policy.lowered or is_recording():
            return
        self._passes += 1
        is_due = self._passes.bit_count() == 1 or self._passes % 1024 == 0  # It costs a sync.
        for dtype in (
            set(policy.lowered.values()) if is_due or self._jit.reporter.reason is None else ()
        ):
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


def _marks_of_gradients() -> set[tuple[int, int]]:
    """A new one appears whenever a stored parameter's `.grad` is set or written to."""
    grads = (param.grad for param in upstream.stored_params().values())
    return {(id(grad), upstream.version_of(grad)) for grad in grads if grad is not None}


def _may_use_float16(call: LossCall) -> bool:
    dtype = call.elbo.dtype
    return dtype is torch.float16 or (dtype is None and float16_is_possible())
