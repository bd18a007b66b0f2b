import itertools
import sys

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal, AutoNormalMessenger
from pyro.infer.reparam import LocScaleReparam

import pyro_amp
from pyro_amp import PyroAmpWarning, to_arviz
from pyro_amp.diagnostics import export
from tests.diagnostics import models
from tests.diagnostics.models import guide_of, regression

GUIDE = guide_of(mean=dist.Normal(0.5, 0.3))
Y = torch.tensor([0.0, 1.0, -1.0, 2.0])


def tensor(array):
    return torch.from_numpy(array.values[0])


def normal(y, context=None, mask=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)), context or poutine.scale(scale=1.0):
        fn = dist.Normal(mean, 1.0)
        pyro.sample("y", fn if mask is None else fn.mask(mask), obs=y)


def expected(data, y):
    return dist.Normal(tensor(data.posterior["mean"])[:, None], 1.0).log_prob(y)


def test_loo_of_a_fitted_full_rank_guide_is_that_of_the_closed_form():
    x, y = models.regression_data()
    guide = AutoMultivariateNormal(regression)
    adam = pyro_amp.optim.ClippedAdam({"lr": 0.05, "lrd": 0.999})
    pyro_amp.SVI(regression, guide, adam, pyro_amp.AmpTraceELBO()).fit(5000, (x, y), progress=False)
    data = to_arviz(regression, guide, (x, y))
    assert arviz.loo(data).elpd_loo == pytest.approx(float(models.exact_loo(x, y).sum()), abs=0.6)
    for group in data.log_likelihood, data.posterior_predictive:
        assert group["y"].dims == ("chain", "draw", "rows")
    assert data.observed_data["y"].dims == ("rows",) and (data.observed_data["y"] == y).all()
    noise = tensor(data.posterior_predictive["y"]) - tensor(data.posterior["weight"]) @ x.T
    assert abs(noise.mean()) < 0.02 and abs(noise.std() - 1) < 0.02
    assert pyro_amp.diagnose(regression, guide, (x, y)).k_hat < 0.5


@pytest.mark.parametrize("is_own", [False, True])
def test_masked_points_are_no_data(is_own):
    mask = torch.tensor([True, False, True, True])
    how = {"mask": mask} if is_own else {"context": poutine.mask(mask=mask)}
    data = to_arviz(lambda: normal(Y, **how), GUIDE, num_samples=50)
    torch.testing.assert_close(tensor(data.log_likelihood["y"]), expected(data, Y[mask]))
    assert data.observed_data["y_unmasked"].values.tolist() == [0, 2, 3]
    assert data.posterior_predictive["y"].shape == (1, 50, 3)


def test_values_masked_within_an_event_are_no_data():
    y = torch.arange(6.0).view(3, 2)
    mask = torch.tensor([[True, False], [False, False], [True, True]])

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 3):
            pyro.sample("y", dist.Normal(mean, 1.0).expand([2]).mask(mask).to_event(1), obs=y)

    data = to_arviz(model, GUIDE, num_samples=50)
    exact = (expected(data, y.flatten()).unflatten(-1, (3, 2)) * mask).sum(-1)
    torch.testing.assert_close(tensor(data.log_likelihood["y"]), exact[..., [0, 2]])
    assert data.observed_data["y"].values.tolist() == [0, 4, 5]
    assert data.posterior_predictive["y"].shape == (1, 50, 3)


def test_several_sites_in_loops_and_without_plates():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.deterministic("twice", 2 * mean)
        for i in pyro.plate("loop", 2):
            pyro.sample(f"y{i}", dist.Normal(mean, 1.0), obs=y[i])
        pyro.sample("rest", dist.Normal(mean, 1.0), obs=y[2:])

    data = to_arviz(model, GUIDE, (Y.double(),), num_samples=300)
    assert set(data.posterior) == {"mean", "twice"}
    points = data.log_likelihood.to_stacked_array("point", ["chain", "draw"])
    torch.testing.assert_close(tensor(points), expected(data, Y.double()))
    first, second = tensor(data.posterior_predictive["rest"]).T
    assert (first - second).std() == pytest.approx(2**0.5, rel=0.15)


def test_a_mixture_has_its_assignments_summed_out():
    data = to_arviz(models.marked_mixture, guide_of(share=dist.Beta(3.0, 3.0)), (3 * Y,))
    exact = models.mixture_likelihood(tensor(data.posterior["share"]), 3 * Y)
    torch.testing.assert_close(tensor(data.log_likelihood["y"]), exact)
    assert data.posterior["z"].dims == ("chain", "draw", "rows")


def test_a_point_with_its_own_enumerated_site_has_no_say_in_its_prediction():
    def zero_inflated(counts):
        pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(counts)):
            is_on = pyro.sample("on", dist.Bernoulli(0.7), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Poisson(9 * is_on), obs=counts)

    counts = torch.tensor([0.0, 8.0, 0.0, 11.0])  # Two are impossible for one value of `on`.
    data = to_arviz(zero_inflated, GUIDE, (counts,), num_samples=2000)
    exact = dist.ZeroInflatedPoisson(torch.tensor(9.0), gate=torch.tensor(0.3))
    torch.testing.assert_close(tensor(data.log_likelihood["y"])[0], exact.log_prob(counts))
    zeros = (tensor(data.posterior_predictive["y"]) == 0).float()
    torch.testing.assert_close(zeros.mean(0), torch.full((4,), 0.3), atol=0.04, rtol=0)
    assert zeros.T.corrcoef().triu(1).abs().max() < 0.1


