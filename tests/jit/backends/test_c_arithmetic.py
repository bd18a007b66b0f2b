"""The C back end rounds as torch does, whatever CC holds, and its own functions are accurate."""

import math
import os

import mpmath
import pytest
import torch

from pyro_amp.jit.backends.c import C, library
from pyro_amp.jit.graph import Flags
from tests.jit.backends.graphs import record

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
EDGES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 5e-324, 1e308, -1e308]
# For each function: the exact one, and the most units in the last place that we promise.
EXACT = {
    "exp": (mpmath.exp, 2),
    "expm1": (mpmath.expm1, 2),
    "log": (mpmath.log, 2),
    "log1p": (mpmath.log1p, 2),
    "tanh": (mpmath.tanh, 3),
    "lgamma": (mpmath.loggamma, 8),
    "digamma": (mpmath.digamma, 8),
}


def compiled(function):
    graph, inputs = record(function)
    flags, outputs = C.compile(graph).run(inputs)
    assert flags == 0
    return outputs


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_rounds_as_torch(dtype, size):
    a, c = torch.rand(2, size, dtype=dtype)
    b, tiny = a.clone(), c * torch.finfo(dtype).tiny

    def function():
        cancelled = [a * a - b * b, (a * a - b * b).sqrt(), a * c + (-b) * c, (a + c) - c]
        return [*cancelled, a / c, a / 3, (a * c).floor(), tiny * a, (a - b) / (a - b) == 1]

    expected = function()  # First, since a library can switch denormals off as it loads.
    assert_same_bits(compiled(function), expected)


@FLOATS
@pytest.mark.parametrize("size", [20, 1000, 5000], ids=["scalar", "vector", "fused"])
def test_a_product_is_rounded_before_it_is_added(dtype, size):
    assert_rounds_as_torch(dtype, size)


@FLOATS
@pytest.mark.skipif(not library.instructions()[1], reason="torch may not fuse on this CPU")
def test_operators_that_torch_fuses_are_fused(dtype):
    a, b, c = torch.rand(3, 1024, dtype=dtype)

    def function():
        scaled = [a.add(b, alpha=0.3), a.sub(b, alpha=0.3), torch.rsub(a, b, alpha=0.3)]
        return [*scaled, a.lerp(b, c), a.addcmul(b, c), torch.ops.aten.tanh_backward(a, b)]

    assert_same_bits(compiled(function), function())


@pytest.mark.parametrize(
    "flags",
    [
        "-ffast-math",
        "-Ofast -ffp-contract=fast",
        "-ffinite-math-only -funsafe-math-optimizations -fsingle-precision-constant",
    ],
)
def test_flags_in_cc_change_no_result_and_remove_no_check(flags, monkeypatch):
    x = torch.rand(5000, dtype=torch.float64)
    expected = compiled(lambda: [x.exp().log1p()])
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} {flags}")
    assert_rounds_as_torch(torch.float32, 5000)
    graph, inputs = record(lambda: [x.exp().log1p()], finite=True)
    executable = C.compile(graph)
    assert_same_bits(executable.run(inputs)[1], expected)
    x[77] = math.nan
    assert executable.run(inputs)[0] == Flags.NOT_FINITE


def arguments(name, count):
    """From all of the function's finite range, and densely near its zeros and its seams."""
    uniform = torch.rand(5, count, dtype=torch.float64)
    tiny = (-40 * uniform[0]).exp() * (uniform[1] - 0.5).sign()
    if name in ("exp", "expm1", "tanh"):
        return torch.cat([tiny, 6 * uniform[2] - 3, 80 * uniform[3] - 40, 1454 * uniform[4] - 745])
    near = [centre + tiny for centre in (1, 2, 1.4616321449683622, 6)]
    x = torch.cat([*near, 3 * uniform[2], 12 * uniform[3], (1400 * uniform[4] - 700).exp()])
    return torch.cat([x - 1, tiny]).clamp(min=-1 + 1e-16) if name == "log1p" else x


def ulps(name, x, found):
    """The greatest error, in units in the last place."""
    with mpmath.workprec(130):
        exact = [EXACT[name][0](mpmath.mpf(item)) for item in x.tolist()]
        return max(float(abs(e - y) / math.ulp(e)) for e, y in zip(exact, found.tolist()))


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", EXACT)
def test_float64_functions_are_within_a_few_units_in_the_last_place(name, count):
    x, function = arguments(name, count), getattr(torch, name)
    found, *singly = compiled(lambda: [function(x), *map(function, x[:: count // 30].split(20))])
    assert ulps(name, x, found) <= EXACT[name][1]
    assert ulps(name, x[:: count // 30], torch.cat(singly)) <= EXACT[name][1]


@pytest.mark.parametrize("name", EXACT)
def test_float64_functions_agree_with_torch_on_any_bits(name):
    patterns = torch.randint(-(2**63), 2**63 - 1, (5000,)).view(torch.float64)
    steps = torch.linspace(-750, 750, 4001, dtype=torch.float64)
    x = torch.cat([patterns, steps, steps.new_tensor(EDGES), (steps - 750).exp()])
    function = getattr(torch, name)
    (found,) = compiled(lambda: [function(x)])
    atol = 1e-13 if "gamma" in name else 1e-323
    torch.testing.assert_close(found, function(x), rtol=1e-14, atol=atol, equal_nan=True)


@FLOATS
@pytest.mark.parametrize("name", EXACT)
def test_a_result_does_not_depend_on_its_neighbours(name, dtype):
    """Strips of easy arguments take a shorter way, and equal arguments must stay equal."""
    x, function = torch.linspace(6, 80, 2000, dtype=dtype), getattr(torch, name)
    mixed = x.clone()
    mixed[::50] = torch.tensor([0.5, math.nan, -2.5, 1000], dtype=dtype).repeat(10)
    easy, hard = compiled(lambda: [function(x), function(mixed)])
    assert_same_bits(easy[x == mixed], hard[x == mixed])


@FLOATS
def test_lgamma_is_zero_at_one_and_two(dtype):
    x = torch.tensor([1, 2], dtype=dtype).repeat(50)
    assert not compiled(lambda: [x.lgamma()])[0].any()
