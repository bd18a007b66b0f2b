"""Work that follows a function's result inside its graph, such as an optimizer's update."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pyro_amp.jit.graph import Graph, Value
from pyro_amp.jit.recorder import Recorder


class Effect(Protocol):
    """In-place changes to `tensors`, made only if the call stands."""

    key: str  # Equal for effects whose `apply` does the same to tensors of the same kinds.
    tensors: list[Tensor]

    def apply(self, outputs: list[Tensor], tensors: list[Tensor], rates: Tensor) -> None:
        """Is recorded once, on stand-ins for the result's tensors and its own."""

    def rates(self, count: int) -> Tensor:
        """The numbers that change from call to call: those of the next `count`, in one row.

        The next call may overwrite them.
        """

    def advance(self, count: int) -> None:
        """It has been applied so many more times."""


class Applied(NamedTuple):
    """In place of a result: one or more calls were made, with their effect."""

    numbers: list[float]  # The first tensor in the result of each.
    template: Any  # The rest of the result, less its tensors.


def blank(value: Value) -> Tensor:
    options = {"dtype": value.dtype, "device": value.device}
    return torch.empty_strided(value.shape, value.stride, **options).zero_()  # type: ignore[arg-type]


class Extension:
    """A graph with an effect. Its outputs are the first one, and those after `result_size`."""

    def __init__(
        self, graph: Graph, result_size: int, inputs: list[Tensor], effect: Effect
    ) -> None:
        values = [*graph.inputs, *(value for op in graph.operations for value in op.results)]
        known = {id(tensor): value for tensor, value in zip(inputs, graph.inputs)}
        with torch.no_grad():  # It changes only blanks, whose memory it may never have to touch.
            recorder = Recorder(None, 1 + max(value.index for value in values))
            outputs = [blank(value) for value in graph.outputs[:result_size]]
            for output, value in zip(outputs, graph.outputs):
                recorder.alias(output, value)
            copies, rates = list(map(torch.empty_like, effect.tensors)), effect.rates(1)
            self._new = [i for i, tensor in enumerate(effect.tensors) if id(tensor) not in known]
            for tensor, copy in zip(effect.tensors, copies):
                recorder.alias(copy, known.get(id(tensor)) or recorder.value(copy))
            recorder.value(rates)
            with recorder:
                effect.apply(outputs, copies, rates)
        self.graph = Graph(
            [*graph.inputs, *recorder.graph.inputs],
            graph.operations,
            graph.checks,
            recorder.graph.operations,
            [graph.outputs[0], *graph.outputs[result_size:]],
            graph.seen_negative,
        )

    def inputs(self, inputs: list[Tensor], effect: Effect) -> list[Tensor]:
        return [*inputs, *map(effect.tensors.__getitem__, self._new), effect.rates(1)]
