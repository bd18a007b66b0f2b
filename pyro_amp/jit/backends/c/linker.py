"""Finding the machine code of kernels, and building only those that this machine has never built.

A kernel is named by the digest of its source, so any later graph finds it, whatever else the
library that holds it was built for.

Many vector kernels take milliseconds to build and save a fraction of a microsecond in a run. Where
a program needs their scalar twins anyway, those stand in until it has made many runs.
"""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import torch

from pyro_amp.jit.backends.c import library, printer
from pyro_amp.jit.backends.c.cache import digest
from pyro_amp.jit.backends.c.expressions import lanes_of
from pyro_amp.jit.backends.c.kernels import Kernel
from pyro_amp.jit.backends.c.program import CProgram
from pyro_amp.jit.refusal import Refusal

_HEADERS = ("scalar.h", "vector.h", "special.h", "matrices.h")
_FEW_ELEMENTS = 512  # In a run. A vector kernel for no more than these may be put off,
MANY_RUNS = 16_384  # until it would have saved about what it costs to build.


@cache
def _text(*files: str) -> str:
    return "\n".join((Path(__file__).parent / name).read_text() for name in files)


@cache
def _version() -> bytes:
    return digest(_text(*_HEADERS, "driver.h").encode()).encode()


def prelude(real: torch.dtype, float32_lanes: int) -> str:
    """The headers, for vectors of this dtype."""
    lanes = lanes_of(real, float32_lanes)
    each_lane = ", ".join(f"f({lane})" for lane in range(lanes))
    return (
        f"#define IS_DOUBLE {real is torch.float64:d}\n#define LANES {lanes}\n"
        f"#define EACH_LANE(f) {each_lane}\n{_text(*_HEADERS)}"
    )


@lru_cache(4096)
def _named(kernel: Kernel, lanes: int) -> tuple[str, str]:
    """A kernel's name and its source."""
    code = printer.function(kernel)
    name = "kernel_" + digest(_version() + f"{kernel.real} {lanes} {code}".encode())
    return name, code.replace("NAME", name, 1)


def parts(kernels: Sequence[Kernel], lanes: int) -> list[library.Part]:
    """The source of each kernel, and last, of the driver that runs tables of them."""
    # Those with no vectors of floats can follow either prelude, and should not need a second.
    usual = next((kernel.real for kernel in kernels if kernel.real), torch.float32)
    preludes = {real: prelude(real, lanes) for real in {usual, *(k.real or usual for k in kernels)}}
    found = [library.Part(*_named(k, lanes), preludes[k.real or usual]) for k in kernels]
    driver = library.Part(f"driver_{_version().decode()}", _text("driver.h"), preludes[usual])
    return [*found, driver]


def _address(loaded: ctypes.CDLL, name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(loaded, name))


class LinkedProgram:
    """A program whose tables have the addresses of their kernels. `driver` runs them."""

    def __init__(self, program: CProgram, lanes: int) -> None:
        self.program, self._lanes = program, lanes
        kernels = program.elements_by_kernel
        stand_ins = {
            kernel: twin
            for kernel, elements in kernels.items()
            if elements <= _FEW_ELEMENTS and (twin := kernel.scalar_twin()) and twin in kernels
        }
        wanted = parts(list(kernels), lanes)
        names = {kernel: part.name for kernel, part in zip(kernels, wanted)}
        # Two kernels can have one source, and so one name.
        needed = {name for kernel, name in names.items() if kernel not in stand_ins}
        libraries = library.load(wanted, optional=set(names.values()) - needed)
        self.driver = libraries[wanted[-1].name]
        self._put_off = [kernel for kernel, name in names.items() if name not in libraries]
        names |= {kernel: names[stand_ins[kernel]] for kernel in self._put_off}
        program.link({kernel: _address(libraries[name], name) for kernel, name in names.items()})

    def replace_stand_ins(self) -> None:
        """Build the kernels that were put off. If the compiler fails, the stand-ins stay."""
        kernels, self._put_off = self._put_off, []
        if kernels:
            wanted = parts(kernels, self._lanes)[:-1]
            with suppress(Refusal):
                libraries = library.load(wanted)
                addresses = (_address(libraries[part.name], part.name) for part in wanted)
                self.program.link(dict(zip(kernels, addresses)))
