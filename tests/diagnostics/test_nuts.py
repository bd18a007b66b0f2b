import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from pyro.infer.mcmc.util import initialize_model

from pyro_amp import PyroAmpWarning, nuts
from pyro_amp.diagnostics.start import find_density
from tests.diagnostics import models
from tests.diagnostics.models import guide_of, regression
from tests.helpers import store

pytest.importorskip("nutpie")
pytestmark = pytest.mark.filterwarnings("ignore:R-hat", "ignore:.* ended in a divergence")


def sample(model, *args, compiled=True, **options):
    options = {"num_chains": 2, "seed": 0, "progress": False, **options}
    data = nuts(model, args, **options)
    assert (data.sample_stats.attrs["backend"] != "eager") == compiled, data.sample_stats.attrs
    return data


def brief(model, *args, **options):
    return sample(model, *args, **{"num_samples": 10, "warmup_steps": 10, **options})


def assert_moments(draws, mean, sd):
    draws = torch.from_numpy(draws.values).flatten(0, 1)
    assert ((draws.mean(0) - mean).abs() <= 0.2 * sd).all(), draws.mean(0)
    assert ((draws.std(0) - sd).abs() <= 0.12 * sd).all(), draws.std(0)


def standard():
    return pyro.sample("z", dist.Normal(0.0, 1.0))


def test_a_regression_has_its_closed_form():
    import arviz

    x, y = models.regression_data()
    data, exact = sample(regression, x, y), models.regression_posterior(x, y)
    assert_moments(data.posterior["weight"], exact.mean, exact.stddev)
    assert arviz.loo(data).elpd_loo == pytest.approx(float(models.exact_loo(x, y).sum()), abs=0.6)
    assert {"diverging", "energy", "lp", "tree_depth"} <= set(data.sample_stats)


def test_float64_data_need_no_float64_priors():
    x, y = models.regression_data(rows=2000)
    exact = models.regression_posterior(x, y)
    assert_moments(sample(regression, x.double(), y).posterior["weight"], exact.mean, exact.stddev)


def test_the_switch_turns_compiling_off(monkeypatch):
    monkeypatch.setenv("PYRO_AMP_COMPILE", "0")
    data = brief(standard, compiled=False)
    assert "PYRO_AMP_COMPILE" in data.sample_stats.attrs["uncompiled_because"]


def test_a_missing_log_likelihood_is_explained(monkeypatch, capsys):
    monkeypatch.setattr("pyro_amp.diagnostics.mcmc.MOST_POINTWISE_BYTES", 100)
    data = brief(regression, *models.regression_data(), progress=True)
    assert data.groups() == ["posterior", "sample_stats", "observed_data"]
    assert "no log-likelihood, since they would take" in capsys.readouterr().err


def test_constrained_and_dependent_supports():
    counts = torch.tensor([1.0, 4.0, 9.0])

    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("counts", dist.Multinomial(14, shares), obs=counts)
        factor = pyro.sample("factor", dist.LKJCholesky(3, 2.0))
        pyro.deterministic("correlation", factor[2] @ factor[1])
        top = pyro.sample("top", dist.Uniform(0.0, 1.0))
        pyro.sample("below", dist.Uniform(0.0, top))
        pyro.factor("tilt", standard() * pyro.param("slope", torch.tensor(2.0)))

    posterior = sample(model).posterior
    exact = dist.Dirichlet(1 + counts)
    assert_moments(posterior["shares"], exact.mean, exact.stddev)
    assert_moments(posterior["correlation"], 0, 6**-0.5)
    assert_moments(posterior["top"], 1 / 2, 12**-0.5)
    assert_moments(posterior["below"], 1 / 4, 7**0.5 / 12)
    assert_moments(posterior["z"], 2, 1)
    assert not store()


def test_the_density_is_pyros():
    def model():
        spread = pyro.sample("spread", dist.HalfCauchy(1.0))
        with pyro.plate("groups", 2, dim=-2):
            kind = pyro.sample("kind", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])))
            with pyro.plate("rows", 3, dim=-1):
                is_odd = pyro.sample("is_odd", dist.Bernoulli(logits=kind - spread))
                with poutine.mask(mask=torch.tensor([True, False, True])):
                    pyro.sample("y", dist.Normal(kind + is_odd, spread), obs=torch.ones(2, 3))
        with poutine.scale(scale=3.0):
            pyro.sample("weighted", dist.Exponential(spread), obs=torch.tensor(1.0))

    density, flat = find_density(model, (), {}, None)
    point = flat[0].float().requires_grad_()
    value = -initialize_model(model)[1]({"spread": point})
    expected = torch.stack([*torch.autograd.grad(value, point), value]).double()
    torch.testing.assert_close(density.with_gradient(flat), expected, rtol=1e-5, atol=1e-5)


def test_discrete_sites_are_summed_out_and_drawn():
    y, shares = torch.tensor([-2.0, 0.0, 3.0, 2.0, 1.0]), torch.linspace(0, 1, 2001)
    weights = models.mixture_likelihood(shares, y).sum(-1).exp() * shares * (1 - shares)
    mean, square = (weights @ shares**k / weights.sum() for k in (1, 2))
    posterior = sample(models.mixture, y).posterior
    assert_moments(posterior["share"], mean, (square - mean**2).sqrt())
    assert float(posterior["z"][..., 1].mean()) == pytest.approx(float(mean), abs=0.05)


