"""A step as a list of tensor operations."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pyro_amp._internal.nested import find


@dataclass(frozen=True, repr=False)
class Value:
    """A tensor in the recording. Views of one another have the same `memory`."""

    index: int
    memory: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __repr__(self) -> str:
        return f"v{self.index}"

    def __hash__(self) -> int:
        return self.index


class Operation(NamedTuple):
    func: Any
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    writes: frozenset[int]
    is_random: bool
    operands: list[Value]
    results: list[Value]


@dataclass
class Tape:
    operations: list[Operation] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    literals: set[Value] = field(default_factory=set)
    # What Python was told about a tensor. The graph is right only while each stays so.
    assumptions: list[tuple[Value, Any]] = field(default_factory=list)
    negative: set[Value] = field(default_factory=set)  # Arguments of lgamma that were.

    def add(
        self, func: Any, args: tuple, kwargs: dict, result: Any, writes: frozenset, is_random: bool
    ) -> None:
        values = find(Value, (args, *kwargs.values())), find(Value, (result,))
        self.operations.append(Operation(func, args, kwargs, result, writes, is_random, *values))

    def text(self) -> str:
        inputs = [(v.index, v.memory, v.shape, v.stride, v.dtype, v.device) for v in self.inputs]
        return repr((inputs, [op[:4] for op in self.operations], self.assumptions))
