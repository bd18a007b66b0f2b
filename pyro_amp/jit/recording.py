"""One call of a function, recorded as a graph. It leaves no trace."""

import math
from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack
from types import BuiltinFunctionType
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor

from pyro_amp._internal.memory import writes_to_shared_memory
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.devices import as_on_the_cpu
from pyro_amp.jit.escapes import Escapes
from pyro_amp.jit.graph import Check, Graph, Value
from pyro_amp.jit.host import Host
from pyro_amp.jit.numbers import Arithmetic, Number, Term, as_tensor, is_number, taking_stand_ins
from pyro_amp.jit.observed_call import ObservedCall
from pyro_amp.jit.padded_calls import PaddedCalls
from pyro_amp.jit.padding import Padding
from pyro_amp.jit.passes import simplified
from pyro_amp.jit.recorder import Recorder
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.state.changes import sort_changes, undo_in
from pyro_amp.jit.state.links import Link
from pyro_amp.jit.state.snapshot import Snapshot


class Recording(NamedTuple):
    """A call as a graph, with all that ties it to Python."""

    graph: Graph
    # For each input: an argument's path, a term of `arithmetic`, or else the tensor itself.
    sources: list[str | Term | Tensor]
    arithmetic: Arithmetic
    snapshot: Snapshot
    # Templates, with a `Slot` for each output. In writes, slots from -1 down are the inputs.
    result: Any
    writes: list[tuple[Link, object]]
    data_writes: dict[int, structure.Slot]  # `.data = ...`, by the position of the input.
    result_size: int  # The outputs that follow are for the writes.
    scratch: set[Hashable]


def is_output(value: object) -> TypeGuard[Tensor]:
    """Whether a graph computes it. A parameter in a result stands for itself."""
    return isinstance(value, Tensor) and not (value.requires_grad and value.is_leaf)


def record(
    function: Callable,
    args: tuple,
    call: ObservedCall,
    host: Host,
    variables: Collection[Hashable],
    taken_lengths: Collection[int] | None,
    must_be_finite: bool,
) -> Recording:
    """Make `call` again, from the state before it, and record it.

    Args:
        variables: The paths and addresses of the numbers that the graph is to take as inputs.
        taken_lengths: If given, selections by a mask get a fixed length that is none of these.
            If None, they keep their exact lengths.
    """
    earlier, observer = call.snapshot, call.observer
    values = {address: value for address, (_, value) in earlier.links.items()}
    with Sandbox(random="torch", buffers=None) as sandbox:
        run = _Run(Recorder(sandbox), variables, earlier.tensor_names)
        given = structure.rebuild("args", args, run.stand_in)
        before = structure.leaves("args", given)
        stand_ins = []
        for address, (link, _) in earlier.links.items() if variables else ():
            if address in variables:
                run.arithmetic.links[address] = link
                stand_ins.append((link, run.stand_in(address, values[address])))
            elif _is_math_function(values[address]) and not link.is_fixed:
                stand_ins.append((link, taking_stand_ins(values[address])))
        try:
            for link, stand_in in stand_ins:
                link.write(stand_in)
            with ExitStack() as modes:
                modes.enter_context(as_on_the_cpu())
                modes.enter_context(run.recorder)
                if taken_lengths is not None:
                    padding = modes.enter_context(Padding(run.recorder, taken_lengths))
                    modes.enter_context(PaddedCalls(padding, observer.watched_code))
                modes.enter_context(run.escapes)  # Last, as it keeps the others on in backward.
                result = function(*given)
            run.recorder.follow_random_state()
        finally:
            for link, stand_in in stand_ins:
                if link.read() is stand_in:
                    link.write(values[link.address])
            for tensor, data, _ in run.escapes.assignments.values():
                tensor.data = data
            run.arithmetic.recorder = None
            # It read what `call` did. Only now does it show what trusted code replaces each time.
            snapshot = host.snapshot(observer, args)
            changes = sort_changes(snapshot, observer, host.is_scratch)
            undo_in(sandbox, snapshot, observer)
    if refusal := run.recorder.refusal or snapshot.unknown or changes.refusal:
        raise refusal
    if host.differentiates_later and changes.attached:
        raise Refusal(
            f"the model leaves something in {snapshot.label(changes.attached[0])!r} that may carry "
            "gradients, which a graph would lose",
            "Add a penalty with pyro.factor, and store only detached tensors.",
        )
    after = structure.leaves("args", given)
    if list(map(id, before.values())) != list(map(id, after.values())):
        raise Refusal("the model changes a list or dict among its arguments", "Change a copy.")
    if taken_lengths is not None and any(
        padding.padded_dims(x) for x in _tensors_in((result, [new for _, new in changes.writes]))
    ):
        raise Refusal("selected rows are kept after the step", "Keep a summary of them.")
    scratch = {link.address for link in changes.scratch}
    return run.finish(result, snapshot, changes.writes, scratch, must_be_finite)


