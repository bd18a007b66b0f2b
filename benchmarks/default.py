"""What the two changed lines gain by default, in a user's own loop and in many small fits."""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.optim import PyroOptim
from torch import Tensor

import pyro_amp
from benchmarks import contenders, workloads
from benchmarks.measure import Contender, Step, duration, race, table, threads

FIT_STEPS = 10_000
STOCK_STEPS = 60, 1000  # Of heavy models and of small ones. Longer runs are extrapolated.


def cpu_seconds() -> float:
    """Of this process and of the compilers that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _printing(workload: workloads.Workload) -> workloads.Workload:
    model, guide, args = workload
    return lambda *args: (print(end=""), model(*args)), guide, args


def _own_loop(name: str, is_ours: bool, steps: int) -> list[float]:
    """The seconds that have passed after each step, under Pyro's SVI."""
    import torch._dynamo  # noqa: F401  Pyro's first step imports it, which would flatter us.

    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    workload = getattr(workloads, name.removeprefix("printing "))()
    model, guide, args = _printing(workload) if name.startswith("printing") else workload
    start = cpu_seconds()
    library = pyro_amp.optim if is_ours else pyro.optim
    loss = pyro_amp.AmpTraceELBO() if is_ours else pyro.infer.Trace_ELBO()
    svi = pyro.infer.SVI(model, guide, library.Adam({"lr": 1e-3}), loss)
    return [(svi.step(*args), cpu_seconds() - start)[1] for _ in range(steps)]


def _in_a_new_process(cache: str, function: Callable, *arguments: object) -> list[float]:
    command = [sys.executable, "-m", __spec__.name, function.__name__, json.dumps(arguments)]
    environment = {**os.environ, "PYRO_AMP_CACHE_DIR": cache}
    return json.loads(subprocess.check_output(command, env=environment))


def _in_turns(name: str, steps: int) -> list[list[float]]:
    """The median seconds after each step: stock's, and ours with an empty and a warm cache."""
    rounds, is_small = [], steps == FIT_STEPS or name.startswith("printing")
    for _ in range(7 if is_small else 1):
        with tempfile.TemporaryDirectory() as cache:
            run = partial(_in_a_new_process, cache, _own_loop, name)
            stock = run(False, min(steps, STOCK_STEPS[is_small]))
            rounds.append([stock, run(True, steps), run(True, steps)])
    return [list(map(statistics.median, zip(*runs))) for runs in zip(*rounds)]


