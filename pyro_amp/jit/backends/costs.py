"""Rough times in seconds, measured on one x86 core, from which a break-even is reckoned."""

from collections.abc import Iterable

import torch

from pyro_amp.jit.graph import Graph, Operation

DISPATCH = 1.6e-6  # What replay spends on an operation, whatever its size.
LARGE = 4096  # Elements. Only operations on so many take longer than their dispatch.
_AN_ELEMENT = 0.4e-9
_DEARER = {"lgamma": 30, "digamma": 30, "remainder": 10, "xlogy": 10, "softplus": 5, "log": 2}
_DEARER |= {"exp": 2, "log1p": 4, "tanh": 4, "sigmoid": 2, "binary_cross_entropy_with_logits": 10}


def computing(graph: Graph) -> list[Operation]:
    return [op for op in (*graph.operations, *graph.effects) if not op.is_view]


def large_elementwise(operations: Iterable[Operation]) -> list[Operation]:
    """Those that fusing makes cheaper."""
    return [
        op
        for op in operations
        if (torch.Tag.pointwise in op.func.tags or op.func.overloadpacket.__name__ in _DEARER)
        and any(value.size >= LARGE for value in op.results)
    ]


def arithmetic(operations: Iterable[Operation]) -> float:
    """What torch spends on the elements of these elementwise operations."""
    work = (
        op.results[0].size * _DEARER.get(op.func.overloadpacket.__name__, 1) for op in operations
    )
    return sum(work) * _AN_ELEMENT
