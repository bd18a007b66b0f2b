"""What a back end takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import set_grad_enabled
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit.graph import Graph, Value


class Executable(ABC):
    """Runs one graph, on inputs of the recorded layouts."""

    @abstractmethod
    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        """Run once, with gradients off. Gives the `Flags`, and if they are zero, the outputs.

        The caller may keep and change those. It also undoes a flagged run: see `run` below.
        """

    @torch.no_grad()
    def repeat(self, inputs: list[Tensor], count: int, feeds: Mapping[int, Tensor]) -> list[float]:
        """Run up to `count` times, for the effects, and give each run's first output, a number.

        In run `i`, input `k` is `feeds[k][i]`. This stops before a run that would be flagged,
        with the random state as it then was. The graph must have no `written_inputs`.
        """
        inputs, numbers = list(inputs), []
        for index in range(count):
            for position, feed in feeds.items():
                # A copy is aligned as a single run's is, and torch's products round by that.
                inputs[position] = feed[index].clone()
            start = random_state.torch_state()
            flags, outputs = self.run(inputs)
            if flags:
                random_state.set_torch_state(start)
                break
            numbers.append(outputs[0].item())
        return numbers

    def optimize(self, runs: int) -> None:  # noqa: B027
        """Build what was put off, if so many runs of the graph justify it. No result may change."""

    def release_memory(self) -> None:  # noqa: B027
        """Let go of large buffers that are kept between runs."""


class Backend(NamedTuple):
    """A way to run graphs. `compile` raises `Refusal` if it cannot, say for lack of a compiler."""

    name: str
    compile: Callable[[Graph], Executable]
    # After about how many runs compiling has paid for itself; infinite for a graph that does not
    # suit. It may depend on the graph and the thread count, but never on a clock or a cache.
    break_even: Callable[[Graph], float]
    # Whether it would run this graph's effects faster than torch's batched kernels and a wait.
    takes_effects: Callable[[Graph], bool]


def run(executable: Executable, graph: Graph, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
    """Run once. A flagged run leaves the inputs and the random state as they were."""
    sandbox, was_enabled = Sandbox(random="torch", buffers=None), torch.is_grad_enabled()
    if graph.written_inputs:
        sandbox.save(inputs[position] for position in graph.written_inputs)
    set_grad_enabled(False)
    try:
        flags, outputs = executable.run(inputs)
    finally:
        set_grad_enabled(was_enabled)
    if flags:
        sandbox.roll_back()
    return flags, outputs


def needed_by_effects(graph: Graph) -> list[Value]:
    """The results of the graph's operations that its effects read."""
    known = {*graph.inputs, *(value for op in graph.effects for value in op.results)}
    used = dict.fromkeys(value for op in graph.effects for value in op.operands)
    return [value for value in used if value not in known]
