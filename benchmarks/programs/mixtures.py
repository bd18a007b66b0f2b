"""Models with a discrete latent for each row."""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.infer import TraceEnum_ELBO, TraceGraph_ELBO
from torch import nn
from torch.distributions import constraints

from benchmarks.programs.base import Program


def topic_model(size):
    """Latent Dirichlet allocation, with an amortised guide and the words' topics summed out."""
    topics, words, documents, length = 2 + size, 16 * size**2, 12 * size**2, 8 * size
    layers = nn.Linear(words, 12 * size), nn.Sigmoid(), nn.Linear(12 * size, topics)
    predictor = nn.Sequential(*layers, nn.Softmax(-1))

    def model(text):
        with pyro.plate("topics", topics):
            weights = pyro.sample("weights", dist.Gamma(1 / topics, 1.0))
            vocabulary = pyro.sample("vocabulary", dist.Dirichlet(torch.ones(words) / 2))
        with pyro.plate("documents", documents) as rows:
            assert text.shape == (length, documents)
            shares = pyro.sample("shares", dist.Dirichlet(weights))
            with pyro.plate("words", length):
                topic = pyro.sample(
                    "topic", dist.Categorical(shares), infer={"enumerate": "parallel"}
                )
                pyro.sample("word", dist.Categorical(vocabulary[topic]), obs=text[:, rows])

    def guide(text):
        shape = pyro.param("shape", lambda: torch.ones(topics) * 3, constraints.positive)
        alpha = pyro.param(
            "alpha", lambda: torch.ones(topics, words), constraints.greater_than(0.5)
        )
        with pyro.plate("topics", topics):
            pyro.sample("weights", dist.Gamma(shape, 1.0))
            pyro.sample("vocabulary", dist.Dirichlet(alpha))
        pyro.module("predictor", predictor)
        with pyro.plate("documents", documents, 4 * size) as rows:
            batch = text[:, rows]
            counts = torch.zeros(words, len(rows)).scatter_add(0, batch, torch.ones(batch.shape))
            pyro.sample("shares", dist.Delta(predictor(counts.T), event_dim=1))

    text = torch.randint(words, (length, documents))
    return Program(model, guide, (text,), partial(TraceEnum_ELBO, max_plate_nesting=2))


def _clusters(rows):
    return torch.randn(rows, 2) + 3 * torch.randint(-1, 2, (rows, 1))


def mixture_with_baselines(size):
    """Score-function gradients, with a decaying average at one site and a network at another."""
    hidden = 4 * size
    encoder = nn.Sequential(nn.Linear(2, hidden), nn.Tanh(), nn.Linear(hidden, 4))
    critic = nn.Sequential(nn.Linear(2, hidden), nn.Tanh(), nn.Linear(hidden, 1), nn.Flatten(0))

    def model(points):
        means = pyro.param("means", lambda: torch.randn(3, 2))
        with pyro.plate("points", len(points)):
            cluster = pyro.sample("cluster", dist.Categorical(torch.ones(3)))
            is_outlier = pyro.sample("is_outlier", dist.Bernoulli(0.1))
            spread = (1 + 4 * is_outlier).unsqueeze(-1)
            pyro.sample("point", dist.Normal(means[cluster], spread).to_event(1), obs=points)

    def guide(points):
        logits = pyro.module("encoder", encoder)(points)
        neural = {"nn_baseline": pyro.module("critic", critic), "nn_baseline_input": points}
        decaying = {"use_decaying_avg_baseline": True, "baseline_beta": 0.8}
        with pyro.plate("points", len(points)):
            kinds = dist.Categorical(logits=logits[:, :3])
            pyro.sample("cluster", kinds, infer={"baseline": neural})
            outliers = dist.Bernoulli(logits=logits[:, 3])
            pyro.sample("is_outlier", outliers, infer={"baseline": decaying})

    return Program(model, guide, (_clusters(25 * size),), TraceGraph_ELBO)


def stick_breaking(size):
    """A truncated Dirichlet process mixture."""
    most, rows = 3 + size, 25 * size

    def weights(breaks):
        return F.pad(breaks, (0, 1), value=1) * F.pad((1 - breaks).cumprod(-1), (1, 0), value=1)

    def model(points):
        with pyro.plate("sticks", most - 1):
            breaks = pyro.sample("breaks", dist.Beta(1, 0.8))
        with pyro.plate("clusters", most):
            means = pyro.sample("means", dist.MultivariateNormal(torch.zeros(2), 5 * torch.eye(2)))
        with pyro.plate("points", rows):
            cluster = pyro.sample("cluster", dist.Categorical(weights(breaks)))
            pyro.sample("point", dist.MultivariateNormal(means[cluster], torch.eye(2)), obs=points)

    def guide(points):
        kappa = pyro.param("kappa", lambda: torch.rand(most - 1) + 1, constraints.positive)
        centres = pyro.param("centres", lambda: torch.randn(most, 2))
        shares = pyro.param("shares", lambda: torch.ones(rows, most) / most, constraints.simplex)
        with pyro.plate("sticks", most - 1):
            pyro.sample("breaks", dist.Beta(torch.ones(most - 1), kappa))
        with pyro.plate("clusters", most):
            pyro.sample("means", dist.MultivariateNormal(centres, torch.eye(2)))
        with pyro.plate("points", rows):
            pyro.sample("cluster", dist.Categorical(shares))

    return Program(model, guide, (_clusters(rows),))
