"""Handing a graph to Inductor.

The draws, with whatever they depend on, run first, through torch's ordinary kernels. So a seed
gives the same noise compiled or not, and what is compiled is deterministic.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from pyro_amp._internal._upstream import compile_graph, inductor_has_option
from pyro_amp.jit.backends import costs
from pyro_amp.jit.backends.base import Backend, Executable
from pyro_amp.jit.backends.inductor import scratch
from pyro_amp.jit.backends.inductor.rewrites import Builder
from pyro_amp.jit.backends.replay import LSTM, Effects, as_function
from pyro_amp.jit.graph import Flags, Graph, Value
from pyro_amp.jit.passes import ancestry
from pyro_amp.jit.refusal import Refusal, summary

_START, _AN_OPERATION = 10.0, 0.02  # Seconds of compiling.
_A_LAUNCH, _GPU_SPEED_UP = 8e-6, 50  # Guesses: nothing was measured on a GPU.
_LOW_PRECISION = torch.bfloat16, torch.float16
_OPTIONS = {
    "size_asserts": False,  # Our guards have checked the inputs already.
    # Its patterns take seconds to load, and folding an addition into a product undoes fusion.
    "pattern_matcher": False,
    "cpp.enable_floating_point_contract_flag": "fast",  # Fused multiply-add, for polynomials.
}


def options() -> dict[str, object]:
    return {name: value for name, value in _OPTIONS.items() if inductor_has_option(name)}


def _blank(value: Value) -> Tensor:
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=value.device)


def _compile(module: fx.GraphModule, inputs: list[Value]) -> Callable:
    try:
        with torch.no_grad(), warnings.catch_warnings():
            # Inductor warns of its own deprecated calls, which is fatal where warnings are errors.
            for category in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", category)
            return compile_graph(module, list(map(_blank, inputs)), options(), scratch.allocator)
    except Exception as error:
        if "C++ compiler" in str(error) or "InvalidCxxCompiler" in summary(error):
            cause, fix = "no working C++ compiler was found", "Install g++, or set CXX."
        else:
            cause, fix = f"Inductor failed with {summary(error)}", "A newer torch may compile it."
        raise Refusal(cause, fix) from error


def _flags(builder: Builder, graph: Graph) -> fx.Node:
    """All checks as one number, so that the host waits once."""
    device = graph.outputs[0].device
    verdicts = [(check.flag, builder.holds(check)) for check in graph.checks]
    verdicts += [(Flags.BAD_INDEX, inside.all()) for inside in builder.indices_in_range]
    flags: Any = builder.proxy(graph.outputs[0]).new_zeros((), dtype=torch.int32)
    for flag, holds in verdicts:
        flags = flags | (~holds).to(device, torch.int32) * int(flag)
    return flags.node


class _Compiled(Executable):
    def __init__(self, graph: Graph) -> None:
        operations = graph.operations
        lstms = [value for op in operations if op.func is LSTM for value in op.results]
        early = set(ancestry(operations, lstms, keep_order=True))
        first = [op for position, op in enumerate(operations) if position in early]
        rest = [op for position, op in enumerate(operations) if position not in early]
        self._effects, self._outputs = Effects(graph), graph.outputs
        results = [*graph.outputs, *self._effects.needs]
        ready = {*graph.inputs, *(value for op in first for value in op.results)}
        used = [
            *(v for op in rest for v in op.operands),
            *results,
            *(c.value for c in graph.checks),
        ]
        handed_over = [value for value in dict.fromkeys(used) if value in ready]
        self._draws = as_function(graph.inputs, first, handed_over)
        builder = Builder(handed_over, graph.seen_negative)
        for op in rest:
            builder.add(op)
        module = builder.finish([_flags(builder, graph), *map(builder.nodes.get, results)])
        self._main = _compile(module, handed_over)
        self._scratch = scratch.Scratch()
        self._needs_copy: list[int] | None = None

    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        try:
            flags, *results = self._scratch.serve(self._main, self._draws(*inputs))
        except (RuntimeError, IndexError):
            return Flags.TORCH_ERROR, []
        if flags := flags.item():
            return flags, []
        if self._needs_copy is None:
            self._needs_copy = self._shared_or_misshapen(inputs, results)
        for index in self._needs_copy:
            results[index] = _blank(self._outputs[index]).copy_(results[index])
        self._effects.run(*results[len(self._outputs) :], *inputs)
        return 0, results[: len(self._outputs)]

    def _shared_or_misshapen(self, inputs: list[Tensor], results: list[Tensor]) -> list[int]:
        """Inductor may give two equal outputs one buffer, or choose other strides."""
        taken = {tensor.untyped_storage() for tensor in inputs}
        found = []
        for index, (value, tensor) in enumerate(zip(self._outputs, results)):
            is_misshapen = tensor.stride() != value.stride and 0 not in value.stride
            if is_misshapen or tensor.untyped_storage() in taken:
                found.append(index)
            taken.add(tensor.untyped_storage())
        return found

    def release_memory(self) -> None:
        self._scratch.release()


def _break_even(graph: Graph) -> float:
    """Against the C back end, which on a CPU is the faster unless it lacks a large dtype."""
    operations = costs.computing(graph)
    large = costs.large_elementwise(operations)
    if costs.is_on_cpu(graph):
        saved = costs.arithmetic(op for op in large if op.results[0].dtype in _LOW_PRECISION) / 2
    else:
        saved = len(operations) * _A_LAUNCH + costs.arithmetic(large) / _GPU_SPEED_UP
    return (_START + len(operations) * _AN_OPERATION) / saved if saved else math.inf


INDUCTOR = Backend("inductor", _Compiled, _break_even)
