"""`Predictive` against Pyro's, and against closed forms."""

import contextlib
import copy
import pickle
from unittest.mock import Mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from torch import nn

from benchmarks import workloads
from pyro_amp import CompileError, Predictive, PyroAmpWarning, materialize, summarize
from pyro_amp.posterior.batched import Batched
from pyro_amp.posterior.draw import Draw
from pyro_amp.posterior.sampler import Sampler
from tests.helpers import exhaustive, store
from tests.posterior.comparing import smallest_p_value
from tests.zoo import ZOO, regression, regression_data


def shapes(draws):
    return {name: (value.shape, value.dtype) for name, value in draws.items()}


def one_at_a_time(case, count):
    """Stock Pyro's handlers alone, since its `Predictive` cannot run every model."""
    traces = []
    with torch.no_grad():
        for _ in range(count):
            guide_trace = poutine.trace(case.guide).get_trace(*case.args)
            traces.append(
                poutine.trace(poutine.replay(case.model, guide_trace)).get_trace(*case.args)
            )
    return lambda names: {k: torch.stack([t.nodes[k]["value"] for t in traces]) for k in names}


def moved(name):
    """A case whose parameters have left their initial values."""
    case = ZOO[name]()
    for param in materialize(case.model, case.guide, case.args).values():
        param.data += 0.2 * torch.randn_like(param)
    return case


@pytest.mark.parametrize("name", ZOO)
def test_draws_have_pyros_shapes_and_distribution(name, batches):
    case = moved(name)
    ours = Predictive(case.model, guide=case.guide, num_samples=400, compile="strict")(*case.args)
    assert sum(batches) >= 400 or name == "dropout_and_batch_norm"
    if name != "hierarchical":
        theirs = pyro.infer.Predictive(case.model, guide=case.guide, num_samples=2)(*case.args)
        assert shapes({k: v[:2] for k, v in ours.items()}) == shapes(theirs)
    assert smallest_p_value(ours, one_at_a_time(case, 100)(ours)) > 1e-4


@pytest.mark.parametrize("group, change", [("locs", 0.1), ("scales", 1.0)])
def test_that_comparison_fails_on_a_wrong_guide(group, change):
    case = moved("eight_schools")
    right = one_at_a_time(case, 100)
    store()[f"AutoNormal.{group}.mean"].data += change * 2
    ours = Predictive(case.model, guide=case.guide, num_samples=400)(*case.args)
    assert smallest_p_value(ours, right(ours)) < 1e-4


def test_runs_a_model_that_pyros_padding_breaks():
    model, guide, (x, group, y) = workloads.hierarchical(rows=30, features=4, groups=5)
    guide(x, group, y)
    with pytest.raises(RuntimeError):
        pyro.infer.Predictive(model, guide=guide, num_samples=2)(x, group, None)
    draws = Predictive(model, guide=guide, num_samples=50)(x, group, None)
    assert draws["weight"].shape == (50, 1, 4) and draws.pop("y").shape == (50, 30)
    assert Predictive(model, draws)(x, group, None)["y"].shape == (50, 30)


