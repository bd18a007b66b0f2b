"""Time to a posterior: whole fits, each contender in a new process on one core.

`python -m benchmarks.waiting TASK WORKLOAD STEPS` is one such process, and prints JSON.
"""

import importlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import pyro
import torch

import pyro_amp
from benchmarks.compiled import workload_named
from benchmarks.measure import duration, table

SMALL, HEAVY = ("eight_schools", "hierarchical"), ("spatial_counts", "vae", "wide_vae")
PATIENCE, FEWEST_STEPS = 8.0, 12  # After so many seconds and steps, the rest is extrapolated.


class Clock:
    """Is called after each step."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, step: int, loss: float) -> bool:
        self.times.append(time.perf_counter())
        settled = self.times[FEWEST_STEPS // 2 :]
        return len(self.times) > FEWEST_STEPS and settled[-1] - settled[0] > PATIENCE

    def result(self, steps: int) -> dict:
        gaps = [b - a for a, b in zip(self.times, self.times[1:])]
        step = statistics.median(gaps[len(gaps) // 2 :])
        total = sum(gaps) + (steps - len(gaps)) * step
        return {"total": total, "step": step, "gaps": gaps}


def _rate(name: str) -> float:
    return 0.001 if "vae" in name else 0.01


def _seconds(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _ours(name: str, compile: str | bool = "auto") -> tuple:
    model, guide, args = workload_named(name)()
    torch.set_num_threads(1)  # Some libraries change it as they load.
    elbo = pyro_amp.AmpTraceELBO(compile=compile)
    return pyro_amp.SVI(model, guide, pyro_amp.optim.Adam({"lr": _rate(name)}), elbo), args, elbo


def stock(name: str, steps: int) -> dict:
    model, guide, args = workload_named(name)()
    torch.set_num_threads(1)
    svi = pyro.infer.SVI(
        model, guide, pyro.optim.Adam({"lr": _rate(name)}), pyro.infer.Trace_ELBO()
    )
    clock = Clock()
    for step in range(steps):
        if clock(step, svi.step(*args)):
            break
    return clock.result(steps)


def fit(name: str, steps: int) -> dict:
    svi, args, _ = _ours(name)
    return {"total": _seconds(lambda: svi.fit(steps, args, progress=False))}


def steady(name: str, steps: int) -> dict:
    """A fit, and then the cost of further steps. "strict" means the same to every release."""
    svi, args, _ = _ours(name, compile="strict")
    total, *later = (_seconds(lambda: svi.fit(steps, args, progress=False)) for _ in range(6))
    return {"total": total, "step": statistics.median(later) / steps}


def watched(name: str, steps: int) -> dict:
    """A fit whose steps are long enough to time one by one."""
    # With many tensors, the default would wait for longer than `PATIENCE` before it compiles.
    svi, args, elbo = _ours(name, True if name.isdigit() else "auto")
    clock, backends = Clock(), []

    def callback(step: int, loss: float) -> bool:
        backends.append(getattr(elbo.compile_status, "backend", None))
        return clock(step, loss)

    svi.fit(steps, args, callback=callback, progress=False)
    result = clock.result(steps)
    return {**result, "start": sum(result["gaps"][: 1 + backends.index(backends[-1])])}


def numpyro(name: str, steps: int) -> dict:
    return importlib.import_module("benchmarks.numpyro_workloads").run(name, steps, _rate(name))


def measure(task, name: str, steps: int, cache: str | None = None, library: str = "") -> dict:
    """In a new process. Without `cache`, all caches of compiled code are empty."""
    with tempfile.TemporaryDirectory() as empty:
        folders = dict.fromkeys(["PYRO_AMP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], cache or empty)
        path = os.pathsep.join(filter(None, [library, os.getcwd(), os.getenv("PYTHONPATH")]))
        command = [sys.executable, "-P", "-W", "ignore", "-m", __spec__.name]
        result = subprocess.run(
            [*command, task.__name__, name, str(steps)],
            env={**os.environ, **folders, "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            check=True,
        )
    return json.loads(result.stdout.splitlines()[-1])


def _small_models(steps: int = 10_000, rounds: int = 3) -> None:
    tasks = [stock, fit, numpyro] if importlib.util.find_spec("numpyro") else [stock, fit]
    rows = []
    for name in SMALL:
        runs = [[measure(task, name, steps)["total"] for task in tasks] for _ in range(rounds)]
        theirs, *others = map(statistics.median, zip(*runs))
        gains = [f"{duration(seconds)} ({theirs / seconds:.0f}x)" for seconds in others]
        rows.append([f"`{name}`", duration(theirs), *gains])
    header = ["", "stock", "`fit`", "NumPyro's `run`"][: 1 + len(tasks)]
    table(f"{steps:,} steps, from an empty cache", header, rows)


def heavy_models(names=HEAVY) -> None:
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            theirs = measure(stock, name, 300)
            cold, warm = (measure(watched, name, 300, cache) for _ in range(2))
        starts = [f"{run['start'] / theirs['step']:.0f}" for run in (cold, warm)]
        ratios = [f"{theirs[key] / cold[key]:.1f}x" for key in ("step", "total")]
        rows.append([f"`{name}`", duration(theirs["step"]), *ratios, " / ".join(starts)])
    header = ["workload", "stock step", "a step", "300 steps", "start in stock steps, cold / warm"]
    table("Heavy models", header, rows)


def _many_tensors() -> None:
    rows = []
    for name in ("200", "1000"):
        step, ours = measure(stock, name, 20)["step"], measure(watched, name, 10_000)
        waits = [f"{seconds / step:.0f}" for seconds in (ours["gaps"][0], ours["start"])]
        rows.append([name, duration(step), *waits, f"{step / ours['step']:.0f}x"])
    header = ["tensors", "stock step", "first step", "until the first step in C", "a step"]
    table("Many parameter tensors; waits in stock steps", header, rows)


def speed() -> None:
    _small_models()
    heavy_models()
    _many_tensors()


def cell2location() -> None:
    if importlib.util.find_spec("cell2location"):
        heavy_models(["cell2location"])


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # XLA cannot be held to one thread in any other way.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    pyro.set_rng_seed(0)
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))))
