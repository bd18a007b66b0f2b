"""Draws from a fitted posterior, and their summaries."""

import statistics
import subprocess
import sys
import time
from functools import partial
from itertools import product

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import config_enumerate, infer_discrete
from pyro.infer.autoguide import AutoNormal

import pyro_amp
from benchmarks import workloads
from benchmarks.measure import Contender, duration, peak_bytes_of, race, table, threads

LIBRARIES = {"stock": pyro.infer, "ours": pyro_amp}


def regression(x, group, y=None):
    """`workloads.hierarchical`, written so that it survives the padding of Pyro's `Predictive`."""
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([20]).to_event(1))
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", 100):
        intercept = pyro.sample("intercept", dist.Normal(mean, spread))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=(x * weight).sum(-1) + intercept[group]), obs=y)


def _predicting(library: str, count: int, anew: bool):
    x, group, y = workloads.hierarchical(rows=1000)[2]
    guide = AutoNormal(regression)
    guide(x, group, y)
    make = partial(LIBRARIES[library].Predictive, regression, guide=guide, num_samples=count)
    return (lambda: make()(x, group)) if anew else partial(make(), x, group)


@config_enumerate
def mixture(x):
    centres = pyro.sample("centres", dist.Normal(torch.tensor([-3.0, 0.0, 3.0]), 1.0).to_event(1))
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Normal(centres[z], 1.0), obs=x)


def _assigning(library: str, anew: bool):
    """500 draws of a mixture's assignments, which its guide leaves out."""
    x = 3 * torch.randn(1000)
    (guide := AutoNormal(poutine.block(mixture, hide=["z"])))(x)

    @torch.no_grad()
    def one_draw():
        replayed = poutine.replay(mixture, poutine.trace(guide).get_trace(x))
        trace = poutine.trace(infer_discrete(replayed, first_available_dim=-2)).get_trace(x)
        return trace.nodes["z"]["value"]

    if library == "stock":
        return lambda: torch.stack([one_draw() for _ in range(500)])
    make = partial(pyro_amp.Predictive, mixture, guide=guide, num_samples=500, return_sites=["z"])
    return (lambda: make()(x)) if anew else partial(make(), x)


def rejection_sampler():
    pyro.sample("x", dist.SineBivariateVonMises(*torch.tensor([0.0, 0.0, 1.0, 1.0, 0.3])))


def branching_walk():
    place = torch.zeros(())
    for step in range(30):
        place = pyro.sample(f"x{step}", dist.Normal(place if place > 0 else -place, 1.0))


def _unbatched(library: str, model, count: int):
    return lambda: LIBRARIES[library].Predictive(model, num_samples=count)()


def _enumerated_and_unbatched() -> None:
    rows = []
    for anew in (True, False):
        field = {k: Contender(partial(_assigning, k, anew)) for k in LIBRARIES}
        stock, ours = race(field, rounds=3).values()
        rows.append(
            ["a new object" if anew else "a later call", duration(stock), f"{stock / ours:.1f}x"]
        )
    table(
        "500 draws of a mixture's 1,000 assignments, one thread",
        ["in", "a loop of `infer_discrete`", "speed-up"],
        rows,
    )
    rows = []
    for model, count in product((rejection_sampler, branching_walk), (60, 250)):
        field = {k: Contender(partial(_unbatched, k, model, count)) for k in LIBRARIES}
        stock, ours = race(field, rounds=3).values()
        rows.append(
            [f"`{model.__name__}`", str(count), *map(duration, (stock, ours, 1.2 * stock + 0.5))]
        )
    table(
        "Draws that cannot be batched, one thread",
        ["model", "draws", "Pyro", "ours", "1.2 x Pyro + 0.5 s"],
        rows,
    )


def _first_call(library: str) -> float:
    command = [sys.executable, "-m", "benchmarks.posterior", library]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def speed() -> None:
    rows = []
    with threads(1):
        for count, anew in ((2000, False), (100, True), (40, True), (10, True), (1, True)):
            field = {k: Contender(partial(_predicting, k, count, anew)) for k in LIBRARIES}
            stock, ours = race(field, rounds=3).values()
            rows.append([f"{count:,}", "a new object" if anew else "a later call", stock, ours])
        rows.insert(1, ["2,000", "the first call of a process", *map(_first_call, LIBRARIES)])
        table(
            "Predictive, a hierarchical regression of 1,000 rows, one thread",
            ["draws", "in", "Pyro", "speed-up"],
            [[*labels, duration(stock), f"{stock / ours:.1f}x"] for *labels, stock, ours in rows],
        )
        _enumerated_and_unbatched()
        pyro.clear_param_store()
        model, guide, args = workloads.spatial_counts(spots=500, genes=1000, types=15)
        guide(*args)
        rows = []
        for count in (1000, 10_000):
            run = partial(pyro_amp.summarize, model, guide, args, num_samples=count)
            start = time.perf_counter()
            kept = sum(site.mean.nbytes for site in run().values()) * count
            seconds, peak = time.perf_counter() - start, peak_bytes_of(run)
            rows.append(
                [f"{count:,}", duration(seconds), f"{peak / 1e6:.0f} MB", f"{kept / 1e6:.0f} MB"]
            )
        table(
            "summarize, `spatial_counts`",
            ["draws", "time", "peak memory", "the draws, if kept"],
            rows,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    call, start = _predicting(sys.argv[1], 2000, anew=True), time.perf_counter()
    call()
    print(time.perf_counter() - start)