def _is_math_function(value: object) -> bool:
    return isinstance(value, BuiltinFunctionType) and value.__self__ is math


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in structure.leaves("", value).values() if isinstance(leaf, Tensor)]


class _Run:
    """The parts of a recording in progress."""

    def __init__(
        self, recorder: Recorder, variables: Collection[Hashable], tensor_names: set[str]
    ) -> None:
        self.recorder, self.arithmetic = recorder, Arithmetic(recorder)
        self.escapes = Escapes(recorder, self.arithmetic)
        self._variables, self._tensor_names = variables, tensor_names
        self._arguments: dict[int, tuple[str, Tensor]] = {}  # By the original's id.

    def stand_in(self, source: Hashable, value: Any) -> object:
        """What the function gets in place of the value at this path or address."""
        if source in self._variables and is_number(value):
            return self.arithmetic.variable(source, value)
        is_data = isinstance(value, Tensor) and not value.requires_grad
        if isinstance(source, str) and is_data and self._tensor_names.isdisjoint(vars(value)):
            # A new object, in case the function also reaches it otherwise.
            return self._arguments.setdefault(id(value), (source, value.detach()))[1]
        return value

    def _add_output(self, value: Value) -> int:
        graph = self.recorder.graph
        is_shared = any(value.memory == output.memory for output in graph.outputs)
        if is_shared or self.recorder.is_from_outside(value):
            value = self.recorder.copy_of(value)
        graph.outputs.append(value)
        return len(graph.outputs) - 1

    def _slot(self, path: str, item: object) -> object:
        if type(item) is Number:
            return structure.NumberSlot(self._add_output(self.recorder.value(as_tensor(item))))
        if is_output(item):
            return structure.Slot(self._add_output(self.recorder.value(item)))
        return item

    def _written_slot(self, path: str, item: object) -> object:
        """An input that the function stores must go on sharing its memory."""
        inputs = self.recorder.graph.inputs
        if is_output(item) and (value := self.recorder.value(item)) in inputs:
            return structure.Slot(-1 - inputs.index(value))
        return self._slot(path, item)

    def finish(
        self, result: object, snapshot: Snapshot, writes: list, scratch: set, must_be_finite: bool
    ) -> Recording:
        recorder, graph = self.recorder, self.recorder.graph
        result = structure.rebuild("", result, self._slot)
        size = len(graph.outputs)
        if must_be_finite:
            graph.checks += [Check(v, None) for v in graph.outputs if v.dtype.is_floating_point]
        writes = [
            (link, structure.rebuild("", value, self._written_slot)) for link, value in writes
        ]
        positions = {id(tensor): position for position, tensor in enumerate(recorder.tensors)}
        data_writes = {
            positions[key]: structure.Slot(self._add_output(value))
            for key, (_, _, value) in self.escapes.assignments.items()
        }
        if writes_to_shared_memory(recorder.tensors, graph.written_inputs):
            raise Refusal("the model writes to one of two tensors that share memory", "Clone one.")
        known: dict[int, str | Term] = {
            id(tensor): path for path, tensor in self._arguments.values()
        }
        known |= {id(tensor): term for term, tensor in self.arithmetic.inputs.items()}
        sources = [known.get(id(tensor), tensor) for tensor in recorder.tensors]
        python = result, writes, data_writes, size, scratch
        return Recording(simplified(graph), sources, self.arithmetic, snapshot, *python)
