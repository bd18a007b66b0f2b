"""Models that plain `torch.autocast` gets wrong. Each must give float32's answer here."""

import contextlib

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal, init_to_value
from torch import nn

from pyro_amp import AmpTraceELBO, PyroAmpWarning, keep_float32, materialize
from pyro_amp.optim import Adam, ClippedAdam
from tests.helpers import LOW, assert_matches_stock, loss_and_grads, no_guide, relative_error

BF16 = torch.bfloat16


def observing(family, net, x, y):
    def model():
        pyro.module("net", net)
        pyro.sample("y", family(net(x)).to_event(), obs=y)

    return model, no_guide


def many_classes():
    net, x, y = nn.Linear(64, 1000), torch.randn(256, 64), torch.randint(1000, (256,))
    return observing(lambda h: dist.Categorical(probs=h.softmax(-1)), net, x, y)


def saturated_sigmoid():
    net = nn.Sequential(nn.Linear(64, 64), nn.Sigmoid())
    nn.init.constant_(net[0].bias, 7.0)
    y = (torch.rand(128, 64) < 0.5).float()
    return observing(lambda p: dist.Bernoulli(probs=p), net, torch.randn(128, 64), y)


def softmax_into_a_simplex():
    net, x = nn.Sequential(nn.Linear(64, 64), nn.Softmax(-1)), torch.randn(128, 64)

    def model():
        pyro.module("net", net)
        pyro.sample("y", dist.Dirichlet(torch.full((128, 64), 2.0)).to_event(), obs=net(x))

    return model, no_guide


def without_half_kernels():
    net, x = nn.Linear(64, 64), torch.randn(128, 64)

    def sites(h):
        pyro.sample("gamma", dist.Gamma(h, 1.0).to_event())
        pyro.sample("beta", dist.Beta(h, 2.0).to_event())
        pyro.sample("dirichlet", dist.Dirichlet(h).to_event())
        covariance = h.T @ h / 1e4 + torch.eye(64)
        pyro.sample("normal", dist.MultivariateNormal(h[0], covariance))

    def guide():
        pyro.module("net", net)
        sites(F.softplus(net(x)) + 20)

    return lambda: sites(torch.full((128, 64), 10.0)), guide


def gaussian_process():
    x = torch.linspace(0, 5, 60)
    process = gp.models.GPRegression(x, x.sin(), gp.kernels.RBF(1), noise=torch.tensor(0.01))
    return process.model, process.guide


def sparse_gaussian_process():
    x = torch.linspace(0, 5, 100)
    process = gp.models.SparseGPRegression(
        x, x.sin(), gp.kernels.RBF(1), x[::20].clone(), noise=torch.tensor(0.01)
    )
    return process.model, process.guide


def gaussian_hmm():
    y = torch.randn(100, 2).cumsum(0)

    def model():
        noise = dist.MultivariateNormal(torch.zeros(2), torch.eye(2))
        matrix = pyro.param("matrix", torch.eye(2))
        pyro.sample("y", dist.GaussianHMM(noise, matrix, noise, torch.eye(2), noise), obs=y)

    return model, no_guide


def large_poisson_rate():
    x = torch.rand(500, 8)
    y = torch.poisson(x.sum(-1) * 15000)

    def model():
        rate = x @ pyro.param("weight", torch.full((8,), 15010.0))
        pyro.sample("y", dist.Poisson(rate).to_event(), obs=y)

    return model, no_guide


def one_hot_dispersion():
    batch, counts = torch.randint(2, (100,)), torch.poisson(torch.full((100, 80), 30.0))

    def model():
        alpha = pyro.sample("alpha", dist.Gamma(100.0, 1.0).expand([2, 80]).to_event(2))
        dispersion = F.one_hot(batch, 2).float() @ alpha
        pyro.sample("y", dist.GammaPoisson(dispersion, dispersion / 30).to_event(), obs=counts)

    return model, AutoNormal(model, init_loc_fn=pyro.infer.autoguide.init_to_mean)


def large_sum():
    x, y = torch.randn(2000, 32), torch.randn(2000, 50)
    return observing(lambda h: dist.Normal(h, 1.0), nn.Linear(32, 50), x, y)