FAMILIES = {
    "bernoulli": lambda one: dist.Bernoulli(one / 3),
    "beta": lambda one: dist.Beta(one, 3 * one),
    "binomial": lambda one: dist.Binomial(9, one / 3),
    "categorical": lambda one: dist.Categorical(torch.arange(1.0, 5) * one),
    "cauchy": lambda one: dist.Cauchy(one, one),
    "dirichlet": lambda one: dist.Dirichlet(torch.arange(1.0, 4) * one),
    "exponential": lambda one: dist.Exponential(2 * one),
    "gamma_poisson": lambda one: dist.GammaPoisson(2 * one, one / 3),
    "laplace": lambda one: dist.Laplace(one, one),
    "lkj": lambda one: dist.LKJCholesky(3, one),
    "multinomial": lambda one: dist.Multinomial(7, torch.arange(1.0, 4) * one),
    "multivariate": lambda one: dist.MultivariateNormal(torch.zeros(2), torch.eye(2) + one),
    "student": lambda one: dist.StudentT(3 * one),
    "uniform": lambda one: dist.Uniform(-one, one),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_draw_has_noise_of_its_own(family):
    """Also where the distribution's arguments are the same in all draws."""

    def model(one):
        pyro.sample("z", FAMILIES[family](one))

    one = torch.ones(())
    ours = Predictive(model, num_samples=1000, compile="strict")(one)
    assert smallest_p_value(ours, {"z": FAMILIES[family](one).sample((1000,))}) > 1e-4


def chain(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        mean = pyro.deterministic("mean", slope * x, event_dim=0)
        pyro.deterministic("whole", mean.cumsum(-1))
        return pyro.sample("y", dist.Normal(mean, 0.01), obs=y)


@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize("sites", [(), None, ["y", "absent"], ("_RETURN", "slope"), {"absent"}])
def test_posterior_samples_and_return_sites(sites, count):
    x, given = torch.arange(4.0), {"slope": torch.randn(count)}
    ours = Predictive(chain, given, return_sites=sites)(x)
    theirs = pyro.infer.Predictive(chain, given, return_sites=sites)(x)
    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0)


def test_numpy_samples_and_a_value_that_is_the_same_in_each_draw():
    x, y = torch.arange(4.0), torch.ones(4)
    draws = Predictive(chain, {"slope": np.arange(60, dtype=np.float32)})(x, y=y)
    assert draws["mean"].equal(torch.arange(60.0)[:, None] * x)
    draws["y"][0] += 1
    assert draws["y"].sum() == 61 * 4 and y.sum() == 4


def test_what_no_requested_site_needs_is_not_computed(monkeypatch):
    model, guide, args = workloads.spatial_counts(spots=20, genes=30, types=3)
    seen, apply = [], Batched._apply
    monkeypatch.setattr(Batched, "_apply", lambda s, op, *a: (seen.append(op), apply(s, op, *a)))
    Predictive(model, guide=guide, num_samples=50, return_sites=["abundance"])(*args)
    assert seen and max(value.size for op in seen for value in op.results) == 20 * 3


def test_later_calls_see_new_parameters_and_data():
    guide, (x, y) = AutoNormal(regression), regression_data()
    predictive = Predictive(regression, guide=guide, num_samples=200)
    predictive(x, y)
    store()["AutoNormal.locs.weight"].data += 50
    draws = predictive(100 * x, None)
    assert draws["weight"].mean().item() == pytest.approx(50, abs=0.1)
    expected = (100 * x * draws["weight"]).sum(-1)
    torch.testing.assert_close(draws["y"], expected, atol=6, rtol=0)


def test_a_seed_gives_the_same_draws_in_any_mode_and_from_a_copy():
    predictive, results = Predictive(chain, num_samples=300), []
    twins = copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))
    for make, mode in zip(
        (lambda p: p, lambda p: p, *twins),
        [torch.enable_grad, torch.no_grad, torch.inference_mode, torch.enable_grad],
    ):
        pyro.set_rng_seed(0)
        with mode():
            results.append(make(predictive)(torch.arange(4.0))["y"])
    assert all(result.equal(results[0]) and not result.requires_grad for result in results)


def test_a_branch_on_a_draw_keeps_its_probability():
    def model():
        chance = pyro.sample("chance", dist.Uniform(0.0, 1.1))
        pyro.sample("z", dist.Bernoulli(chance if chance < 1 else 0.0))

    with pytest.warns(PyroAmpWarning, match="differs from draw to draw"):
        draws = Predictive(model, num_samples=1000, compile=True)()
    is_rare = draws["chance"] >= 1
    assert is_rare.float().mean().item() == pytest.approx(1 / 11, abs=0.03)
    assert not draws["z"][is_rare].any()


