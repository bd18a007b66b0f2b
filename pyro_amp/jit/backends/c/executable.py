"""Running a program: its memory, its tables through ctypes, and its calls of torch."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.backends.c import calls
from pyro_amp.jit.backends.c.noise import Noise
from pyro_amp.jit.backends.c.program import ARENA, FIRST_INPUT, NOISE, POOL, CProgram, Stage
from pyro_amp.jit.backends.c.statements import Call
from pyro_amp.jit.backends.c.views import View
from pyro_amp.jit.graph import Flags, Graph

_NO_ROWS, _NO_MOVES = array("q", [0]), array("q", [-1])
_address = Tensor.data_ptr
_CPU, _ONE = torch.device("cpu"), ctypes.c_int64(1)
_generator = torch.default_generator


def _pointer(table: array) -> ctypes.c_void_p:
    return ctypes.c_void_p(table.buffer_info()[0])


class CExecutable(Executable):
    """Runs a graph's tables in C, and between them, the operators that only torch has."""

    def __init__(self, graph: Graph, program: CProgram, library: ctypes.CDLL) -> None:
        self._program, self._library = program, library
        library.repeat.restype = ctypes.c_int64
        library.use_team(getattr(ctypes.CDLL(None), "GOMP_parallel", None))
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
        self.release_memory()

    def release_memory(self) -> None:
        self._noise: Noise | None = None  # It stands for all that `_allocate` makes.
        self._buffers: dict[int, Tensor] = {}
        self._operations: list[Callable] = []
        self._effects: list[Callable] = []
        self._kept_outputs: list[Tensor] = []  # For `repeat`, which gives none of them away.

    def _allocate(self) -> Noise:
        program, noise = self._program, Noise(self._program)
        arena, pool = calls.new_bytes(program.arena_bytes), calls.new_bytes(len(program.constants))
        ctypes.memmove(_address(pool), bytes(program.constants), len(pool))
        self._buffers = {ARENA: arena, POOL: pool, NOISE: noise.buffer}
        for base, buffer in self._buffers.items():
            self._bases[base] = _address(buffer)
        self._operations = list(map(self._bind, program.operations))
        self._effects = list(map(self._bind, program.effects))
        if self._stays_in_c and self._program.effects:
            self._kept_outputs = [make() for make in self._makers]
            self._first_output = calls.view_of(self._kept_outputs[0], self._outputs[0]).detach()
            self._run_once = partial(self._loop(_NO_MOVES), _ONE)
        self._noise = noise
        return noise

    def _bind(self, stage: Stage) -> Callable[[list[Tensor]], int]:
        if isinstance(stage, Call):
            return calls.bind(stage, self._tensor)
        run = partial(self._library.run, _pointer(stage), self._bases)
        return lambda _: run()

    def _tensor(self, view: View) -> Tensor | calls.Outside:
        base, start = self._program.places[view.memory]
        if base >= FIRST_INPUT:
            is_whole = view == self._program.outside[base - FIRST_INPUT]
            return calls.Outside(base - FIRST_INPUT, None if is_whole else view)
        return calls.tensor_in(self._buffers[base], start, self._program.sizes[view.memory], view)

    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        noise = self._noise or self._allocate()
        outputs = [make() for make in self._makers]
        tensors = inputs + outputs
        self._point_at(*map(_address, tensors))
        flags = 0
        try:
            noise.draw(1)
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

    def _loop(self, moves: array) -> Callable[[ctypes.c_int64], int]:
        both = self._program.operations, self._program.effects
        tables: list = [(stages or [_NO_ROWS])[0] for stages in both]
        return partial(self._library.repeat, *map(_pointer, tables), self._bases, _pointer(moves))

    def repeat(self, inputs: list[Tensor], count: int, feeds: Mapping[int, Tensor]) -> list[float]:
        if not (self._stays_in_c and self._program.effects):
            return super().repeat(inputs, count, feeds)
        noise = self._noise or self._allocate()
        tensors = inputs + self._kept_outputs
        for position, feed in feeds.items():
            tensors[position] = feed
        if count > 1:
            return self._run_many(tensors, len(inputs), count, feeds, noise)
        self._point_at(*map(_address, tensors))
        start = _generator.get_state()
        noise.draw(1)
        if self._run_once():
            return [self._first_output.item()]
        _generator.set_state(start)
        return []

    def _run_many(
        self,
        tensors: list[Tensor],
        first_output: int,
        count: int,
        feeds: Mapping[int, Tensor],
        noise: Noise,
    ) -> list[float]:
        program, bases, number, root = self._program, self._bases, self._outputs[0], self._roots[0]
        if any(len(feed) < count for feed in feeds.values()):
            raise IndexError(f"Every feed needs a row for each of the {count} runs.")
        width = root.end // root.dtype.itemsize
        numbers = torch.empty(count, width, dtype=root.dtype, device=_CPU)
        moving, tensors[first_output] = {**feeds, first_output: numbers}, numbers
        self._point_at(*map(_address, tensors))
        moves = array("q", [NOISE, program.noise_bytes])
        for position, rows in moving.items():
            moves.extend([FIRST_INPUT + position, rows.stride(0) * rows.element_size()])
        moves.append(-1)
        run, done = self._loop(moves), 0
        while done < count:
            size = min(count - done, noise.most_runs)
            start = _generator.get_state()
            noise.draw(size)
            try:
                passed = run(ctypes.c_int64(size))
            finally:
                bases[NOISE] = _address(noise.buffer)
            done += passed
            if passed < size:
                _generator.set_state(start)
                noise.draw(passed)
                break
        return numbers[:done, number.offset].tolist()
