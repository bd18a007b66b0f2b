"""Recording plain functions as graphs, and drawing many Hypothesis cases for one graph."""

from hypothesis import Phase, given, settings

from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit.graph import Check
from pyro_amp.jit.passes import simplified
from pyro_amp.jit.recorder import Recorder


def record(function, effects=None, finite=False):
    """The graph of `function()`, which returns tensors, and its inputs, left unchanged."""
    with Sandbox() as sandbox:
        recorder = Recorder(sandbox)
        graph = recorder.graph
        with recorder:
            results = function()
        graph.outputs += [recorder.copy_of(recorder.value(tensor)) for tensor in results]
        if finite:
            graph.checks += [Check(value, None) for value in graph.outputs]
        if effects is not None:
            count = len(graph.operations)
            with recorder:
                effects(*results)
            graph.operations, graph.effects = graph.operations[:count], graph.operations[count:]
    return simplified(graph), recorder.tensors


def examples(strategy, count):
    """Compiling takes a moment, so cases are drawn first and then share a graph."""
    found = []

    @settings(max_examples=count * settings().max_examples // 40, phases=[Phase.generate])
    @given(strategy)
    def collect(example):
        found.append(example)

    collect()
    return found
