"""Other parts of Pyro that take an optimizer give the same result with ours."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib.forecast import Forecaster, ForecastingModel
from pyro.contrib.oed.eig import marginal_eig
from pyro.infer import SVGD, SVI, RBFSteinKernel, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import pyro_amp
from tests.helpers import values
from tests.zoo import regression, regression_data


def svgd(library):
    def model():
        pyro.sample("z", dist.Normal(2.0, 1.0))

    runner = SVGD(model, RBFSteinKernel(), library.Adam({"lr": 0.1}), 10, max_plate_nesting=0)
    for _ in range(10):
        runner.step()
    return values()


def oed(library, scheduled=False):
    def model(design):
        with pyro.plate_stack("designs", design.shape):
            pyro.sample("y", dist.Normal(design * pyro.sample("w", dist.Normal(0.0, 1.0)), 1.0))

    def guide(design, observation_labels, target_labels):
        pyro.sample("y", dist.Normal(pyro.param("mean", torch.ones(2)), 2.0))

    options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.8}
    optim = library.ExponentialLR(options) if scheduled else library.Adam({"lr": 0.1})
    marginal_eig(model, torch.tensor([1.0, 2.0]), "y", "w", 8, 10, guide, optim)
    return values()


def scheduled_oed(library):
    return oed(library, scheduled=True)


def forecaster(library):
    class Drift(ForecastingModel):
        def model(self, zero_data, covariates):
            with self.time_plate:
                drift = pyro.sample("drift", dist.Normal(0.0, 1.0).expand([1]).to_event(1))
            self.predict(dist.Normal(0.0, 1.0), zero_data + drift.cumsum(-2))

    optim = library.DCTAdam({"lr": 0.1, "lrd": 0.9})
    data, covariates = torch.randn(7, 1), torch.zeros(7, 0)
    Forecaster(Drift(), data, covariates, optim=optim, num_steps=5, dct_gradients=True, log_every=0)
    return values()


@pytest.mark.parametrize("run", [svgd, oed, scheduled_oed, forecaster])
def test_same_parameters(run):
    results = []
    for library in (pyro.optim, pyro_amp.optim):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        results.append(run(library))
    assert results[0]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_module_local_params_have_names_and_resume(local_params):
    data = regression_data()

    def start():
        pyro.set_rng_seed(0)
        guide = AutoNormal(regression)
        guide(*data)
        rates = pyro_amp.optim.Adam(lambda name: {"lr": 0.1 if "locs" in name else 0.0})
        return SVI(regression, guide, rates, Trace_ELBO())

    first, second = start(), start()
    first.step(*data)
    state = first.optim.get_state()
    assert set(state) == {
        f"AutoNormal.{a}.{b}" for a in ("locs", "scales") for b in ("weight", "noise")
    }
    assert first.guide.locs.weight.abs().tolist() == pytest.approx([0.1] * 3)
    second.optim.set_state(state)
    second.step(*data)
    assert {s["state"][0]["step"].item() for s in second.optim.get_state().values()} == {2}
