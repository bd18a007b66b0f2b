"""float16: the scale never leaves the ELBO, and an overflow costs no step."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import nn

import pyro_amp
from pyro_amp import AmpTraceELBO, PyroAmpWarning
from pyro_amp.precision.loss_scale import GROWTH_INTERVAL, LossScale
from tests.helpers import assert_matches_stock, loss_and_grads, relative_error, store, values

F16 = torch.float16


def problem(plate_scale=1.0, norm=False):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    net = nn.Sequential(
        nn.Linear(64, 64), nn.BatchNorm1d(64) if norm else nn.Tanh(), nn.Linear(64, 64)
    )

    def model(x):
        pyro.module("net", net)
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        with pyro.poutine.scale(scale=plate_scale):
            pyro.sample("y", dist.Normal(net(x) + shift, 1.0).to_event(), obs=torch.ones_like(x))

    def guide(x):
        pyro.sample("shift", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0))

    return model, guide, torch.randn(128, 64), net


@pytest.mark.parametrize("library", [pyro.optim, pyro_amp.optim])
@pytest.mark.parametrize("plate_scale", [1e-8, 1.0, 1e3, 1e6])
def test_sgd_follows_float32_from_the_first_step(plate_scale, library, device):
    moves = []
    for elbo in (Trace_ELBO(), AmpTraceELBO(dtype=F16)):
        model, guide, x, net = problem(plate_scale)
        start = {name: p.detach().clone() for name, p in net.named_parameters()}
        rates = lambda name: {"lr": 0 if name == "loc" else 1e-4 / plate_scale}  # noqa: E731
        svi = SVI(model, guide, library.SGD(rates), elbo)
        for _ in range(3):
            svi.step(x)
        moves.append({name: p.detach() - start[name] for name, p in net.named_parameters()})
    assert relative_error(moves[1], moves[0]) < 0.01
    assert (elbo.state_dict()["scale"] < 1) == (plate_scale >= 1e3)


def test_gradients_accumulate_through_an_overflow_also_outside_the_store():
    model, guide, x, _ = problem(1e3)
    results = []
    for elbo in (Trace_ELBO(), AmpTraceELBO(dtype=F16)):
        upstream = torch.ones(64, requires_grad=True)
        loss_and_grads(elbo, model, guide, x * upstream)
        if isinstance(elbo, AmpTraceELBO):
            elbo.load_state_dict({"scale": 2.0**20, "clean_steps": 0})
        elbo.loss_and_grads(model, guide, x.flip(1) * upstream)
        results.append(({name: p.grad for name, p in store().items()}, {"x": upstream.grad}))
    assert all(relative_error(ours, stock) < 0.01 for stock, ours in zip(*results))


@pytest.mark.parametrize("validate", [True, False])
def test_a_forward_overflow_is_redone_in_float32_on_the_same_draw(validate):
    pyro.enable_validation(validate)
    model, guide, x, net = problem(norm=True)
    with pytest.warns(PyroAmpWarning, match="redone in float32"):
        assert_matches_stock(AmpTraceELBO(dtype=F16), model, guide, x * 1e6)
        assert math.isfinite(AmpTraceELBO(dtype=F16).loss(model, guide, x * 1e6))
    assert net[1].num_batches_tracked == 3 and net[1].running_var.isfinite().all()


@pytest.mark.filterwarnings("ignore:Encountered NaN", "ignore:Skipped an update")
def test_a_long_run_of_nan_leaves_scale_parameters_and_statistics_alone():
    pyro.enable_validation(False)
    model, guide, x, net = problem(norm=True)
    elbo, optim = AmpTraceELBO(dtype=F16), pyro_amp.optim.Adam({}, max_consecutive_skips=None)
    svi = SVI(model, guide, optim, elbo)
    svi.step(x)
    state, before = elbo.state_dict(), values()
    for _ in range(170):
        assert math.isnan(svi.step(x * math.nan))
    assert elbo.state_dict() == state and relative_error(values(), before) == 0
    assert net[1].num_batches_tracked == 1 and net[1].running_mean.isfinite().all()
    assert math.isfinite(svi.step(x)) and 0 < relative_error(values(), before) < 1


def test_the_scale_grows_back():
    scale = LossScale(1.0)
    for _ in range(GROWTH_INTERVAL):
        scale.worked_at(1.0)
    assert scale.value == 2.0
