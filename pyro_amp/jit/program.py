"""One variant of a compiled function: its graph, its guard, and what it writes in Python."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import set_grad_enabled
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.assumptions import EarlyTest, early_test
from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.effects import Effect, Extension
from pyro_amp.jit.graph import Graph
from pyro_amp.jit.guards import Guard
from pyro_amp.jit.numbers import is_number
from pyro_amp.jit.recording import Host, Recording
from pyro_amp.jit.state.links import same_value


def run(code: Executable, graph: Graph, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
    """The flags and the outputs. A flagged run leaves inputs and random state as they were."""
    start, was_enabled = random_state.torch_state(), torch.is_grad_enabled()
    set_grad_enabled(False)
    try:
        originals = [(inputs[i], inputs[i].clone()) for i in graph.written_inputs]
        flags, outputs = code.run(inputs)
        if flags:
            random_state.set_torch_state(start)
            for tensor, original in originals:
                tensor.copy_(original)
    finally:
        set_grad_enabled(was_enabled)
    return flags, outputs


def _filler(template: Any) -> Callable[[list], Any]:
    return structure.filler(template) or (lambda outputs: template)


class Program:
    def __init__(self, args: tuple, recording: Recording, host: Host) -> None:
        self.graph, self.template = recording.graph, recording.result
        self.guard, self.result = Guard(args, recording, host), _filler(recording.result)
        self.result_size, snapshot = recording.result_size, recording.snapshot
        self.writes = [(link, _filler(template)) for link, template in recording.writes]
        self.data_writes = recording.data_writes
        self.scratch = recording.scratch & snapshot.used_by_user
        self.objects_read = {
            address
            for address, (_, value) in snapshot.links.items()
            if id(value) in snapshot.touched
        } - recording.scratch
        inputs = set(map(id, recording.sources))
        carried = [snapshot.links[link.address][1] for link, _ in self.writes]
        # Whether a call depends on what the one before it left in Python.
        self.carries_state = any(is_number(old) or id(old) in inputs for old in carried)
        has_writes = self.writes or self.data_writes or self.graph.written_inputs
        self.can_repeat = not (has_writes or snapshot.reads_opaque)
        sizes = [value.size for op in self.graph.operations for value in op.results]
        self.elements_per_operation = sum(sizes) / max(len(sizes), 1)
        self.looked_up = {id(value) for table in host.tables() for value in table.values()}
        self._links = [(link, value) for link, value in snapshot.links.values() if is_number(value)]
        given = structure.leaves("args", args)
        self._numbers = {path: value for path, value in given.items() if is_number(value)}
        self._extension: tuple[Hashable, Extension] | None = None
        self._early_test: EarlyTest | None = None
        self.runs = self.misses = 0
        self.runs_checked = self.last_checked_call = self.next_check = 0

    def extension(self, inputs: list[Tensor], effect: Effect) -> Extension:
        if self._extension is None or self._extension[0] != effect.key:
            extension = Extension(self.graph, self.result_size, inputs, effect)
            self._extension = effect.key, extension
        return self._extension[1]

    @torch.no_grad()
    def repeat(
        self,
        code: Executable,
        args: tuple,
        inputs: list[Tensor],
        most: int,
        varying: Mapping[str, Sequence],
        effect: Effect,
    ) -> list[float]:
        """Make as many calls with an effect as need no Python between them, perhaps none."""
        guard, feeds = self.guard, {}
        if not self.can_repeat or not varying.keys() <= set(guard.number_sources):
            return []
        if varying:
            numbers, rows = dict(zip(guard.number_sources, guard.fetch(args)[1])), []
            for index in range(most):
                numbers.update({path: values[index] for path, values in varying.items()})
                if (row := guard.calculate(list(numbers.values()))) is None:
                    break
                rows.append(row)
            most = len(rows)
            for at, dtype, column in zip(guard.number_positions, guard.number_dtypes, zip(*rows)):
                feeds[at] = torch.tensor(column, dtype=dtype, device="cpu")
        feeds[len(inputs) - 1] = effect.rates(most).view(most, -1)
        return code.repeat(inputs, most, feeds)

    def write_back(self, inputs: list[Tensor], outputs: list) -> None:
        if self.writes:
            outputs = [*outputs, *(t.detach() if t.requires_grad else t for t in reversed(inputs))]
        for link, fill in self.writes:
            link.write(fill(outputs))
        for position, slot in self.data_writes.items():
            inputs[position].data = outputs[slot]

    @contextmanager
    def trial(self, inputs: list[Tensor]) -> Iterator[None]:
        """Takes back all that a call is known to change, compiled or not."""
        values = [link.read() for link, _ in self.writes]
        data = [inputs[position].data for position in self.data_writes]
        with Sandbox() as sandbox:
            sandbox.save(inputs[position] for position in self.graph.written_inputs)
            try:
                yield
            finally:
                for (link, _), value in zip(self.writes, values):
                    link.write(value)
                for position, old in zip(self.data_writes, data):
                    inputs[position].data = old

    def changed_numbers(self, args: tuple) -> set[Hashable]:
        """The paths and addresses of those that are not as they were recorded."""
        given = structure.leaves("args", args)
        paths = {p for p, old in self._numbers.items() if not same_value(old, given.get(p, old))}
        links = [link for link, old in self._links if not same_value(old, link.read())]
        return {*paths, *(link.address for link in links if not link.is_fixed)}

    def will_miss(self, inputs: list[Tensor]) -> bool:
        return self._early_test is not None and bool(self._early_test.failures(inputs))

    def learn_from_miss(self, inputs: list[Tensor]) -> None:
        self.misses += 1
        if self._early_test is None and self.misses.bit_count() == 1:
            self._early_test = early_test(self.graph, inputs)