@pytest.mark.parametrize(
    "rows, rate, dtype", [(50, 1e7, np.float64), (2000, 1e7, np.float64), (2000, 3.0, np.float32)]
)
def test_float32_is_used_only_where_it_gains_and_resolves_the_density(rows, rate, dtype):
    counts = torch.poisson(torch.full((rows,), rate))

    def model():
        rate = pyro.sample("rate", dist.Gamma(1.0, 1e-7))
        with pyro.plate("rows", rows):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    exact = dist.Gamma(1 + counts.double().sum(), rows + 1e-7)
    draws = sample(model).posterior["rate"]
    assert_moments(draws, exact.mean, exact.stddev)
    assert draws.dtype == dtype


def test_a_step_outside_the_support_is_rejected():
    def model():
        least = pyro.sample("least", dist.Uniform(0.0, 10.0))
        pyro.sample("y", dist.Pareto(least, 1.0), obs=torch.tensor(2.0))

    with pyro.validation_enabled(False), pytest.warns(PyroAmpWarning, match="outside the support"):
        draws = sample(model, num_samples=500, warmup_steps=100).posterior["least"]
    assert 1.9 < draws.max() <= 2 and float(draws.mean()) == pytest.approx(4 / 3, abs=0.15)


def test_both_sides_of_a_branch_count():
    def model():
        z = standard()
        pyro.factor("tilt", -1.5 * z**2 if z > 0 else 0 * z)

    draws = sample(model, num_samples=400, warmup_steps=100).posterior["z"]
    assert float((draws > 0).mean()) == pytest.approx(1 / 3, abs=0.08)


def test_a_model_that_is_not_understood_runs_eagerly():
    def model():
        z = standard()
        pyro.factor("tilt", z + 0 * float(np.abs(z.detach().numpy())))

    data = sample(model, compiled=False, num_samples=400, warmup_steps=50, num_chains=1)
    assert abs(data.posterior["z"].mean() - 1) < 0.25
    assert data.sample_stats.attrs["uncompiled_because"]


def test_missing_data_are_imputed():
    def model():
        z = standard()
        with pyro.plate("rows", 3):
            mask = torch.tensor([True, False, True])
            pyro.sample("y", dist.Normal(z, 1.0), obs=torch.full((3,), 3.0), obs_mask=mask)

    posterior = sample(model).posterior
    assert_moments(posterior["z"], 2, 3**-0.5)
    assert_moments(posterior["y"][..., 1], 2, (4 / 3) ** 0.5)


def test_a_seed_repeats_and_the_callers_state_stays():
    x, y = models.regression_data()
    guide = AutoNormal(regression)
    guide(x, y)
    before = store()

    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    start = state()
    first = brief(regression, x, y, guide=guide)
    assert state() == start
    pyro.set_rng_seed(5)
    with poutine.trace() as outer, torch.no_grad():
        again = brief(regression, x, y, guide=guide)
        standard()
    assert list(outer.trace) == ["z"]
    assert first.posterior.equals(again.posterior)
    assert first.posterior_predictive.equals(again.posterior_predictive)
    assert not np.array_equal(*first.posterior["weight"].values)
    assert not first.posterior.equals(brief(regression, x, y, guide=guide, seed=1).posterior)
    assert all(store()[name] is p and p.grad is None for name, p in before.items())


def test_chains_start_from_the_guide_and_their_disagreement_is_reported():
    def model():
        pyro.factor("wells", -100 * (standard().abs() - 5) ** 2)

    options = {"num_chains": 8, "warmup_steps": 60}
    assert (
        brief(model, guide=guide_of(z=dist.Normal(5.0, 0.05)), **options).posterior["z"].min() > 4
    )
    with pytest.warns(PyroAmpWarning, match="R-hat is up to .* for 'z'"):
        brief(model, **options)


def test_an_error_in_the_model_comes_through(capfd):
    def model():
        if standard() > 2.5:
            raise KeyError("far out")

    with pytest.raises(KeyError, match="far out"):
        sample(model)
    assert not pyro.poutine.runtime.am_i_wrapped()
    assert not capfd.readouterr().err


def subsampled():
    with pyro.plate("rows", 10, subsample_size=2):
        standard()


def shuffled():
    with pyro.plate("rows", 3, subsample=torch.tensor([2, 0, 1])):
        standard()


def unbroadcast():
    is_on = pyro.sample("is_on", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(standard() + 3 * is_on.sum(), 1.0), obs=torch.tensor(0.0))


def growing():
    if standard() > 0:
        pyro.sample("more", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    "model, cause",
    [
        (subsampled, "'rows' subsamples 2 of its 10"),
        (shuffled, "out of order"),
        (lambda: pyro.sample("n", dist.Poisson(1.0)), "cannot sample 'n', a Poisson"),
        (lambda: pyro.sample("b", dist.Bernoulli(0.5)), "no continuous latent"),
        (poutine.scale(standard, 0.5), "'z' is scaled"),
        (lambda: pyro.factor("f", standard() * torch.randn(())), "differs between two runs"),
        (lambda: pyro.factor("f", standard() * torch.nan), "no point to start from"),
        (lambda: pyro.sample("z", dist.Normal(0.0, 1.0).mask(False)), "does not depend on"),
        (unbroadcast, "'is_on' is enumerated"),
        (growing, "'more' occurs"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(ValueError, match=cause):
        sample(model)
