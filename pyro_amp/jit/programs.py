"""The programs of one function: when to record another, and checking them now and then."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from pyro_amp._internal._upstream import CAN_WATCH_OPERATORS
from pyro_amp._internal.garbage import gc_paused
from pyro_amp._internal.warnings import warn
from pyro_amp.jit import budget, structure
from pyro_amp.jit.budget import Account, Budget
from pyro_amp.jit.capture import Capturer, is_finite
from pyro_amp.jit.host import Host
from pyro_amp.jit.kept import AwaitedProgram, KeptPrograms
from pyro_amp.jit.observed_call import ObservedCall
from pyro_amp.jit.program import Program
from pyro_amp.jit.refusal import CompileError, Refusal
from pyro_amp.jit.status import SWITCH, Reporter, is_switched_off
from pyro_amp.jit.tiers import Tiers

Result = TypeVar("Result")
# A check costs about two eager calls. The longest gaps keep that to a few per cent of the time.
FIRST_CHECK, CHECK_GROWTH = 32, 32
GAP_IF_SLOW, LONGEST_GAP, HEAVY_ELEMENTS = 1024, 16_384, 10_000
_SWITCHED_OFF = Refusal(f"{SWITCH} is 0", "Unset it, or pass compile=True.")
_UNKNOWN_TORCH = Refusal("this torch has moved what recording needs", "Upgrade pyro_amp.")
_ON_A_GPU = Refusal("the default compiles only on a CPU so far", "Pass compile=True to try it.")


class Finished(NamedTuple, Generic[Result]):
    """In place of a program: the call has been made eagerly."""

    result: Result


class Programs(Generic[Result]):
    """Records programs when that pays, and holds them in `kept`.

    Args:
        eager: Makes a call without a graph.
        first_wait: Unless the mode is strict, nothing is recorded before so many calls.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        eager: Callable[[tuple], Result],
        host: Host,
        tiers: Tiers,
        reporter: Reporter,
        must_be_finite: bool,
        first_wait: int,
    ) -> None:
        self.kept = KeptPrograms()
        self.budget = Budget(tiers.runs_of)
        self._function, self._eager, self._host = function, eager, host
        self._tiers, self._reporter = tiers, reporter
        self._must_be_finite, self._first_wait = must_be_finite, first_wait
        self._capturer = Capturer(function, host, tiers, must_be_finite)

    def serve_miss(self, args: tuple) -> Program | Finished[Result]:
        """For a call that no program has served: one that will, if that pays; or the eager call."""
        tables, reporter = self._host.tables(), self._reporter
        # Callers rely on there being a reason for each call that no graph has checked.
        reporter.reason = "no recorded graph fits the step"
        for program in self.kept.recorded:
            if program.follow_new_parameters(args, tables):
                return program
        if refusal := self._obstacle_to_recording(args):
            reporter.refuse(refusal)
            return Finished(self._eager(args))
        kind, sizes = budget.kind_of(args), list(map(len, tables))
        call = self._record_again(args, awaited) if (awaited := self.kept.awaited(kind)) else None
        if isinstance(call, Program):
            return call
        self.kept.note_eager_call(kind)
        account = self.budget.account(kind)
        is_early = self._tiers.calls < self._first_wait and reporter.mode != "strict"
        if account.waited >= account.wait(reporter.mode) and not is_early:
            return self._observe(args, account, call)
        if refusal := account.refusal or (budget.KEEPS_CHANGING if account.unpaid > 2 else None):
            reporter.refuse(refusal)
        else:
            reporter.reason = account.reason_to_wait
        if call is None:
            result = self._eager(args)
        else:  # The search has made it already.
            result = call.result
            self._tiers.calls += 1
        has_made_parameters = sizes != list(map(len, self._host.tables()))
        account.waited = 0 if has_made_parameters else account.waited + 1
        return Finished(result)

    @gc_paused()
    def _record_again(
        self, args: tuple, awaited: list[AwaitedProgram]
    ) -> Program | ObservedCall | None:
        """After a resume: the program for this call, if the unbroken run would have had it.

        If not, gives the call that was made to find out, or None if that has been undone.
        """
        self._tiers.release_memory()
        for generality in dict.fromkeys(earlier.generality for earlier in awaited):
            call = ObservedCall(self._function, args, self._host)
            if call.refusal or call.is_setting_up or self._is_not_finite(call):
                return call
            try:
                program = self._capturer.capture(args, call, generality)
            except Refusal:
                return call
            if self.kept.restore(program):
                return self._start(program)
            for earlier in awaited:
                earlier.compare_numbers(program)
        return None

    def _is_not_finite(self, call: ObservedCall) -> bool:
        return self._must_be_finite and not is_finite(call.result)

    @gc_paused()
    def record_now(self, args: tuple) -> None:
        """Try, for a caller that knows it to pay. That costs one call, whose result is dropped."""
        if refusal := self._obstacle_to_recording(args):
            return self._reporter.refuse(refusal)
        call = ObservedCall(self._function, args, self._host)
        if call.is_setting_up:
            call = ObservedCall(self._function, args, self._host)
        self._record(args, call, self.budget.account(budget.kind_of(args)))

    def _obstacle_to_recording(self, args: tuple) -> Refusal | None:
        self._tiers.is_auto = self._reporter.mode == "auto"
        if not CAN_WATCH_OPERATORS:
            return _UNKNOWN_TORCH
        if not self._tiers.is_auto:
            return None
        if is_switched_off("auto"):
            return _SWITCHED_OFF
        values = structure.first_leaves((args, *self._host.tables()))
        return _ON_A_GPU if any(isinstance(v, Tensor) and not v.is_cpu for v in values) else None

    @gc_paused()
    def _observe(
        self, args: tuple, account: Account, call: ObservedCall | None
    ) -> Program | Finished[Result]:
        """Make the call under observation, unless it is given. If it is understood, record it."""
        reporter, mode = self._reporter, self._reporter.mode
        self._tiers.release_memory()
        call = call or ObservedCall(self._function, args, self._host)
        wait = budget.calls_to_afford(call.operators.work) if mode == "auto" else 0
        if self._is_not_finite(call):
            reporter.reason, account.waited = "the step was not finite", 0
        elif mode == "strict":
            if program := self._record_at_once(args, call, account):
                return program
        elif call.is_setting_up and not account.least_wait:
            reporter.reason = "the step was still making its parameters or state"
            account.waited, account.least_wait = 0, budget.FIRST_WAIT
        elif wait == math.inf and not call.refusal:
            reporter.is_understood = True
            account.note_refusal(budget.GAINS_LITTLE, was_recorded=True)
            reporter.refuse(budget.GAINS_LITTLE)
        elif wait > account.waited and not (call.refusal or account.has_paid):
            reporter.is_understood, reporter.reason = True, budget.TOO_EARLY
            account.least_wait, account.refusal = wait, None
        elif program := self._record(args, call, account):
            return program
        self._tiers.calls += 1
        return Finished(call.result)

    def _record_at_once(self, args: tuple, call: ObservedCall, account: Account) -> Program | None:
        """As `_record`; but if `call` may be unlike later ones, it stands and the next is tried."""
        if not (call.is_setting_up or call.refusal):
            with suppress(CompileError):  # A trusted library may have set itself up unseen.
                return self._record(args, call, account)
        if self._record(args, ObservedCall(self._function, args, self._host), account):
            self._reporter.reason, self._reporter.backend = None, "replay"
        return None

    def _record(self, args: tuple, call: ObservedCall, account: Account) -> Program | None:
        """Undo `call` and give a program for it; or leave it standing, and report why."""
        try:
            if call.refusal is not None:
                raise call.refusal
            if self._tiers.is_auto and call.operators.leaves_the_cpu:
                raise Refusal(*_ON_A_GPU.args)
            self._forget_outdated(args)
            program = self._capturer.capture(args, call)
        except Refusal as refusal:
            # The copy has no traceback, which holds the call's tensors.
            account.note_refusal(Refusal(*refusal.args), was_recorded=call.refusal is None)
            self._reporter.is_understood = False
            self._reporter.refuse(refusal)
            return None
        if not self.kept.restore(program):
            account.note_recording(program.digest)
            self.kept.add(program)
        return self._start(program)

    def _start(self, program: Program) -> Program:
        program.last_checked_call, program.next_check = self._tiers.calls, FIRST_CHECK
        self._reporter.digests.add(program.digest)
        self._reporter.is_understood = True
        return program

    def _forget_outdated(self, args: tuple) -> None:
        """Drop the programs whose parameters are gone; learn from the rest which numbers change."""
        alive = self._host.table_ids()
        outdated = [
            program
            for program in self.kept.recorded
            if any(id(value) not in alive for table in program.tables for value in table.values())
        ]
        self.kept.drop(outdated.__contains__)
        for program in self.kept.of_kind(budget.kind_of(args)):
            self._capturer.varying |= program.changed_numbers(args)

    def state_dict(self) -> dict:
        return {
            "budget": self.budget.state_dict(),
            "varying": sorted(self._capturer.varying),
            "can_pad": self._capturer.can_pad,
            "programs": self.kept.state_dict(),
        }

    def load_state_dict(self, state: dict) -> None:
        self.budget.load_state_dict(state.get("budget", {}))
        self._capturer.varying = set(state.get("varying", ()))
        self._capturer.can_pad = state.get("can_pad", True)
        self.kept.load_state_dict(state.get("programs", []))

    def agrees_with_eager(self, program: Program, args: tuple, inputs: list[Tensor]) -> bool:
        """Make a real call on the side, in case the function reads what nothing can see."""
        calls, reporter = self._tiers.calls, self._reporter
        in_doubt = f"{program.last_checked_call + 1} to {calls}"
        has_doubled = program.runs.bit_length() > program.runs_checked.bit_length()
        if program.runs > FIRST_CHECK and (has_doubled or program.runs >= program.next_check):
            # Values are now unlike those that it was built on, so compare its back end again.
            # That is also when the back end builds what it has put off.
            program.tier.ready.clear()
        program.runs_checked, program.last_checked_call = program.runs, calls
        is_slow = reporter.backend == "replay" or program.graph.mean_result_size > HEAVY_ELEMENTS
        gap = min(program.runs * (CHECK_GROWTH - 1), GAP_IF_SLOW if is_slow else LONGEST_GAP)
        program.next_check = program.runs + max(gap, FIRST_CHECK)
        if (wrong := self._capturer.disagreement(program, args, inputs)) is None:
            return True
        refusal = Refusal(
            f"the model changed in a way that no guard can see, so steps {in_doubt} may have used "
            f"its earlier form (the graph now differs on {wrong})",
            "Pass what changes as an argument, or keep it in an attribute.",
        )
        account = self.budget.account(program.kind)
        account.refusal, account.least_wait = refusal, math.inf
        self.kept, reporter.is_understood = KeptPrograms(), False
        if reporter.mode == "auto":  # It is otherwise quiet, but results are in doubt.
            warn(f"Running uncompiled from now on: {refusal}")
        reporter.refuse(refusal)
        return False
