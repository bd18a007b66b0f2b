"""Programs built on Pyro's contrib packages."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.contrib import gp
from pyro.contrib.easyguide import EasyGuide
from pyro.contrib.forecast import ForecastingModel
from pyro.infer import TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.reparam import LocScaleReparam
from pyro.ops.tensor_utils import periodic_repeat
from torch.distributions import constraints

from benchmarks.programs.base import Program


def sparse_gp(size):
    x = torch.rand(25 * size) * 5
    y = (torch.sin(3 * x) + torch.randn_like(x) / 3 > 0).float()
    kernel = gp.kernels.Matern52(1, lengthscale=torch.tensor(0.4))
    kernel.variance = pyro.nn.PyroSample(dist.LogNormal(0.0, 1.0))
    inducing = torch.linspace(0, 5, 3 + 2 * size)
    process = gp.models.VariationalSparseGP(
        x, y, kernel, inducing, gp.likelihoods.Binary(), whiten=True, jitter=1e-4
    )
    return Program(process.model, process.guide, (), TraceMeanField_ELBO)


class WeeklyDemand(ForecastingModel):
    """A weekly pattern, a drifting level, and noise that is a Gaussian hidden Markov model."""

    def model(self, zero_data, covariates):
        duration = zero_data.size(-2)
        weekly = pyro.sample("weekly", dist.Normal(0, 1).expand([7, 1]).to_event(2))
        weight = pyro.sample("weight", dist.Normal(0, 1).expand(covariates.shape[-1:]).to_event(1))
        drift_scale = pyro.sample("drift_scale", dist.LogNormal(-3, 1).expand([1]).to_event(1))
        with self.time_plate, poutine.reparam(config={"drift": LocScaleReparam()}):
            drift = pyro.sample("drift", dist.Normal(zero_data, drift_scale).to_event(1))
        prediction = periodic_repeat(weekly, duration, dim=-2) + drift.cumsum(-2)
        prediction = prediction + (weight * covariates).sum(-1, keepdim=True)
        memory = pyro.sample("memory", dist.Beta(4, 2))
        noise = pyro.sample("noise", dist.LogNormal(-1, 1).expand([2]).to_event(1))
        residuals = dist.GaussianHMM(
            dist.Normal(0, 1).expand([1]).to_event(1),
            memory * torch.eye(1),
            dist.Normal(0, noise[..., :1]).to_event(1),
            torch.eye(1),
            dist.Normal(0, noise[..., 1:]).to_event(1),
            duration=duration,
        )
        self.predict(residuals, prediction)


def forecaster(size):
    days = torch.arange(8.0 * size).unsqueeze(-1)
    demand = torch.sin(days * 2 * math.pi / 7) + torch.randn_like(days) / 3
    model = WeeklyDemand()
    return Program(model, AutoNormal(model), (demand, torch.randn(len(days), 2)))


class TrendGuide(EasyGuide):
    """A point estimate of the global site, and a low-rank normal over each series' states."""

    def guide(self, batch, rows, total):
        self.map_estimate("drift")
        states = self.group(match="state_[0-9]*")
        width = states.event_shape[0]
        diagonal = pyro.param("diagonal", lambda: torch.full((width,), 0.1), constraints.positive)
        factor = pyro.param("factor", lambda: torch.randn(width, 2) / 10)
        with self.plate("series", total, subsample=rows):
            loc = pyro.param("loc", lambda: torch.zeros(total, width), event_dim=1)
            states.sample("states", dist.LowRankMultivariateNormal(loc, factor, diagonal))


def easy_guide(size):
    def model(batch, rows, total):
        drift = pyro.sample("drift", dist.LogNormal(-1, 0.5))
        with pyro.plate("series", total, subsample=rows):
            state = 0.0
            for t in range(len(batch)):
                state = pyro.sample(f"state_{t}", dist.Normal(state, drift))
                pyro.sample(f"y_{t}", dist.Bernoulli(logits=state), obs=batch[t])

    total, rows = 12 * size, torch.arange(4 * size)
    batch = (torch.rand(2 + size, len(rows)) < 0.5).float()
    return Program(model, TrendGuide(model), (batch, rows, total))
