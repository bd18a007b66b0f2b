"""`Jit`: running each call compiled when that is right, and eagerly when it is not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from pyro_amp._internal.warnings import warn
from pyro_amp.jit import structure
from pyro_amp.jit.capture import Capturer, FirstCall
from pyro_amp.jit.effects import Applied, Effect
from pyro_amp.jit.graph import Flags
from pyro_amp.jit.program import Program, run
from pyro_amp.jit.recording import Host
from pyro_amp.jit.refusal import CompileError, Refusal
from pyro_amp.jit.tiers import Tiers

MOST_PROGRAMS = 64
# A capture costs about thirty eager calls, so captures are rationed. Calls earn more of them.
CAPTURES_AT_ONCE, COST_OF_A_NEW_SHAPE = 12, 0.2
EARNED_COMPILED, EARNED_EAGER = 1 / 50, 1 / 2000
# A check costs about three. The longest gaps keep that to a few per cent of the time.
FIRST_CHECK, CHECK_GROWTH = 2, 4
GAP_IN_REPLAY, GAP_IF_HEAVY, LONGEST_GAP, HEAVY_ELEMENTS = 256, 1024, 16_384, 10_000
_FLAGGED = object()
# With an effect a graph is compiled anew, so its runs are counted for each of the two uses.
_PLAIN, _WITH_EFFECT, _EITHER = ("",), ("+effect",), ("+effect", "")


@dataclass(frozen=True)
class CompileStatus:
    """How the last step ran.

    Attributes:
        compiled: Whether it ran from a graph.
        reason: If not, why.
        compilations: How many different graphs have been recorded.
        backend: What ran the graph: "replay", "c" or "inductor", perhaps with "+cuda_graphs".
    """

    compiled: bool
    reason: str | None
    compilations: int
    backend: str | None = field(default=None, kw_only=True)


class Then(NamedTuple):
    """What may follow a call inside its graph, if the back end gains by that."""

    effect: Callable[[Any], Effect | None]  # Is given the result, less its tensors.
    most: int = 1  # How many calls may be made at once.
    varying: Mapping[str, Sequence] = {}  # The values of arguments in those calls, by path.


_KEEPS_CHANGING = Refusal(
    "the step keeps changing",
    "Use few batch shapes, make the model and guide once, pass data as tensors, and keep changing "
    "values out of `if`, `math` functions and shapes.",
)


class Jit:
    """Gives what `function` would, from a recorded graph wherever its guard holds.

    Arguments and results may nest tensors in tuples, lists, dicts and dataclasses. Results carry
    no gradients, so a function that needs some calls `backward` itself.

    Args:
        strict: Raise `CompileError` in place of warning and running eagerly.
        must_be_finite: Redo eagerly any call whose results are not finite.
        fallback: Is called in place of `function` where compiling has been given up.
    """

    def __init__(
        self,
        function: Callable,
        host: Host = Host(),  # noqa: B008
        *,
        strict: bool = False,
        must_be_finite: bool = False,
        fallback: Callable | None = None,
    ) -> None:
        self._fallback = fallback or function
        self._function, self._host, self.strict = function, host, strict
        self.tiers = Tiers()
        self.reason: str | None = "no step has run yet"  # Why the last call was not compiled.
        self._backend: str | None = None
        self._capturer = Capturer(function, host, self.tiers, must_be_finite)
        self._programs: list[Program] = []
        self._refused: list[tuple[list, Refusal]] = []
        self._digests: set[str] = set()
        self._shapes: set[tuple] = set()
        self._allowance = float(CAPTURES_AT_ONCE)
        self._warned: set[str] = set()

    @property
    def status(self) -> CompileStatus:
        backend = self._backend if self.reason is None else None
        return CompileStatus(self.reason is None, self.reason, len(self._digests), backend=backend)

    def expect(self, calls: int) -> None:
        """Announce the calls to come, so that a back end that will pay is used from the start."""
        self.tiers.calls_ahead = calls

    def release_memory(self) -> None:
        """Make room for work that runs eagerly."""
        self.tiers.release_memory()

    def find(self, *args: Any) -> tuple[Program, list[Tensor]] | None:
        """The first program whose guard holds, and its inputs. Nothing runs."""
        for program in self._programs:
            if (inputs := program.guard(args)) is not None:
                return program, inputs
        return None

    def __call__(self, *args: Any, then: Then | None = None) -> Any:
        """The function's result; or with `then`, possibly an `Applied`."""
        for program in self._programs:
            if (inputs := program.guard(args)) is None or program.will_miss(inputs):
                continue
            is_due = program.runs >= program.next_check
            if is_due and (refusal := self._check(program, args, inputs)):
                return self.run_eager(refusal, *args)
            if (result := self._run(program, args, inputs, then, is_due)) is not _FLAGGED:
                return result
        for callables, refusal in self._refused:
            if callables == list(filter(callable, args)):
                return self.run_eager(refusal, *args)
        if self._allowance <= 0:
            self._programs = [p for p in self._programs if p.runs > max(p.misses / 2, 1)]
            return self.run_eager(_KEEPS_CHANGING, *args)
        return self._capture(args, then)

    def check(self, *args: Any) -> None:
        """Check now, so that the last calls of a run are not left in doubt. No call is made."""
        for program in self._programs:
            inputs = program.guard(args) if program.runs > program.runs_checked else None
            if inputs is not None and (refusal := self._check(program, args, inputs)):
                return self.report(refusal)

    def run_eager(self, refusal: Refusal, *args: Any) -> Any:
        self.report(refusal)
        self.release_memory()
        self._count(1, EARNED_EAGER)
        return self._fallback(*args)

    def report(self, refusal: Refusal) -> None:
        self.reason = str(refusal)
        if self.strict:
            raise CompileError(f"The step cannot be compiled: {refusal}") from refusal.__cause__
        if self.reason not in self._warned:
            self._warned.add(self.reason)
            warn(f"Running uncompiled, which is slower: {refusal}")

    def _count(self, calls: int, earned: float) -> None:
        tiers = self.tiers
        tiers.calls += calls
        if tiers.calls_ahead:
            tiers.calls_ahead = max(tiers.calls_ahead - calls, 0)
        if self._allowance < CAPTURES_AT_ONCE:
            self._allowance = min(self._allowance + calls * earned, CAPTURES_AT_ONCE)

    def _run(
        self, program: Program, args: tuple, inputs: list[Tensor], then: Then | None, check: bool
    ) -> Any:
        graph, given, effect = program.graph, inputs, None
        # `.data = ...` is redone after the run, and would undo the effect.
        uses: tuple[str, ...] = _PLAIN if then is None or program.data_writes else _EITHER
        backend, is_final = self.tiers.choose(graph, uses[0])
        # An effect is dear to make, so it is asked for only if the back end would take it.
        if then is not None and uses is _EITHER and backend.takes_effects(graph):
            uses = _WITH_EFFECT
            if (effect := then.effect(program.template)) is None:
                backend, is_final = self.tiers.choose(graph, (uses := _PLAIN)[0])
        if effect is not None:
            extension = program.extension(inputs, effect)
            graph, given = extension.graph, extension.inputs(inputs, effect)
        if (code := self.tiers.code(backend, graph, program.graph, given, check)) is None:
            return self._run(program, args, inputs, then, check)
        numbers: list[float] = []
        if effect is not None and then is not None and then.most > 1 and is_final:
            most = min(then.most, program.next_check - program.runs)
            numbers = program.repeat(code, args, given, most, then.varying, effect)
        elif effect is not None and program.can_repeat:
            numbers = code.once(given)
        if not numbers:
            flags, outputs = run(code, graph, given)
            if flags and flags & Flags.ASSUMPTION_MISSED and len(self._programs) > 1:
                program.learn_from_miss(inputs)
            if flags:
                return _FLAGGED
            if effect is not None:
                numbers, outputs[:1] = [outputs[0].item()], outputs[:1] * program.result_size
            program.write_back(inputs, outputs)
        count = len(numbers) or 1
        program.runs += count
        self.tiers.count(program.graph, uses, count)
        self._count(count, EARNED_COMPILED)
        self.reason, self._backend = None, backend.name
        if effect is None:
            return program.result(outputs)
        effect.advance(count)
        return Applied(numbers, program.template)

    def _gap_to_check(self, program: Program) -> int:
        gap = GAP_IF_HEAVY if program.elements_per_operation > HEAVY_ELEMENTS else LONGEST_GAP
        gap = GAP_IN_REPLAY if self._backend == "replay" else gap
        return min(program.runs * (CHECK_GROWTH - 1), gap)

    def _check(self, program: Program, args: tuple, inputs: list[Tensor]) -> Refusal | None:
        """Make a real call on the side, in case the function reads what no guard can see."""
        in_doubt = f"{program.last_checked_call + 1} to {self.tiers.calls}"
        program.runs_checked, program.last_checked_call = program.runs, self.tiers.calls
        program.next_check = program.runs + self._gap_to_check(program)
        if (wrong := self._capturer.disagreement(program, args, inputs)) is None:
            return None
        refusal = Refusal(
            f"the model changed in a way that no guard can see, so steps {in_doubt} may have used "
            f"its earlier form (the graph now differs on {wrong})",
            "Pass what changes as an argument, or keep it in an attribute.",
        )
        return self._give_up(args, refusal)

    def _give_up(self, args: tuple, refusal: Refusal) -> Refusal:
        self._programs = []
        kept = Refusal(*refusal.args)  # Without the traceback, which holds the call's tensors.
        self._refused = [*self._refused[-MOST_PROGRAMS:], (list(filter(callable, args)), kept)]
        return refusal

    def _capture(self, args: tuple, then: Then | None) -> Any:
        self.release_memory()
        current = {id(value) for table in self._host.tables() for value in table.values()}
        self._programs = [p for p in self._programs if current.issuperset(p.looked_up)]
        for program in self._programs:
            self._capturer.varying |= program.changed_numbers(args)
        first = FirstCall(self._function, args, self._host)
        self.reason = "the step was not finite"
        if self._capturer.is_usable(first.result):
            given = structure.leaves("args", args).values()
            shapes = tuple(value.shape for value in given if isinstance(value, Tensor))
            is_cheap = shapes not in self._shapes and self._allowance > COST_OF_A_NEW_SHAPE / 2
            self._allowance -= COST_OF_A_NEW_SHAPE if is_cheap else 1
            self._shapes.add(shapes)
            try:
                program, is_taken_back = self._capturer.capture(args, first, self._programs)
                self._adopt(program)
            except Refusal as refusal:
                self.report(self._give_up(args, refusal))
            else:
                if is_taken_back:
                    result = self._run(program, args, program.guard(args), then, False)  # type: ignore[arg-type]
                    if result is not _FLAGGED:
                        return result
                    self.reason = "the graph could not finish the step"
                    first.result = self._function(*args)
        self._count(1, EARNED_EAGER)
        return first.result

    def _adopt(self, program: Program) -> None:
        program.last_checked_call, program.next_check = self.tiers.calls, FIRST_CHECK
        self._programs = [program, *self._programs[: MOST_PROGRAMS - 1]]
        self._digests.add(program.graph.digest)
        self.reason, self._backend = None, "replay"
