"""The vectorised lgamma and digamma against float64, as arithmetic and as compiled."""

import math
import warnings

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from pyro_amp._internal._upstream import compile_graph
from pyro_amp.jit.backends.inductor import compiler as backend
from pyro_amp.jit.backends.inductor import special

EPS, SIZE = torch.finfo(torch.float32).eps, 4096
FUNCTIONS = special.lgamma, special.digamma, special.lgamma_positive, special.digamma_positive


def _all(x):
    return [function(x) for function in FUNCTIONS]


@pytest.fixture(
    scope="module", params=["eager", pytest.param("compiled", marks=pytest.mark.inductor)]
)
def evaluate(request):
    function = _all
    if request.param == "compiled":
        graph, inputs = torch.fx.symbolic_trace(_all), [torch.ones(SIZE)]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            function = compile_graph(graph, inputs, backend.options(inputs))
    return lambda x: [y[: len(x)] for y in function(x.repeat(SIZE // len(x) + 1)[:SIZE])]


def assert_accurate(evaluate, x):
    wide = x.double()
    # Where the function crosses zero, what can be asked is the rounding of its terms.
    size = wide.abs().clamp(min=1e-45)
    terms = (
        torch.where(wide < 0, size.lgamma().abs() + size.log().abs(), 0),
        size.log().abs() * (wide < 0),
    )
    results = evaluate(x)
    for actual, fast, exact, extra in zip(
        results, results[2:], (wide.lgamma(), wide.digamma()), terms
    ):
        rounded = exact.float()
        close = (actual - exact).abs() <= 5 * EPS * (exact.abs() + extra + 0.5)
        overflows = exact.abs() > 3e38
        assert (close | overflows | (actual == rounded) | (actual.isnan() & rounded.isnan())).all()
        assert (actual[overflows].abs() > 2.9e38).all()
        torch.testing.assert_close(fast[x >= 0], actual[x >= 0])
        assert fast[x < 0].isnan().all()


@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=1, max_size=200))
@example(
    [0.0, -0.0, 1.0, 2.0, 4.0, -1.0, -2.0, -1e10, math.inf, -math.inf, math.nan, 1e-37, -1e-37]
)
def test_whole_domain(evaluate, numbers):
    assert_accurate(evaluate, torch.tensor(numbers))


@pytest.mark.parametrize("grid", ["near", "far", "poles"])
def test_dense_grids(evaluate, grid):
    offsets = torch.logspace(-6, -0.3, 50)
    x = {
        "near": torch.linspace(-12, 12, SIZE),
        "far": torch.logspace(-37, 36, SIZE),
        "poles": (-torch.arange(40.0)[:, None] + torch.cat([offsets, -offsets])).flatten(),
    }[grid]
    assert_accurate(evaluate, x)


@given(st.floats(-2, 5), st.floats(1, 7))
def test_negative_binomial_cancellation_is_about_as_in_torch(evaluate, log_shape, log_count):
    counts = (10**log_count * torch.linspace(1, 2, 1000)).round()
    first, second = counts + 10**log_shape, counts + 1
    for index, reference in enumerate((torch.lgamma, torch.digamma)):
        exact = reference(first.double()) - reference(second.double())
        ours = evaluate(first)[index + 2] - evaluate(second)[index + 2]
        rounding = EPS * reference(first).abs().mean()
        stock_error = (reference(first) - reference(second) - exact).abs().mean()
        assert (ours - exact).abs().mean() <= max(3 * stock_error, rounding / 2)


@pytest.mark.inductor
def test_inductor_rounds_each_product(device):
    graph = torch.fx.symbolic_trace(lambda a, b: [a * a - b * b])
    a = torch.rand(64)
    (difference,) = backend._compile(graph, inputs := [a, a.clone()])(*inputs)
    assert not difference.any()
