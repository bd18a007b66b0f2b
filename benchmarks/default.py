"""What the two changed lines gain with every default, in a user's own loop and in many small fits."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import pyro
import torch

import pyro_amp
from benchmarks import contenders, workloads
from benchmarks.measure import Contender, duration, race, table, threads

STOCK_STEPS = 200  # Longer runs of stock Pyro are extrapolated from so many.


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


def _in_a_new_process(cache: str, *arguments: object) -> list[float]:
    command = [sys.executable, "-m", __spec__.name, json.dumps(arguments)]
    environment = {**os.environ, "PYRO_AMP_CACHE_DIR": cache}
    return json.loads(subprocess.check_output(command, env=environment))


def own_loop() -> None:
    runs = {"eight_schools": 10_000, "hierarchical": 10_000, "spatial_counts": 1000}
    runs |= {"vae": 300, "wide_vae": 60, "printing hierarchical": 1000}
    rows = []
    for name, steps in runs.items():
        with tempfile.TemporaryDirectory() as cache:
            stock = _in_a_new_process(cache, name, False, min(steps, STOCK_STEPS))
            cold, warm = (_in_a_new_process(cache, name, True, steps) for _ in range(2))
        pace = (stock[-1] - stock[len(stock) // 2]) / (len(stock) - 1 - len(stock) // 2)
        stock += [stock[-1] + pace * extra for extra in range(1, steps - len(stock) + 1)]
        gains = [
            f"{stock[n - 1] / cold[n - 1]:.1f}x, {stock[n - 1] / warm[n - 1]:.1f}x"
            for n in (min(n, steps) if n == 100 else n for n in (100, 1000, 10_000))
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


def many_fits() -> None:
    with threads(1):
        _small_fit(False, 1)
        ours, stock = [], []
        for _ in range(4):
            ours += [_small_fit(True, 1000) for _ in range(5)]
            stock.append(_small_fit(False, 1000))
        lengths = (10, 30, 100, 300, 800, 1000, 3000)
        times = [statistics.median(_small_fit(True, n) for _ in range(5)) for n in lengths]
    gain = f"{statistics.mean(stock) / statistics.mean(ours):.1f}x"
    row = [duration(statistics.mean(stock)), duration(statistics.mean(ours)), gain]
    table(
        "Twenty 1,000-step fits of `eight_schools`, each with new objects",
        ["stock", "ours", "gain"],
        [row],
    )
    table("One such fit, by its steps", list(map(str, lengths)), [list(map(duration, times))])


if __name__ == "__main__":
    print(json.dumps(_own_loop(*json.loads(sys.argv[1]))))
