"""One variant of a compiled function: a graph, its guard, and the code that runs it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import set_grad_enabled
from pyro_amp.jit import structure
from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.guards import write_guard
from pyro_amp.jit.numbers import is_number
from pyro_amp.jit.recording import Host, Recording
from pyro_amp.jit.snapshot import address, same_value

FIRST_CHECK, CHECK_GROWTH, LONGEST_UNCHECKED = 8, 4, 4096


class Program:
    def __init__(self, args: tuple, recording: Recording, host: Host, code: Executable) -> None:
        self.graph, self.executable = recording.graph, code
        self.guard = write_guard(args, recording, host)
        self.template = template = recording.template
        self.result = structure.filler(template) or (lambda outputs: template)
        self._links = recording.snapshot.links
        given = structure.leaves("args", args)
        self._numbers: dict = {path: value for path, value in given.items() if is_number(value)}
        self.looked_up = {id(value) for table in host.tables() for value in table.values()}
        self.runs = self.checked_at = 0

    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        """The flags and the outputs. A flagged run leaves inputs and random state as they were."""
        start, was_enabled = random_state.torch_state(), torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            originals = [(inputs[i], inputs[i].clone()) for i in self.graph.written_inputs]
            flags, outputs = self.executable.run(inputs)
            if flags:
                random_state.set_torch_state(start)
                for tensor, original in originals:
                    tensor.copy_(original)
        finally:
            set_grad_enabled(was_enabled)
        return flags, outputs

    @property
    def is_check_due(self) -> bool:
        growth = min(self.checked_at * (CHECK_GROWTH - 1), LONGEST_UNCHECKED)
        return self.runs >= max(self.checked_at + growth, FIRST_CHECK)

    def changes(self, args: tuple) -> dict[Hashable, Any]:
        """What has changed since it was recorded: the old value, by path or address."""
        given = structure.leaves("args", args)
        found = {p: v for p, v in self._numbers.items() if not same_value(v, given.get(p, v))}
        return found | {address(link): link.value for link in self._links if link.has_changed()}