def test_what_python_reads_but_never_changes_is_batched(batches):
    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        assert scale > 0
        pyro.sample("kind", dist.OneHotCategorical(torch.ones(3)))
        pyro.sample("z", dist.MultivariateNormal(torch.zeros(2), scale * torch.eye(2)))

    draws = Predictive(model, num_samples=500)()
    assert sum(batches) == 500
    assert (draws["z"] / draws["scale"].sqrt()[:, None]).std().item() == pytest.approx(1, abs=0.1)


def test_a_branch_on_the_data_is_taken_anew_in_each_call():
    def model(x):
        pyro.sample("z", dist.Normal(100.0 if x.sum() > 0 else -100.0, 1.0))

    predictive = Predictive(model, num_samples=50)
    for sign in (1, -1, 1, -1):
        assert (predictive(sign * torch.ones(2))["z"].sign() == sign).all()


def test_state_that_a_draw_changes_is_changed_in_each():
    norm = nn.BatchNorm1d(2)

    def model():
        pyro.deterministic(
            "scaled", norm(pyro.sample("z", dist.Normal(0.0, 1.0).expand([5, 2]).to_event(2)))
        )

    Predictive(model, num_samples=100, compile="strict")()
    assert 100 <= norm.num_batches_tracked <= 102


@pytest.mark.filterwarnings("ignore::pyro_amp.PyroAmpWarning")
def test_python_state_goes_from_draw_to_draw():
    class Walk:
        calls, place = 0, torch.zeros(())

        def __call__(self):
            self.calls += 1
            self.place = self.place + 1
            pyro.deterministic("calls", torch.ones(()) * self.calls)
            pyro.deterministic("place", self.place)

    draws = Predictive(Walk(), num_samples=60)()
    assert all((site.diff() == 1).all() for site in draws.values())


def test_noise_that_a_draw_uses_twice():
    def model():
        with torch.random.fork_rng():
            pyro.sample("first", dist.Normal(0.0, 1.0))
        pyro.sample("again", dist.Normal(0.0, 1.0))

    draws = Predictive(model, num_samples=60)()
    assert draws["first"].equal(draws["again"]) and len(draws["first"].unique()) == 60


def test_numpy_noise_runs_the_eager_way():
    def model():
        pyro.sample("z", dist.Normal(float(np.random.randn()), 0.001))

    with pytest.warns(PyroAmpWarning, match="uncompiled"):
        assert 0.8 < Predictive(model, num_samples=200, compile=True)()["z"].std() < 1.2
    with pytest.raises(CompileError):
        Predictive(model, num_samples=200, compile="strict")()


def test_an_outer_handler_is_obeyed():
    with (
        pytest.warns(PyroAmpWarning, match="handler"),
        poutine.condition(data={"slope": torch.tensor(3.0)}),
    ):
        assert (Predictive(chain, num_samples=50, compile=True)(torch.ones(2))["mean"] == 3).all()


@pytest.mark.parametrize("compile", [False, "auto", True, "strict"])
def test_an_argument_that_is_invalid_in_a_few_draws_raises(compile):
    def model():
        pyro.sample("y", dist.Normal(0.0, pyro.sample("scale", dist.Normal(2.5, 1.0))))

    with pytest.raises(ValueError, match="Expected parameter scale"):
        Predictive(model, num_samples=2000, compile=compile)()


def test_the_models_rows_are_the_guides():
    def model():
        with pyro.plate("rows", 50, subsample_size=5) as rows:
            pyro.deterministic("error", pyro.sample("z", dist.Normal(0.0, 1.0)) - rows)

    def guide():
        with pyro.plate("rows", 50, subsample_size=5) as rows:
            pyro.sample("z", dist.Delta(rows.float()))

    draws = Predictive(model, guide=guide, num_samples=100, compile="strict")()
    assert not draws["error"].any() and len(draws["z"].unique()) == 50


@pytest.mark.parametrize("options", [{"num_samples": 0}, {"num_samples": 9, "compile": "yes"}, {}])
def test_wrong_options(options):
    with pytest.raises(ValueError, match="num_samples|'strict'"):
        Predictive(chain, **options)


