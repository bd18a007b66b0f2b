"""Telling in advance that a graph would miss an assumption, where that takes little work."""

from collections import defaultdict

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp.jit.backends.replay import as_function
from pyro_amp.jit.graph import Check, Graph, Value
from pyro_amp.jit.passes import ancestry

_FEW_OPERATIONS = 20


class EarlyTest:
    """Some of a graph's checks, with just the operations and draws that lead up to them."""

    def __init__(self, graph: Graph, checks: list[Check]) -> None:
        self._checks, values = checks, [check.value for check in checks]
        wanted = set(values)
        makers = [i for i, op in enumerate(graph.operations) if not wanted.isdisjoint(op.results)]
        before = graph.operations[: max(makers, default=-1) + 1]
        operations = [before[position] for position in ancestry(before, values)]
        self.is_cheap = 4 * len(operations) < len(graph.operations)
        self._compute = as_function(graph.inputs, operations, values)

    @torch.no_grad()
    def failures(self, inputs: list[Tensor]) -> list[Check]:
        start = random_state.torch_state()
        try:
            found = zip(self._checks, self._compute(*inputs))
            return [check for check, tensor in found if not (tensor == check.expected).all()]
        except (RuntimeError, IndexError):
            return []  # The graph itself will tell.
        finally:
            random_state.set_torch_state(start)


def early_test(graph: Graph, inputs: list[Tensor]) -> EarlyTest | None:
    """A test of the first cheap assumption that `inputs` break."""
    if graph.written_inputs or graph.device.type != "cpu":  # There it would wait, or even assert.
        return None
    costs: dict[Value, int] = defaultdict(int)
    for op in graph.operations:
        cost = min(1 + sum(costs[value] for value in op.operands), _FEW_OPERATIONS)
        costs.update(dict.fromkeys(op.results, cost))
    written = {memory for op in graph.operations for memory in op.writes}
    cheap = [
        check
        for check in graph.checks
        if check.expected is not None
        and costs[check.value] < _FEW_OPERATIONS
        and check.value.memory not in written
    ]
    failures = EarlyTest(graph, cheap).failures(inputs)
    return test if failures and (test := EarlyTest(graph, failures[:1])).is_cheap else None
