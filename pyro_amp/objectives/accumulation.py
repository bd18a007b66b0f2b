"""Adding a step's gradients to `.grad` inside its graph.

Pyro's `SVI` leaves zeros in `.grad`. Making new tensors only to add them to those would take a
sixth of a small step.
"""

from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from pyro_amp._internal._upstream import likeness_test
from pyro_amp.objectives.compiling import param_sites, report_sites
from pyro_amp.objectives.separate import Pass


class Accumulation:
    """The compiler's `Effect` that does the work of `Pass.deliver`, for one recorded step."""

    key = "accumulation"

    def __init__(self, step: Pass) -> None:
        self.tensors: list[Tensor] = []
        self._step, self._sites = step, param_sites(step.params)
        self._sizes = [leaf.nbytes for leaf in step.leaves]
        with torch.inference_mode(False):
            self._are_like_leaves = likeness_test(list(map(torch.empty_like, step.leaves)))
            self._no_coefficients = torch.zeros(1, 1, device="cpu")

    def try_binding_grads(self) -> bool:
        """Make the present `.grad`s the `tensors`, if the graph can add to them."""
        grads: list = [leaf.grad for leaf in self._step.leaves]
        can_add = self._are_like_leaves(*grads) and self._lie_apart(grads)
        self.tensors = grads if can_add else []
        return can_add

    def _lie_apart(self, grads: list[Tensor]) -> bool:
        """One loop may add to several. Known sizes make this far quicker than `overlap`."""
        end = 0
        for start, size in sorted(zip(map(Tensor.data_ptr, grads), self._sizes)):
            if start < end:
                return False
            end = start + size
        return True

    def apply(self, outputs: list[Tensor], tensors: list[Tensor], coefficients: Tensor) -> None:
        for held, grad in zip(tensors, outputs[1:]):
            held.add_(grad)

    def coefficients(self, count: int) -> Tensor:
        return self._no_coefficients

    def advance(self, count: int) -> None:
        if count:
            increment_version(self.tensors)  # So that autograd notices, as it would `add_`.
            report_sites(self._sites)
        self.tensors = []  # Pyro is about to replace them, and their memory must then be freed.


class Accumulations:
    """The `Accumulation` of each recorded step. One lives as long as the program that ran it."""

    def __init__(self) -> None:
        self._by_step_id: WeakValueDictionary[int, Accumulation] = WeakValueDictionary()

    def for_step(self, step: Pass) -> Accumulation | None:
        """The effect to run with this step now, or None if it must give its gradients."""
        if (accumulation := self._by_step_id.get(id(step))) is None:
            if not _suits(step):
                return None
            accumulation = self._by_step_id[id(step)] = Accumulation(step)
        return accumulation if accumulation.try_binding_grads() else None


def _suits(step: Pass) -> bool:
    # A graph with an effect gives only the loss, so the indices of rows would be lost.
    if step.rows or step.subsampled or not (step.leaves and step.can_be_updated_in_graph):
        return False
    # On a GPU, a new address for each step's `.grad` would not suit a CUDA graph.
    return all(
        leaf.is_cpu and leaf.layout is torch.strided and leaf.grad is not None
        for leaf in step.leaves
    )
