"""Rough times in seconds, measured on one x86 core, from which break-evens are reckoned.

They stand in for a clock, on which no result may depend.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch

from pyro_amp._internal._upstream import OpOverload
from pyro_amp.jit.graph import Graph, Operation

PYTHON = 10e-6  # What an eager Pyro step spends for each operation that computes something.
LARGE = 4096  # Elements. Only operations on so many take longer than their dispatch.
_AN_ELEMENT, _A_MULTIPLY_ADD = 0.4e-9, 0.03e-9
_DEARER = {"lgamma": 30, "digamma": 30, "remainder": 10, "xlogy": 10, "softplus": 5, "log": 2}
_DEARER |= {"exp": 2, "log1p": 4, "tanh": 4, "sigmoid": 2, "binary_cross_entropy_with_logits": 10}
# The position of the operand whose last dimension a product sums over.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


@cache
def _seconds_per_element(func: OpOverload) -> float:
    """Zero for an operator that fusing does not make cheaper."""
    name = func.overloadpacket.__name__
    return _DEARER.get(name, torch.Tag.pointwise in func.tags) * _AN_ELEMENT


@dataclass
class Work:
    """About how long a call takes eagerly, in three parts."""

    python: float = 0.0
    elementwise: float = 0.0
    products: float = 0.0  # Which no back end makes faster.

    def add(self, func: OpOverload, args: tuple, result_size: int) -> None:
        """Count one operator call. `args` hold tensors, or values of a graph."""
        self.python += PYTHON
        if result_size < LARGE:
            return
        self.elementwise += result_size * _seconds_per_element(func)
        name = func.overloadpacket.__name__
        if name in _PRODUCTS:
            self.products += result_size * args[_PRODUCTS[name]].shape[-1] * _A_MULTIPLY_ADD
        elif name == "convolution":  # With its backward, which has several results.
            self.products += (
                3 * result_size * torch.Size(args[1].shape[1:]).numel() * _A_MULTIPLY_ADD
            )

    @property
    def seconds(self) -> float:
        return self.python + self.elementwise + self.products


def computing(graph: Graph) -> list[Operation]:
    """Its operations and effects, less mere views."""
    return [op for op in (*graph.operations, *graph.effects) if not op.is_view]


def work_of(operations: Iterable[Operation]) -> Work:
    work = Work()
    for op in operations:
        work.add(op.func, op.args, max((value.size for value in op.results), default=0))
    return work


def large_elementwise(operations: Iterable[Operation]) -> list[Operation]:
    """Those that fusing makes cheaper."""
    return [
        op
        for op in operations
        if _seconds_per_element(op.func) and any(value.size >= LARGE for value in op.results)
    ]


def arithmetic(operations: Iterable[Operation]) -> float:
    """What torch spends on the elements of these elementwise operations."""
    return sum(op.results[0].size * _seconds_per_element(op.func) for op in operations)
