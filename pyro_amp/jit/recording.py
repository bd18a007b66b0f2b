"""One call of a function, recorded as a graph. It leaves no trace."""

from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.escapes import Escapes
from pyro_amp.jit.graph import Check, Graph
from pyro_amp.jit.numbers import as_input, is_number
from pyro_amp.jit.observer import Observer
from pyro_amp.jit.passes import simplified
from pyro_amp.jit.recorder import Recorder
from pyro_amp.jit.snapshot import Snapshot, address, host_randomness


class Host(NamedTuple):
    """What the compiler must know of the library that the function is written in."""

    settings: Callable[[], Hashable] = tuple  # Global switches that change what it does.
    tables: Callable[[], list[dict]] = list  # Global dicts in which it looks things up.


class Recording(NamedTuple):
    graph: Graph
    # For each input: an argument's path, a changing number's address, or else the tensor itself.
    sources: list[Hashable]
    template: Any  # The result, with a `Slot` for each output.
    snapshot: Snapshot
    variables: Collection[Hashable]  # The numbers that are inputs. All others are baked in.


def is_recording() -> bool:
    """Whether this call is the trial from which a graph is made."""
    return any(isinstance(mode, Recorder) for mode in upstream.dispatch_modes())


def is_output(value: Any) -> bool:
    """A parameter in a result stands for itself, and not for its values."""
    return isinstance(value, Tensor) and not (value.requires_grad and value.is_leaf)


def record(
    function: Callable,
    args: tuple,
    observer: Observer,
    host: Host,
    variables: Collection[Hashable],
    must_be_finite: bool,
) -> Recording:
    """`observer` has watched an ordinary call."""
    given = structure.leaves("args", args).values()
    roots = [*(value for value in given if not hasattr(value, "__array__")), *host.tables()]
    before = Snapshot(roots, observer)
    sources: dict[int, tuple[Hashable, Tensor]] = {}

    def stand_in(source: Hashable, value: Any) -> Any:
        if is_number(value) and source in variables:
            tensor = as_input(value)
        elif isinstance(value, Tensor) and not value.requires_grad:
            tensor = value.detach()  # A new object, in case the function also reaches it otherwise.
        else:
            return value
        sources[id(tensor)] = source, tensor
        return tensor

    stand_ins = structure.rebuild("args", args, stand_in)
    with Sandbox(buffers=None) as sandbox:
        recorder, generators = Recorder(sandbox), random_state.host_state()
        try:
            with ExitStack() as stack:
                for link in before.links:
                    if address(link) in variables and is_number(link.value) and not link.is_fixed:
                        link.write(stand_in(address(link), link.value))
                        stack.callback(link.write, link.value)
                with recorder, Escapes(recorder):
                    result = function(*stand_ins)
        finally:
            refusal, replaced = before.undo_side_effects()
        if random_state.host_state() != generators:
            refusal = host_randomness(observer.line_naming("random"))
    if refusal := recorder.refusal or refusal:
        raise refusal
    template = _note_outputs(recorder, result)
    graph = recorder.graph
    if must_be_finite:
        graph.checks += [Check(v, None) for v in graph.outputs if v.dtype.is_floating_point]
    found = [sources[id(t)][0] if id(t) in sources else t for t in recorder.tensors]
    return Recording(
        simplified(graph), found, template, Snapshot(roots, observer, replaced), variables
    )


def _note_outputs(recorder: Recorder, result: Any) -> Any:
    graph = recorder.graph
    taken: set[int] = set()

    def slot(path: str, item: Any) -> Any:
        if not is_output(item):
            return item
        value = recorder.value(item)
        if value.memory in taken or any(value.memory == given.memory for given in graph.inputs):
            value = recorder.copy_of(value)
        taken.add(value.memory)
        graph.outputs.append(value)
        return structure.Slot(len(graph.outputs) - 1)

    return structure.rebuild("result", result, slot)
