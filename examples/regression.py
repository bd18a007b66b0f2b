"""Fit one hierarchical regression with stock Pyro and with pyro_amp, and compare the whole wait."""

import argparse
import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from tqdm.auto import trange

import pyro_amp

ROWS, FEATURES, GROUPS = 2000, 5, 30


def model(x, group, y=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([FEATURES]).to_event(1))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", GROUPS):
        intercept = pyro.sample("intercept", dist.Normal(0.0, spread))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Bernoulli(logits=x @ weight + intercept[group]), obs=y)


def with_pyro(guide, data, steps):
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
    for _ in trange(steps, unit="step"):
        svi.step(*data)


def with_pyro_amp(guide, data, steps):
    elbo = pyro_amp.AmpTraceELBO()
    pyro_amp.SVI(model, guide, pyro_amp.optim.Adam({"lr": 0.01}), elbo).fit(steps, data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    pyro.set_rng_seed(0)
    x, group = torch.randn(ROWS, FEATURES), torch.randint(GROUPS, (ROWS,))
    data, seconds = (x, group, model(x, group)), []
    for name, fit in ("pyro_amp", with_pyro_amp), ("stock Pyro", with_pyro):
        pyro.clear_param_store()
        pyro.set_rng_seed(1)
        guide, start = AutoNormal(model), time.perf_counter()
        fit(guide, data, steps)
        seconds.append(time.perf_counter() - start)
        weights = ", ".join(f"{weight:.4f}" for weight in guide.median()["weight"])
        print(f"{name}: {seconds[-1]:.1f} s, posterior median weights {weights}")
    print(f"pyro_amp was {seconds[1] / seconds[0]:.1f} times as fast, compiling included.")


if __name__ == "__main__":
    main()
