"""Whether two ways of making a call do the same, up to rounding."""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp.jit import structure
from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.graph import Graph, Operation
from pyro_amp.jit.recording import is_output
from pyro_amp.jit.state.links import same_value

# These give the same bits however they are computed. Any other operator may round differently.
# Extremes and medians must be listed, as their backward looks for the elements that equal them.
_EXACT = frozenset(
    "_to_copy abs add amax amin aminmax cat ceil clamp clone div empty empty_strided floor full "
    "gather index index_select masked_fill max maximum median min minimum mul nanmedian neg "
    "ones_like remainder round scalar_tensor sign sqrt stack sub where zeros zeros_like".split()
)
_NOISY_TRIALS = 4


class Observation(NamedTuple):
    """All that one call did."""

    leaves: dict[str, object]
    random: dict[str, Tensor]


def observe(result: object, written: object) -> Observation:
    """Take down a call's result, the random state, and copies of what it has `written`."""
    found = structure.leaves("result", result)
    for path, leaf in structure.leaves("written", written).items():
        found[path] = leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
    return Observation(found, random_state.torch_state())


def _norm(tensor: Tensor) -> float:
    return tensor.detach().cpu().double().norm().item()


def _distance(first: object, second: object) -> float:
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


def _size(value: object) -> float:
    if is_output(value) and value.is_floating_point():
        return _norm(value.nan_to_num(0, 0, 0))
    return abs(value) if isinstance(value, float) else 0.0


def _with_other_rounding(graph: Graph, seed: int) -> Graph:
    """The graph with each inexact result off by one rounding error, up or down."""
    operations, signs = [], Random(seed)
    for op in graph.operations:
        operations.append(op)
        if op.is_view or op.is_random or op.writes or op.func.overloadpacket.__name__ in _EXACT:
            continue
        for value in (value for value in op.results if value.dtype.is_floating_point):
            factor = 1 + signs.choice((-1, 1)) * torch.finfo(value.dtype).eps
            writes = frozenset([value.memory])
            operations.append(
                Operation(torch.ops.aten.mul_.Scalar, (value, factor), {}, None, writes)
            )
    return replace(graph, operations=operations, checks=[])


@torch.no_grad()
def difference(
    expected: Observation,
    found: Observation,
    graph: Graph,
    trial: Callable[[Executable], Observation | None],
    tolerance: float,
) -> str | None:
    """Where they differ by more than `tolerance` and rounding explain, if they do.

    One of them is a replay of `graph`. `trial` observes a run in the same state.
    """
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
    exact = None
    for seed in range(_NOISY_TRIALS):
        if all(errors[path] <= allowed[path] for path in errors):
            return None
        # Near an optimum a gradient is all cancellation. See how much mere rounding moves it.
        exact = exact or trial(REPLAY.compile(graph)) or found
        shifts = _distances(
            trial(REPLAY.compile(_with_other_rounding(graph, seed))) or exact, exact
        )
        for path in errors:
            allowed[path] += 4 * shift if (shift := shifts.get(path, 0.0)) < math.inf else 0.0
    wrong = (path for path in errors if not errors[path] <= allowed[path])
    return next((f"{path}, by {errors[path]:.3g}" for path in wrong), None)
