"""Whether a program does what its function does, up to rounding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.program import Program
from pyro_amp.jit.recording import is_output
from pyro_amp.jit.snapshot import same_value


class Observation(NamedTuple):
    """All that one call did."""

    leaves: dict[str, Any]  # Of its result, and copies of the inputs that it wrote to.
    random: dict[str, Tensor]


def observe(result: Any, program: Program, inputs: list[Tensor]) -> Observation:
    written = [inputs[index].detach().clone() for index in program.graph.written_inputs]
    return Observation(structure.leaves("", (result, written)), random_state.torch_state())


def trial(run: Callable[[], Any], program: Program, inputs: list[Tensor]) -> Observation:
    with Sandbox() as sandbox:
        sandbox.save(inputs[index] for index in program.graph.written_inputs)
        return observe(run(), program, inputs)


def _distance(first: Any, second: Any) -> float:
    if not (is_output(first) and is_output(second)):
        return 0.0 if same_value(first, second) else math.inf
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return math.inf
    if not first.is_floating_point():
        return 0.0 if first.equal(second) else math.inf
    is_same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).masked_fill(is_same, 0).float().norm().item()


def _distances(found: Observation, expected: Observation) -> dict[str, float]:
    paths = {**expected.leaves, **found.leaves}
    return {p: _distance(found.leaves.get(p, ...), expected.leaves.get(p, ...)) for p in paths}


def _size(value: Any) -> float:
    is_float = is_output(value) and value.is_floating_point()
    return value.detach().float().nan_to_num(0, 0, 0).norm().item() if is_float else 0.0


@torch.no_grad()
def difference(program: Program, inputs: list[Tensor], expected: Observation) -> str | None:
    """What the program would do differently from here, if anything. Changes nothing."""

    def run() -> Any:
        flags, outputs = program.run(inputs)
        return None if flags else program.result(outputs)

    found = trial(run, program, inputs)
    if not random_state.same_torch_state(found.random, expected.random):
        return "the random numbers that it draws"
    dtypes = {value.dtype for op in program.graph.operations for value in op.results}
    epsilon = max(torch.finfo(d).eps for d in {*dtypes, torch.float64} if d.is_floating_point)
    errors = _distances(found, expected)
    sizes = {path: _size(expected.leaves.get(path)) for path in errors}
    tolerance = 0.05 if epsilon > 1e-6 else 0.002
    floor = 1e-5 * math.hypot(*list(sizes.values())[1:])
    allowed = {path: tolerance * size + floor for path, size in sizes.items()}
    for sign in (1, -1):
        if all(errors[path] <= allowed[path] for path in errors):
            return None
        # Near an optimum a gradient is all cancellation. See how much mere rounding moves it.
        with Sandbox(buffers=None) as sandbox:
            sandbox.save(params := [tensor for tensor in inputs if tensor.requires_grad])
            for param in params:
                param.data.add_(
                    param.abs() * epsilon + 8 * torch.finfo(param.dtype).eps, alpha=sign
                )
            for path, shift in _distances(trial(run, program, inputs), found).items():
                allowed[path] = allowed.get(path, 0) + (8 * shift if shift < math.inf else 0)
    wrong = (path for path in errors if not errors[path] <= allowed[path])
    return next((f"{path}, by {errors[path]:.3g}" for path in wrong), None)
