"""Whether two ways of making a call do the same, up to rounding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.graph import Graph
from pyro_amp.jit.recording import is_output
from pyro_amp.jit.state.links import same_value


class Observation(NamedTuple):
    """All that one call did."""

    leaves: dict[str, Any]
    random: dict[str, Tensor]


def observe(result: Any, written: Any) -> Observation:
    """`written` is what the call changed, of which this keeps copies."""
    found = structure.leaves("result", result)
    for path, leaf in structure.leaves("written", written).items():
        found[path] = leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
    return Observation(found, random_state.torch_state())


def _norm(tensor: Tensor) -> float:
    return tensor.detach().cpu().double().norm().item()


def _distance(first: Any, second: Any) -> float:
    if isinstance(first, float) and isinstance(second, float):
        first, second = torch.tensor([first, second], dtype=torch.float64, device="cpu")
    if isinstance(first, Tensor) and isinstance(second, Tensor) and not is_output(first):
        return 0.0 if first.shape == second.shape else math.inf  # The call may make a new leaf.
    if not (is_output(first) and is_output(second)):
        return 0.0 if same_value(first, second) else math.inf
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return math.inf
    if first.equal(second):
        return 0.0
    if not first.is_floating_point():
        return math.inf
    is_same = (first == second) | (first.isnan() & second.isnan())
    return _norm((first - second).masked_fill(is_same, 0))


def _distances(found: Observation, expected: Observation) -> dict[str, float]:
    paths = {**expected.leaves, **found.leaves}
    return {p: _distance(found.leaves.get(p, ...), expected.leaves.get(p, ...)) for p in paths}


def _size(value: Any) -> float:
    if is_output(value) and value.is_floating_point():
        return _norm(value.nan_to_num(0, 0, 0))
    return abs(value) if isinstance(value, float) else 0.0


@torch.no_grad()
def difference(
    expected: Observation,
    found: Observation,
    again: Callable[[], Observation | None],
    graph: Graph,
    inputs: list[Tensor],
    tolerance: float,
) -> str | None:
    """Where they differ by more than `tolerance` and rounding explain. `again` gave `found`."""
    if not random_state.same_torch_state(found.random, expected.random):
        return "the random numbers that it draws"
    errors = {path: error for path, error in _distances(found, expected).items() if error}
    if not errors:
        return None
    dtypes = {value.dtype for op in graph.operations for value in op.results} | {torch.float64}
    epsilon = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    tolerance = max(tolerance, min(8 * epsilon, 0.05))
    sizes = {path: _size(leaf) for path, leaf in expected.leaves.items()}
    floor = 0.005 * tolerance * math.hypot(*list(sizes.values())[1:])  # A loss has other units.
    allowed = {path: tolerance * sizes.get(path, 0.0) + floor for path in errors}
    params = [tensor for tensor in inputs if tensor.requires_grad]
    for sign in (1, -1):
        if all(errors[path] <= allowed[path] for path in errors):
            return None
        # Near an optimum a gradient is all cancellation. See how much mere rounding moves it.
        with Sandbox(random=False, buffers=None) as sandbox:
            sandbox.save(params)
            for param in params:
                nudge = param.abs() * epsilon + 8 * torch.finfo(param.dtype).eps
                param.data.add_(nudge, alpha=sign)
            shifts = _distances(again() or found, found)
        for path in errors:
            allowed[path] += 8 * shift if (shift := shifts.get(path, 0.0)) < math.inf else 0.0
    wrong = (path for path in errors if not errors[path] <= allowed[path])
    return next((f"{path}, by {errors[path]:.3g}" for path in wrong), None)
