"""Train a model and a lazy guide under a Lightning Trainer.

Try `--devices 2 --strategy ddp`, or `ddp_spawn`.
"""

import argparse

import lightning
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader, TensorDataset

from pyro_amp import AmpTraceELBO
from pyro_amp.lightning import SVIModule
from pyro_amp.optim import Adam

ROWS = 512


def model(x, y):
    zero = x.new_zeros(())
    slope = pyro.sample("slope", dist.Normal(zero, 5.0))
    intercept = pyro.sample("intercept", dist.Normal(zero, 5.0))
    with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=ROWS / len(x)):
        pyro.sample("y", dist.Normal(slope * x + intercept, 0.5), obs=y)


def loader(rows, shuffle):
    x = torch.randn(rows)
    return DataLoader(TensorDataset(x, 2 * x + 1 + 0.5 * torch.randn(rows)), 32, shuffle)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--strategy", default="auto")
    pyro.set_rng_seed(0)
    module = SVIModule(model, AutoNormal(model), Adam({"lr": 0.03}), AmpTraceELBO())
    trainer = lightning.Trainer(max_epochs=25, log_every_n_steps=8, **vars(parser.parse_args()))
    trainer.fit(module, loader(ROWS, shuffle=True), loader(64, shuffle=False))
    print({name: round(value.item(), 2) for name, value in module.guide.median().items()})
    print("The truth is a slope of 2 and an intercept of 1.")
