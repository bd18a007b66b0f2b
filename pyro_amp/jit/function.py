"""`Jit`: running each call compiled when that is right, and the ordinary way when it is not."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.jit import structure
from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.comparison import difference, observe, trial
from pyro_amp.jit.numbers import is_float, is_number
from pyro_amp.jit.observer import Observer
from pyro_amp.jit.program import Program
from pyro_amp.jit.recording import Host, Recording, is_output, record
from pyro_amp.jit.refusal import CompileError, Refusal, summary
from pyro_amp.jit.tiers import compile_graph

MOST_PROGRAMS, MOST_COMPILATIONS = 16, 8
# Capturing costs tens of ordinary calls even when nothing needs compiling, so it is rationed.
CAPTURES_AT_ONCE, CALLS_PER_CAPTURE = 16, 100


@dataclass(frozen=True)
class CompileStatus:
    """Whether the last step ran compiled; if not, why; and how many graphs have been compiled."""

    compiled: bool
    reason: str | None
    compilations: int


class _KeepsChanging(Refusal):
    """This call runs uncompiled, but the variants compiled so far still serve."""

    def __init__(self) -> None:
        super().__init__(
            "the step keeps changing",
            "Use few batch shapes, make the model and guide once, pass data as tensors, and keep "
            "changing numbers out of `math` functions and shapes.",
        )


class Jit:
    """Gives what `function` would, from a recorded graph wherever its guard holds.

    Arguments and results may nest tensors in tuples, lists, dicts and dataclasses. Results carry
    no gradients, so a function that needs some calls `backward` itself.

    Args:
        strict: Raise `CompileError` in place of warning and running the ordinary way.
        must_be_finite: Redo the ordinary way any call whose results are not finite.
    """

    def __init__(
        self,
        function: Callable,
        host: Host = Host(),  # noqa: B008
        *,
        strict: bool = False,
        must_be_finite: bool = False,
    ) -> None:
        self._function, self._host = function, host
        self.strict, self._finite = strict, must_be_finite
        self.reason: str | None = "no step has run yet"  # Why the last call was not compiled.
        self._programs: list[Program] = []
        self._executables: dict[str, Executable] = {}
        self._refused: list[tuple[list, Refusal]] = []
        self._varying: set[Hashable] = set()
        self._must_bake: set[Hashable] = set()
        self._allowance = float(CAPTURES_AT_ONCE)
        self._warned: set[str] = set()

    @property
    def status(self) -> CompileStatus:
        return CompileStatus(self.reason is None, self.reason, len(self._executables))

    def release_memory(self) -> None:
        """Make room for work that runs the ordinary way."""
        for executable in self._executables.values():
            executable.release_memory()

    def __call__(self, *args: Any) -> Any:
        self._allowance = min(self._allowance + 1 / CALLS_PER_CAPTURE, CAPTURES_AT_ONCE)
        for program in self._programs:
            if (inputs := program.guard(args)) is None:
                continue
            program.runs += 1
            if program.is_check_due and (refusal := self._check(program, args, inputs)):
                return self.run_ordinary(refusal, *args)
            flags, outputs = program.run(inputs)
            if not flags:
                self.reason = None
                return program.result(outputs)
        for callables, refusal in self._refused:
            if callables == list(filter(callable, args)):
                return self.run_ordinary(refusal, *args)
        if self._allowance < 1:
            return self.run_ordinary(_KeepsChanging(), *args)
        return self._capture(args)

    def run_ordinary(self, refusal: Refusal, *args: Any) -> Any:
        self.report(refusal)
        self.release_memory()
        return self._function(*args)

    def report(self, refusal: Refusal) -> None:
        self.reason = str(refusal)
        if self.strict:
            raise CompileError(f"The step cannot be compiled: {refusal}") from refusal.__cause__
        if self.reason not in self._warned:
            self._warned.add(self.reason)
            warn(f"Running uncompiled, which is slower: {refusal}")

    def _give_up(self, args: tuple, refusal: Refusal) -> Refusal:
        if isinstance(refusal, _KeepsChanging):
            self._allowance = 0
        else:
            self._programs = []
            kept = Refusal(*refusal.args)  # Without the traceback, which holds the call's tensors.
            self._refused = [*self._refused[-MOST_PROGRAMS:], (list(filter(callable, args)), kept)]
        return refusal

    def _disagreement(self, program: Program, args: tuple, inputs: list[Tensor]) -> str | None:
        self.release_memory()
        expected = trial(lambda: self._function(*args), program, inputs)
        return difference(program, inputs, expected) if self._is_usable(expected.leaves) else None

    def _check(self, program: Program, args: tuple, inputs: list[Tensor]) -> Refusal | None:
        """Run the Python again, in case it reads what no guard can see."""
        program.checked_at = program.runs
        if self._disagreement(program, args, inputs) is None:
            return None
        refusal = Refusal(
            "the model changed in a way that no guard can see, so some steps since the last "
            "check used its earlier form",
            "Pass what changes as an argument, or keep it in a module attribute.",
        )
        return self._give_up(args, refusal)

    def _is_usable(self, result: Any) -> bool:
        outputs = filter(is_output, structure.leaves("", result).values())
        return not self._finite or all_finite([t.detach() for t in outputs])

    def _capture(self, args: tuple) -> Any:
        """Call it the ordinary way, which validates and creates lazy state; then record."""
        self.release_memory()
        self._forget_the_outdated(args)
        with Sandbox() as first:
            first.keep()
            with Observer() as observer:
                result = self._function(*args)
        if not self._is_usable(result):
            self.reason = "the step was not finite"
            return result
        self._allowance -= 1
        try:
            program = self._make_program(args, observer)
            if (inputs := program.guard(args)) is None:
                raise Refusal("the model's state cannot be watched for changes", "Simplify it.")
            # Use the program already, or a resumed run would differ from an unbroken one.
            if all(first.has_saved(inputs[index]) for index in program.graph.written_inputs):
                expected = observe(result, program, inputs)
                with Sandbox(buffers=None) as redo:
                    redo.save(first.saved())
                    first.roll_back()
                    if difference(program, inputs, expected) is None:
                        redo.keep()
                        self._adopt(program)
                        return program.result(program.run(inputs)[1])
            if wrong := self._disagreement(program, args, inputs):
                raise Refusal(
                    f"the compiled step disagrees with the ordinary one on {wrong}",
                    "Pass what differs between runs, such as a batch or a clock, as an argument.",
                )
            self._adopt(program)
        except Refusal as refusal:
            self.report(self._give_up(args, refusal))
        return result

    def _adopt(self, program: Program) -> None:
        self._programs = [program, *self._programs[: MOST_PROGRAMS - 1]]
        self.reason = None

    def _forget_the_outdated(self, args: tuple) -> None:
        """Learn which numbers change, and let go of parameters that have been replaced."""
        current = {id(value) for table in self._host.tables() for value in table.values()}
        self._programs = [p for p in self._programs if current.issuperset(p.looked_up)]
        for program in self._programs:
            self._varying |= {key for key, old in program.changes(args).items() if is_number(old)}

    def _make_program(self, args: tuple, observer: Observer) -> Program:
        try:
            recording = self._record(args, observer)
        except Refusal:
            raise
        except Exception as error:
            cause = f"recording it failed with {summary(error)}"
            raise Refusal(cause, "Pass compile=False for this model.") from error
        digest = recording.graph.digest
        if digest not in self._executables:
            if len(self._executables) >= MOST_COMPILATIONS:
                raise _KeepsChanging
            self._executables[digest] = compile_graph(recording.graph)
        return Program(args, recording, self._host, self._executables[digest])

    def _record(self, args: tuple, observer: Observer) -> Recording:
        """With as many changing numbers as inputs as the function will put up with."""

        def attempt(variables: set[Hashable]) -> Recording:
            return record(self._function, args, observer, self._host, variables, self._finite)

        floats = {p for p, v in structure.leaves("args", args).items() if is_float(v)}
        wanted = (self._varying | floats) - self._must_bake
        try:
            return attempt(wanted)
        except Exception:
            if not wanted:
                raise
        recording = attempt(set())
        for number in sorted(wanted, key=repr):
            try:
                recording = attempt({*recording.variables, number})
            except Exception:
                self._must_bake.add(number)
        return recording
