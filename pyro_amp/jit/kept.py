"""Which programs are kept. A resumed run must keep the same ones, so only counts decide."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pyro_amp.jit.program import Generality, Program

MOST_PROGRAMS = 64
# A program goes once so many calls of its kind have run eagerly since it last ran. That also bounds
# the calls that a resumed run records in vain while it looks for one.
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
    generality: Generality
    _changed: set[str] = field(default_factory=set)

    def compare_numbers(self, newer: Program) -> None:
        """Stand in for reading the model's numbers, which takes a real program."""
        self._changed = {
            name for name, text in self.numbers.items() if newer.numbers.get(name, text) != text
        }

    def changed_numbers(self, args: tuple) -> set[str]:
        """As `compare_numbers` found them, which each call with no program goes through first."""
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
        return [
            [p.kind, p.digest, p.eager_calls_since_run, p.numbers, *p.generality] for p in self.all
        ]

    def load_state_dict(self, state: list[list]) -> None:
        """Keep just the programs that `state` lists. Those that are not in memory are awaited."""
        in_memory = self.recorded
        saved = [
            AwaitedProgram(kind, digest, eager_calls, numbers, Generality(tuple(varying), can_pad))
            for kind, digest, eager_calls, numbers, varying, can_pad in state
        ]
        # Programs with one graph differ in their guards, which a file cannot hold. Await only those
        # that ran last: a model that gets a new object in each epoch never returns to the others.
        self._set([p for p in saved if not any(_is_later_twin(other, p) for other in saved)])
        for program in in_memory:
            if match := [p for p in self.awaited(program.kind) if p.digest == program.digest]:
                program.eager_calls_since_run = match[0].eager_calls_since_run
                self.restore(program)


def _is_later_twin(twin: AwaitedProgram, program: AwaitedProgram) -> bool:
    """Whether it has the same graph, and has run more recently."""
    is_twin = (twin.kind, twin.digest) == (program.kind, program.digest)
    return is_twin and twin.eager_calls_since_run < program.eager_calls_since_run
