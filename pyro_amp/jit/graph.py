"""A run of a function as a list of tensor operations: what every back end is given."""

import hashlib
import math
from dataclasses import dataclass, field
from enum import IntFlag, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch

from pyro_amp._internal._upstream import OpOverload
from pyro_amp._internal.nested import find


@dataclass(slots=True, repr=False)  # Never changed, but frozen ones are slow to make.
class Value:
    """A tensor in the graph.

    Views of one another have the same `memory`, which is the `index` of the first of them: an
    input or an operation's new result. `offset` counts elements from where that one starts.
    """

    index: int
    memory: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __repr__(self) -> str:
        return f"v{self.index}"

    def __hash__(self) -> int:
        return self.index

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> tuple:
        return self.shape, self.stride, self.dtype, self.device


class Operation(NamedTuple):
    """One call of an ATen operator, with a `Value` in place of each tensor."""

    func: OpOverload
    args: tuple
    kwargs: dict
    result: Any
    writes: frozenset[int] = frozenset()  # The memories that it changes in place.
    is_random: bool = False

    @property
    def operands(self) -> list[Value]:
        return find(Value, (*self.args, *self.kwargs.values()) if self.kwargs else self.args)

    @property
    def results(self) -> list[Value]:
        return [self.result] if type(self.result) is Value else find(Value, (self.result,))

    @property
    def is_view(self) -> bool:
        """Whether it computes nothing, so that its results' layouts tell all."""
        results = self.results
        return bool(results) and not self.writes and all(v.memory != v.index for v in results)


class Flags(IntFlag):
    """Why a run's results must not be used."""

    NOT_FINITE = auto()
    ASSUMPTION_MISSED = auto()  # Python would have read another value, and gone another way.
    BAD_INDEX = auto()
    TORCH_ERROR = auto()


class Check(NamedTuple):
    """Every element of `value` must equal `expected`, or if that is None, be finite.

    It is about the value once all operations have run.
    """

    value: Value
    expected: bool | int | float | None

    @property
    def flag(self) -> Flags:
        return Flags.NOT_FINITE if self.expected is None else Flags.ASSUMPTION_MISSED


@dataclass(eq=False)
class Graph:
    """Run `operations`; if all `checks` hold, run `effects` too, and give `outputs`.

    Both lists may write to inputs. Where a run is flagged, the caller puts back what `operations`
    wrote, and the random state. Effects, such as an optimizer's update, draw nothing, cannot fail
    and write to no output. Each output has a memory of its own, which is not an input's.
    """

    inputs: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    effects: list[Operation] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # Arguments of lgamma and digamma that had a negative element when recorded.
    seen_negative: set[Value] = field(default_factory=set)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest == other.digest

    def __hash__(self) -> int:
        """For caches of code, once the graph is complete."""
        return hash(self.digest)

    @cached_property
    def written_inputs(self) -> list[int]:
        """The positions of the inputs that `operations` change."""
        memories = {memory for op in self.operations for memory in op.writes}
        return [i for i, value in enumerate(self.inputs) if value.memory in memories]

    @cached_property
    def mean_result_size(self) -> float:
        sizes = [value.size for op in self.operations for value in op.results]
        return sum(sizes) / max(len(sizes), 1)

    @cached_property
    def device(self) -> torch.device:
        """The first that it uses other than the CPU, if there is one."""
        values = [*(op.operands + op.results for op in self.operations), self.outputs]
        devices = (v.device for part in (*values, [c.value for c in self.checks]) for v in part)
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @cached_property
    def digest(self) -> str:
        """Equal for graphs that do the same, in any process."""
        steps = [*self.operations, *self.effects]
        values = [*self.inputs, *(value for op in steps for value in op.results)]
        text = repr(
            (
                [(v.index, v.memory, v.offset, v.layout) for v in values],
                [(str(op.func), *op[1:4]) for op in steps],
                (len(self.inputs), len(self.effects), self.checks, self.outputs),
                sorted(value.index for value in self.seen_negative),
            )
        )
        return hashlib.sha256(text.encode()).hexdigest()
