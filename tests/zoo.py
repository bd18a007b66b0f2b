"""Many kinds of model. Each builder gives a model, a guide, arguments, and options of the ELBO."""

from functools import partial
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, autoguide, config_enumerate
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.distributions import constraints

from benchmarks import workloads
from benchmarks.programs import PROGRAMS
from pyro_amp import AmpTraceELBO, AmpTraceEnumELBO, AmpTraceMeanFieldELBO

ELBOS = {
    "trace": (Trace_ELBO, AmpTraceELBO),
    "mean_field": (TraceMeanField_ELBO, AmpTraceMeanFieldELBO),
    "enum": (TraceEnum_ELBO, AmpTraceEnumELBO),
}
ZOO = {}
# Longer programs in the styles of Pyro's examples, each with a loss of its own.
EXAMPLES = {name: partial(builder, size=1) for name, builder in PROGRAMS.items()}


class Case(NamedTuple):
    model: Any
    guide: Any
    args: tuple
    kind: str = "trace"
    options: dict = {}

    def elbos(self, **ours):
        stock, amp = ELBOS[self.kind]
        return stock(**self.options), amp(**self.options, **ours)


def case(builder):
    ZOO[builder.__name__] = builder
    return builder


def regression(x, y):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([x.shape[-1]]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal((x * weight).sum(-1), noise), obs=y)


def regression_data():
    return torch.randn(20, 3), torch.randn(20)


@case
def eight_schools():
    return Case(*workloads.eight_schools())


@case
def hierarchical():
    return Case(*workloads.hierarchical(rows=200, features=4, groups=5))


@case
def spatial_counts():
    return Case(*workloads.spatial_counts(spots=64, genes=80, types=3))


@case
def mean_field_vae():
    return Case(*workloads.vae(hidden=16, batch=8, latent=3), kind="mean_field")


@case
def point_mass():
    return Case(regression, autoguide.AutoDelta(regression), regression_data())


@case
def full_rank():
    return Case(regression, autoguide.AutoMultivariateNormal(regression), regression_data())


@case
def low_rank_cholesky():
    return Case(regression, autoguide.AutoLowRankMultivariateNormal(regression), regression_data())


@case
def messenger_guide():
    return Case(regression, autoguide.AutoNormalMessenger(regression), regression_data())


@case
def particles():
    guide = autoguide.AutoNormal(regression)
    return Case(regression, guide, regression_data(), options={"num_particles": 2})


@case
def vectorised_particles():
    options = {"num_particles": 3, "vectorize_particles": True, "max_plate_nesting": 1}
    return Case(regression, autoguide.AutoNormal(regression), regression_data(), options=options)


@case
def subsampled_scaled_masked():
    def model(y, mask):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y), subsample_size=5) as rows, poutine.scale(scale=0.5):
            local = pyro.sample("local", dist.Normal(mean, 1.0))
            with poutine.mask(mask=mask[rows]):
                pyro.sample("y", dist.StudentT(4.0, local, 1.0), obs=y[rows])

    return Case(model, autoguide.AutoNormal(model), (torch.randn(12), torch.rand(12) < 0.7))


@case
def score_function():
    def model(y):
        with pyro.plate("rows", len(y)):
            on = pyro.sample("on", dist.Bernoulli(0.3))
            kind = pyro.sample("kind", dist.Categorical(torch.ones(3)))
            pyro.sample("y", dist.Normal(on + kind, 1.0), obs=y)

    def guide(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("on", dist.Bernoulli(logits=pyro.param("slope", torch.tensor(0.2)) * y))
            pyro.sample("kind", dist.Categorical(logits=pyro.param("logits", torch.zeros(3))))

    return Case(model, guide, (torch.randn(9),))


@case
def gamma_and_dirichlet_guide():
    def model(counts, labels):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)
            pyro.sample("labels", dist.OneHotCategorical(shares), obs=F.one_hot(labels, 3).float())

    def guide(counts, labels):
        positive = constraints.positive
        pyro.sample("rate", dist.Gamma(pyro.param("shape", torch.tensor(3.0), positive), 1.0))
        pyro.sample("shares", dist.Dirichlet(pyro.param("alpha", torch.ones(3) * 2, positive)))

    return Case(model, guide, (torch.poisson(torch.ones(6) * 3), torch.randint(3, (6,))))


@case
def dropout_and_batch_norm():
    layers = nn.Conv1d(1, 3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Dropout(0.3)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 1))

    def model(x, y):
        pyro.module("net", net)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(net(x).squeeze(-1), 1.0), obs=y)

    return Case(model, lambda x, y: None, (torch.randn(10, 1, 6), torch.randn(10)))


@case
def bayesian_network():
    class Network(PyroModule):
        def __init__(self):
            super().__init__()
            self.hidden = PyroModule[nn.Linear](3, 4)
            self.hidden.weight = PyroSample(dist.Normal(0.0, 1.0).expand([4, 3]).to_event(2))
            self.head = nn.Linear(4, 1)

        def forward(self, x, y):
            mean = pyro.deterministic("mean", self.head(self.hidden(x).tanh()).squeeze(-1))
            pyro.factor("penalty", -mean.square().sum() / 10)
            with pyro.plate("rows", len(x)):
                pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    model = Network()
    return Case(model, autoguide.AutoNormal(model), regression_data())


@case
def recurrent_and_attention():
    nets = nn.ModuleList([nn.LSTM(2, 4), nn.MultiheadAttention(4, 2)])

    def model(x):
        pyro.module("nets", nets)
        hidden = nets[0](x)[0]
        mean = nets[1](hidden, hidden, hidden, need_weights=False)[0][..., :2]
        pyro.sample("x", dist.Normal(mean, 1.0).to_event(3), obs=x)

    return Case(model, lambda x: None, (torch.randn(3, 2, 2),))


@case
def float64_counts():
    def model(counts):
        one = counts.new_ones(())
        shape = pyro.sample("shape", dist.Gamma(2 * one, one))
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.GammaPoisson(shape, one / 1000), obs=counts)

    return Case(
        model, autoguide.AutoNormal(model), (torch.poisson(torch.rand(5000).double() * 4e3),)
    )


@case
def enumerated_mixture():
    @config_enumerate
    def model(y):
        weights = pyro.param("weights", torch.tensor([0.4, 0.6]), constraints.simplex)
        means = pyro.sample("means", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            cluster = pyro.sample("cluster", dist.Categorical(weights))
            pyro.sample("y", dist.Normal(means[cluster], 1.0), obs=y)

    guide = autoguide.AutoNormal(poutine.block(model, expose=["means"]))
    return Case(model, guide, (torch.randn(9),), kind="enum", options={"max_plate_nesting": 1})


@case
def enumerated_in_the_guide():
    def model(y):
        first = pyro.sample("first", dist.Bernoulli(0.3))
        with pyro.plate("rows", len(y)):
            second = pyro.sample("second", dist.Bernoulli(0.6))
            pyro.sample("y", dist.Normal(first + second, 1.0), obs=y)

    def guide(y):
        logits = pyro.param("logits", torch.tensor([0.1, -0.2]))
        pyro.sample("first", dist.Bernoulli(logits=logits[0]), infer={"enumerate": "sequential"})
        with pyro.plate("rows", len(y)):
            pyro.sample("second", dist.Bernoulli(logits=logits[1]), infer={"enumerate": "parallel"})

    return Case(model, guide, (torch.randn(4),), kind="enum", options={"max_plate_nesting": 1})