WITH_LAYERS = [
    many_classes,
    saturated_sigmoid,
    softmax_into_a_simplex,
    without_half_kernels,
    large_sum,
]
WITHOUT = [
    gaussian_process,
    sparse_gaussian_process,
    gaussian_hmm,
    large_poisson_rate,
    one_hot_dispersion,
]


@pytest.mark.parametrize("dtype", LOW)
@pytest.mark.parametrize("build", WITH_LAYERS + WITHOUT)
def test_float32s_answer(build, dtype, device):
    tolerance = 1e-5 if build in WITHOUT else 0.02
    if build is without_half_kernels:  # Rounding can flip a rejection, and so all later draws.
        loss, grads = loss_and_grads(AmpTraceELBO(dtype=dtype), *(pair := build()))
        assert loss == pytest.approx(loss_and_grads(Trace_ELBO(), *pair)[0], rel=0.05)
        assert all(grad.isfinite().all() and grad.any() for grad in grads.values())
    else:
        assert_matches_stock(AmpTraceELBO(dtype=dtype), *build(), tolerance=tolerance)


@pytest.mark.parametrize(
    "build", [many_classes, saturated_sigmoid, large_poisson_rate, one_hot_dispersion]
)
def test_plain_autocast_does_get_them_wrong(build):
    pair = build()
    materialize(*pair)
    _, expected = loss_and_grads(Trace_ELBO(), *pair)
    with torch.autocast("cpu", BF16):
        _, grads = loss_and_grads(Trace_ELBO(), *pair)
    assert relative_error(grads, expected) > 0.1


@pytest.mark.parametrize("as_layer", [False, True])
@pytest.mark.parametrize("offset, intercept", [(0.0, 0.0), (0.0, 1000.0), (2012.0, 0.0)])
def test_precise_regressions_find_the_least_squares_answer(offset, intercept, as_layer):
    x = torch.stack([torch.randint(-12, 13, (400,)) + offset, torch.ones(400)], -1)
    y = x @ torch.tensor([0.5, intercept]) + 0.01 * torch.randn(400)
    best = torch.linalg.lstsq(x.double(), y.double()[:, None]).solution[:, 0]
    slope_sd = 0.01 * torch.linalg.inv(x.double().T @ x.double())[0, 0].sqrt()
    layer = nn.Linear(2, 1, bias=False)

    def model():
        weight = pyro.sample("weight", dist.Normal(0.0, 1e4).expand([2]).to_event(1))
        mean = (
            torch.func.functional_call(layer, {"weight": weight[None]}, x)[:, 0]
            if as_layer
            else x @ weight
        )
        pyro.sample("y", dist.Normal(mean, 0.01).to_event(), obs=y)

    start = best.float() + torch.tensor([3, -3 * offset]) * slope_sd.float() * (offset == 0)
    guide = AutoDelta(model, init_to_value(values={"weight": start}))
    svi = SVI(model, guide, ClippedAdam({"lr": 1e-5, "lrd": 0.98}), AmpTraceELBO(dtype=BF16))
    losses = [svi.step() for _ in range(200)]
    assert abs(guide.weight[0].item() - best[0]) < 0.3 * slope_sd
    assert losses[-1] / 400 < -3  # The noise alone gives -3.19 for each row.


def test_autocast_around_the_loop_and_backward_changes_nothing():
    def train(context):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), keep_float32(nn.Linear(64, 64)))
        x = torch.randn(128, 64)
        pair = observing(lambda h: dist.Normal(h, 1.0), net, x, x)
        svi = SVI(*pair, Adam({"lr": 0.01}), AmpTraceELBO(dtype=BF16))
        with context:
            return [svi.step() for _ in range(20)]

    losses = train(torch.autocast("cpu", BF16))
    assert losses == train(contextlib.nullcontext())
    assert losses[-1] < 0.8 * losses[0]


def test_a_low_output_too_coarse_for_its_likelihood_is_reported():
    net = nn.Linear(64, 64)
    nn.init.constant_(net.bias, 100.0)
    x = torch.randn(128, 64)
    pair = observing(
        lambda h: dist.Normal(h, 0.1), net, x, net(x).detach() + 0.1 * torch.randn(128, 64)
    )
    with pytest.warns(PyroAmpWarning, match="site 'y'.*keep_float32"):
        AmpTraceELBO(dtype=BF16).loss_and_grads(*pair)
    keep_float32(net)
    assert_matches_stock(AmpTraceELBO(dtype=BF16), *pair)
