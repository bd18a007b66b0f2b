"""`Jit`: running each call from a graph where that is right and pays, and eagerly where not."""

import math
from collections.abc import Callable
from itertools import compress
from typing import Any, Generic, NamedTuple

from torch import Tensor

from pyro_amp.jit.budget import Mode
from pyro_amp.jit.effects import Effect
from pyro_amp.jit.host import Host, has_tracer, tracer_obstacle
from pyro_amp.jit.program import Program
from pyro_amp.jit.programs import Finished, Programs, Result
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.status import Reporter
from pyro_amp.jit.tiers import Tiers


class CallResult(NamedTuple, Generic[Result]):
    """What `Jit.run` did."""

    result: Result  # Without its tensors, if an effect has used them up.
    losses: list[float] | tuple[()] = ()  # The result's first number, for each run with an effect.


class Jit(Generic[Result]):
    """Gives what `function` would, from a recorded graph wherever its guard holds.

    Arguments and results may nest tensors in tuples, lists, dicts and dataclasses. Results carry
    no gradients, so a function that needs some calls `backward` itself.

    Args:
        mode: When to record, and what to do about a refusal. "auto" waits until recording is sure
            to cost little, and says nothing. True waits for two calls, and warns once. "strict"
            records at once, and raises `CompileError`. It is kept in `reporter`, with the status.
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
        self.reporter = Reporter(mode)
        self.tiers = Tiers(self.reporter.refuse_backend)
        self._function, self._eager, self._host = function, eager or function, host
        self._programs = Programs(
            function, self.run_eagerly, host, self.tiers, self.reporter, must_be_finite, first_wait
        )

    def __call__(self, *args: Any) -> Result:
        return self.run(args).result

    def run(
        self,
        args: tuple,
        effect_for: Callable[[Result], Effect | None] | None = None,
        most: int = 1,
        upcoming: tuple | None = None,
    ) -> CallResult[Result]:
        """Make the call: by a program whose guard holds, by one recorded now, or else eagerly.

        Args:
            effect_for: Is shown the result's form, and may give work to do inside the graph.
            most: With such an effect, the call may be made so many times.
            upcoming: `args` with a `Feed` in place of each that differs between those calls.
        """
        if refusal := self._obstacle():
            return CallResult(self.run_eagerly(args, refusal))
        for program in self._programs.kept.recorded:
            if run := self._try(program, args, effect_for, most, upcoming):
                return run
        found = self._programs.serve_miss(args)
        if isinstance(found, Finished):
            return CallResult(found.result)
        if run := self._try(found, args, effect_for, most, upcoming):
            return run
        self.reporter.reason = "the graph could not finish the step"
        return CallResult(self.run_eagerly(args))

    def _obstacle(self) -> Refusal | None:
        """Why no graph can serve a call that is made here and now."""
        return self._host.obstacle() or (tracer_obstacle() if has_tracer() else None)

    def _try(
        self,
        program: Program,
        args: tuple,
        effect_for: Callable[[Result], Effect | None] | None,
        most: int,
        upcoming: tuple | None,
    ) -> CallResult[Result] | None:
        """Run a program. If its guard or a check fails, nothing changes, and this gives None."""
        inputs = program.inputs_for(args)
        if inputs is None or (program.early_test and program.early_test.failures(inputs)):
            return None
        is_due = program.runs >= program.next_check
        if is_due and not self._programs.agrees_with_eager(program, args, inputs):
            return None
        tier = program.tier
        if tier.counts.runs >= tier.review_at:
            self.tiers.review(tier)
        # `.data = ...` is redone after the run, and would undo an effect.
        takes_effect = tier.takes_effects and not program.data_writes
        effect = effect_for(program.template) if effect_for and takes_effect else None

        run: CallResult[Result] | None
        if effect is None:
            outputs = program.run(
                tier.ready.get(None) or self.tiers.code(tier, None, inputs), inputs
            )
            run = None if outputs is None else CallResult(program.result(outputs))
        else:
            if effect is not program.effect:
                program.join(effect, inputs)
            most, feeds = self._block(program, args, most, upcoming) if most > 1 else (1, {})
            table = effect.coefficients(most)
            most = len(table) if most > 1 else 1
            given = [*inputs, *compress(effect.tensors, program.is_extra_input), table]
            feeds[len(given) - 1] = table
            code = tier.ready.get(effect.key) or self.tiers.code(tier, effect.key, _first(given))
            if program.can_repeat:
                losses = code.executable.repeat(given, most, feeds)
            else:
                losses = (
                    [outputs[0].item()] if (outputs := program.run(code, _first(given))) else []
                )
            effect.advance(len(losses))
            run = CallResult(program.template, losses) if losses else None

        if run is None:
            program.note_miss(inputs)
            return None
        done = len(run.losses) or 1
        program.runs += done
        program.eager_calls_since_run = 0
        tier.counts.runs += done
        self.tiers.calls += done
        self.reporter.reason, self.reporter.backend = None, tier.backend.name
        return run

    def _block(
        self, program: Program, args: tuple, most: int, upcoming: tuple | None
    ) -> tuple[int, dict[int, Tensor]]:
        """How many runs may be made at once, and the inputs that differ between them."""
        if not program.can_repeat:
            return 1, {}
        until_review = program.tier.review_at - program.tier.counts.runs
        most = math.ceil(min(most, program.next_check - program.runs, until_review))
        return (most, {}) if upcoming is None or most == 1 else program.feeds(args, upcoming, most)

    def run_eagerly(self, args: tuple, refusal: Refusal | None = None) -> Result:
        """Make the call without a graph, and if there is a `refusal`, report it first."""
        if refusal is not None:
            self.reporter.refuse(refusal)
        self.tiers.release_memory()
        self.tiers.calls += 1
        return self._eager(*args)

    def program_for(self, *args: Any) -> tuple[Program, list[Tensor]] | None:
        """A program for this call and its inputs, recorded now if need be. That costs one call."""
        if refusal := self._obstacle():
            self.reporter.refuse(refusal)
            return None
        if (found := self._matching(args)) is None:
            self._programs.record_now(args)
        return found or self._matching(args)

    def _matching(self, args: tuple) -> tuple[Program, list[Tensor]] | None:
        for program in self._programs.kept.recorded:
            if (inputs := program.inputs_for(args)) is not None:
                return program, inputs
        return None

    def check(self, *args: Any) -> None:
        """Check now, so that the last calls of a run are not left in doubt. No call is made."""
        found = None if self._obstacle() else self._matching(args)
        if found is not None and found[0].runs > found[0].runs_checked:
            self._programs.agrees_with_eager(found[0], args, found[1])

    def both_ways(self, *args: Any) -> tuple[Result, Result] | None:
        """What the graph and the function give on the same noise, if one serves. It is undone."""
        if self._obstacle() or (found := self._matching(args)) is None:
            return None
        program, inputs = found
        code = program.tier.ready.get(None) or self.tiers.code(program.tier, None, inputs)
        with program.sandbox(inputs):
            if (outputs := program.run(code, inputs)) is None:
                return None
        with program.sandbox(inputs):
            return program.result(outputs), self._function(*args)

    def state_dict(self) -> dict:
        """The counts that decide what is recorded when, and on which back end it runs."""
        return {**self.tiers.state_dict(), **self._programs.state_dict()}

    def load_state_dict(self, state: dict) -> None:
        self.tiers.load_state_dict(state)
        self._programs.load_state_dict(state)


def _first(inputs: list[Tensor]) -> list[Tensor]:
    """The inputs of one run, from those whose last has an effect's coefficients for several."""
    return [*inputs[:-1], inputs[-1][0]]
