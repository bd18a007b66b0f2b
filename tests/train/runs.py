"""Small training runs, importable by the processes that tests start."""

import sys

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.distributions import constraints

from benchmarks import workloads
from pyro_amp import SVI, AmpTraceELBO, optim
from tests.helpers import values
from tests.zoo import regression, regression_data


def network(hidden=64):
    net = nn.Sequential(
        nn.Linear(64, hidden), nn.BatchNorm1d(hidden), nn.Dropout(0.1), nn.Linear(hidden, 64)
    )

    def model(x):
        pyro.module("net", net)
        noise = pyro.param("noise", torch.tensor(1.0), constraints.interval(0.1, torch.tensor(9.0)))
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(net(x) + shift, noise).to_event(), obs=x)

    return model, AutoNormal(model), net


def start(kind, seed=0):
    """The data is always the same; `seed` sets initial weights and noise."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    x, rows, images = torch.randn(128, 64), regression_data(), torch.rand(8, 784).round()
    pyro.set_rng_seed(seed)
    adam, plain = optim.ClippedAdam({"lr": 0.01, "lrd": 0.99}), AmpTraceELBO(dtype=torch.float32)
    if kind == "autoguide":
        return SVI(
            regression, AutoNormal(regression), adam, AmpTraceELBO(2, vectorize_particles=True)
        ), rows
    if kind == "stock":
        return SVI(
            regression, AutoNormal(regression), pyro.optim.Adam({}), pyro.infer.Trace_ELBO()
        ), rows
    if kind == "vae":
        return SVI(*workloads.vae(hidden=16, latent=2)[:2], optim.Adam({}), plain), (images,)
    if kind == "scheduler":
        options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "milestones": [3, 8]}
        return SVI(regression, AutoNormal(regression), optim.MultiStepLR(options), plain), rows
    dtype = torch.float16 if kind == "float16" else torch.float32
    return SVI(
        *network()[:2], adam, AmpTraceELBO(dtype=dtype, compile=kind == "compiled" and "strict")
    ), (x,)


def train(svi, args, steps):
    losses = []
    for _ in range(steps):
        losses.append(svi.step(*args))
        if hasattr(svi.optim, "step"):
            svi.optim.step()
    return losses


def outcome(svi, losses):
    state = svi._stepper.state.state_dict()
    return losses, values(), state["module_tensors"], state["loss"], svi.steps_taken


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, *kinds = sys.argv[1:]
    for kind in kinds:
        svi, args = start(kind, seed=99)
        svi.load(f"{folder}/{kind}.pt")
        torch.save(outcome(svi, train(svi, args, 6)), f"{folder}/{kind}.resumed")
