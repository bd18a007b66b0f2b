"""Running a program: its memory, its tables through ctypes, and its calls of torch."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.backends.c import calls
from pyro_amp.jit.backends.c.program import ARENA, FIRST_INPUT, NOISE, POOL, Program, Stage
from pyro_amp.jit.backends.c.statements import Call
from pyro_amp.jit.backends.c.views import View
from pyro_amp.jit.graph import Flags, Graph

_MOST_RUNS_DRAWN_AHEAD = 64
_MOST_NOISE_BYTES = 2**18
_address = Tensor.data_ptr
_CPU = torch.device("cpu")


def _pointer(table: array) -> ctypes.c_void_p:
    return ctypes.c_void_p(table.buffer_info()[0])


def _bytes(count: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(count, dtype=torch.uint8, device=_CPU)


class CExecutable(Executable):
    def __init__(self, graph: Graph, program: Program, library: ctypes.CDLL) -> None:
        self._program, self._library = program, library
        library.repeat.restype = ctypes.c_int64
        team: Any = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
        ctypes.c_void_p.in_dll(library, "run_in_team").value = ctypes.cast(
            team, ctypes.c_void_p
        ).value
        self._bases = (ctypes.c_int64 * (FIRST_INPUT + len(program.outside)))()
        self._point_at = partial(
            struct.Struct(f"{len(program.outside)}q").pack_into, self._bases, 8 * FIRST_INPUT
        )
        self._outputs = [View.of(value) for value in graph.outputs]
        self._roots = program.outside[len(graph.inputs) :]
        self._makers = [
            partial(torch.empty_strided, root.shape, root.stride, dtype=root.dtype, device=_CPU)
            for root in self._roots
        ]
        self._gives_roots = self._outputs == self._roots
        stages = *program.operations, *program.effects
        self._stays_in_c = not any(isinstance(stage, Call) for stage in stages)
        self._block = max(
            1, min(_MOST_RUNS_DRAWN_AHEAD, _MOST_NOISE_BYTES // (program.noise_bytes + 1))
        )
        self.release_memory()

    def release_memory(self) -> None:
        self._buffers: dict[int, Tensor] = {}
        self._draws: list[list[Callable]] = []  # For each run of a block, as far as needed yet.
        self._operations: list[Callable] = []
        self._effects: list[Callable] = []

    def _allocate(self) -> None:
        program = self._program
        pool = _bytes(len(program.constants))
        ctypes.memmove(_address(pool), bytes(program.constants), len(pool))
        noise = _bytes(program.noise_bytes * self._block)
        self._buffers = buffers = {ARENA: _bytes(program.arena_bytes), POOL: pool, NOISE: noise}
        try:
            for base, buffer in buffers.items():
                self._bases[base] = _address(buffer)
            self._operations = list(map(self._bind, program.operations))
            self._effects = list(map(self._bind, program.effects))
            self._bind_draws(1)
        except BaseException:
            self.release_memory()
            raise

    def _bind(self, stage: Stage) -> Callable[[list[Tensor]], Any]:
        if isinstance(stage, Call):
            return calls.bind(stage, self._tensor)
        run = partial(self._library.run, _pointer(stage), self._bases)
        return lambda _: run()

    def _bind_draws(self, count: int) -> None:
        for run in range(len(self._draws), count):
            tensor = partial(self._tensor, shift=run * self._program.noise_bytes)
            self._draws.append([calls.bind_fixed(call, tensor) for call in self._program.draws])

    def _tensor(self, view: View, shift: int = 0) -> Tensor | calls.Outside:
        base, start = self._program.places[view.memory]
        if base >= FIRST_INPUT:
            is_whole = view == self._program.outside[base - FIRST_INPUT]
            return calls.Outside(base - FIRST_INPUT, None if is_whole else view)
        # With a storage of its own, since some operators copy the whole of an operand's.
        start += shift
        storage = self._buffers[base].untyped_storage()[
            start : start + self._program.sizes[view.memory]
        ]
        with torch.inference_mode(False):
            blank = torch.empty(0, dtype=view.dtype, device=_CPU)
            return blank.set_(storage, view.offset, view.shape, view.stride)

    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        if not self._buffers:
            self._allocate()
        outputs = [make() for make in self._makers]
        tensors = inputs + outputs
        self._point_at(*map(_address, tensors))
        flags = 0
        try:
            for draw in self._draws[0]:
                draw()
            for stage in self._operations:
                flags |= stage(tensors)
        except (RuntimeError, IndexError):
            flags |= Flags.TORCH_ERROR
        if flags:
            return flags, []
        for stage in self._effects:
            stage(tensors)
        if not self._gives_roots:
            outputs = list(map(calls.view_of, outputs, self._outputs))
        return 0, outputs

    def repeat(self, inputs: list[Tensor], count: int, feeds: Mapping[int, Tensor]) -> list[float]:
        if not self._stays_in_c:
            return super().repeat(inputs, count, feeds)
        if not self._buffers:
            self._allocate()
        program, bases, number, root = self._program, self._bases, self._outputs[0], self._roots[0]
        if any(len(feed) < count for feed in feeds.values()):
            raise IndexError(f"Every feed needs a row for each of the {count} runs.")
        width = root.end // root.dtype.itemsize
        numbers = torch.empty(count, width, dtype=root.dtype, device=_CPU)
        moving = {**feeds, len(inputs): numbers}
        tensors = inputs + [make() for make in self._makers]
        self._point_at(*(_address(moving.get(k, tensor)) for k, tensor in enumerate(tensors)))
        moves = array("q", [NOISE, program.noise_bytes])
        for position, rows in moving.items():
            moves.extend([FIRST_INPUT + position, rows.stride(0) * rows.element_size()])
        moves.append(-1)
        tables: Any = [
            (stages or [array("q", [0])])[0] for stages in (program.operations, program.effects)
        ]
        run = partial(self._library.repeat, *map(_pointer, tables), bases, _pointer(moves))
        self._bind_draws(min(count, self._block))
        done = 0
        while done < count:
            size = min(count - done, self._block if program.draws else count)
            start = random_state.torch_state()
            self._draw(size)
            try:
                passed = run(ctypes.c_int64(size))
            finally:
                bases[NOISE] = _address(self._buffers[NOISE])
            done += passed
            if passed < size:
                random_state.set_torch_state(start)
                self._draw(passed)
                break
        return numbers[:done, number.offset].tolist()

    def _draw(self, runs: int) -> None:
        for draws in self._draws[:runs]:
            for draw in draws:
                draw()
