"""Running a program: its memory, its tables through ctypes, and its calls of torch."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.backends.c import calls, linker
from pyro_amp.jit.backends.c.noise import Noise
from pyro_amp.jit.backends.c.program import ARENA, FIRST_INPUT, NOISE, POOL, Stage
from pyro_amp.jit.backends.c.statements import Call
from pyro_amp.jit.backends.c.views import View
from pyro_amp.jit.graph import Flags, Graph

_NO_ROWS = array("q", [0])
_address = Tensor.data_ptr
_CPU = torch.device("cpu")
_generator = torch.default_generator


def _pointer(table: array) -> ctypes.c_void_p:
    return ctypes.c_void_p(table.buffer_info()[0])


class CExecutable(Executable):
    """Runs a graph's tables in C, and between them, the operators that only torch has."""

    def __init__(self, graph: Graph, linked: linker.LinkedProgram) -> None:
        program, library = linked.program, linked.driver
        self._linked, self._program, self._library = linked, program, library
        library.repeat.restype = ctypes.c_int64
        library.use_team(getattr(ctypes.CDLL(None), "GOMP_parallel", None))
        self._bases = (ctypes.c_int64 * (FIRST_INPUT + len(program.outside)))()
        self._point_at = partial(
            struct.Struct(f"{len(program.outside)}q").pack_into, self._bases, 8 * FIRST_INPUT
        )
        self._outputs = [View.of(value) for value in graph.outputs]
        self._roots = program.outside[len(graph.inputs) :]
        self._makers = [
            partial(calls.new_bytes(0).view(root.dtype).new_empty_strided, root.shape, root.stride)
            for root in self._roots
        ]
        self._gives_roots = self._outputs == self._roots
        stages = *program.operations, *program.effects
        self._stays_in_c = not any(isinstance(stage, Call) for stage in stages)
        self.release_memory()

    def optimize(self, runs: int) -> None:
        if runs >= linker.MANY_RUNS:
            self._linked.replace_stand_ins()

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
            first = calls.view_of(self._kept_outputs[0], self._outputs[0])
            self._first_output = first.numpy().reshape(1).data  # Quicker to read than a tensor.
            self._run_once = partial(self._library.repeat, self._loop(1, []))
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

    def _loop(self, count: int, moves: list[int]) -> bytes:
        """The driver's `struct loop`. One argument is quicker to pass than five."""
        both = self._program.operations, self._program.effects
        tables: list = [(stages or [_NO_ROWS])[0] for stages in both]
        addresses = *(table.buffer_info()[0] for table in tables), ctypes.addressof(self._bases)
        return array("q", [count, *addresses, *moves, -1]).tobytes()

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
        start = _generator.clone_state()  # Quicker than `get_state`, which makes a tensor.
        noise.draw(1)
        if self._run_once():
            return [self._first_output[0]]
        _generator.set_state(start.get_state())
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
        moves = [NOISE, program.noise_bytes]
        for position, rows in moving.items():
            moves.extend([FIRST_INPUT + position, rows.stride(0) * rows.element_size()])
        done = 0
        while done < count:
            size = min(count - done, noise.most_runs)
            start = _generator.get_state()
            noise.draw(size)
            try:
                passed = self._library.repeat(self._loop(size, moves))
            finally:
                bases[NOISE] = _address(noise.buffer)
            done += passed
            if passed < size:
                _generator.set_state(start)
                noise.draw(passed)
                break
        return numbers[:done, number.offset].tolist()
