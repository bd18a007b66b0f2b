import math

import arviz
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, autoguide

import pyro_amp
from pyro_amp import diagnose
from pyro_amp.diagnostics import importance
from tests.diagnostics import models
from tests.diagnostics.models import guide_of, regression


@pytest.fixture
def ratios(monkeypatch):
    """The log ratios of each call."""
    seen, shape = [], importance.pareto_shape
    monkeypatch.setattr(importance, "pareto_shape", lambda x: seen.append(x) or shape(x))
    return seen


def standard():
    pyro.sample("z", dist.Normal(0.0, 1.0))


def test_a_mean_field_guide_fails_on_correlated_predictors():
    x, y = models.regression_data()
    exact = models.regression_posterior(x, y)
    best = dist.Normal(exact.mean, exact.precision_matrix.diag() ** -0.5).to_event(1)
    result = diagnose(regression, guide_of(weight=best), (x, y))
    assert not result.ok and "AutoMultivariateNormal" in str(result)
    assert "tells little" not in str(result)


@pytest.mark.parametrize("scale", [1.0, 0.01])
def test_the_ratios_of_the_exact_posterior_are_the_evidence(ratios, scale):
    x, y = models.regression_data()
    guide = guide_of(weight=models.regression_posterior(x, y))
    result = diagnose(poutine.scale(regression, scale), poutine.scale(guide, scale), (x, y))
    evidence = dist.MultivariateNormal(0 * y, x @ x.T + torch.eye(len(y))).log_prob(y)
    assert (ratios[0] - evidence).abs().max() < 1e-3
    assert result.ok and result.k_hat == 0 and result.effective_samples > 3999


@pytest.mark.parametrize("sd", [0.1, 0.75, 0.95, 3.0])
def test_k_hat_is_that_of_arviz(ratios, sd):
    result = diagnose(standard, guide_of(z=dist.Normal(0.0, sd)))
    assert result.ok == (sd > 0.5)
    assert ("covers the posterior" in str(result)) == (sd in (0.75, 0.95))
    if sd < 1:
        assert result.k_hat == pytest.approx(float(arviz.psislw(ratios[0].numpy())[1]), abs=0.02)
        assert result.k_hat == pytest.approx(1 - sd**2, abs=0.3)


def test_a_narrow_guide_fails_even_when_its_k_hat_happens_to_pass():
    results = [diagnose(standard, guide_of(z=dist.Normal(0.0, 0.2))) for _ in range(10)]
    assert any(result.k_hat < result.limit for result in results)
    assert not any(result.ok for result in results)


def test_ratios_beyond_the_range_of_floats_fail():
    assert not diagnose(standard, guide_of(z=dist.Normal(1e4, 1.0))).ok
    assert importance.pareto_shape(torch.full((200,), -math.inf).double()) == math.inf


def constrained():
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    pyro.deterministic("first", shares[0])
    pyro.factor("penalty", -spread)
    mask = torch.tensor([True, False, True])
    with pyro.plate("rows", 3), poutine.mask(mask=mask), poutine.scale(scale=2.0):
        pyro.sample("y", dist.Normal(shares, spread), obs=torch.ones(3))


@pytest.mark.parametrize(
    "kind",
    [
        "AutoNormal",
        "AutoLowRankMultivariateNormal",
        "AutoNormalMessenger",
        "AutoHierarchicalNormalMessenger",
    ],
)
def test_the_ratios_are_those_of_pyros_elbo(ratios, kind, monkeypatch):
    monkeypatch.setenv("PYRO_AMP_COMPILE", "0")
    guide = getattr(autoguide, kind)(constrained)
    guide()
    pyro.set_rng_seed(1)
    diagnose(constrained, guide, num_samples=100)
    pyro.set_rng_seed(1)
    elbos = [-Trace_ELBO().loss(constrained, guide) for _ in range(6)]
    assert ratios[0][:5].tolist() == pytest.approx(elbos[1:], abs=1e-4)


def test_enumerated_sites_are_summed_out(ratios):
    y, shares = torch.tensor([-2.0, 0.0, 3.0]), torch.linspace(0, 1, 2001)
    diagnose(models.marked_mixture, guide_of(share=dist.Beta(2.0, 2.0)), (y,))
    likelihood = models.mixture_likelihood(shares, y).sum(-1).exp()
    evidence = (likelihood * 6 * shares * (1 - shares)).mean()
    assert float(ratios[0].exp().mean()) == pytest.approx(float(evidence), rel=0.02)


def test_many_latents_are_said_to_weaken_the_verdict():
    def model():
        pyro.sample("z", dist.Normal(torch.zeros(2000), 1.0).to_event(1))

    result = diagnose(model, guide_of(z=dist.Normal(torch.zeros(2000), 0.9).to_event(1)))
    assert not result.ok and "2,000 latent values" in " ".join(str(result).split())


def test_guides_without_a_density_are_refused():
    def hierarchical():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0), infer={"is_auxiliary": True})
        pyro.sample("z", dist.Normal(mean, 1.0))

    partly = autoguide.AutoGuideList(constrained)
    partly.append(autoguide.AutoNormal(poutine.block(constrained, expose=["shares"])))
    partly.append(autoguide.AutoDelta(poutine.block(constrained, expose=["spread"])))
    for model, guide, cause in [
        (standard, autoguide.AutoDelta(standard), "point estimate"),
        (standard, autoguide.AutoLaplaceApproximation(standard), "point estimate"),
        (constrained, partly, "point estimate"),
        (standard, hierarchical, "auxiliary sites, 'mean'"),
        (standard, guide_of(other=dist.Normal(0.0, 1.0)), "none of the model's"),
        (standard, poutine.scale(guide_of(z=dist.Normal(0.0, 1.0)), 2.0), "scaled unlike"),
    ]:
        with pytest.raises(ValueError, match=cause):
            diagnose(model, guide)


def _regression(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def test_a_call_without_the_observations_is_refused():
    def guide(x, y=None):
        pyro.sample("slope", dist.Normal(1.0, 0.1))

    with pytest.raises(ValueError, match="observes nothing.*'y'"):
        diagnose(_regression, guide, (torch.ones(5),))


@pytest.mark.parametrize("name", ["summarize", "diagnose", "to_arviz"])
def test_batch_norm_keeps_its_trained_statistics(name):
    norm = torch.nn.BatchNorm1d(1)

    def guide(x, y):
        pyro.sample("slope", dist.Normal(norm(x[:, None]).mean(), 0.5))

    getattr(pyro_amp, name)(_regression, guide, (torch.arange(5.0), torch.ones(5)), num_samples=100)
    assert norm.running_mean == 0 and norm.num_batches_tracked == 0


def test_float32_rounding_does_not_fail_the_exact_posterior():
    trials, successes = torch.full((5,), 1e7), torch.full((5,), 5e5)

    def model():
        with pyro.plate("arms", 5):
            rate = pyro.sample("rate", dist.Beta(2.0, 30.0))
            pyro.sample("successes", dist.Binomial(trials, rate), obs=successes)

    def exact():
        with pyro.plate("arms", 5):
            pyro.sample("rate", dist.Beta(2 + successes, 30 + trials - successes))

    found = diagnose(model, exact)
    assert found.ok and found.effective_samples > 3900
