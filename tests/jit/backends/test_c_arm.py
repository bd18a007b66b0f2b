"""The generated C, built for Arm by `pyro_amp[compiler]`, and run under qemu if that is there."""

import shutil
import subprocess

import pytest
import torch

from pyro_amp.jit.backends.c import library, linker
from pyro_amp.jit.backends.c.program import CProgram
from tests.jit.backends import test_c_arithmetic as arithmetic
from tests.jit.backends import test_c_operators as operators
from tests.jit.backends.graphs import record

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not library.zig(), reason="needs pyro_amp[compiler]"),
]
NEON_LANES = 4
# Reads a strip at a time, and writes each function of it: for the strip, then vector by vector.
MAIN = """
long read(int, void *, unsigned long), write(int, const void *, unsigned long);
#define WRITE(name)                                                    \\
  name##_strip(y, x, logs, STRIP), write(1, y, sizeof y);              \\
  for (int k = 0; k < STRIP; k++) y[k] = name##_v(x[k], logs[k]);      \\
  write(1, y, sizeof y);
int main(void) {
  vec x[STRIP], logs[STRIP], y[STRIP];
  while (read(0, x, sizeof x) == sizeof x) {
    log_strip(logs, x, x, STRIP);
    FUNCTIONS
  }
}
""".replace("FUNCTIONS", " ".join(f"WRITE({name})" for name in arithmetic.EXACT))


@pytest.mark.parametrize(
    "target, start",
    [("aarch64-linux-gnu", b"\x7fELF"), ("aarch64-macos", b"\xcf\xfa\xed\xfe")],
    ids=["Linux", "macOS"],
)
def test_the_kernels_of_every_operator_build(target, start):
    cases = operators.ELEMENTWISE | operators.REDUCING | operators.MOVING
    layouts = [
        (shape, t, 0) for shape in [(2, 3), (17, 300)] for t in (torch.float32, torch.float64)
    ]
    chosen = list(operators.accepted(cases, dict.fromkeys(cases, layouts)))
    graph, _ = record(lambda: [t for _, f, args, _ in chosen for t in operators.flat(f(*args))])
    parts = linker.parts(list(CProgram(graph, NEON_LANES, 1).elements_by_kernel), NEON_LANES)
    built = library.build([*library.zig(), "-target", target], parts)
    assert built.startswith(start)
    assert all(part.name.encode() in built for part in parts[:-1])


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
@arithmetic.FLOATS
def test_special_functions_are_accurate_under_emulation(dtype, tmp_path):
    (source := tmp_path / "main.c").write_text(linker.prelude(dtype, NEON_LANES) + MAIN)
    flags = ["-target", "aarch64-linux-musl", "-O1", "-w", "-ffp-contract=off"]
    subprocess.run([*library.zig(), *flags, source, "-o", tmp_path / "main"], check=True)
    strip = 32 * 16 // dtype.itemsize
    for position, name in enumerate(arithmetic.EXACT):
        edges = torch.tensor(arithmetic.EDGES * strip, dtype=torch.float64)[:strip]
        x = torch.cat([edges, arithmetic.arguments(name, 2 * strip)]).to(dtype)
        (tmp_path / "x").write_bytes(x.numpy().tobytes())
        with (tmp_path / "x").open() as given:
            written = subprocess.check_output(["qemu-aarch64", tmp_path / "main"], stdin=given)
        results = torch.frombuffer(bytearray(written), dtype=dtype)
        both = results.view(-1, len(arithmetic.EXACT), 2, strip)[:, position]
        found = both[:, 0].flatten()
        arithmetic.assert_same_bits(both[:, 1].flatten(), found)
        expected = getattr(torch, name)(x.double()).to(dtype)
        atol = 3e-7 if "gamma" in name else 3e-45
        torch.testing.assert_close(found, expected, rtol=6e-7, atol=atol, equal_nan=True)
        if dtype is torch.float64:
            error = arithmetic.ulps(name, x[strip:], found[strip:])
            assert error <= arithmetic.EXACT[name][1]
