"""Choosing the back end for each graph, and getting code from it.

Back ends round differently, so the choice depends only on counts, which are saved with a run.
"""

import logging
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit.backends.base import Backend, Executable, run
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.cuda_graphs import with_cuda_graphs
from pyro_amp.jit.backends.inductor import INDUCTOR
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.comparison import Observation, difference, observe
from pyro_amp.jit.footprint import save_writes
from pyro_amp.jit.graph import Graph
from pyro_amp.jit.refusal import Refusal

# The most wanted first.
BACKENDS = [with_cuda_graphs(INDUCTOR), INDUCTOR, C, with_cuda_graphs(REPLAY), REPLAY]
_MOST_COUNTS, _LONG_GRAPH, _TOLERANCE = 256, 3000, 0.002
_RUNS_BEFORE_RETRY = 256  # After a compiler was interrupted.
logger = logging.getLogger("pyro_amp")


@dataclass
class Counts:
    """How much one graph has been used."""

    runs: int = 0
    expected: float = 0  # The most runs that it was ever expected to reach.
    first_call: int = 0  # How many calls of any kind came before its first run.


class Code(NamedTuple):
    """A graph, ready to run on a back end."""

    graph: Graph
    executable: Executable


class Tier:
    """One graph's present back end, and the code that has been built for it."""

    def __init__(self, graph: Graph, counts: Counts, backends: list[Backend]) -> None:
        self.graph, self.counts = graph, counts
        self.break_evens = {backend: backend.break_even(graph) for backend in backends}
        self.not_before: dict[Backend, int] = {}  # Runs, for those that were interrupted.
        self.backend, self.takes_effects = REPLAY, False
        self.review_at: float = 0  # The number of runs at which the back end may change.
        # By the key of the effect that follows the graph, if one does:
        self.variants: dict[str | None, Graph] = {None: graph}
        self.ready: dict[str | None, Code] = {}  # For the present back end, and verified.
        self.built: dict[tuple[str, str | None], Executable] = {}

    def executable(self, backend: Backend = REPLAY, key: str | None = None) -> Executable:
        if (backend.name, key) not in self.built:
            self.built[backend.name, key] = backend.compile(self.variants[key])
        return self.built[backend.name, key]


