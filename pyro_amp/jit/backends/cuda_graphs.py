"""Launching all of a run's kernels at once. Off unless asked for: it has not met a GPU."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.jit.backends.base import Backend, Executable
from pyro_amp.jit.backends.placement import can_leave_the_host
from pyro_amp.jit.backends.queued import Queued
from pyro_amp.jit.graph import Graph
from pyro_amp.jit.refusal import summary

SWITCH = "PYRO_AMP_CUDA_GRAPHS"
_RUNS_TO_CAPTURE = 20  # A guess.
_side_stream = cache(torch.cuda.Stream)  # cuBLAS keeps a workspace for each.


def _capture_on_cuda(
    function: Callable[[], list[Tensor]], device: torch.device
) -> tuple[Callable, list[Tensor]]:
    """Capture `function` as a CUDA graph. Gives its `replay`, and the tensors that that fills."""
    with torch.cuda.device(device), warnings.catch_warnings(action="ignore"):
        side, mode = _side_stream(device), torch.cuda.get_sync_debug_mode()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                function()  # Kernels are loaded and tuned at their first call.
                # A wait must show here, since torch does not recover from a failed capture.
                torch.cuda.set_sync_debug_mode("error")
                function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(side)
        # Other threads, such as a loader's, may go on using the device.
        capture = torch.cuda.graph(graph := torch.cuda.CUDAGraph(), None, side, "thread_local")
        with torch.cuda.stream(side), capture:  # One that fails leaves its stream current.
            outputs = function()
    return graph.replay, outputs


# By device type: gives what repeats a function's kernels, and the tensors that they fill.
CAPTURERS = {"cuda": _capture_on_cuda}


class _Captured:
    """Launches a run as a CUDA graph, which it captures at the first call.

    Kernels keep their addresses, so an input that has moved twice is copied to a fixed buffer.
    """

    def __init__(self, inner: Queued) -> None:
        self._inner, graph = inner, inner.graph
        memories = {memory for op in (*graph.operations, *graph.effects) for memory in op.writes}
        self._written = {1 + i for i, value in enumerate(graph.inputs) if value.memory in memories}
        self._moves = Counter({0: 2})  # By position. The flags come first, and always move.
        self._addresses: dict[int, int] = {}  # Of the tensors that are used where they are,
        self._buffers: dict[int, Tensor] = {}  # and the copies of the others.
        self._captured: tuple[Callable, list[Tensor]] | None = None
        self._has_failed = False

    def release(self) -> None:
        self._captured, self._buffers = None, {}

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        moved = [i for i, address in self._addresses.items() if tensors[i].data_ptr() != address]
        if (moved or self._captured is None) and not self._has_failed:
            self._moves.update(moved)
            self._capture(tensors)
        if self._captured is None:
            return self._inner.launch(*tensors)
        for position, buffer in self._buffers.items():
            _copy(tensors[position], buffer)
        replay, outputs = self._captured
        replay()
        for position in self._written.intersection(self._buffers):
            _copy(self._buffers[position], tensors[position])
        return [output.clone() for output in outputs]

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture(self, tensors: tuple[Tensor, ...]) -> None:
        self.release()
        given, graph, self._addresses = list(tensors), self._inner.graph, {}
        for i, tensor in enumerate(tensors):
            if self._moves[i] < 2:
                self._addresses[i] = tensor.data_ptr()
            else:
                given[i] = self._buffers[i] = _same_layout(tensor)
        given[0].fill_(1)  # So that the trial runs have no effects.
        try:
            with Sandbox(buffers=None) as sandbox:
                sandbox.save(given[1 + i] for i in graph.written_inputs)
                capture = CAPTURERS[graph.device.type]
                self._captured = capture(lambda: self._inner.launch(*given), graph.device)
        except Exception as error:
            self._has_failed, self._buffers = True, {}
            warn(f"Launching kernels one by one: a CUDA graph failed with {summary(error)}.")


def _same_layout(tensor: Tensor) -> Tensor:
    _copy(tensor, buffer := tensor.new_empty_strided(tensor.shape, tensor.stride()))
    return buffer


def _copy(source: Tensor, target: Tensor) -> None:
    if 0 in target.stride():  # torch refuses to write to an expanded tensor.
        once = tuple(slice(None if step else 1) for step in target.stride())
        source, target = source[once], target[once]
    target.copy_(source)


def with_cuda_graphs(backend: Backend) -> Backend:
    """A back end that launches what `backend` compiles as one CUDA graph."""

    def compile(graph: Graph) -> Executable:
        inner = backend.compile(graph)
        assert isinstance(inner, Queued)
        return Queued(inner.graph, captured := _Captured(inner), captured.release)

    def break_even(graph: Graph) -> float:
        is_wanted = os.environ.get(SWITCH) == "1" and graph.device.type in CAPTURERS
        is_possible = is_wanted and can_leave_the_host(graph)
        return max(backend.break_even(graph), _RUNS_TO_CAPTURE) if is_possible else math.inf

    return Backend(f"{backend.name}+cuda_graphs", compile, break_even, backend.takes_effects)
