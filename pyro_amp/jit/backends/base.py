"""What a back end takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from pyro_amp.jit.graph import Graph


class Executable(ABC):
    """Runs one graph, on inputs of the recorded layouts. It is called with gradients off."""

    @abstractmethod
    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        """The `Flags`, and if they are zero, the outputs, which the caller may keep and change."""

    def release_memory(self) -> None:  # noqa: B027
        """Let go of large buffers that are kept between runs."""


class Backend(NamedTuple):
    """`compile` raises `Refusal` if it cannot, say for lack of a compiler."""

    name: str
    compile: Callable[[Graph], Executable]
