"""`Jit`: running each call from a graph where that is right and pays, and eagerly where not."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from pyro_amp._internal.warnings import warn
from pyro_amp.jit import budget, structure
from pyro_amp.jit.budget import Account, Budget, Mode
from pyro_amp.jit.capture import Capturer, is_finite
from pyro_amp.jit.effects import Effect
from pyro_amp.jit.host import Host, has_tracer, tracer_obstacle
from pyro_amp.jit.observed_call import ObservedCall
from pyro_amp.jit.program import Program
from pyro_amp.jit.refusal import CompileError, Refusal
from pyro_amp.jit.tiers import Tiers

Result = TypeVar("Result")
SWITCH = "PYRO_AMP_COMPILE"
MOST_PROGRAMS = 64
# A check costs about two eager calls. The longest gaps keep that to a few per cent of the time.
FIRST_CHECK, CHECK_GROWTH = 16, 16
GAP_IF_SLOW, LONGEST_GAP, HEAVY_ELEMENTS = 1024, 16_384, 10_000
_SWITCHED_OFF = Refusal(f"{SWITCH} is 0", "Unset it, or pass compile=True.")
_ON_A_GPU = Refusal("the default compiles only on a CPU so far", "Pass compile=True to try it.")


@dataclass(frozen=True)
class CompileStatus:
    """How the last step ran.

    Attributes:
        compiled: Whether it ran from a graph.
        reason: If not, why.
        compilations: How many different graphs have been recorded.
        backend: What ran the graph: "replay", "c" or "inductor", perhaps with "+cuda_graphs".
        fully_understood: Whether all that the step reads and does is accounted for, without which
            it is never compiled. None if that has not been looked at yet.
    """

    compiled: bool
    reason: str | None
    compilations: int
    backend: str | None = field(default=None, kw_only=True)
    fully_understood: bool | None = field(default=None, kw_only=True)


class Run(NamedTuple, Generic[Result]):
    """What `Jit.run` did."""

    result: Result  # Without its tensors, if an effect has used them up.
    applied: list[float] | tuple[()] = ()  # The result's first number in each run with an effect.


def check_mode(mode: object) -> None:
    if mode not in (False, True, "auto", "strict"):
        raise ValueError(f"compile must be 'auto', False, True or 'strict', not {mode!r}.")


def is_switched_off(mode: Mode) -> bool:
    """Whether the environment forbids compiling. It has a say only over the default."""
    return mode == "auto" and os.environ.get(SWITCH) == "0"


class Jit(Generic[Result]):
    """Gives what `function` would, from a recorded graph wherever its guard holds.

    Arguments and results may nest tensors in tuples, lists, dicts and dataclasses. Results carry
    no gradients, so a function that needs some calls `backward` itself.

    Args:
        mode: When to record, and what to do about a refusal. "auto" waits until recording is sure
            to cost little, and says nothing. True waits for two calls, and warns once. "strict"
            records at once, and raises `CompileError`.
        must_be_finite: Redo eagerly any call whose results are not finite.
        eager: A cheaper stand-in for `function`, for the calls that are not being recorded.
        first_wait: Unless it is strict, record nothing before so many calls.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        host: Host = Host(),  # noqa: B008
        *,
        mode: Mode = True,
        must_be_finite: bool = False,
        eager: Callable[..., Result] | None = None,
        first_wait: int = 0,
    ) -> None:
        self.mode = mode
        self.reason: str | None = "no step has run yet"  # Why the last call was not compiled.
        self.tiers = Tiers(self._warn_once)
        self._function, self._eager, self._host = function, eager or function, host
        self._must_be_finite, self._first_wait = must_be_finite, first_wait
        self._budget = Budget(self.tiers.runs_of)
        self._capturer = Capturer(function, host, self.tiers, must_be_finite)
        self._programs: list[Program] = []
        self._backend: str | None = None
        self._is_understood: bool | None = None
        self._digests: set[str] = set()
        self._warned: set[str] = set()

    @property
    def status(self) -> CompileStatus:
        is_compiled = self.reason is None
        return CompileStatus(
            is_compiled,
            self.reason,
            len(self._digests),
            backend=self._backend if is_compiled else None,
            fully_understood=is_compiled or self._is_understood,
        )

    def state_dict(self) -> dict:
        """The counts that decide what is recorded when, and on which back end it runs."""
        return {**self.tiers.state_dict(), "accounts": self._budget.state_dict()}

    def load_state_dict(self, state: dict) -> None:
        self.tiers.load_state_dict(state)
        self._budget.load_state_dict(state.get("accounts", {}), self.tiers.has_graph)

    def __call__(self, *args: Any) -> Result:
        return self.run(args).result

    def run(
        self,
        args: tuple,
        effect_for: Callable[[Result], Effect | None] | None = None,
        most: int = 1,
        upcoming: tuple | None = None,
    ) -> Run[Result]:
        """Make the call: by a program whose guard holds, by one recorded now, or else eagerly.

        Args:
            effect_for: Is shown the result's form, and may give work to do inside the graph.
            most: With such an effect, the call may be made so many times.
            upcoming: `args` with a `Feed` in place of each that differs between those calls.
        """
        if refusal := self._host.obstacle() or (has_tracer() and tracer_obstacle()):
            return Run(self.run_eagerly(args, refusal))
        for program in self._programs:
            inputs = program.inputs_for(args)
            if inputs is not None and (
                run := self._run_program(program, args, inputs, effect_for, most, upcoming)
            ):
                return run
        found = self._find_program(args)
        if isinstance(found, Run):
            return found
        inputs = found and found.inputs_for(args)
        if found and inputs is not None:
            if run := self._run_program(found, args, inputs, effect_for, most, upcoming):
                return run
            self.reason = "the graph could not finish the step"
        return Run(self.run_eagerly(args))

    def _run_program(
        self,
        program: Program,
        args: tuple,
        inputs: list[Tensor],
        effect_for: Callable[[Result], Effect | None] | None,
        most: int,
        upcoming: tuple | None,
    ) -> Run[Result] | None:
        """None if the run is flagged, in which case nothing has changed."""
        if program.early_test and program.early_test.failures(inputs):
            return None
        if program.runs >= program.next_check and not self._passes_check(program, args, inputs):
            return None
        tier, counts = program.tier, program.tier.counts
        if counts.runs >= tier.review_at:
            self.tiers.review(tier)
        # `.data = ...` is redone after the run, and would undo an effect.
        takes_effect = effect_for and tier.takes_effects and not program.data_writes
        effect = effect_for(program.template) if effect_for and takes_effect else None
        key, given, feeds = None, inputs, {}
        if effect is not None:
            if (joined := program.joined) is None or joined.effect is not effect:
                joined = program.join(effect, inputs)
            if most > 1:
                most = min(most, program.next_check - program.runs)
                most = (
                    math.ceil(min(most, tier.review_at - counts.runs)) if program.can_repeat else 1
                )
                if upcoming is not None and most > 1:
                    feeds, most = program.feeds(args, upcoming, most)
            coefficients = effect.coefficients(most)
            key, given = effect.key, [*inputs, *joined.inputs, coefficients]
            feeds[len(given) - 1] = coefficients
        code = tier.ready.get(key) or self.tiers.code(tier, key, _first_row(given, effect))

        run: Run[Result] | None
        if effect is not None and program.can_repeat:
            losses = code.executable.repeat(given, most, feeds)
            run = Run(program.template, losses) if losses else None
        elif (outputs := program.run(code, _first_row(given, effect))) is None:
            run = None
        elif effect is not None:
            run = Run(program.template, [outputs[0].item()])
        else:
            run = Run(program.result(outputs))
        if run is None:
            program.note_miss(inputs)
            return None

        done = len(run.applied) or 1
        if effect is not None:
            effect.advance(done)
        program.runs += done
        counts.runs += done
        self.tiers.calls += done
        self.reason, self._backend = None, code.backend
        return run

    def run_eagerly(self, args: tuple, refusal: Refusal | None = None) -> Result:
        """Make the call without a graph, and if there is a `refusal`, report it first."""
        if refusal is not None:
            self.report(refusal)
        self.tiers.release_memory()
        self.tiers.calls += 1
        return self._eager(*args)

    def report(self, refusal: Refusal) -> None:
        """Make it the status, and warn or raise as the mode asks."""
        self.reason = str(refusal)
        if self.mode == "strict":
            raise CompileError(f"The step cannot be compiled: {refusal}") from refusal.__cause__
        self._warn_once(f"Running uncompiled, which is slower: {refusal}")

    def _warn_once(self, message: str) -> None:
        if self.mode != "auto" and message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _find_program(self, args: tuple) -> Program | Run[Result] | None:
        """Give a program for a call that none has served, or else make the call."""
        tables = self._host.tables()
        for program in self._programs:
            if program.follow_new_parameters(args, tables):
                return program
        self._programs = [p for p in self._programs if p.misses <= 8 * (p.runs + 1)]
        self.tiers.is_unasked = self.mode == "auto"
        if self.mode == "auto" and (refusal := _obstacle_to_the_default(args, tables)):
            return self.report(refusal)
        account = self._budget.account(args)
        is_early = self.tiers.calls < self._first_wait and self.mode != "strict"
        if account.owed or (account.waited >= account.wait(self.mode) and not is_early):
            return self._observe_and_record(args, account)
        if refusal := account.refusal or (budget.KEEPS_CHANGING if account.unpaid > 2 else None):
            self.report(refusal)
        else:
            self.reason = "the step has not yet run often enough for recording to pay"
        sizes = list(map(len, tables))
        result = self.run_eagerly(args)
        has_made_parameters = sizes != list(map(len, self._host.tables()))
        account.waited = 0 if has_made_parameters else account.waited + 1
        return Run(result)

    def _observe_and_record(self, args: tuple, account: Account) -> Program | Run[Result]:
        self.tiers.release_memory()
        call = ObservedCall(self._function, args, self._host)
        if self._must_be_finite and not is_finite(call.result):
            self.reason, account.waited = "the step was not finite", 0
        elif self.mode == "strict" and (call.is_setting_up or call.refusal):
            # This call stands, but the next one is known now, for a refusal to come at once.
            trial = ObservedCall(self._function, args, self._host)
            if self._record(args, trial, account):
                self.reason, self._backend = None, "replay"
        elif call.is_setting_up and not account.least_wait:
            self.reason, account.waited = "the step was still making its parameters or state", 0
            account.least_wait = budget.FIRST_WAIT[self.mode]
        elif program := self._record(args, call, account):
            return program
        self.tiers.calls += 1
        return Run(call.result)

    def _record(self, args: tuple, call: ObservedCall, account: Account) -> Program | None:
        """Undo `call` and give a program for it; or leave it standing, and report why."""
        was_owed, account.owed = account.owed > 0, max(account.owed - 1, 0)
        self._is_understood = call.refusal is None
        wait = budget.calls_to_afford(call.operators.work) if self.mode == "auto" else 0
        if call.refusal or wait == math.inf:
            account.note_refusal(call.refusal or budget.GAINS_LITTLE, was_recorded=False)
            return self.report(call.refusal or budget.GAINS_LITTLE)
        if wait > account.waited and not (was_owed or account.graphs):
            account.least_wait, account.refusal = wait, None
            return None
        alive = self._host.table_ids()
        self._programs = [
            program
            for program in self._programs[: MOST_PROGRAMS - 1]
            if all(id(value) in alive for table in program.tables for value in table.values())
        ]
        for program in self._programs:
            self._capturer.varying |= program.changed_numbers(args)
        try:
            program = self._capturer.capture(args, call)
        except Refusal as refusal:
            # The copy has no traceback, which holds the call's tensors.
            account.note_refusal(Refusal(*refusal.args), was_recorded=True)
            self._is_understood = False
            return self.report(refusal)
        digest = program.graph.digest
        if was_owed and digest in account.graphs:
            account.owed = max(account.owed - 1, 0)
        else:
            account.note_recording(digest)
        program.last_checked_call, program.next_check = self.tiers.calls, FIRST_CHECK
        self._programs = [program, *self._programs]
        self._digests.add(digest)
        return program

    def program_for(self, *args: Any) -> tuple[Program, list[Tensor]] | None:
        """A program for this call and its inputs, recorded now if need be. That costs one call."""
        if refusal := self._host.obstacle() or (has_tracer() and tracer_obstacle()):
            return self.report(refusal)
        for may_record in (True, False):
            for program in self._programs:
                if (inputs := program.inputs_for(args)) is not None:
                    return program, inputs
            if may_record:
                self.tiers.is_unasked = self.mode == "auto"
                account = self._budget.account(args)
                account.waited, account.least_wait = 2**31, 1
                self._observe_and_record(args, account)
        return None

    def check(self, *args: Any) -> None:
        """Check now, so that the last calls of a run are not left in doubt. No call is made."""
        for program in self._programs:
            inputs = program.inputs_for(args) if program.runs > program.runs_checked else None
            if inputs is not None and not (self._host.obstacle() or has_tracer()):
                self._passes_check(program, args, inputs)

    def _passes_check(self, program: Program, args: tuple, inputs: list[Tensor]) -> bool:
        """Make a real call on the side, in case the function reads what nothing can see."""
        in_doubt = f"{program.last_checked_call + 1} to {self.tiers.calls}"
        program.runs_checked, program.last_checked_call = program.runs, self.tiers.calls
        is_slow = self._backend == "replay" or program.graph.mean_result_size > HEAVY_ELEMENTS
        gap = min(program.runs * (CHECK_GROWTH - 1), GAP_IF_SLOW if is_slow else LONGEST_GAP)
        program.next_check = program.runs + max(gap, FIRST_CHECK)
        program.tier.ready.clear()  # So that its back end is compared with replay again.
        if (wrong := self._capturer.disagreement(program, args, inputs)) is None:
            return True
        refusal = Refusal(
            f"the model changed in a way that no guard can see, so steps {in_doubt} may have used "
            f"its earlier form (the graph now differs on {wrong})",
            "Pass what changes as an argument, or keep it in an attribute.",
        )
        account = self._budget.account(args)
        account.refusal, account.least_wait, account.owed = refusal, math.inf, 0
        self._programs, self._is_understood = [], False
        if self.mode == "auto":  # Otherwise quiet, but results are in doubt.
            warn(f"Running uncompiled from now on: {refusal}")
        self.report(refusal)
        return False


def _first_row(inputs: list[Tensor], effect: Effect | None) -> list[Tensor]:
    """The inputs of a single run, where the last has an effect's coefficients for several."""
    return inputs if effect is None else [*inputs[:-1], inputs[-1][0]]


def _obstacle_to_the_default(args: tuple, tables: tuple[dict, ...]) -> Refusal | None:
    if is_switched_off("auto"):
        return _SWITCHED_OFF
    values = [*structure.leaves("args", args).values(), *(v for t in tables for v in t.values())]
    return _ON_A_GPU if any(isinstance(v, Tensor) and not v.is_cpu for v in values) else None
