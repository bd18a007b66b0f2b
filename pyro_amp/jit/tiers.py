"""Choosing the back end for each run of a graph.

Back ends round differently, so the choice depends only on counts, which are saved with a run.
"""

import logging
import math
import sys
import time
from typing import Any

from torch import Tensor

from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.jit.backends.base import Backend, Executable
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.cuda_graphs import with_cuda_graphs
from pyro_amp.jit.backends.inductor import INDUCTOR
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.comparison import Observation, difference, observe
from pyro_amp.jit.footprint import Footprint
from pyro_amp.jit.graph import Graph
from pyro_amp.jit.program import run
from pyro_amp.jit.refusal import Refusal

# The most wanted first.
BACKENDS = [with_cuda_graphs(INDUCTOR), INDUCTOR, C, with_cuda_graphs(REPLAY), REPLAY]
_MOST_KEPT, _LONG_GRAPH, _TOLERANCE = 256, 3000, 0.002
logger = logging.getLogger("pyro_amp")


def _tell(message: str) -> None:
    """Through logging where that would be seen; a silent minute looks like a hang."""
    if logger.level or logger.isEnabledFor(logging.INFO):
        logger.info(message)
    else:
        print(f"pyro_amp: {message}", file=sys.stderr, flush=True)


class Tiers:
    def __init__(self) -> None:
        self.calls = 0
        self.calls_ahead = 0  # As announced.
        # For each graph and use: its runs, and the most that it was ever expected to have.
        self._counts: dict[str, list[float]] = {}
        self._break_evens: dict[str, list[tuple[Backend, float]]] = {}
        self._code: dict[tuple[str, str], Executable] = {}
        self._warned: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"calls": self.calls, "graphs": {k: list(v) for k, v in self._counts.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.calls = state.get("calls", 0)
        self._counts = {key: list(counts) for key, counts in state.get("graphs", {}).items()}

    def _candidates(self, graph: Graph) -> list[tuple[Backend, float]]:
        if (known := self._break_evens.get(graph.digest)) is None:
            pairs = ((backend, backend.break_even(graph)) for backend in BACKENDS)
            known = self._break_evens[graph.digest] = [p for p in pairs if p[1] < math.inf]
        return known

    def choose(self, graph: Graph, use: str) -> tuple[Backend, bool]:
        """The back end for the next run, and whether it will stay so for the calls ahead."""
        counts = self._counts_of(graph, use)
        # The graph should keep its share of the calls. Its first run shows no share yet.
        share = counts[0] / max(self.calls, counts[0] + 1)
        counts[1] = max(counts[1], counts[0] + share * self.calls_ahead)
        is_final = True
        for backend, break_even in self._candidates(graph):
            if break_even <= counts[1]:
                return backend, is_final
            is_final = is_final and break_even > counts[0] + self.calls_ahead
        return REPLAY, is_final

    def count(self, graph: Graph, uses: tuple[str, ...], runs: int) -> None:
        for use in uses:
            self._counts_of(graph, use)[0] += runs

    def _counts_of(self, graph: Graph, use: str) -> list[float]:
        return self._counts.setdefault(graph.digest + use, [0, 0])

    def replay(self, graph: Graph) -> Executable:
        if (key := (REPLAY.name, graph.digest)) not in self._code:
            self._keep(key, REPLAY.compile(graph))
        return self._code[key]

    def _keep(self, key: tuple[str, str], code: Executable) -> None:
        self._code[key] = code
        for table in (self._code, self._counts, self._break_evens):
            if len(table) > _MOST_KEPT:
                del table[next(iter(table))]  # type: ignore[arg-type]

    def code(
        self, backend: Backend, graph: Graph, plain: Graph, inputs: list[Tensor], check: bool
    ) -> Executable | None:
        """None if the back end fails on `graph`, which is `plain` with or without an effect."""
        code = self._code.get(key := (backend.name, graph.digest))
        if code is not None and not check:
            return code
        if backend.compile is REPLAY.compile:
            return self.replay(graph)
        try:
            code = code or self._compile(backend, graph)
            self._verify(backend, code, graph, inputs)
        except Refusal as refusal:
            self._candidates(plain)[:] = [c for c in self._candidates(plain) if c[0] is not backend]
            if (message := f"Using a slower back end: {refusal}") not in self._warned:
                self._warned.add(message)
                warn(message)
            return None
        self._keep(key, code)
        return code

    def _compile(self, backend: Backend, graph: Graph) -> Executable:
        is_slow = backend.name.startswith(INDUCTOR.name) or len(graph.operations) > _LONG_GRAPH
        tell = _tell if is_slow else logger.debug
        tell(f"compiling the step for the {backend.name} back end...")
        start = time.perf_counter()
        code = backend.compile(graph)
        tell(f"compiled in {time.perf_counter() - start:.1f} s")
        return code

    def _verify(
        self, backend: Backend, code: Executable, graph: Graph, inputs: list[Tensor]
    ) -> None:
        def trial(code: Executable) -> Observation | None:
            with Sandbox(buffers=None), Footprint(graph, inputs) as written:
                flags, outputs = run(code, graph, inputs)
                return None if flags else observe(outputs, written.read())

        if (expected := trial(self.replay(graph))) is None or (found := trial(code)) is None:
            return
        wrong = difference(expected, found, lambda: trial(code), graph, inputs, _TOLERANCE)
        if wrong is not None and not _amplifies_rounding(graph):
            raise Refusal(
                f"the {backend.name} back end disagrees with torch on {wrong}", "Please report it."
            )

    def release_memory(self) -> None:
        for code in self._code.values():
            code.release_memory()


def _amplifies_rounding(graph: Graph) -> bool:
    """A draw from computed probabilities can flip on their last bit, which proves nothing."""
    return any(op.is_random and len(op.operands) > len(op.writes) for op in graph.operations)
