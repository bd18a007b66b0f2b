"""Training under a Trainer. As a script, checks one multi-process strategy."""

import sys

import lightning
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoDelta, init_to_feasible
from torch.utils.data import DataLoader, TensorDataset

from pyro_amp import SVI, AmpTraceELBO
from pyro_amp.lightning import SVIModule
from pyro_amp.optim import Adam
from tests.helpers import values

X = torch.linspace(-1, 1, 24).view(12, 2)
Y = X @ torch.tensor([1.0, 2.0]) + 3


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.zeros_(self.line.weight)

    def forward(self, x, y):
        pyro.module("line", self.line)
        intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(X), subsample=torch.arange(len(x))):
            pyro.sample("y", dist.Normal(self.line(x)[:, 0] + intercept, 1.0), obs=y)


def build(kind=SVIModule, elbo=None):
    pyro.clear_param_store()
    model = Regression()
    return kind(
        model, AutoDelta(model, init_to_feasible), Adam({"lr": 0.1}), elbo or AmpTraceELBO()
    )


def expected_after(steps):
    build(SVI).fit(steps, (X, Y), progress=False)
    return values()


def loader(batch_size=12):
    return DataLoader(TensorDataset(X, Y), batch_size)


def trainer(folder, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(default_root_dir=folder, accelerator="cpu", **{**quiet, **options})


if __name__ == "__main__":
    folder, strategy = sys.argv[1:]
    # The reference comes last: autograd must not have run before a fork.
    module = build()
    runner = trainer(folder, max_epochs=5, devices=2, strategy=strategy)
    runner.fit(module, loader(6), loader(6))
    trained, median = values(), module.guide.median(X, Y)["intercept"]
    weight, steps = module.model.line.weight.detach().clone(), module.optim.get_state()
    expected = expected_after(5)
    torch.testing.assert_close(trained, expected)
    torch.testing.assert_close(
        (median, weight), (expected["AutoDelta.intercept"], expected["line$$$weight"])
    )
    assert {state["state"][0]["step"].item() for state in steps.values()} == {5}
    print("passed")
