"""Handing a graph to Inductor.

The draws, with whatever they depend on, run first, through torch's own kernels. So a seed
gives the same noise compiled or not, and what is compiled is deterministic. Copies from the host
run first too, since only torch's own can be non-blocking and safe.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx

from pyro_amp._internal._upstream import compile_graph, inductor_has_option
from pyro_amp.jit.backends import costs
from pyro_amp.jit.backends.base import Backend, Executable
from pyro_amp.jit.backends.builder import FxBuilder
from pyro_amp.jit.backends.inductor.rewrites import rewritten
from pyro_amp.jit.backends.placement import can_update_on_device, placed, with_explicit_transfers
from pyro_amp.jit.backends.queued import AsyncRun, Queued, launcher
from pyro_amp.jit.backends.replay import LSTM, UncompiledBuilder, as_function
from pyro_amp.jit.graph import Graph, Operation, Value
from pyro_amp.jit.passes import ancestry
from pyro_amp.jit.refusal import Refusal, summary

_START, _AN_OPERATION = 10.0, 0.02  # Seconds of compiling.
_A_LAUNCH, _GPU_SPEED_UP = 8e-6, 50  # Guesses: nothing was measured on a GPU.
_ACCELERATORS = "cuda", "xpu", "mps"
_LOW_PRECISION = torch.bfloat16, torch.float16
_OPTIONS = {
    "size_asserts": False,  # Our guards have checked the inputs already.
    # Its patterns take seconds to load, and folding an addition into a product undoes fusion.
    "pattern_matcher": False,
    # Fused multiply-add would make `a * a - b * b` nonzero for equal inputs, and flip a `where`.
    "cpp.enable_floating_point_contract_flag": "off",
}
_TRITON_OPTIONS = {"emulate_precision_casts": True}  # Its only switch for fused multiply-add.


def options(inputs: list[Tensor]) -> dict[str, object]:
    """Inductor's settings for a graph with these inputs."""
    wanted = _OPTIONS if all(t.is_cpu for t in inputs) else _OPTIONS | _TRITON_OPTIONS
    return {name: value for name, value in wanted.items() if inductor_has_option(name)}


def _blank(value: Value) -> Tensor:
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=value.device)


def _compile(module: fx.GraphModule, inputs: list[Tensor]) -> Callable:
    try:
        # Its deprecations and its advice, as on TF32, would be fatal where warnings are errors.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return compile_graph(module, inputs, options(inputs))
    except Exception as error:
        if "C++ compiler" in str(error) or "InvalidCxxCompiler" in summary(error):
            cause, fix = "no working C++ compiler was found", "Install g++, or set CXX."
        elif "triton" in repr(error).lower() or "C compiler" in str(error):
            cause = f"Triton failed with {summary(error)}"
            fix = "It needs the version that goes with torch, a C compiler and Python's headers."
        else:
            cause, fix = f"Inductor failed with {summary(error)}", "A newer torch may compile it."
        raise Refusal(cause, fix) from error


class _CompilingBuilder(FxBuilder):
    """Builds a graph that Inductor compiles."""

    # Inductor pins the source of a non-blocking copy, and reuses it while the device may read it.
    allows_non_blocking = False

    def finish(self, outputs: list[Value]) -> Callable:
        flags = torch.empty((), dtype=torch.int32, device=self.device)
        return _compile(self._module(outputs), [flags, *map(_blank, self.inputs)])


def _uncompiled(graph: Graph, operations: list[Operation], wanted: list[Value]) -> AsyncRun:
    if graph.device.type == "cpu":  # There a bad input raises, and needs no guard.
        function = as_function(graph.inputs, operations, wanted)
        return lambda flags, *inputs: [flags, *function(*inputs)]
    builder = UncompiledBuilder(graph.inputs, graph.device)
    for op in operations:
        builder.add(op)
    builder.check()
    return builder.finish(wanted)


class _Operations:
    """Runs a graph's draws and transfers uncompiled, and the rest as Inductor's code."""

    def __init__(self, graph: Graph, wanted: list[Value]) -> None:
        operations, transfers = with_explicit_transfers(graph)
        self._wanted = wanted
        lstms = [value for op in operations if op.func is LSTM for value in op.results]
        early = set(ancestry(operations, [*lstms, *transfers], keep_order=True))
        first = [op for position, op in enumerate(operations) if position in early]
        rest = [op for position, op in enumerate(operations) if position not in early]
        ready = {*graph.inputs, *(value for op in first for value in op.results)}
        used = [*(v for op in rest for v in op.operands), *wanted, *(c.value for c in graph.checks)]
        handed_over = [value for value in dict.fromkeys(used) if value in ready]
        self._draws = _uncompiled(graph, first, handed_over)
        builder = _CompilingBuilder(handed_over, graph.device)
        for op in rest:
            if (result := rewritten(builder, op, graph.seen_negative)) is None:
                builder.add(op)
            else:
                builder.nodes[op.result] = result.node
        builder.check(graph.checks)
        self._main = builder.finish(wanted)
        self._needs_copy: list[int] | None = None

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        flags, *results = self._main(*self._draws(*inputs))
        if self._needs_copy is None:
            self._needs_copy = self._shared_or_misshapen(inputs, results)
        for index in self._needs_copy:
            results[index] = _blank(self._wanted[index]).copy_(results[index])
        return [flags, *results]

    def _shared_or_misshapen(self, inputs: tuple[Tensor, ...], results: list[Tensor]) -> list[int]:
        """Which results need a copy: Inductor may share a buffer, or choose other strides."""
        taken = {tensor.untyped_storage() for tensor in inputs}
        found = []
        for index, (value, tensor) in enumerate(zip(self._wanted, results)):
            is_misshapen = tensor.stride() != value.stride and 0 not in value.stride
            if is_misshapen or tensor.untyped_storage() in taken:
                found.append(index)
            taken.add(tensor.untyped_storage())
        return found


def _executable(graph: Graph) -> Executable:
    graph = placed(graph)
    launch = launcher(graph, partial(_Operations, graph), _CompilingBuilder)
    return Queued(graph, launch)


def _break_even(graph: Graph) -> float:
    """After how many runs Inductor pays. On a CPU, C is faster except in large low precision."""
    operations = costs.computing(graph)
    large = costs.large_elementwise(operations)
    if graph.device.type == "cpu":
        saved = costs.arithmetic(op for op in large if op.results[0].dtype in _LOW_PRECISION) / 2
    elif graph.device.type not in _ACCELERATORS:
        return math.inf
    else:
        saved = len(operations) * _A_LAUNCH + costs.arithmetic(large) / _GPU_SPEED_UP
    return (_START + len(operations) * _AN_OPERATION) / saved if saved else math.inf


INDUCTOR = Backend("inductor", _executable, _break_even, can_update_on_device)
