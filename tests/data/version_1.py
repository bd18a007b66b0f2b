"""The run that version_1.pt was saved from."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from torch.distributions import constraints

from pyro_amp import SVI, AmpTraceELBO
from pyro_amp.optim import StepLR


def build():
    norm = torch.nn.BatchNorm1d(1)

    def model(y):
        pyro.module("norm", norm)
        noise = pyro.param("noise", torch.tensor(1.0), constraints.interval(0.1, 9.0))
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean + norm(y), noise).to_event(2), obs=y)

    optim = StepLR({"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "step_size": 2})
    return SVI(model, AutoNormal(model), optim, AmpTraceELBO()), torch.tensor([[1.0], [4.0]]), norm
