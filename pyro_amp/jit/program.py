"""A compiled step with its guards."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.gradients import accumulate
from pyro_amp._internal.params import Usage
from pyro_amp._internal.reach import Link
from pyro_amp.jit.guards import Binder
from pyro_amp.jit.recording import Recording, Variables, record
from pyro_amp.jit.refusal import Refusal
from pyro_amp.objectives.ordinary import OrdinaryStep, Problem

FIRST_CHECK, CHECK_GROWTH, LONGEST_UNCHECKED = 8, 4, 4096


def same_graph(first: Recording, first_sources: list[Any], second: Recording) -> bool:
    """Whether `second` does just what `first` would with these sources."""
    if first.text() != second.text() or list(map(id, first.leaves)) != list(map(id, second.leaves)):
        return False
    for value, mine, theirs in zip(first.tape.inputs, first_sources, second.sources):
        if value in first.tape.literals:
            same = bool(((mine == theirs) | (mine != mine)).all())
        else:
            same = mine is theirs if isinstance(theirs, Tensor) else theirs == mine
        if not same:
            return False
    return True


@dataclass(eq=False)
class Program:
    recording: Recording
    bind: Binder
    draws: Callable
    main: Callable
    variables: Variables
    plate: str | None
    # The numbers that were baked in. One seen to change becomes a variable next time.
    baked_arguments: dict[str, Any]
    baked_links: list[Link]
    runs: int = 0
    next_check: int = FIRST_CHECK
    _needs_copy: list[int] | None = None
    written: list[int] = field(init=False)

    def __post_init__(self) -> None:
        tape = self.recording.tape
        writes = {memory for op in tape.operations for memory in op.writes}
        self.written = [i for i, value in enumerate(tape.inputs) if value.memory in writes]
        self.uses_float16 = torch.float16 in self.recording.low_dtypes
        self._usage = Usage(self.recording.params, {}, is_finite=True)
        self._trained = list({*self.recording.leaves, *self.recording.params.values()})
        # The guards fetch tensors afresh, so let go of them.
        sources: list[Hashable] = [
            None if isinstance(source, Tensor) else source for source in self.recording.sources
        ]
        self.recording = replace(self.recording, sources=sources)

    def run(self, inputs: list[Tensor]) -> tuple[float, list[Tensor]]:
        """The loss, or NaN if anything is amiss, and the other outputs."""
        upstream.set_grad_enabled(False)
        try:
            status, *outputs = self.main(*self.draws(*inputs))
        except (RuntimeError, IndexError):  # The ordinary step will say it better.
            return math.nan, []
        finally:
            upstream.set_grad_enabled(True)
        return status.item(), outputs

    def deliver(self, inputs: list[Tensor], outputs: list[Tensor]) -> Usage:
        """Add the gradients to `.grad`."""
        recording = self.recording
        if self._needs_copy is None:
            self._needs_copy = self._shared_or_misshapen(inputs, outputs)
        for index in self._needs_copy:
            outputs[index] = torch.empty_like(recording.leaves[index]).copy_(outputs[index])
        usage = self._usage
        if any(leaf.grad is not None for leaf in self._trained):
            usage = usage._replace(is_finite=False)  # The graph has checked only its own share.
            for leaf, grad in zip(recording.leaves, outputs):
                accumulate(leaf, grad)
        else:
            for leaf, grad in zip(recording.leaves, outputs):
                leaf.grad = grad
        for (leaf, dim, _), rows in zip(recording.marks, outputs[len(recording.leaves) :]):
            upstream.subsample_marks(leaf)[dim] = rows
        if self.plate is None or recording.plate is None:
            return usage
        return Usage(recording.params, {self.plate: (recording.plate[0], outputs[-1])})

    def _shared_or_misshapen(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[int]:
        """Optimizers write to gradients, and fused ones need them laid out like the parameter."""
        taken = {tensor.untyped_storage() for tensor in inputs}
        found = []
        for index, (leaf, grad) in enumerate(zip(self.recording.leaves, outputs)):
            alike = grad.is_contiguous() if leaf.is_contiguous() else grad.stride() == leaf.stride()
            if not alike or grad.untyped_storage() in taken:
                found.append(index)
            taken.add(grad.untyped_storage())
        return found

    def count_run(self) -> bool:
        """Whether `check` is due."""
        self.runs += 1
        return self.runs >= self.next_check

    def check(
        self, problem: Problem, ordinary: OrdinaryStep, inputs: list[Tensor], draws: dict
    ) -> None:
        """Run the Python again on this step's draws, in case it reads what no guard can see."""
        self.next_check += min(self.runs * (CHECK_GROWTH - 1), LONGEST_UNCHECKED)
        with random_state.preserved():
            random_state.set_torch_state(draws)
            again = record(problem, ordinary, self.variables, self.plate)
        sources = [t if s is None else s for s, t in zip(self.recording.sources, inputs)]
        if not same_graph(self.recording, sources, again):
            raise Refusal(
                "the model changed in a way that no guard can see, so some steps since the last "
                "check used its earlier form",
                "Pass what changes as an argument, or keep it in a module attribute.",
            )

    def is_obsolete(self) -> bool:
        """Whether it holds on to parameters that the store has replaced."""
        store = upstream.stored_params()
        return any(
            store.get(name, leaf) is not leaf for name, leaf in self.recording.params.items()
        )
