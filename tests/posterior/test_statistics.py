"""Running statistics against torch's on the kept draws."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_amp.posterior.statistics import RunningStatistics

KINDS = {
    "normal": lambda *shape: torch.randn(shape),
    "far from zero": lambda *shape: 1e4 + torch.randn(shape),
    "heavy tails": lambda *shape: torch.empty(shape, dtype=torch.float64).cauchy_(),
    "ties": lambda *shape: torch.poisson(torch.full(shape, 2.0)).long(),
    "rare": lambda *shape: torch.rand(shape) < 0.05,
    "constant": lambda *shape: torch.full(shape, 0.1),
}


def streamed(draws, levels, block):
    running = RunningStatistics(draws[0], len(draws), levels)
    for part in draws.split(block):
        running.add(part)
    return running.result()


def assert_exact(draws, levels, block):
    mean, sd, quantiles = (t.double() for t in streamed(draws, levels, block))
    draws = draws.double()
    torch.testing.assert_close(mean, draws.mean(0), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(sd, draws.std(0), rtol=1e-3, atol=1e-9)
    expected = draws.quantile(torch.tensor(levels, dtype=torch.float64), 0)
    torch.testing.assert_close(quantiles, expected, rtol=1e-6, atol=1e-6)


@given(
    kind=st.sampled_from(list(KINDS)),
    count=st.sampled_from([2, 17, 125, 126, 127, 256, 257, 1000, 3001]),
    levels=st.lists(
        st.sampled_from([0.0, 0.001, 0.05, 0.3, 0.5, 0.95, 1.0]), min_size=1, max_size=3
    ),
    block=st.sampled_from([7, 100, 256, 999]),
)
def test_equals_the_statistics_of_the_kept_draws(kind, count, levels, block):
    torch.manual_seed(0)
    assert_exact(KINDS[kind](count, 20), levels, block)


@pytest.mark.parametrize("shape", [(30_000, 40), (600, 2500)])
def test_many_draws_and_many_elements(shape):
    assert_exact(torch.randn(shape), [0.05, 0.5], 256)


def test_a_nan_spoils_only_its_own_element():
    draws = torch.randn(1000, 2)
    draws[700, 0] = math.nan
    mean, sd, quantiles = streamed(draws, [0.05], 100)
    assert torch.stack([mean, sd, *quantiles]).isnan().tolist() == [[True, False]] * 3


def test_infinite_and_huge_draws():
    draws = torch.randn(600, 4)
    draws[0, 0], draws[300, 1], draws[5, 2], draws[400, 2] = (
        math.inf,
        -math.inf,
        math.inf,
        -math.inf,
    )
    draws[:, 3] *= 1e25
    mean, sd, quantiles = streamed(draws, [0.05, 0.95], 100)
    exact = draws.double()
    expected = exact.mean(0), exact.std(0), exact.quantile(exact.new_tensor([0.05, 0.95]), 0)
    for ours, theirs in zip((mean, sd, quantiles), expected):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.parametrize("origin", [0, 1_700_000_000, 1_700_000_000 * 10**9])
def test_large_integers(origin):
    small = torch.randint(10, (300, 2))
    mean, sd, quantiles = streamed(origin + small, [1.0], 100)
    assert sd.tolist() == pytest.approx(small.double().std(0).tolist())
    assert mean.tolist() == pytest.approx((origin + small.double().mean(0)).tolist(), 1e-15, 1e-5)
    assert quantiles.tolist() == [[float(origin + 9)] * 2]
    assert mean.dtype is (torch.float64 if origin else torch.float32)
