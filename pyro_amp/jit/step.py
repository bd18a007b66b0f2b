"""Running each step compiled when that is right, and the ordinary way when it is not."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import (
    HANDLER_STACK,
    any_autocast_enabled,
    stored_params,
    subsample_marks,
)
from pyro_amp._internal.buffers import BufferLog
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.gradients import GradientStash
from pyro_amp._internal.params import ParamCollector, Usage
from pyro_amp.jit.capture import Capturer, TooManyVariants, too_many_variants
from pyro_amp.jit.observer import Observer
from pyro_amp.jit.program import Program
from pyro_amp.jit.refusal import CompileError, Refusal
from pyro_amp.objectives.faults import first_fault
from pyro_amp.objectives.ordinary import OrdinaryStep, Problem, without_autocast

MOST_PROGRAMS = 16
# Capturing costs tens of ordinary steps even when nothing needs compiling, so it is rationed.
CAPTURES_AT_ONCE, STEPS_PER_CAPTURE = 16, 100
Result = tuple[float, Usage]


@dataclass(frozen=True)
class CompileStatus:
    """Whether the last step ran compiled; if not, why; and how many graphs have been compiled."""

    compiled: bool
    reason: str | None
    compilations: int


class _ParamValue:
    """Stands for a parameter's value in `SVI`'s trace, which asks only for the leaf."""

    def __init__(self, leaf: Tensor) -> None:
        self._leaf = leaf

    def unconstrained(self) -> Tensor:
        return self._leaf


def _only_collects_params(handler: Any) -> bool:
    return type(handler) is TraceMessenger and handler.param_only


def _is_harmless(handler: Any) -> bool:
    return _only_collects_params(handler) or getattr(handler, "acts_on_new_params_only", False)


class CompiledStep:
    def __init__(self, ordinary: OrdinaryStep) -> None:
        self._ordinary = ordinary
        self._capturer = Capturer()
        self._programs: list[Program] = []
        self._refused: list[tuple[Callable, Callable, Refusal]] = []
        self._allowance = float(CAPTURES_AT_ONCE)
        self._reason: str | None = "no step has run yet"

    @property
    def status(self) -> CompileStatus:
        return CompileStatus(self._reason is None, self._reason, len(self._capturer.compiled))

    def release_memory(self) -> None:
        """Make room for a pass that runs the ordinary way."""
        self._capturer.scratch.release()

    def note_uncompiled_method(self, strict: bool) -> None:
        self._report(
            Refusal("differentiable_loss was called", "Use SVI, or call loss_and_grads."), strict
        )

    def _report(self, refusal: Refusal, strict: bool) -> None:
        self._reason = str(refusal)
        if strict:
            raise CompileError(f"The step cannot be compiled: {refusal}") from refusal.__cause__
        topic = "variants" if isinstance(refusal, TooManyVariants) else self._reason
        self._ordinary.warn_once(topic, f"Running uncompiled, which is slower: {refusal}")

    def __call__(self, problem: Problem, plate: str | None = None) -> Result:
        """Add the gradients to `.grad`. The usage has the rows of `plate`, if one is named."""
        if any_autocast_enabled():
            with without_autocast():
                return self._step(problem, plate)
        return self._step(problem, plate)

    def _step(self, problem: Problem, plate: str | None) -> Result:
        self._allowance = min(self._allowance + 1 / STEPS_PER_CAPTURE, CAPTURES_AT_ONCE)
        if HANDLER_STACK and not all(map(_is_harmless, HANDLER_STACK)):
            cause = "the step runs inside a Pyro handler"
            return self._fall_back(
                problem, Refusal(cause, "Wrap the model or guide in it instead.")
            )
        if not torch.is_grad_enabled():
            return self._fall_back(problem, Refusal("gradients are off", "Remove torch.no_grad."))
        model, guide = problem.model, problem.guide
        for program in self._programs:
            if program.plate == plate:
                inputs = program.bind(model, guide, problem.args, problem.kwargs, self._ordinary)
                if inputs is not None:
                    return self._run(program, problem, inputs) or self._capture(
                        problem, plate, failed=program
                    )
        for refused_model, refused_guide, refusal in self._refused:
            if refused_model == model and refused_guide == guide:
                return self._fall_back(problem, refusal)
        if self._allowance < 1:
            return self._fall_back(problem, too_many_variants("it differs almost every time"))
        return self._capture(problem, plate)

    def _fall_back(self, problem: Problem, refusal: Refusal) -> Result:
        self._report(refusal, problem.elbo.compile == "strict")
        self.release_memory()
        with ParamCollector() as collector:
            return self._ordinary.accumulate(problem), collector.usage

    def _give_up(self, problem: Problem, refusal: Refusal) -> None:
        if isinstance(refusal, TooManyVariants):
            self._allowance = 0
        else:
            self._programs.clear()
            kept = Refusal(*refusal.args)  # Without the traceback, which holds the step's tensors.
            self._refused = [*self._refused[-MOST_PROGRAMS:], (problem.model, problem.guide, kept)]

    def _run(self, program: Program, problem: Problem, inputs: list[Tensor]) -> Result | None:
        """None, with everything as it was, if the step must be replayed the ordinary way."""
        draws = random_state.torch_state()
        originals = [inputs[index].detach().clone() for index in program.written]
        loss, outputs = program.run(inputs)
        stale = None
        if loss == loss and program.count_run():
            self.release_memory()
            try:
                program.check(problem, self._ordinary, inputs, draws)
            except Refusal as refusal:
                stale = refusal
        if loss != loss or stale:
            random_state.set_torch_state(draws)
            for index, original in zip(program.written, originals):
                inputs[index].data.copy_(original)
            if stale is None:
                return None
            self._give_up(problem, stale)
            return self._fall_back(problem, stale)
        if program.uses_float16:
            self._ordinary.loss_scale.worked_at(self._ordinary.loss_scale.value)
        self._reason = None
        usage = program.deliver(inputs, outputs)
        for handler in filter(_only_collects_params, HANDLER_STACK):
            for name, leaf in usage.params.items():
                handler.trace.add_node(name, type="param", name=name, value=_ParamValue(leaf))
        return loss, usage

    def _capture(
        self, problem: Problem, plate: str | None, failed: Program | None = None
    ) -> Result:
        """Take the step the ordinary way, which validates it and creates lazy state; then capture.

        `failed` is a program that has just given NaN for this step.
        """
        ordinary, stash = self._ordinary, GradientStash()
        start, scale, redone = (
            random_state.get_state(),
            copy.copy(ordinary.loss_scale),
            ordinary.redone_draws,
        )
        self.release_memory()
        self._capturer.note_changes(problem, self._programs)
        try:
            with BufferLog() as buffers, ParamCollector() as collector, Observer() as observer:
                loss = self._replay(problem, stash, start["torch"])
            if not (math.isfinite(loss) and all_finite(stash.new_gradients())):
                self._reason = "the step was not finite"
                fault = self._fault(problem, start["torch"])
                ordinary.warn_once("fault", f"A step was not finite: {fault}.")
            elif failed is not None and ordinary.redone_draws > redone:
                self._reason = "float16 overflowed, so the step was redone"
            elif made := self._make_program(problem, plate, observer, failed, start):
                program, inputs, draws_alike = made
                # Use the program already, or a resumed run would differ from an unbroken one.
                if draws_alike and all(buffers.covers(inputs[i]) for i in program.written):
                    stash.drop()
                    buffers.restore([inputs[i] for i in program.written])
                    random_state.set_state(start)
                    ordinary.loss_scale = scale
                    again = program.bind(
                        problem.model, problem.guide, problem.args, problem.kwargs, ordinary
                    )
                    if again is not None and (result := self._run(program, problem, again)):
                        return result
                    return ordinary.accumulate(problem), collector.usage
            stash.keep()
            return loss, collector.usage
        finally:
            stash.drop()

    def _replay(self, problem: Problem, stash: GradientStash, draws: dict) -> float:
        try:
            return self._ordinary.accumulate(problem, stash)
        except ValueError as error:  # Validation names a distribution's argument, not its site.
            error.add_note(f"pyro_amp: {self._fault(problem, draws)}.")
            raise

    def _fault(self, problem: Problem, draws: dict) -> str:
        with poutine.block():
            fault = first_fault(lambda: list(problem.traces(problem.policy())), draws)
        return fault or "no single site is non-finite"

    def _make_program(
        self,
        problem: Problem,
        plate: str | None,
        observer: Observer,
        failed: Program | None,
        start: random_state.RandomState,
    ) -> tuple[Program, list[Tensor], bool] | None:
        """The program, its inputs, and whether it draws just what the ordinary step drew."""
        self._programs = [p for p in self._programs if p is not failed and not p.is_obsolete()]
        self._allowance -= 1
        try:
            with random_state.preserved() as end, _keeping_subsample_marks():
                random_state.set_state(start)
                program, inputs = self._capturer.capture(problem, self._ordinary, observer, plate)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else _unrecordable(error)
            self._give_up(problem, refusal)
            self._report(refusal, problem.elbo.compile == "strict")
            return None
        self._programs = [program, *self._programs[: MOST_PROGRAMS - 1]]
        self._reason = None
        return (
            program,
            inputs,
            random_state.same_torch_state(program.recording.draws_after, end["torch"]),
        )


@contextmanager
def _keeping_subsample_marks() -> Iterator[None]:
    """The optimizer must find the rows of the step itself, not those of a trial run."""
    saved = [(marks, dict(marks)) for marks in map(subsample_marks, stored_params().values())]
    try:
        yield
    finally:
        for marks, before in saved:
            marks.update(before)


def _unrecordable(error: Exception) -> Refusal:
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    refusal = Refusal(f"capturing it failed with {summary}", "Pass compile=False for this model.")
    refusal.__cause__ = error
    return refusal
