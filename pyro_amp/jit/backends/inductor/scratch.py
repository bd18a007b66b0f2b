"""Keeping a compiled step's large CPU buffers for the next step.

The C allocator hands large blocks back to the system, and faulting their pages in again can take
half of a step. GPU allocators keep their blocks already.
"""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SMALLEST_BYTES = 2**20


class _Active(threading.local):
    scratch: "Scratch | None" = None


_active = _Active()


class Scratch:
    """Never holds more than the step had in use at its peak."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def release(self) -> None:
        self._free.clear()

    def serve(self, function: Callable, args: list) -> Any:
        _active.scratch = self
        try:
            return function(*args)
        finally:
            _active.scratch = None

    def lend(self, size: int, dtype: torch.dtype) -> Tensor:
        block = self._take(size)
        # The array lives exactly as long as any tensor on its memory, such as a gradient.
        loan = block.numpy()
        weakref.finalize(loan, self._free.append, block).atexit = False
        return torch.frombuffer(loan, dtype=dtype)

    def _take(self, size: int) -> Tensor:
        for index, block in enumerate(self._free):
            if block.nbytes == size:
                return self._free.pop(index)
        given_up = 0
        while self._free and given_up < size:
            given_up += self._free.pop(0).nbytes
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def allocator(original: Callable) -> Callable:
    """Stands in for the function with which generated code gets a buffer."""

    def allocate(shape: tuple, stride: tuple, dtype: torch.dtype) -> Tensor:
        if math.prod(shape) * dtype.itemsize < SMALLEST_BYTES or _active.scratch is None:
            return original(shape, stride, dtype)
        span = 1 + sum((length - 1) * step for length, step in zip(shape, stride))
        return _active.scratch.lend(span * dtype.itemsize, dtype).as_strided(shape, stride)

    return allocate
