"""In-place work that follows a function's result inside its graph, such as an update."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from pyro_amp.jit.graph import Graph, Value
from pyro_amp.jit.recorder import Recorder

_MOST_RECENT = 16
_recent: dict[tuple, Graph] = {}  # Many small fits have equal graphs.


class Effect(Protocol):
    """In-place changes to `tensors`, made only if all of a run's checks hold."""

    key: str  # Equal for effects whose `apply` does the same to tensors of the same kinds.
    tensors: list[Tensor]  # Read at each run. Any but a parameter may be new, with the same layout.

    def apply(self, outputs: list[Tensor], tensors: list[Tensor], coefficients: Tensor) -> None:
        """Make the changes. It is recorded once, on blanks for the result's tensors and its own."""

    def coefficients(self, count: int) -> Tensor:
        """The numbers that change from run to run, with a row for each of the next `count`.

        It may give fewer rows, and then fewer runs are made. The next call may overwrite them.
        """

    def advance(self, count: int) -> None:
        """Note that it has been applied so many more times."""


def _blank(value: Value) -> Tensor:
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=value.device)


def with_effect(
    graph: Graph, result_size: int, effect: Effect, positions: Sequence[int | None]
) -> Graph:
    """`graph` followed by `effect`, whose tensors are the inputs at `positions`, or new ones.

    The new inputs come last, and after them the coefficients. Of the function's result, which is
    the first `result_size` outputs, only the very first is still given.
    """
    layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in effect.tensors]
    key = graph.digest, result_size, effect.key, *positions, *layouts
    if (joined := _recent.get(key)) is None:
        if len(_recent) >= _MOST_RECENT:
            _recent.clear()
        joined = _recent[key] = _record(graph, result_size, effect, positions)
    return joined


@torch.no_grad()
def _record(
    graph: Graph, result_size: int, effect: Effect, positions: Sequence[int | None]
) -> Graph:
    values = [*graph.inputs, *(value for op in graph.operations for value in op.results)]
    recorder = Recorder(None, 1 + max(value.index for value in values))
    outputs = [_blank(value).zero_() for value in graph.outputs[:result_size]]
    for output, value in zip(outputs, graph.outputs):
        recorder.alias(output, value)
    # Only blanks are changed, whose memory may never have to be touched.
    blanks, coefficients = list(map(torch.empty_like, effect.tensors)), effect.coefficients(1)[0]
    for blank, position in zip(blanks, positions):
        recorder.alias(blank, recorder.value(blank) if position is None else graph.inputs[position])
    recorder.value(coefficients)
    with recorder:
        effect.apply(outputs, blanks, coefficients)
    return Graph(
        [*graph.inputs, *recorder.graph.inputs],
        graph.operations,
        graph.checks,
        recorder.graph.operations,
        [graph.outputs[0], *graph.outputs[result_size:]],
        graph.seen_negative,
    )
