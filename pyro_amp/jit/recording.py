"""One call of a function, recorded as a graph. It leaves no trace."""

import logging
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.devices import as_on_the_cpu
from pyro_amp.jit.escapes import Escapes
from pyro_amp.jit.graph import Check, Graph, Value
from pyro_amp.jit.numbers import Arithmetic, Number, as_tensor, is_number
from pyro_amp.jit.passes import simplified
from pyro_amp.jit.recorder import Recorder
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.state.changes import take_back
from pyro_amp.jit.state.links import Link
from pyro_amp.jit.state.observer import CONTAINERS, Observer
from pyro_amp.jit.state.snapshot import Snapshot, host_randomness


class Host(NamedTuple):
    """What the compiler must know of the library that the function is written in."""

    settings: Callable[[], Hashable] = tuple  # Global switches that change what it does.
    tables: Callable[[], list[dict]] = list  # Global dicts in which it looks things up.
    # Machinery, of which only what the user's own lines name is watched.
    is_opaque: Callable[[Any], bool] = logging.Logger.__instancecheck__
    bookkeeping: Collection[str] = ()  # Attributes in which it takes notes during a call.
    differentiates_later: bool = False  # Whether a `backward` may start from what a call stores.

    def snapshot(self, observer: Observer, args: tuple) -> Snapshot:
        given = structure.leaves("args", args).values()
        return Snapshot(observer, given, self.tables(), self.bookkeeping)


class Recording(NamedTuple):
    graph: Graph
    # For each input: an argument's path, a term of `arithmetic`, or else the tensor itself.
    sources: list[Any]
    arithmetic: Arithmetic
    snapshot: Snapshot
    # Templates, with a `Slot` for each output. In writes, slots from -1 down are the inputs.
    result: Any
    writes: list[tuple[Link, Any]]
    data_writes: dict[int, structure.Slot]  # `.data = ...`, by the position of the input.
    result_size: int  # The outputs that follow are for the writes.
    scratch: set[Hashable]


def is_recording() -> bool:
    """Whether this call is the trial from which a graph is made."""
    return any(isinstance(mode, Recorder) for mode in upstream.dispatch_modes())


def is_output(value: Any) -> bool:
    """A parameter in a result stands for itself, and not for its values."""
    return isinstance(value, Tensor) and not (value.requires_grad and value.is_leaf)


def record(
    function: Callable,
    args: tuple,
    earlier: Snapshot,
    host: Host,
    variables: Collection[Hashable],
    must_be_finite: bool,
) -> Recording:
    """`earlier` is from an eager call. `variables` are paths and addresses of numbers."""
    observer = Observer(host.is_opaque)
    for container, _ in (*earlier.sizes.values(), *earlier.copies.values()):
        if isinstance(container, CONTAINERS):
            observer.contents(container)
    values = {address: observer.first_value(link) for address, (link, _) in earlier.links.items()}
    with Sandbox(buffers=None) as sandbox:
        run = _Run(Recorder(sandbox), variables)
        given = structure.rebuild("args", args, run.stand_in)
        before, generators = structure.leaves("args", given), random_state.host_state()
        links = [earlier.links[address][0] for address in values if address in variables]
        stand_ins = [run.stand_in(link.address, values[link.address]) for link in links]
        run.arithmetic.links = {link.address: link for link in links}
        try:
            for link, stand_in in zip(links, stand_ins):
                link.write(stand_in)
            with as_on_the_cpu(), run.recorder, run.escapes, observer:
                result = function(*given)
            run.recorder.follow_random_state()
        finally:
            for link, stand_in in zip(links, stand_ins):
                if link.read() is stand_in:
                    link.write(values[link.address])
            for tensor, data, _ in run.escapes.assignments.values():
                tensor.data = data
            run.arithmetic.recorder = None
            snapshot = host.snapshot(observer, args)
            changes = take_back(snapshot, observer)
        if random_state.host_state() != generators:
            raise host_randomness(None)
    if refusal := run.recorder.refusal or changes.refusal:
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
    scratch = {link.address for link in changes.scratch}
    return run.finish(result, snapshot, changes.writes, scratch, must_be_finite)


class _Run:
    def __init__(self, recorder: Recorder, variables: Collection[Hashable]) -> None:
        self.recorder, self.arithmetic = recorder, Arithmetic(recorder)
        self.escapes = Escapes(recorder, self.arithmetic)
        self._variables = variables
        self._paths: dict[int, tuple[Hashable, Tensor]] = {}

    def stand_in(self, source: Hashable, value: Any) -> Any:
        if source in self._variables and is_number(value):
            return self.arithmetic.variable(source, value)
        if isinstance(source, str) and isinstance(value, Tensor) and not value.requires_grad:
            value = value.detach()  # A new object, in case the function also reaches it otherwise.
            self._paths[id(value)] = source, value
        return value

    def _add_output(self, value: Value) -> int:
        graph = self.recorder.graph
        is_shared = any(value.memory == output.memory for output in graph.outputs)
        if is_shared or self.recorder.is_from_outside(value):
            value = self.recorder.copy_of(value)
        graph.outputs.append(value)
        return len(graph.outputs) - 1

    def _slot(self, path: str, item: Any) -> Any:
        if type(item) is Number:
            return structure.NumberSlot(self._add_output(self.recorder.value(as_tensor(item))))
        is_slot = is_output(item)
        return structure.Slot(self._add_output(self.recorder.value(item))) if is_slot else item

    def _written_slot(self, path: str, item: Any) -> Any:
        """An input that the function stores must go on sharing its memory."""
        inputs = self.recorder.graph.inputs
        if is_output(item) and (value := self.recorder.value(item)) in inputs:
            return structure.Slot(-1 - inputs.index(value))
        return self._slot(path, item)

    def finish(
        self, result: Any, snapshot: Snapshot, writes: list, scratch: set, must_be_finite: bool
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
        storages = [tensor.untyped_storage() for tensor in recorder.tensors]
        if any(storages.count(storages[position]) > 1 for position in graph.written_inputs):
            raise Refusal("the model writes to one of two tensors that share memory", "Clone one.")
        known = {key: path for key, (path, _) in self._paths.items()}
        known |= {id(tensor): term for term, tensor in self.arithmetic.inputs.items()}
        sources = [known.get(id(tensor), tensor) for tensor in recorder.tensors]
        python = result, writes, data_writes, size, scratch
        return Recording(simplified(graph), sources, self.arithmetic, snapshot, *python)
