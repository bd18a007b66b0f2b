"""Making a `Program` from an observed call, and holding programs to their function."""

from collections.abc import Callable, Hashable

from torch import Tensor

from pyro_amp._internal.finite import all_finite
from pyro_amp.jit import structure
from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.comparison import Observation, difference, observe
from pyro_amp.jit.devices import as_on_the_cpu
from pyro_amp.jit.host import Host
from pyro_amp.jit.numbers import is_float, is_number
from pyro_amp.jit.observed_call import ObservedCall
from pyro_amp.jit.padding import constants_in, lengths_in
from pyro_amp.jit.program import Generality, Program
from pyro_amp.jit.recording import Recording, is_output, record
from pyro_amp.jit.refusal import Refusal, summary
from pyro_amp.jit.tiers import Code, Tiers

_TOLERANCE = 2e-5  # Replay calls the very kernels that the function does.


def is_finite(result: object) -> bool:
    leaves = structure.leaves("", result).values()
    return all_finite([leaf.detach() for leaf in leaves if is_output(leaf)])


class Capturer:
    """Records one function. It remembers which numbers change, and which must be constants."""

    def __init__(self, function: Callable, host: Host, tiers: Tiers, must_be_finite: bool) -> None:
        self._function, self._host, self._tiers = function, host, tiers
        self._must_be_finite = must_be_finite
        # By name, so that a resumed run records the same graphs: a path, or a variable's label.
        self.varying: set[str] = set()
        self.can_pad = True
        self._constant: set[Hashable] = set()

    def capture(
        self, args: tuple, call: ObservedCall, generality: Generality | None = None
    ) -> Program:
        """Undo `call`, and give a program that does the same. A `Refusal` leaves it standing.

        The program must redo the call, or a resumed run would round unlike an unbroken one.
        Pass the `generality` of an earlier program to get its graph again.
        """
        snapshot, given = call.snapshot, structure.leaves("args", args)
        self.varying |= {
            snapshot.label(link)
            for link, old, _ in snapshot.changed_links()
            if is_number(old) and link.address in snapshot.used_by_user
        }
        is_new = generality is None
        generality = generality or Generality(tuple(sorted(self.varying)), self.can_pad)
        varying = generality.varying
        numbers: set[Hashable] = {p for p, v in given.items() if is_float(v) or p in varying}
        numbers |= {
            address
            for address, (link, value) in snapshot.links.items()
            if is_number(value) and not link.is_fixed and snapshot.label(link) in varying
        }
        numbers -= self._constant
        with call.after() as after:
            redo = after.roll_back

            def attempt(numbers: set[Hashable], pads: bool = False) -> Program:
                return self._attempt(args, call, redo, numbers, pads)

            program = None
            if call.operators.selects_by_mask and generality.can_pad:
                try:
                    program = attempt(numbers, pads=True)
                except Refusal:
                    if is_new:
                        self.can_pad = False
            program = program or self._with_most_numbers(attempt, numbers)
            after.keep()
        program.generality = generality
        return program

    def _with_most_numbers(
        self, attempt: Callable[..., Program], numbers: set[Hashable]
    ) -> Program:
        """Leave open the values of `numbers`, as far as works."""
        try:
            return attempt(numbers)
        except Refusal:
            if not numbers:
                raise
        attempt(set())
        for number in numbers:
            try:
                attempt({number})
            except Refusal:
                self._constant.add(number)
        return attempt(numbers - self._constant)

    def _record(
        self, args: tuple, call: ObservedCall, numbers: set[Hashable], lengths: set[int] | None
    ) -> Recording:
        call.before.roll_back()
        try:
            return record(
                self._function, args, call, self._host, numbers, lengths, self._must_be_finite
            )
        except Refusal:
            raise
        except Exception as error:
            cause = f"recording it failed with {summary(error)}"
            raise Refusal(cause, "Pass compile=False for this model.") from error

    def _record_padded(self, args: tuple, call: ObservedCall, numbers: set[Hashable]) -> Recording:
        """Twice, since a constant that follows the padded length would be wrong for any other."""
        lengths = call.operators.lengths
        first = self._record(args, call, numbers, lengths)
        second = self._record(args, call, numbers, lengths | lengths_in(first.graph))
        if _constants(first) != _constants(second):
            raise Refusal("the number of selected rows enters the result", "Use torch.where.")
        return first

    def _attempt(
        self, args: tuple, call: ObservedCall, redo: Callable, numbers: set[Hashable], pads: bool
    ) -> Program:
        if pads:
            recording = self._record_padded(args, call, numbers)
        else:
            recording = self._record(args, call, numbers, None)
        call.libraries.ignore_changes()
        tier = self._tiers.tier_of(recording.graph)
        program = Program(args, recording, self._host, call.libraries, tier)
        if (inputs := program.inputs_for(args)) is None:
            raise Refusal("the model's state cannot be watched for changes", "Simplify it.")
        redo()
        expected = _observe(call.result, program, inputs)
        call.before.roll_back()
        found = _replay(program, inputs, tier.executable())
        wrong = _difference(expected, found, program, inputs) if found else "a value in Python"
        if wrong is not None:
            raise Refusal(
                f"the compiled step disagrees with the eager one on {wrong}",
                "Pass what differs between runs, such as a batch or a clock, as an argument.",
            )
        return program

    def disagreement(self, program: Program, args: tuple, inputs: list[Tensor]) -> str | None:
        """Where the program and a real call of the function differ, if they do. Changes nothing."""
        self._tiers.release_memory()
        if (found := _replay(program, inputs, program.tier.executable())) is None:
            return None  # Python would go another way, on which it may do anything.
        try:
            with as_on_the_cpu(), program.sandbox(inputs):
                expected = _observe(self._function(*args), program, inputs)
        except Exception as error:
            return f"raising {summary(error)}"
        return _difference(expected, found, program, inputs)


def _constants(recording: Recording) -> tuple[list, list[str]]:
    in_python = [repr(each.operands) for each in recording.arithmetic.calculations]
    return constants_in(recording.graph), in_python


def _observe(result: object, program: Program, inputs: list[Tensor]) -> Observation:
    tensors = [inputs[i] for i in (*program.graph.written_inputs, *program.data_writes)]
    return observe(result, (tensors, [link.read() for link, _ in program.writes]))


def _replay(program: Program, inputs: list[Tensor], executable: Executable) -> Observation | None:
    with program.sandbox(inputs):
        outputs = program.run(Code(program.graph, executable), inputs)
        return None if outputs is None else _observe(program.result(outputs), program, inputs)


def _difference(
    expected: Observation, found: Observation, program: Program, inputs: list[Tensor]
) -> str | None:
    def trial(executable: Executable) -> Observation | None:
        return _replay(program, inputs, executable)

    return difference(expected, found, program.graph, trial, _TOLERANCE)
