"""The run that version_1_fit.pt was saved from, by `fit`, after 5 steps."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader

from pyro_amp import SVI, AmpTraceELBO
from pyro_amp.optim import Adam


def model(y):
    pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y.mean())


def fit(steps, **options):
    loader = DataLoader(torch.arange(6.0), 2, shuffle=True, generator=torch.Generator())
    svi = SVI(model, AutoNormal(model), Adam({"lr": 0.1}), AmpTraceELBO())
    return svi.fit(steps, loader=loader, progress=False, **options)
