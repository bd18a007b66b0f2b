"""What the compiler is told of the library that a function is written in."""

import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from pyro_amp.jit import structure
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.state.observer import Observer
from pyro_amp.jit.state.snapshot import Snapshot

_UNDER_A_TRACER = Refusal(
    "the step runs under a debugger or a line profiler", "That is so that it sees every step."
)


class Host(NamedTuple):
    """Pyro as far as the compiler must know it. The defaults suit a plain torch function."""

    settings: Sequence[Callable[[], Hashable]] = ()  # Switches that change what a call does.
    tables: Callable[[], Sequence[dict]] = tuple  # Global dicts in which it looks things up.
    obstacle: Callable[[], Refusal | None] = lambda: (
        None
    )  # Why no graph can serve a call made here.
    # Machinery, of which only what the user's own lines name is watched.
    is_opaque: Callable[[object], bool] = inspect.ismodule
    ignored: Collection[str] = ()  # Attributes that mean nothing outside a call.
    # Whether an object's attribute holds notes that only the library itself looks at.
    is_scratch: Callable[[object, str], bool] = lambda holder, name: False
    differentiates_later: bool = False  # Whether a `backward` may start from what a call stores.
    # Whether a graph can repeat the use of `.grad` or `backward` that others' code is now making.
    # One that a mode of the host's makes in their place counts as the host's own.
    allows_gradient_use: Callable[[], bool] = lambda: True

    def snapshot(self, observer: Observer, args: tuple) -> Snapshot:
        given = structure.leaves("args", args).values()
        return Snapshot(observer, given, self.tables(), self.ignored)

    def table_ids(self) -> set[int]:
        return {id(value) for table in self.tables() for value in table.values()}


def tracer_obstacle() -> Refusal | None:
    """A debugger or profiler must see the Python run. Coverage only needs to see it once."""
    tracer = sys.gettrace()
    owner = type(getattr(tracer, "__self__", tracer)).__module__
    is_coverage = owner.partition(".")[0] == "coverage"
    return None if is_coverage else _UNDER_A_TRACER


def _has_tracer() -> object:
    return sys.gettrace() or sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID)  # type: ignore[attr-defined]


has_tracer = _has_tracer if hasattr(sys, "monitoring") else sys.gettrace
