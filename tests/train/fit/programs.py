"""A model whose posterior is known: a Normal mean under a standard Normal prior."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoDelta, init_to_feasible

from pyro_amp import SVI, AmpTraceELBO
from pyro_amp.optim import Adam

X = torch.linspace(1, 5, 24)
MEAN, SD = X.sum().item() / 25, 0.2


def location(x, weight=1.0):
    with pyro.poutine.scale(scale=weight):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.poutine.scale(scale=len(X) / len(x)), pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(z, 1.0), obs=x)


def new_svi(optim=None, guide=AutoDelta, model=location, seed=0, **options):
    """As in a new process."""
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    guide = guide(model, init_loc_fn=init_to_feasible)
    return SVI(model, guide, optim or Adam({"lr": 0.1}), AmpTraceELBO(**options))


def estimate(svi):
    return svi.guide.median()["z"].item()


def rate(svi):
    (value,) = {
        getattr(o, "optimizer", o).param_groups[0]["lr"] for o in svi.optim.optim_objs.values()
    }
    return value


class Killed(Exception):
    pass


def kill_at(step):
    def callback(steps_taken, loss):
        if steps_taken == step:
            raise Killed

    return callback
