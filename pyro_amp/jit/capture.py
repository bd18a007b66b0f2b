"""Making a `Program` from a call, and holding programs to their function."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.comparison import Observation, difference, observe
from pyro_amp.jit.devices import as_on_the_cpu
from pyro_amp.jit.numbers import is_float, is_number
from pyro_amp.jit.program import Program, run
from pyro_amp.jit.recording import Host, is_output, record
from pyro_amp.jit.refusal import Refusal, summary
from pyro_amp.jit.state.observer import Observer
from pyro_amp.jit.state.snapshot import Snapshot
from pyro_amp.jit.tiers import Tiers

_TOLERANCE = 2e-5  # Replay calls the very kernels that the function does.


class FirstCall:
    """An eager call under observation. It validates its input and creates lazy state."""

    def __init__(self, function: Callable, args: tuple, host: Host) -> None:
        self.random = random_state.get_state()
        with as_on_the_cpu(), Sandbox() as self.sandbox, Observer(host.is_opaque) as self.observer:
            self.sandbox.keep()
            # Parameters too may be written to, as when a model clamps them.
            tables = host.tables()
            self.sandbox.save(v for t in tables for v in t.values() if isinstance(v, Tensor))
            self.result = function(*args)


class Capturer:
    """Remembers which numbers change, and which of them the function cannot take as stand-ins."""

    def __init__(self, function: Callable, host: Host, tiers: Tiers, must_be_finite: bool) -> None:
        self._function, self._host, self._tiers = function, host, tiers
        self._must_be_finite = must_be_finite
        self.varying: set[Hashable] = set()
        self._must_bake: set[Hashable] = set()
        self._others: list[Program] = []

    def is_usable(self, result: Any) -> bool:
        leaves = structure.leaves("", result).values() if self._must_be_finite else ()
        return all_finite([leaf.detach() for leaf in leaves if is_output(leaf)])

    def capture(self, args: tuple, first: FirstCall, others: list[Program]) -> tuple[Program, bool]:
        """The program, and whether `first` has been taken back, for the program to redo it.

        It must where it can, or a resumed run would round differently from an unbroken one.
        """
        self._others = others
        snapshot = self._host.snapshot(first.observer, args)
        changed = [link for link, old, _ in snapshot.changed_links() if is_number(old)]
        self.varying.update(
            link.address for link in changed if link.address in snapshot.used_by_user
        )
        given = structure.leaves("args", args)
        wanted = self.varying | {path for path, value in given.items() if is_float(value)}
        wanted = (wanted - self._must_bake) & {*given, *snapshot.links}
        try:
            return self._attempt(args, first, snapshot, wanted)
        except Refusal:
            if not wanted:
                raise
        self._attempt(args, first, snapshot, set(), may_redo=False)
        for number in wanted:
            try:
                self._attempt(args, first, snapshot, {number}, may_redo=False)
            except Refusal:
                self._must_bake.add(number)
        return self._attempt(args, first, snapshot, wanted - self._must_bake)

    def _attempt(
        self,
        args: tuple,
        first: FirstCall,
        earlier: Snapshot,
        variables: set,
        may_redo: bool = True,
    ) -> tuple[Program, bool]:
        with Sandbox(buffers=None):
            random_state.set_state(first.random)  # So that it branches as the first call did.
            try:
                recording = record(
                    self._function, args, earlier, self._host, variables, self._must_be_finite
                )
            except Refusal:
                raise
            except Exception as error:
                cause = f"recording it failed with {summary(error)}"
                raise Refusal(cause, "Pass compile=False for this model.") from error
        program = Program(args, recording, self._host)
        if (inputs := program.guard(args)) is None:
            raise Refusal("the model's state cannot be watched for changes", "Simplify it.")
        others = self._others
        clashes = [
            (p.scratch & program.objects_read) | (program.scratch & p.objects_read) for p in others
        ]
        # No variant may read an object that another, if it ran eagerly, would renew.
        if clash := set().union(*clashes):
            link = recording.snapshot.links.get(clash.pop(), [None])[0]
            raise Refusal(
                f"the model leaves an object in {recording.snapshot.label(link)!r} for later steps",
                "Keep tensors there, and build the object from them in every step.",
            )
        if may_redo and self._take_back(first, program, inputs):
            return program, True
        with Sandbox(buffers=None):
            random_state.set_state(first.random)
            wrong = self.disagreement(program, args, inputs, must_run=True)
        if wrong is not None:
            raise Refusal(
                f"the compiled step disagrees with the eager one on {wrong}",
                "Pass what differs between runs, such as a batch or a clock, as an argument.",
            )
        return program, False

    def _take_back(self, first: FirstCall, program: Program, inputs: list[Tensor]) -> bool:
        """Only if the program then does just what the first call did."""
        written = [inputs[i] for i in (*program.graph.written_inputs, *program.data_writes)]
        if program.carries_state or not all(map(first.sandbox.has_saved, written)):
            return False
        expected = self._observe(first.result, program, inputs)
        with Sandbox(buffers=None) as otherwise:
            otherwise.save(first.sandbox.saved())
            first.sandbox.roll_back()
            is_same = self._compare(expected, program, inputs, must_run=True) is None
            if is_same:
                otherwise.keep()
        return is_same

    def disagreement(
        self, program: Program, args: tuple, inputs: list[Tensor], must_run: bool = False
    ) -> str | None:
        """Where the program and a real call of the function differ. Changes nothing."""
        self._tiers.release_memory()
        try:
            with as_on_the_cpu(), program.trial(inputs):
                expected = self._observe(result := self._function(*args), program, inputs)
        except Exception as error:  # If the program is flagged too, the call itself will raise.
            return None if self._replay(program, inputs) is None else f"raising {summary(error)}"
        return self._compare(expected, program, inputs, must_run and self.is_usable(result))

    def _observe(self, result: Any, program: Program, inputs: list[Tensor]) -> Observation:
        tensors = [inputs[i] for i in (*program.graph.written_inputs, *program.data_writes)]
        return observe(result, (tensors, [link.read() for link, _ in program.writes]))

    def _replay(self, program: Program, inputs: list[Tensor]) -> Observation | None:
        with program.trial(inputs):
            flags, outputs = run(self._tiers.replay(program.graph), program.graph, inputs)
            if flags:
                return None
            program.write_back(inputs, outputs)
            return self._observe(program.result(outputs), program, inputs)

    def _compare(
        self, expected: Observation, program: Program, inputs: list[Tensor], must_run: bool
    ) -> str | None:
        def replay() -> Observation | None:
            return self._replay(program, inputs)

        if (found := replay()) is None:
            return "a value that Python reads" if must_run else None
        return difference(expected, found, replay, program.graph, inputs, _TOLERANCE)
