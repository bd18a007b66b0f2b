"""A compiled call that is guarded once, for a loop in which only one tensor's values change."""

from dataclasses import replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from pyro_amp.jit.backends.replay import as_function
from pyro_amp.jit.function import Jit
from pyro_amp.jit.graph import Graph, Operation, Value
from pyro_amp.jit.program import Program
from pyro_amp.jit.refusal import Refusal

Result = TypeVar("Result")
_HAS_EFFECTS = Refusal(
    "the function changes state or draws random numbers", "Compute only from its arguments."
)
_NOT_AN_INPUT = Refusal("the graph does not read the tensor that changes", "Compute from it.")


class Frozen(Generic[Result]):
    """A graph that is bound to its inputs. It has one set of buffers, so calls must not overlap."""

    def __init__(self, jit: Jit, program: Program, inputs: list[Tensor], moving: Tensor, runs: int):
        graph, self._inputs = _without_constant_work(program.graph, inputs, moving)
        tier = jit.tiers.tier_of(graph)
        tier.counts.expected = runs
        jit.tiers.review(tier)
        self._run = jit.tiers.code(tier, None, self._inputs).executable.run
        self.backend, self._result = tier.backend.name, program.result

    def __call__(self) -> Result | None:
        """The result for the present values, or None if only the Python can tell it."""
        flags, outputs = self._run(self._inputs)
        return None if flags else self._result(outputs)


def freeze(jit: Jit[Result], args: tuple, moving: Tensor, runs: int) -> Frozen[Result] | None:
    """Compile `jit(*args)` for about `runs` calls, or give None with the cause in `jit.reporter`.

    The caller promises that between calls, nothing changes but the values in `moving`, which is
    one of `args` and shares no memory with another tensor.
    """
    if (found := jit.program_for(*args)) is None:
        return None
    program, inputs = found
    if not any(tensor is moving for tensor in inputs):
        jit.reporter.refuse(_NOT_AN_INPUT)
        return None
    if not program.can_repeat or any(op.is_random for op in program.graph.operations):
        jit.reporter.refuse(_HAS_EFFECTS)
        return None
    return Frozen(jit, program, inputs, moving, runs)


def _without_constant_work(
    graph: Graph, inputs: list[Tensor], moving: Tensor
) -> tuple[Graph, list[Tensor]]:
    """Do now what does not depend on `moving`, and give a graph that takes the results as inputs.

    Checks on those results go too: they held in the recording.
    """
    varying = {value.memory for value, tensor in zip(graph.inputs, inputs) if tensor is moving}
    varying |= {memory for op in graph.operations for memory in op.writes}
    varying |= {value.memory for value in graph.outputs}
    constant: list[Operation] = []
    kept: list[Operation] = []
    for op in graph.operations:
        if any(value.memory in varying for value in (*op.operands, *op.results)):
            varying.update(value.memory for value in op.results)
            kept.append(op)
        else:
            constant.append(op)
    checks = [check for check in graph.checks if check.value.memory in varying]
    needed = {value for op in kept for value in op.operands} | {check.value for check in checks}
    views: list[Operation] = []  # They stay in the graph, since an input has a memory of its own.
    for op in reversed(constant):
        if op.is_view and not needed.isdisjoint(op.results):
            views.append(op)
            needed.update(op.operands)
    made: list[Value] = [v for op in constant if not op.is_view for v in op.results if v in needed]
    with torch.no_grad():
        results = as_function(graph.inputs, constant, made)(*inputs)
    given = {v: t for v, t in zip([*graph.inputs, *made], [*inputs, *results]) if v in needed}
    smaller = replace(graph, inputs=[*given], operations=[*reversed(views), *kept], checks=checks)
    return smaller, [tensor.detach() for tensor in given.values()]
