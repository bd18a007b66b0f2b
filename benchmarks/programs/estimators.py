"""Flows, and losses other than the plain ELBO."""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.transforms import iterated, spline_autoregressive
from pyro.infer import RenyiELBO, TraceTMC_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal, AutoNormalizingFlow
from torch.distributions import constraints

from benchmarks import workloads
from benchmarks.programs.base import Program


def _robust_regression(x, y):
    weight = pyro.sample("weight", dist.Laplace(0.0, 1.0).expand([x.size(1)]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.StudentT(4.0, (x * weight).sum(-1), noise), obs=y)


def _rows(size):
    x = torch.randn(25 * size, 1 + size)
    return x, x[:, 0] + torch.randn(len(x)) / 2


def flow_guide(size):
    flow = partial(iterated, 1 + size // 8, spline_autoregressive, count_bins=4)
    return Program(_robust_regression, AutoNormalizingFlow(_robust_regression, flow), _rows(size))


def _tempered_loss(model, guide, *args, **kwargs):
    """Half of the usual pull towards the prior, and a penalty on the parameters."""
    guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
    model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace(*args, **kwargs)
    elbo = -0.5 * guide_trace.log_prob_sum()
    for site in model_trace.nodes.values():
        if site["type"] == "sample":
            weight = 1.0 if site["is_observed"] else 0.5
            elbo = elbo + weight * site["fn"].log_prob(site["value"]).sum()
    return 0.01 * sum(param.square().sum() for param in guide.parameters()) - elbo


def custom_loss(size):
    guide = AutoNormal(_robust_regression)
    return Program(_robust_regression, guide, _rows(size), lambda: _tempered_loss)


def importance_weighted(size):
    loss = partial(RenyiELBO, num_particles=2 + size, vectorize_particles=True)
    return Program(*workloads.vae(hidden=8 * size, batch=4 * size, latent=1 + size), loss)


def tensor_monte_carlo(size):
    depth = 1 + size

    def model(y):
        with pyro.plate("rows", len(y)):
            level = torch.tensor(0.0)
            for layer in pyro.markov(range(depth)):
                level = pyro.sample(f"level_{layer}", dist.Normal(level, depth**-0.5))
                if layer == depth - 1:
                    pyro.sample("y", dist.Normal(level, 0.5), obs=y)

    @config_enumerate(default="parallel", expand=False, num_samples=2 + size)
    def guide(y):
        slopes = pyro.param("slopes", torch.linspace(0.1, 0.8, depth))
        scales = pyro.param("scales", torch.ones(depth) / 2, constraints.positive)
        with pyro.plate("rows", len(y)):
            for layer in pyro.markov(range(depth)):
                pyro.sample(f"level_{layer}", dist.Normal(slopes[layer] * y, scales[layer]))

    loss = partial(TraceTMC_ELBO, max_plate_nesting=1)
    return Program(model, guide, (torch.randn(6 * size),), loss)
