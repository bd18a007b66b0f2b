"""Adding a step's gradients to `.grad` inside its graph.

Pyro's `SVI` leaves zeros in `.grad`. Making new tensors only to add them to those would take a
sixth of a small step.
"""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from pyro_amp._internal._upstream import likeness_test
from pyro_amp.objectives.compiling import param_sites
from pyro_amp.objectives.separate import Pass


class Accumulation:
    """The compiler's `Effect` that adds to the `.grad` which each leaf of `step` already has."""

    key = "accumulation"

    def __init__(self, step: Pass) -> None:
        self.step, self.sites = step, param_sites(step.params)
        self.tensors: list[Tensor] = []
        # The other outputs of a graph with an effect are lost, and marks for rows are among them.
        is_whole = not (step.rows or step.subsampled)
        # On a GPU, the new address of each `.grad` would not suit a CUDA graph.
        is_on_cpu = all(leaf.is_cpu for leaf in step.leaves)
        self._suits = bool(step.leaves) and step.can_be_updated_in_graph and is_whole and is_on_cpu
        with torch.inference_mode(False):
            self._are_like_leaves = likeness_test(list(map(torch.empty_like, step.leaves)))
            self._no_coefficients = torch.zeros(1, 1, device="cpu")

    def take_grads(self) -> bool:
        """Make the present `.grad`s the `tensors`, if all exist and the graph can add to them."""
        grads: list = [leaf.grad for leaf in self.step.leaves]
        if not (self._suits and self._are_like_leaves(*grads)):
            return False
        self.tensors = grads
        return len(set(map(Tensor.data_ptr, grads))) == len(grads)

    def apply(self, outputs: list[Tensor], tensors: list[Tensor], coefficients: Tensor) -> None:
        for held, grad in zip(tensors, outputs[1:]):
            held.add_(grad)

    def coefficients(self, count: int) -> Tensor:
        return self._no_coefficients

    def advance(self, count: int) -> None:
        if count:
            increment_version(self.tensors)  # So that autograd notices, as it would `add_`.
        self.tensors = []  # Pyro is about to replace them, and their memory must then be freed.
