"""Enumerated sites that the guide leaves out, against a sum over all their joint values."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger, init_to_mean
from pyro.ops.indexing import Vindex
from scipy import stats

from pyro_amp import Predictive, summarize
from tests.helpers import no_guide

X = torch.tensor([0.9, -0.3, 1.6])
MOVES = torch.tensor([[0.8, 0.2], [0.3, 0.7]])


def mixture(x=X):
    with pyro.plate("rows", 3):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.6, 0.3, 0.1])))
        pyro.sample("x", dist.Normal(z.float(), 0.5 + z), obs=x)


def markov_chains():
    with pyro.plate("chains", 2):
        state = torch.tensor(0)
        for t in pyro.markov(range(3)):
            state = pyro.sample(f"z{t}", dist.Categorical(MOVES[state]))
            pyro.sample(f"x{t}", dist.Normal(state.float(), 0.7), obs=X[t] * torch.tensor([1, -1]))


def second_order_chain():
    older = old = torch.tensor(0.0)
    for t in pyro.markov(range(5), history=2):
        older, old = old, pyro.sample(f"z{t}", dist.Bernoulli(0.2 + 0.5 * older + 0.1 * old))
        pyro.sample(f"x{t}", dist.Normal(old, 1.0), obs=X[t % 3])


def sequential_plate():
    shared = pyro.sample("z", dist.Bernoulli(0.4))
    for i in pyro.plate("rows", 3):
        own = pyro.sample(f"z{i}", dist.Bernoulli(0.2 + 0.6 * shared))
        pyro.sample(f"x{i}", dist.Normal(own + shared, 0.8), obs=X[i])


def nested_plates():
    top = pyro.sample("z", dist.Categorical(MOVES[1]))
    with pyro.plate("groups", 2, dim=-1):
        group = pyro.sample("z_group", dist.Categorical(MOVES[top]))
        with pyro.plate("rows", 2, dim=-2):
            row = pyro.sample("z_row", dist.Categorical(Vindex(MOVES)[group]))
            pyro.sample("x", dist.Normal((row + top).float(), 1.0), obs=3 * MOVES - 1)


def one_hot_in_a_plate_of_one():
    with pyro.plate("rows", 1):
        z = pyro.sample("z", dist.OneHotCategorical(torch.ones(3)))
        pyro.sample("x", dist.Normal(z, 1.0).to_event(1), obs=X[None])


def single_value():
    with pyro.plate("rows", 2):
        only = pyro.sample("z0", dist.Categorical(torch.ones(1)))
        pyro.sample("x", dist.Normal(only + pyro.sample("z1", dist.Bernoulli(0.5)), 1.0), obs=X[:2])


def masked_and_factored():
    with pyro.plate("rows", 3):
        z = pyro.sample("z", dist.Binomial(2, 0.3))
        with poutine.mask(mask=torch.tensor([True, False, True])):
            pyro.sample("x", dist.Normal(z, 1.0), obs=X)
        pyro.factor("f", -0.3 * z)


def strong_evidence_that_cancels():
    first = pyro.sample("z0", dist.Bernoulli(0.3))
    second = pyro.sample("z1", dist.Bernoulli(0.5))
    pyro.factor("f0", -200 * first - 900 * (first - second).abs())
    pyro.factor("f1", 200 * second)


def forecast():
    """The second step is missing, and the last lies in the future."""
    state = torch.tensor(0)
    for t, x in pyro.markov(enumerate([X[0], None, X[2], None])):
        state = pyro.sample(f"z{t}", dist.Categorical(MOVES[state]))
        pyro.sample(f"x{t}", dist.Normal(state.float(), 0.3 + state), obs=x)


def exact_posterior(model):
    """The probability of each joint value of the sites named "z...", flattened."""
    nodes = poutine.trace(model).get_trace().nodes
    names = [name for name in nodes if name.startswith("z")]
    choices = []
    for fn in (nodes[name]["fn"] for name in names):
        support = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
        rows = itertools.product(support, repeat=fn.batch_shape.numel())
        choices.append([torch.stack(row).reshape(fn.shape()) for row in rows])
    scores = {}
    for values in itertools.product(*choices):
        trace = poutine.trace(poutine.condition(model, dict(zip(names, values)))).get_trace()
        key = tuple(torch.cat([value.flatten() for value in values]).tolist())
        scores[key] = trace.log_prob_sum(lambda name, site: site["is_observed"])
    return names, dict(zip(scores, torch.stack([*scores.values()]).double().softmax(0).tolist()))


@pytest.mark.parametrize(
    "model",
    [
        mixture,
        markov_chains,
        second_order_chain,
        sequential_plate,
        nested_plates,
        one_hot_in_a_plate_of_one,
        single_value,
        masked_and_factored,
        strong_evidence_that_cancels,
        forecast,
    ],
)
def test_joint_values_have_their_posterior_probability(model, batches):
    count, (names, expected) = 5000, exact_posterior(model)
    options = {"guide": no_guide, "num_samples": count}
    draws = Predictive(config_enumerate(model), **options, compile="strict")()
    stock = pyro.infer.Predictive(model, guide=no_guide, num_samples=1)()
    assert all((draws[k][:1].shape, draws[k].dtype) == (v.shape, v.dtype) for k, v in stock.items())
    joint = torch.cat([draws[name].reshape(count, -1) for name in names], 1)
    values, counts = joint.unique(dim=0, return_counts=True)
    found = dict(zip(map(tuple, values.tolist()), counts.tolist()))
    tests = (stats.binomtest(found.get(key, 0), count, p) for key, p in expected.items())
    assert min(test.pvalue for test in tests) > 1e-5 and sum(batches) == count


@pytest.mark.parametrize("compile", [False, "strict"])
def test_without_data_the_posterior_is_the_prior(compile):
    options = {"guide": no_guide, "num_samples": 500, "compile": compile}
    draws = Predictive(config_enumerate(mixture), **options)(None)
    assert (draws["z"] == 0).float().mean().item() == pytest.approx(0.6, abs=0.05)
    assert ((draws["x"] - draws["z"]) / (0.5 + draws["z"])).std() == pytest.approx(1, abs=0.08)


@config_enumerate
def clusters(x):
    centres = pyro.sample("centres", dist.Normal(torch.tensor([-8.0, 8.0]), 0.1).to_event(1))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(torch.ones(2)))
        mean = pyro.deterministic("mean", Vindex(centres)[..., z], event_dim=0)
        pyro.sample("again", dist.Normal(mean, 0.1), infer={"enumerate": None})
        pyro.sample("x", dist.Normal(mean, 4.0), obs=x)


@pytest.mark.parametrize("kind", [AutoNormal, AutoNormalMessenger])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sites_downstream_follow_the_drawn_value(kind, dtype):
    x = torch.tensor([-8.0, 0.5, 8.0], dtype=dtype)
    guide = kind(poutine.block(clusters, hide=["z", "again"]), init_loc_fn=init_to_mean)
    guide(x)
    draws = Predictive(clusters, guide=guide, num_samples=1000, compile="strict")(x)
    assert draws["mean"].equal(draws["centres"][:, 0].gather(1, draws["z"]))
    assert (draws["again"] - draws["mean"]).abs().max() < 1
    assert draws["z"].float().mean(0).tolist() == pytest.approx([0, 0.62, 1], abs=0.06)


def test_a_messenger_guides_deterministic_sites_are_not_reused_in_a_prediction():
    @config_enumerate
    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        pyro.deterministic("mean", scale * pyro.sample("z", dist.Bernoulli(0.5)))

    draws = Predictive(
        model, guide=AutoNormalMessenger(poutine.block(model, hide=["z"])), num_samples=30
    )()
    assert draws["mean"].equal(draws["scale"] * draws["z"])


def test_samples_in_place_of_a_guide_but_not_the_prior():
    x, given = torch.tensor([-30.0, 30.0]), {"centres": torch.tensor([[-8.0, 8], [8, -8]] * 30)}
    assert Predictive(clusters, given)(x)["z"].tolist() == [[0, 1], [1, 0]] * 30
    assert Predictive(clusters, num_samples=400)(x)["z"].float().mean(0).min() > 0.4


def test_a_site_of_the_guides_is_evidence():
    @config_enumerate
    def model():
        with pyro.plate("rows", 3):
            pyro.sample("u", dist.Normal(pyro.sample("z", dist.Bernoulli(0.3)), 0.5))

    def guide():
        with pyro.plate("rows", 3):
            pyro.sample("u", dist.Delta(X))

    expected = TraceEnum_ELBO(max_plate_nesting=1).compute_marginals(model, guide)["z"].probs
    torch.testing.assert_close(summarize(model, guide)["z"].mean, expected, atol=0.05, rtol=0)


def test_what_was_drawn_upstream_and_random_rows_are_kept():
    @config_enumerate
    def model():
        sign = pyro.sample("u", dist.Normal(0.0, 1.0)).sign()
        with pyro.plate("rows", 10, subsample_size=4) as rows:
            z = pyro.sample("z", dist.Bernoulli(0.5))
            error = pyro.deterministic(
                "error", sign * (2 * z - 1) - (rows % 2 * 2 - 1), event_dim=0
            )
            pyro.factor("f", -50 * error.abs())

    assert not Predictive(model, guide=no_guide, num_samples=60)()["error"].any()


def sequential():
    z = pyro.sample("z", dist.Bernoulli(0.5), infer={"enumerate": "sequential"})
    pyro.sample("x", dist.Normal(z, 1.0), obs=X[0])


def gap():
    between = pyro.sample("u", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)), 1.0))
    pyro.sample("x", dist.Normal(between, 1.0), obs=X[0])


def crossed():
    rows, columns = pyro.plate("rows", 2, dim=-2), pyro.plate("columns", 2, dim=-1)
    with rows:
        a = pyro.sample("a", dist.Bernoulli(0.5))
    with columns:
        b = pyro.sample("b", dist.Bernoulli(0.5))
    with rows, columns:
        pyro.sample("x", dist.Normal(a + b, 1.0), obs=MOVES)


def impossible():
    pyro.factor("f", pyro.sample("z", dist.Bernoulli(0.5)) - torch.inf)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (sequential, "leaves out 'z'.*parallel"),
        (gap, "'u' lies between an enumerated site and 'x'"),
        (crossed, "a site of other plates"),
        (impossible, "data are impossible"),
    ],
)
def test_a_posterior_that_cannot_be_drawn_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        summarize(config_enumerate(model), no_guide)
