"""One variant of a compiled function: its guard, its graph, and what it writes in Python."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.assumptions import EarlyTest, early_test
from pyro_amp.jit.backends.base import run
from pyro_amp.jit.budget import kind_of
from pyro_amp.jit.effects import Effect, with_effect
from pyro_amp.jit.guards import Guard
from pyro_amp.jit.host import Host
from pyro_amp.jit.numbers import is_number
from pyro_amp.jit.recording import Recording
from pyro_amp.jit.state.libraries import LibraryState
from pyro_amp.jit.state.links import same_value
from pyro_amp.jit.tiers import Code, Tier


class Feed:
    """Stands among arguments for one that differs from call to call, and is known ahead.

    Args:
        first: Its value in the first call.
        upcoming: Gives its values in up to so many calls, the first included: a list of numbers,
            or a tensor with a row for each call. It is asked only if a graph can make those calls.
    """

    def __init__(self, first: object, upcoming: Callable[[int], Sequence | Tensor]) -> None:
        self.first, self.upcoming = first, upcoming


class Generality(NamedTuple):
    """What a recording tries to leave open. The same call gives another graph if this differs."""

    varying: tuple[str, ...] = ()  # The paths and labels of the numbers that are known to change.
    can_pad: bool = True  # Whether the lengths of selections by a mask may.


def _filler(template: object) -> Callable[[list], Any]:
    return structure.filler(template) or (lambda outputs: template)


def _is_stack_of(stack: Tensor, first: object) -> bool:
    """Whether the guard, having passed `first`, would pass each row as a plain input."""
    if not isinstance(first, Tensor) or first.requires_grad:
        return False
    return (stack.shape[1:], stack.stride()[1:]) == (first.shape, first.stride())


class Program:
    """What one recording gives.

    Attributes:
        inputs_for: The guard: from a call's arguments to the graph's inputs, or to None.
        template: The function's result, with a `Slot` in place of each tensor that it computes.
        result: Fills that template from the graph's outputs.
        can_repeat: Whether it can run again and again with no Python in between.
        numbers: The `repr` of each Python number that it was recorded with, by path or label.
        generality: What its recording was allowed to leave open.
        eager_calls_since_run: How many calls of its `kind` have found no program since it last ran.
    """

    def __init__(
        self, args: tuple, recording: Recording, host: Host, libraries: LibraryState, tier: Tier
    ) -> None:
        self.graph, self.tier, snapshot = tier.graph, tier, recording.snapshot
        self.kind, self.digest = kind_of(args), tier.graph.digest
        self._guard = Guard(args, recording, host, libraries)
        self.inputs_for = self._guard.inputs_for
        self.template, self.result = recording.result, _filler(recording.result)
        self._result_size = recording.result_size
        self.writes = [(link, _filler(template)) for link, template in recording.writes]
        self.data_writes = recording.data_writes
        has_writes = self.writes or self.data_writes or self.graph.written_inputs
        self.can_repeat = not (has_writes or snapshot.reads_opaque)
        self.tables = [dict(table) for table in host.tables()]
        self._links = [
            (link, value, snapshot.label(link))
            for link, value in snapshot.links.values()
            if is_number(value)
        ]
        given = structure.leaves("args", args)
        self._numbers = {path: value for path, value in given.items() if is_number(value)}
        named = {name: value for _, value, name in self._links} | self._numbers
        self.numbers = {name: repr(value) for name, value in named.items()}
        self.generality = Generality()
        self.effect: Effect | None = None  # The last that it ran with,
        self.is_extra_input: list[bool] = []  # and which of its tensors go as extra inputs.
        self.early_test: EarlyTest | None = None
        self.runs = self.misses = self.eager_calls_since_run = 0
        self.runs_checked = self.last_checked_call = self.next_check = 0

    def join(self, effect: Effect, inputs: list[Tensor]) -> None:
        """Get ready to run with this effect."""
        # Only parameters are sure to be the same inputs in the next run.
        known = {id(t): position for position, t in enumerate(inputs) if t.requires_grad}
        positions = [known.get(id(tensor)) for tensor in effect.tensors]
        if effect.key not in (variants := self.tier.variants):
            variants[effect.key] = with_effect(self.graph, self._result_size, effect, positions)
        self.effect = effect
        self.is_extra_input = [position is None for position in positions]

    def run(self, code: Code, inputs: list[Tensor]) -> list[Tensor] | None:
        """Run once and redo the writes in Python. Gives the outputs, or None if it was flagged."""
        flags, outputs = run(code.executable, code.graph, inputs)
        if flags:
            return None
        if code.graph is not self.graph:  # With an effect, most of the result is not given.
            outputs[:1] = outputs[:1] * self._result_size
        if self.writes:
            own = reversed(inputs[: len(self.graph.inputs)])
            outputs = [*outputs, *(t.detach() if t.requires_grad else t for t in own)]
        for link, fill in self.writes:
            link.write(fill(outputs))
        for position, slot in self.data_writes.items():
            inputs[position].data = outputs[slot]
        return outputs

    def feeds(self, args: tuple, upcoming: tuple, most: int) -> tuple[int, dict[int, Tensor]]:
        """For how many runs the guard holds, and the inputs that the `Feed`s in `upcoming` change.

        `args` are those of the first run.
        """
        guard, feeds, varying = self._guard, dict[int, Tensor](), {}
        for path, leaf in structure.leaves("args", upcoming).items():
            if type(leaf) is not Feed:
                continue
            values = leaf.upcoming(most)
            if isinstance(values, Tensor):
                if not _is_stack_of(values, leaf.first):
                    return 1, {}
                feeds |= dict.fromkeys(guard.positions_of(path), values)
            elif path in guard.number_sources:
                varying[path] = values
            else:
                return 1, {}
            most = min(most, len(values))
        if varying:
            numbers, rows = dict(zip(guard.number_sources, guard.numbers_for(args))), []
            for index in range(most):
                numbers.update({path: values[index] for path, values in varying.items()})
                if (row := guard.calculate(list(numbers.values()))) is None:
                    break
                rows.append(row)
            most = len(rows)
            for at, dtype, column in zip(guard.number_positions, guard.number_dtypes, zip(*rows)):
                feeds[at] = torch.tensor(column, dtype=dtype, device="cpu")
        return most, feeds

    def sandbox(self, inputs: list[Tensor]) -> Sandbox:
        """One that undoes all that a call changes, compiled or not."""
        sandbox = Sandbox(random="torch")
        for link, _ in self.writes:
            sandbox.on_roll_back(link.write, link.read())
        sandbox.save(inputs[position] for position in self.graph.written_inputs)
        for position in self.data_writes:
            sandbox.on_roll_back(setattr, inputs[position], "data", inputs[position].data)
        return sandbox

    def follow_new_parameters(self, args: tuple, tables: Sequence[dict]) -> bool:
        """Take on the parameters that now have the names of its own, if the guard then holds."""
        replaced = {
            id(old): new
            for before, now in zip(self.tables, tables)
            for name, old in before.items()
            if isinstance(new := now.get(name), Tensor) and new is not old
        }
        if not replaced or not self._guard.try_replacing(replaced, args):
            return False
        self.template = structure.rebuild("", self.template, lambda _, x: replaced.get(id(x), x))
        self.result, self.tables = _filler(self.template), list(map(dict, tables))
        return True

    def changed_numbers(self, args: tuple) -> set[str]:
        """The paths and labels of the numbers that are not as they were recorded."""
        given = structure.leaves("args", args)
        paths = {p for p, old in self._numbers.items() if not same_value(old, given.get(p, old))}
        return paths | {name for link, old, name in self._links if not same_value(old, link.read())}

    def note_miss(self, inputs: list[Tensor]) -> None:
        """Count a flagged run, and now and then look for a quick way to foresee the next."""
        self.misses += 1
        if self.early_test is None and self.misses > 1 and self.misses.bit_count() == 1:
            self.early_test = early_test(self.graph, inputs)