def test_points_that_share_an_enumerated_site_are_predicted_together():
    def switched():
        pyro.sample("mean", dist.Normal(0.0, 1.0))
        on = pyro.sample("on", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        fn = dist.Normal((200 * on - 100)[..., None].expand(*on.shape, 2), 1.0).to_event(1)
        with pyro.plate("rows", 3):
            pyro.sample("y", fn, obs=torch.zeros(3, 2))
        pyro.factor("evidence", on * 1.0)

    with pytest.warns(PyroAmpWarning, match="leaves out 'evidence'"):
        data = to_arviz(switched, GUIDE, num_samples=2000)
    is_high = (tensor(data.posterior_predictive["y"]) > 0).flatten(1)
    assert (is_high == is_high[:, :1]).all()
    assert is_high.float().mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.04)


def test_each_point_of_a_hidden_chain_is_scored_given_the_others():
    moves, means = torch.tensor([[0.9, 0.1], [0.3, 0.7]]), torch.tensor([-1.0, 1.0])

    def model():
        mean, state = pyro.sample("mean", dist.Normal(0.0, 1.0)), 0
        for t in pyro.markov(range(4)):
            fn = dist.Categorical(moves[state])
            state = pyro.sample(f"z{t}", fn, infer={"enumerate": "parallel"})
            pyro.sample(f"y{t}", dist.Normal(mean + means[state], 0.5), obs=Y[t])

    data = to_arviz(model, GUIDE, num_samples=5)
    paths = torch.tensor(list(itertools.product([0, 1], repeat=4)))
    prior = moves[torch.nn.functional.pad(paths, (1, -1)), paths].log().sum(-1)
    terms = dist.Normal(tensor(data.posterior["mean"])[:, None, None] + means[paths], 0.5).log_prob(
        Y
    )
    joint = prior + terms.sum(-1)
    for t in range(4):
        exact = joint.logsumexp(-1) - (joint - terms[..., t]).logsumexp(-1)
        torch.testing.assert_close(tensor(data.log_likelihood[f"y{t}"]), exact)


def test_a_scale_on_everything_changes_nothing_and_one_on_data_is_refused():
    data = to_arviz(poutine.scale(normal, 0.1), poutine.scale(GUIDE, 0.1), (Y,), num_samples=5)
    torch.testing.assert_close(tensor(data.log_likelihood["y"]), expected(data, Y))
    with pytest.raises(ValueError, match="'y' is scaled"):
        to_arviz(normal, GUIDE, (Y, poutine.scale(scale=2.0)))


@pytest.mark.parametrize("rows", [{"subsample_size": 2}, {"subsample": torch.arange(2)}])
@pytest.mark.parametrize("function", [to_arviz, pyro_amp.diagnose])
def test_subsampling_is_refused(function, rows):
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 4, **rows) as index:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=Y[index])

    with pytest.raises(ValueError, match="'rows' subsamples 2 of its 4"):
        function(model, GUIDE)


def test_factors_and_soft_constraints_are_no_data():
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.factor("penalty", -mean.abs())
        pyro.sample("soft", dist.Normal(0.0, 1.0), obs=mean)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=Y)

    with pytest.warns(PyroAmpWarning, match="leaves out 'penalty', 'soft'"):
        data = to_arviz(model, GUIDE, num_samples=50)
    assert [*data.log_likelihood] == [*data.observed_data] == ["y"]
    assert [*data.posterior] == ["mean"]


@pytest.mark.parametrize("guide_type", [AutoNormal, AutoNormalMessenger])
def test_a_reparameterized_site_is_in_the_posterior(guide_type):
    model = poutine.reparam(normal, {"mean": LocScaleReparam(0.0)})
    data = to_arviz(model, guide_type(model), (Y,), num_samples=50)
    assert [*data.log_likelihood] == ["y"]
    torch.testing.assert_close(tensor(data.log_likelihood["y"]), expected(data, Y))


def test_the_size_is_said_first(monkeypatch):
    with pytest.raises(MemoryError, match="36,000.0 GB"):
        to_arviz(normal, GUIDE, (Y,), num_samples=10**12)
    monkeypatch.setattr(export, "BYTES_WORTH_A_WARNING", 100)
    with pytest.warns(PyroAmpWarning, match="will take"):
        to_arviz(normal, GUIDE, (Y,), num_samples=5)


def test_numpy_arguments_are_named_in_the_error():
    with pytest.raises(ValueError, match="NumPy arrays"):
        to_arviz(normal, GUIDE, (np.zeros(3),))


def test_missing_extras_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    monkeypatch.setitem(sys.modules, "nutpie", None)
    with pytest.raises(ImportError, match=r"pyro_amp\[arviz\]"):
        to_arviz(normal, GUIDE, (Y,))
    with pytest.raises(ImportError, match=r"pyro_amp\[arviz\]"):
        pyro_amp.Predictive(normal, guide=GUIDE, num_samples=2).to_arviz(Y)
    with pytest.raises(ImportError, match=r"pyro_amp\[nuts\]"):
        pyro_amp.nuts(normal, (Y,))
    assert pyro_amp.diagnose(normal, guide_of(mean=dist.Normal(0.4, 0.5)), (Y,)).ok
