"""Comparing a freshly compiled step with the ordinary one on the same draws."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal.finite import all_finite
from pyro_amp.jit.program import Program
from pyro_amp.jit.recording import run_pass
from pyro_amp.jit.refusal import Refusal
from pyro_amp.objectives.ordinary import OrdinaryStep, Problem


@contextmanager
def restoring(tensors: list[Tensor]) -> Iterator[None]:
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies):
            tensor.data.copy_(copy)


def _distances(first: list[Tensor], second: list[Tensor]) -> list[float]:
    return [(a - b).norm().item() for a, b in zip(first, second)]


def verify(
    program: Program, problem: Problem, ordinary: OrdinaryStep, inputs: list[Tensor]
) -> None:
    """Raises Refusal on a difference beyond rounding. Changes nothing."""
    leaves = program.recording.leaves
    written = [inputs[index] for index in program.written]

    def outcome(run: Callable[[], list[Tensor]]) -> list[Tensor]:
        with random_state.preserved(), restoring(written):
            return run()

    def run_ordinary() -> list[Tensor]:
        result = run_pass(problem, ordinary, ordinary.loss_scale.value)
        grads = [result.grads.get(leaf, torch.zeros_like(leaf)) for leaf in leaves]
        return [result.loss.reshape(()), *grads]

    def run_compiled() -> list[Tensor]:
        with torch.no_grad():
            return list(program.main(*program.draws(*inputs)))

    expected = outcome(run_ordinary)
    if not all_finite(expected):  # Other draws than the step's own; they prove nothing.
        return
    errors = _distances(outcome(run_compiled), expected)
    tolerance = 0.05 if program.recording.low_dtypes else 0.002
    allowed = [tolerance * value.norm().item() for value in expected]
    if all(error <= limit for error, limit in zip(errors, allowed)):
        return
    # Near an optimum a gradient is all cancellation. See how much mere rounding moves it.
    for sign in (1, -1):
        with restoring(leaves):
            for leaf in leaves:
                eps = torch.finfo(next(iter(program.recording.low_dtypes), leaf.dtype)).eps
                leaf.data.add_(leaf.data.abs() * eps + 8 * torch.finfo(leaf.dtype).eps, alpha=sign)
            moved = _distances(outcome(run_ordinary), expected)
        allowed = [limit + 8 * shift for limit, shift in zip(allowed, moved)]
    floor = 1e-5 * math.hypot(*(grad.norm().item() for grad in expected[1:]))
    names = {id(leaf): name for name, leaf in program.recording.params.items()}
    labels = ["the loss", *(f"the gradient of {names.get(id(p), 'a tensor')!r}" for p in leaves)]
    for label, error, limit in zip(labels, errors, allowed):
        if not error <= limit + floor:
            raise Refusal(
                f"the compiled step disagrees with the ordinary one on {label}, by {error:.3g}",
                "Check whether the model tests the type of a number that changes between steps.",
            )
