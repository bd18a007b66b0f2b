"""The back end that prints plain C, and compiles in about a second."""

import math
import os
from functools import lru_cache
from itertools import chain

import torch

from pyro_amp._internal.garbage import gc_paused
from pyro_amp.jit.backends import costs
from pyro_amp.jit.backends.base import Backend, Executable
from pyro_amp.jit.backends.c import library, linker
from pyro_amp.jit.backends.c.executable import CExecutable
from pyro_amp.jit.backends.c.lowering import obstacle
from pyro_amp.jit.backends.c.program import CProgram
from pyro_amp.jit.backends.c.schedule import SMALLEST_FUSED
from pyro_amp.jit.backends.c.statements import C_TYPES
from pyro_amp.jit.graph import Graph
from pyro_amp.jit.refusal import Refusal

# Seconds of compiling on a machine that has never compiled anything: for any graph, for one with
# loops of its own, for each operation, and for each one in a fused loop.
_START, _OWN_LOOPS, _AN_OPERATION, _A_FUSED_OPERATION = 0.15, 0.1, 8e-5, 4e-3
_UNNOTICED = 0.25  # Seconds that need not be earned first.
_FEWEST_RUNS = 4  # A graph that is seldom used must not start the compiler.


def _compile(graph: Graph) -> Executable:
    lanes, compiler = library.instructions()[0], (os.environ.get("CC"), os.environ.get("PATH"))
    return CExecutable(graph, _linked(graph, lanes, torch.get_num_threads(), compiler))


@lru_cache(maxsize=16)  # Many small fits have equal graphs.
@gc_paused()
def _linked(graph: Graph, lanes: int, threads: int, compiler: tuple) -> linker.LinkedProgram:
    if cause := obstacle(graph):
        raise Refusal(f"the C back end cannot run {cause}", "Another back end can.")
    return linker.LinkedProgram(CProgram(graph, lanes, threads), lanes)


def needs_own_loops(graph: Graph) -> bool:
    """Whether the graph has tensors so large that loops are fused for it alone.

    If not, it needs only kernels of one statement, which all graphs share through the cache.
    """
    values = (value for op in costs.computing(graph) for value in (*op.operands, *op.results))
    checked = (check.value for check in graph.checks)
    return any(value.size >= SMALLEST_FUSED for value in chain(values, checked))


@lru_cache(maxsize=16)
def _break_even(graph: Graph) -> float:
    """After how many runs the time saved against eager calls covers the worst case of compiling."""
    if obstacle(graph):
        return math.inf
    operations = costs.computing(graph)
    fused = [op for op in costs.large_elementwise(operations) if op.results[0].dtype in C_TYPES]
    work = costs.work_of(operations)
    spent = _START + _OWN_LOOPS * needs_own_loops(graph) + 2 * work.seconds  # It is verified too.
    spent += len(operations) * _AN_OPERATION + len(fused) * _A_FUSED_OPERATION
    # Until then replay saves most of the Python; from then on, C saves most of the arithmetic.
    saved = 0.8 * work.python + 0.8 * costs.arithmetic(fused)
    return max((spent - _UNNOTICED) / saved, _FEWEST_RUNS) if saved else math.inf


C = Backend("c", _compile, _break_even, takes_effects=lambda graph: True)