@pytest.mark.filterwarnings("ignore:::arviz", "ignore::FutureWarning")
@pytest.mark.slow
def test_arviz_reads_the_draws():
    arviz = pytest.importorskip("arviz")
    model, guide, args = workloads.eight_schools()
    dataset = Predictive(model, guide=guide, num_samples=400).to_arviz(*args)
    assert dataset["offset"].dims == ("chain", "draw", "schools") and "effect" not in dataset
    assert arviz.summary(dataset, kind="stats").loc["offset[7]", "sd"] == pytest.approx(
        0.1, rel=0.2
    )


@pytest.mark.filterwarnings("error")
def test_the_calling_line_is_no_part_of_a_draw():
    def model():
        pyro.sample("z", dist.Normal(0.0, 1.0))

    guide = AutoNormal(model)
    guide()
    predictive = Predictive(model, guide=guide, num_samples=50, return_sites=["z"])
    first = [predictive()["z"]]
    later = [predictive()["z"] for _ in range(3)]
    assert torch.cat(first + later).unique().numel() == 200


def branches():
    chance = pyro.sample("chance", dist.Uniform(0.0, 1.0))
    pyro.deterministic("is_rare", torch.tensor(1.0 if chance < 0.01 else 0.0))


def branches_on_raw_noise():
    pyro.deterministic("is_rare", torch.tensor(1.0 if torch.randn(()) < -2.3263 else 0.0))


def avoids_an_error():
    chance = pyro.sample("chance", dist.Uniform(0.0, 1 / 0.99))
    is_rare = bool(chance > 1)
    pyro.deterministic("is_rare", is_rare + 0 * torch.bernoulli(0 * chance if is_rare else chance))


def catches():
    scale = pyro.sample("scale", dist.Normal(2.3263, 1.0))
    try:
        dist.Normal(0.0, 2 * scale)
        is_rare = 0.0
    except ValueError:
        is_rare = 1.0
    pyro.deterministic("is_rare", torch.tensor(is_rare))


def suppresses():
    scale, is_rare = pyro.sample("scale", dist.Normal(2.3263, 1.0)), 1.0
    with contextlib.suppress(ValueError):
        dist.Normal(0.0, 2 * scale)
        is_rare = 0.0
    pyro.deterministic("is_rare", torch.tensor(is_rare))


@pytest.mark.parametrize(
    "model",
    [branches_on_raw_noise, catches, suppresses, *map(exhaustive, [branches, avoids_an_error])],
)
def test_a_rare_way_is_as_frequent_as_in_python(model, batches):
    """Dropping the block that met it would leave under half as many."""
    predictive = Predictive(model, num_samples=50, return_sites=["is_rare"])
    total = sum(predictive()["is_rare"].sum().item() for _ in range(150))
    assert total == pytest.approx(75, abs=26) and sum(batches) > 1000


def test_a_draw_that_changes_state_takes_an_except_clause():
    norm = nn.BatchNorm1d(1)

    def model():
        norm(torch.arange(2.0)[:, None])
        catches()

    draws = Predictive(model, num_samples=600)()
    assert draws["is_rare"].any() and draws["is_rare"].bool().equal(draws["scale"] < 0)


def test_an_except_clause_on_the_data_is_taken_anew_in_each_call():
    def model(scale):
        shift = 100.0
        with contextlib.suppress(ValueError):
            dist.Normal(0.0, scale)
            shift = -100.0
        pyro.sample("z", dist.Normal(shift, 1.0))

    predictive = Predictive(model, num_samples=50)
    for sign in (1, -1, 1, -1):
        assert (predictive(sign * torch.ones(2))["z"].sign() == -sign).all()


def test_a_rejection_sampler_is_recorded_once():
    def model():
        pyro.sample("x", dist.SineBivariateVonMises(*torch.tensor([0.0, 0.0, 1.0, 1.0, 0.3])))

    calls = Mock(wraps=model)
    draws = Predictive(lambda: calls(), num_samples=60)()
    assert len(draws["x"].unique(dim=0)) == 60 and calls.call_count < 70


