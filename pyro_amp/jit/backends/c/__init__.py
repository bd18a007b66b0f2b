"""The back end that prints plain C, and compiles in about a second."""

import math
from itertools import chain

import torch

from pyro_amp.jit.backends import costs
from pyro_amp.jit.backends.base import Backend, Executable
from pyro_amp.jit.backends.c import library, linker
from pyro_amp.jit.backends.c.executable import CExecutable
from pyro_amp.jit.backends.c.lowering import obstacle
from pyro_amp.jit.backends.c.program import Program
from pyro_amp.jit.backends.c.schedule import SMALLEST_FUSED
from pyro_amp.jit.backends.c.statements import C_TYPES
from pyro_amp.jit.graph import Graph
from pyro_amp.jit.refusal import Refusal

# Seconds of compiling: for any graph, for each operation, and for each one in a fused loop.
_START, _AN_OPERATION, _A_FUSED_OPERATION = 0.4, 1e-4, 3e-3


def _compile(graph: Graph) -> Executable:
    if cause := obstacle(graph):
        raise Refusal(f"the C back end cannot run {cause}", "Another back end can.")
    lanes = library.instructions()[0]
    program = Program(graph, lanes, torch.get_num_threads())
    kernels, driver = linker.link(list(program.kernels), lanes)
    program.link(kernels)
    return CExecutable(graph, program, driver)


def needs_own_loops(graph: Graph) -> bool:
    """Whether the graph has tensors so large that loops are fused for it alone.

    If not, it needs only kernels of one statement, which all graphs share through the cache.
    """
    values = (value for op in costs.computing(graph) for value in (*op.operands, *op.results))
    checked = (check.value for check in graph.checks)
    return any(value.size >= SMALLEST_FUSED for value in chain(values, checked))


def _break_even(graph: Graph) -> float:
    """Against replay."""
    if obstacle(graph):
        return math.inf
    operations = costs.computing(graph)
    fused = [op for op in costs.large_elementwise(operations) if op.results[0].dtype in C_TYPES]
    count = len(graph.operations) + len(graph.effects) + len(graph.checks)
    saved = count * costs.DISPATCH + 0.8 * costs.arithmetic(fused)
    spent = _START + len(operations) * _AN_OPERATION + len(fused) * _A_FUSED_OPERATION
    return spent / saved if saved else math.inf


C = Backend("c", _compile, _break_even, takes_effects=lambda graph: True)
