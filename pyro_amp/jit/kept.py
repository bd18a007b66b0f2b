"""Which programs are kept. A resumed run must keep the same ones, so only counts decide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pyro_amp.jit.program import Program

MOST_PROGRAMS = 64
# A program goes once so many calls of its kind have run eagerly since it last ran. That is also
# how often a resumed run may record in vain while it looks for one.
_MOST_EAGER_CALLS = 32


@dataclass(eq=False)
class AwaitedProgram:
    """Holds the place of a program that the run had when it was saved, until it is recorded again.

    The attributes are those of `Program`.
    """

    kind: str
    digest: str
    eager_calls_since_run: int
    numbers: dict[str, str]
    varying: Sequence[str]
    _changed: set[str] = field(default_factory=set)

    def compare_numbers(self, newer: Program) -> None:
        """Stand in for reading the model's numbers, which takes a real program."""
        self._changed = {
            name for name, text in self.numbers.items() if newer.numbers.get(name, text) != text
        }

    def changed_numbers(self, args: tuple) -> set[str]:
        return self._changed


class KeptPrograms:
    """`all` has them, the newest first, and `recorded` those of them that can run."""

    def __init__(self) -> None:
        self._set([])

    def _set(self, programs: list[Program | AwaitedProgram]) -> None:
        self.all = programs[:MOST_PROGRAMS]
        self.recorded = [program for program in self.all if isinstance(program, Program)]

    def add(self, program: Program) -> None:
        self._set([program, *self.all])

    def drop(self, is_unwanted: Callable[[Program | AwaitedProgram], bool]) -> None:
        self._set([program for program in self.all if not is_unwanted(program)])

    def note_eager_call(self, kind: str) -> None:
        """Count a call that no program has served, and drop those that have long served none."""
        for program in self.of_kind(kind):
            program.eager_calls_since_run += 1
        self.drop(lambda program: program.eager_calls_since_run > _MOST_EAGER_CALLS)

    def of_kind(self, kind: str) -> list[Program | AwaitedProgram]:
        return [program for program in self.all if program.kind == kind]

    def awaited(self, kind: str) -> list[AwaitedProgram]:
        return [program for program in self.of_kind(kind) if isinstance(program, AwaitedProgram)]

    def restore(self, program: Program) -> bool:
        """Put it in the place of an awaited one with its graph. Gives whether there was one."""
        for awaited in self.awaited(program.kind):
            if awaited.digest == program.digest:
                self._set([program if other is awaited else other for other in self.all])
                return True
        return False

    def state_dict(self) -> list[list]:
        return [[p.kind, p.digest, p.eager_calls_since_run, p.numbers, p.varying] for p in self.all]

    def load_state_dict(self, state: list[list]) -> None:
        saved = [AwaitedProgram(*fields) for fields in state]
        in_memory = self.recorded
        # Programs with one graph differ in their guards, which a file cannot hold. One that a twin
        # has outlived is left out, or any new object would be taken for its return.
        self._set([p for p in saved if not any(_has_outlived(twin, p) for twin in saved)])
        for program in in_memory:
            if match := [p for p in self.awaited(program.kind) if p.digest == program.digest]:
                program.eager_calls_since_run = match[0].eager_calls_since_run
                self.restore(program)


def _has_outlived(twin: AwaitedProgram, program: AwaitedProgram) -> bool:
    is_twin = (twin.kind, twin.digest) == (program.kind, program.digest)
    return is_twin and twin.eager_calls_since_run < program.eager_calls_since_run