def test_auto_is_quiet_and_can_be_turned_off(monkeypatch, batches):
    def noisy():
        pyro.sample("z", dist.Normal(float(np.random.randn()), 0.001))

    assert Predictive(noisy, num_samples=100)()["z"].std() > 0.5
    monkeypatch.setenv("PYRO_AMP_COMPILE", "0")
    Predictive(chain, num_samples=50)(torch.ones(2))
    assert not batches
    Predictive(chain, num_samples=50, compile=True)(torch.ones(2))
    assert batches == [50]


def test_a_long_draw_is_recorded_only_for_many_draws(batches):
    def model():
        pyro.deterministic("z", sum(torch.randn(()) for _ in range(600)))

    Predictive(model, num_samples=40)()
    assert not batches
    Predictive(model, num_samples=250)()
    assert batches == [250]


def test_draws_of_several_dtypes_are_promoted():
    def model():
        pyro.deterministic(
            "payout", torch.as_tensor(max(pyro.sample("z", dist.Normal(-1, 1.0)), 0))
        )

    for _ in range(3):
        draws = Predictive(model, num_samples=300)()
        assert draws["payout"].equal(draws["z"].clamp(min=0))


def test_draws_of_several_shapes_are_refused():
    def model():
        pyro.deterministic("some", torch.ones(1 if torch.rand(()) < 0.5 else 3))

    with pytest.raises(ValueError, match="'some' has another shape in some draws"):
        Predictive(model, num_samples=30)()


@pytest.mark.parametrize("count", [3, 60])
def test_a_result_that_is_no_tensor(count):
    def model(x):
        y = chain(x)
        return {"rows": len(x), "name": "fit", "both": (y, None), "first": y[1].item()}

    draws = Predictive(model, num_samples=count, return_sites=["_RETURN", "y"])(torch.arange(4.0))
    found = draws.pop("_RETURN")
    assert list(draws) == ["y"] and (found["rows"], found["name"]) == (4, "fit")
    assert found["both"][0].equal(draws["y"]) and found["first"].equal(draws["y"][:, 1])
    with pytest.raises(ValueError, match="returns a Normal"):
        Predictive(lambda: dist.Normal(0.0, 1.0), num_samples=2, return_sites=["_RETURN"])()


def test_extras_are_batched_with_the_draw(batches):
    def densities(traces):
        return {"log_p": traces.model.log_prob_sum(), "log_q": traces.guide.log_prob_sum()}

    def model():
        pyro.sample("z", dist.LogNormal(0.0, 1.0))

    draw, traces = Draw(model, AutoNormal(model), (), {}, densities, needs_densities=True).run({})
    blocks = list(Sampler("strict").blocks(draw, draw.values_of(traces), 100, {}))
    block = {name: torch.cat([part[name] for part in blocks]) for name in blocks[0]}
    loc = store()["AutoNormal.locs.z"].detach()
    torch.testing.assert_close(block["log_p"], dist.LogNormal(0.0, 1.0).log_prob(block["z"]))
    torch.testing.assert_close(block["log_q"], dist.LogNormal(loc, 0.1).log_prob(block["z"]))
    assert sum(batches) == 100


@pytest.mark.parametrize("compile", [False, "strict"])
def test_a_messenger_guide_leaves_missing_observations_to_the_model(compile):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(2.0, 0.01))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    guide = pyro.infer.autoguide.AutoNormalMessenger(model, init_scale=0.01)
    names = materialize(model, guide, (torch.ones(5), torch.ones(5))).keys()
    predictive = Predictive(model, guide=guide, num_samples=2000, compile=compile)
    for x in torch.tensor([[1.0, 5.0], [-1.0, -5.0]]):
        draws, summary = predictive(x)["y"], summarize(model, guide, (x,), compile=compile)["y"]
        for mean, sd in (draws.mean(0), draws.std(0)), summary[:2]:
            torch.testing.assert_close((mean, sd), (2 * x, torch.ones(2)), atol=0.2, rtol=0)
    assert store().keys() == names and "get_posterior" not in vars(guide)
