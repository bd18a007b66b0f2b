"""The run that release 0.2.0 saved version_1_flow.pt from, by `fit`, after 4 steps."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoIAFNormal

from pyro_amp import SVI, AmpTraceELBO, Minibatches
from pyro_amp.optim import Adam


def model(rows, y, shift, scale):
    z = pyro.sample("z", dist.Normal(torch.zeros(2), scale).to_event(1))
    pyro.sample("y", dist.Normal(z.sum() + shift, 1.0), obs=y.mean())


def fit(steps, **options):
    kwargs = {"shift": 0.0}
    svi = SVI(model, AutoIAFNormal(model), Adam({"lr": 0.01}), AmpTraceELBO(dtype=torch.float32))
    as_saved = {
        "kwargs": kwargs,
        "loader": Minibatches(torch.arange(6.0), batch_size=2),
        "schedules": {"scale": lambda step: 1.0 + step},
        "callback": lambda step, loss: kwargs.update(shift=step / 2),
    }
    return svi.fit(steps, progress=False, **(as_saved | options))
