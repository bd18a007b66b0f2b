"""Finding the machine code of kernels, and building only those that this machine has never built.

A kernel is named by the digest of its source, so any later graph finds it, whatever else the
library that holds it was built for.

Many vector kernels take milliseconds to build and save a fraction of a microsecond in a run. Until
a graph has run for long, a scalar twin stands in for each of those that is not built yet.
"""

import ctypes
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import torch

from pyro_amp.jit.backends.c import library, printer
from pyro_amp.jit.backends.c.cache import digest
from pyro_amp.jit.backends.c.expressions import lanes_of
from pyro_amp.jit.backends.c.kernels import Kernel
from pyro_amp.jit.backends.c.program import CProgram

_HEADERS = ("scalar.h", "vector.h", "special.h", "matrices.h")
# A vector kernel for so few elements in a run saves what building it costs only in so many runs.
_FEW_ELEMENTS, MANY_RUNS = 512, 16_384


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


def link(program: CProgram, is_final: bool = False) -> ctypes.CDLL:
    """Link its tables, with no stand-ins if `is_final`, and give the library of the driver."""
    kernels = list(program.kernels)
    stand_ins = {
        kernel: twin
        for kernel, elements in program.kernels.items()
        if elements <= _FEW_ELEMENTS and not is_final
        if (twin := kernel.scalar_twin()) and twin in program.kernels
    }
    *wanted, driver = parts(kernels, program.lanes)
    part_of = dict(zip(kernels, wanted))
    libraries = library.load([*wanted, driver], optional={part_of[k].name for k in stand_ins})

    def address(kernel: Kernel) -> int:
        if (name := part_of[kernel].name) not in libraries:
            return address(stand_ins[kernel])
        return ctypes.addressof(ctypes.c_char.in_dll(libraries[name], name))

    program.link({kernel: address(kernel) for kernel in kernels})
    return libraries[driver.name]