class Tiers:
    """The tiers of one function's graphs. `on_failure` is told when a back end fails."""

    def __init__(self, on_failure: Callable[[Refusal], None]) -> None:
        self.calls = 0
        self.is_auto = False  # The default uses no Inductor, prints nothing, and ignores `expect`.
        self._expected_calls = 0  # What `calls` will reach, if that has been announced.
        self._on_failure = on_failure
        self._counts: dict[str, Counts] = {}  # By digest, as are the tiers.
        self._tiers: WeakValueDictionary[str, Tier] = WeakValueDictionary()

    def state_dict(self) -> dict:
        graphs = {digest: list(vars(counts).values()) for digest, counts in self._counts.items()}
        return {"calls": self.calls, "graphs": graphs}

    def load_state_dict(self, state: dict) -> None:
        self.calls = state.get("calls", 0)
        self._counts = {key: Counts(*counts) for key, counts in state.get("graphs", {}).items()}
        for digest, tier in self._tiers.items():
            tier.counts, tier.review_at = self._counts_of(digest), 0

    def expect(self, calls: int) -> None:
        """Announce the calls to come, so that a back end that will pay is used from the start."""
        if self._expected_calls != self.calls + calls:
            self._expected_calls = self.calls + calls
            for tier in self._tiers.values():
                tier.review_at = 0

    def runs_of(self, digest: str) -> int:
        return self._counts[digest].runs if digest in self._counts else 0

    def _counts_of(self, digest: str) -> Counts:
        if len(self._counts) > _MOST_COUNTS:
            del self._counts[
                min((k for k in self._counts if k not in self._tiers), key=self.runs_of)
            ]
        return self._counts.setdefault(digest, Counts())

    def tier_of(self, graph: Graph) -> Tier:
        """Equal graphs share one."""
        if (tier := self._tiers.get(graph.digest)) is None:
            backends = [b for b in BACKENDS if not (self.is_auto and _is_inductor(b))]
            tier = self._tiers[graph.digest] = Tier(graph, self._counts_of(graph.digest), backends)
        return tier

    def review(self, tier: Tier) -> None:
        """Choose the back end for the next runs, and say when to look again."""
        counts = tier.counts
        if not counts.runs:
            counts.first_call = self.calls
        # The default takes no notice, so that a run's results do not depend on its length.
        ahead = 0 if self.is_auto else max(self._expected_calls - self.calls, 0)
        # The graph should keep its share of the calls. Its first run shows no share yet.
        share = counts.runs / max(self.calls - counts.first_call, counts.runs + 1)
        counts.expected = max(counts.expected, counts.runs + share * ahead)
        backend, tier.review_at = REPLAY, math.inf
        for candidate, break_even in tier.break_evens.items():
            if counts.runs < (retry_at := tier.not_before.get(candidate, 0)):
                tier.review_at = min(tier.review_at, retry_at)
                continue
            if break_even <= counts.expected:
                backend = candidate
                break
            is_in_sight = ahead and break_even <= counts.runs + ahead
            tier.review_at = min(tier.review_at, counts.runs + 1 if is_in_sight else break_even)
        if backend is not tier.backend:
            tier.ready.clear()
        tier.backend, tier.takes_effects = backend, backend.takes_effects(tier.graph)

    def code(self, tier: Tier, key: str | None, inputs: list[Tensor]) -> Code:
        """Code for a variant of the graph, from the best back end that agrees with torch."""
        while True:
            backend, graph = tier.backend, tier.variants[key]
            try:
                executable = self._build(tier, key)
                executable.optimize(tier.counts.runs)
                if backend.compile is not REPLAY.compile:
                    _verify(backend, executable, tier.executable(REPLAY, key), graph, inputs)
            except Refusal as refusal:
                if refusal.is_transient:  # Not at once, and ever more rarely.
                    tier.not_before[backend] = 4 * tier.counts.runs + _RUNS_BEFORE_RETRY
                else:
                    del tier.break_evens[backend]
                self._on_failure(refusal)
                self.review(tier)
            else:
                tier.ready[key] = Code(graph, executable)
                return tier.ready[key]

    def _build(self, tier: Tier, key: str | None) -> Executable:
        backend = tier.backend
        if backend.compile is REPLAY.compile or (backend.name, key) in tier.built:
            return tier.executable(backend, key)
        is_slow = _is_inductor(backend) or len(tier.graph.operations) > _LONG_GRAPH
        tell = _tell if is_slow and not self.is_auto else logger.debug
        tell(f"compiling the step for the {backend.name} back end...")
        start = time.perf_counter()
        executable = tier.executable(backend, key)
        tell(f"compiled in {time.perf_counter() - start:.1f} s")
        return executable

    def release_memory(self) -> None:
        for tier in self._tiers.values():
            for executable in tier.built.values():
                executable.release_memory()


def _is_inductor(backend: Backend) -> bool:
    return backend.name.startswith(INDUCTOR.name)


def _tell(message: str) -> None:
    """Show progress, through logging if that is seen: a silent minute looks like a hang."""
    if logger.level or logger.isEnabledFor(logging.INFO):
        logger.info(message)
    else:
        print(f"pyro_amp: {message}", file=sys.stderr, flush=True)


def _verify(
    backend: Backend, code: Executable, replay: Executable, graph: Graph, inputs: list[Tensor]
) -> None:
    """Raise `Refusal` unless `code` does what replay does."""

    def trial(executable: Executable) -> Observation | None:
        with Sandbox(random="torch", buffers=None) as sandbox:
            written = save_writes(sandbox, graph, inputs)
            flags, outputs = run(executable, graph, inputs)
            return None if flags else observe(outputs, written())

    if (expected := trial(replay)) is None or (found := trial(code)) is None:
        return
    wrong = difference(expected, found, graph, trial, _TOLERANCE)
    if wrong is not None and not _amplifies_rounding(graph):
        raise Refusal(
            f"the {backend.name} back end disagrees with torch on {wrong}", "Please report it."
        )


def _amplifies_rounding(graph: Graph) -> bool:
    """A draw from computed probabilities can flip on their last bit, which proves nothing."""
    return any(op.is_random and len(op.operands) > len(op.writes) for op in graph.operations)