def own_loop() -> None:
    runs = {"eight_schools": 10_000, "hierarchical": 10_000, "spatial_counts": 1000}
    runs |= {"vae": 300, "wide_vae": 100, "printing hierarchical": 1000}
    rows = []
    for name, steps in runs.items():
        stock, cold, warm = _in_turns(name, steps)
        pace = (stock[-1] - stock[len(stock) // 2]) / (len(stock) - 1 - len(stock) // 2)
        stock += [stock[-1] + pace * extra for extra in range(1, steps - len(stock) + 1)]
        gains = [
            f"{stock[n - 1] / cold[n - 1]:.1f}x, {stock[n - 1] / warm[n - 1]:.1f}x"
            for n in (100, 1000, 10_000)
            if n <= steps
        ]
        excess, at = max(
            (ours - 1.15 * own, n) for n, (ours, own) in enumerate(zip(cold, stock), 1)
        )
        gains += [""] * (3 - len(gains))
        rows.append([f"`{name}`", duration(pace), *gains, f"{excess:.2f} s, at step {at}"])
    header = ["", "stock step", "100 steps", "1,000", "10,000", "most over 1.15 times stock"]
    table("The two lines in your own loop: gains with an empty cache, and a warm one", header, rows)


def warm_step() -> None:
    def default(workload: Callable, runner: type) -> Contender:
        contender = contenders.ours(workload, runner)
        with contender.active():
            for _ in range(600):
                contender.step()
        return contender

    rows = []
    for workload in workloads.eight_schools, workloads.hierarchical:
        with threads(1):
            field = {runner: default(workload, runner) for runner in (pyro.infer.SVI, pyro_amp.SVI)}
            stock, *ours = race({"stock": contenders.stock(workload), **field}, rounds=15).values()
        rows.append([f"`{workload.__name__}`", *(f"{stock / each:.0f}x" for each in ours)])
    table("A warm step", ["", "under Pyro's `SVI`", "under `pyro_amp.SVI`"], rows)


def _small_fit(is_ours: bool, steps: int) -> float:
    start = cpu_seconds()
    pyro.clear_param_store()
    model, guide, (effect, error) = workloads.eight_schools()
    args = effect + torch.randn(8), error
    if is_ours:
        svi = pyro_amp.SVI(model, guide, pyro_amp.optim.Adam({}), pyro_amp.AmpTraceELBO())
        svi.fit(steps, args, progress=False)
    else:
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
        for _ in range(steps):
            svi.step(*args)
    return cpu_seconds() - start


def _twenty_fits() -> list[float]:
    """The mean seconds of stock's and of ours, taken in turns."""
    torch.set_num_threads(1)
    _small_fit(False, 1)  # Pyro's first step imports much of torch, which would flatter us.
    rounds = [(_small_fit(False, 1000), _small_fit(True, 1000)) for _ in range(20)]
    return list(map(statistics.mean, zip(*rounds)))


def many_fits() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for label in "empty cache", "warm cache":
            stock, ours = _in_a_new_process(cache, _twenty_fits)
            rows.append([label, duration(stock), duration(ours), f"{stock / ours:.1f}x"])
    title = "Twenty 1,000-step fits of `eight_schools`, each with new objects, in a new process"
    table(title, ["", "stock", "ours", "gain"], rows)
    with threads(1):
        lengths = (10, 30, 100, 300, 800, 1000, 3000)
        rounds = [[_small_fit(True, steps) for steps in lengths] for _ in range(15)]
        times = list(map(statistics.median, zip(*rounds)))
    table("One such fit, by its steps", list(map(str, lengths)), [list(map(duration, times))])


def _in_fit(workload: Callable, optim: PyroOptim, **options: object) -> Contender:
    """One whose step is a `fit` of `FIT_STEPS` steps."""

    def build() -> Step:
        model, guide, args = workload()
        svi = pyro_amp.SVI(model, guide, optim, pyro_amp.AmpTraceELBO())
        if size := options.pop("batch_size", None):
            options["loader"], args = pyro_amp.Minibatches(*args, batch_size=size), ()
        return lambda: svi.fit(FIT_STEPS, args, progress=False, **options)

    return Contender(build)


def _batched_hierarchical() -> workloads.Workload:
    """`hierarchical` at 100,000 rows, whose model takes a batch of them."""
    data = workloads.hierarchical(rows=100_000)[2]

    def model(rows: Tensor, x: Tensor, group: Tensor, y: Tensor) -> None:
        weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([20]).to_event(1))
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", 100):
            intercept = pyro.sample("intercept", dist.Normal(mean, spread))
        with pyro.plate("rows", 100_000, subsample=rows):
            pyro.sample("y", dist.Bernoulli(logits=x @ weight + intercept[group]), obs=y)

    return model, AutoNormal(model), data


def inside_fit() -> None:
    def stock_on_batches() -> Step:
        model, guide, data = _batched_hierarchical()
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
        loader = pyro_amp.Minibatches(*data, batch_size=256)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        return lambda: svi.step(*next(batches))

    adam, schools, plain = pyro_amp.optim.Adam, workloads.eight_schools, workloads.hierarchical
    cosine = {"optimizer": torch.optim.Adam, "optim_args": {}, "T_max": 10**6}
    with threads(1):
        field = {
            "stock schools": contenders.stock(schools),
            "stock": contenders.stock(plain),
            "stock batches": Contender(stock_on_batches),
            "schools": _in_fit(schools, adam({})),
            "constant": _in_fit(plain, adam({})),
            "cosine": _in_fit(
                plain, pyro_amp.optim.CosineAnnealingLR(cosine), scheduler_interval="step"
            ),
            "batches": _in_fit(_batched_hierarchical, adam({}), batch_size=256),
        }
        times = race(field)
    rows = [
        [label, duration(times[stock]), f"{times[stock] / times[ours] * FIT_STEPS:.0f}x"]
        for label, stock, ours in [
            ("`eight_schools`", "stock schools", "schools"),
            ("`hierarchical`", "stock", "constant"),
            ("the same, with a cosine rate", "stock", "cosine"),
            ("100,000 rows in `Minibatches` of 256", "stock batches", "batches"),
        ]
    ]
    table("A step inside `fit`", ["", "stock step", "gain"], rows)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
