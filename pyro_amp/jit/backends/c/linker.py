"""Finding the machine code of kernels, and building only those that this machine has never built.

A kernel is named by the digest of its source, so any later graph finds it, whatever else the
library that holds it was built for.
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

_HEADERS = ("scalar.h", "vector.h", "special.h", "matrices.h")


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


def link(kernels: Sequence[Kernel], lanes: int) -> tuple[list[int], ctypes.CDLL]:
    """The address of each kernel, and the library that has the driver."""
    wanted = parts(kernels, lanes)
    *libraries, driver = library.load(wanted)
    symbols = (ctypes.c_char.in_dll(found, part.name) for part, found in zip(wanted, libraries))
    return list(map(ctypes.addressof, symbols)), driver
