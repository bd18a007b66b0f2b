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
from pathlib import Path

import pyro
import torch

import pyro_amp
from benchmarks.compiled import workload_named
from benchmarks.measure import duration, table

SMALL, HEAVY = ("eight_schools", "hierarchical"), ("spatial_counts", "vae", "wide_vae")
PATIENCE, FEWEST_STEPS = 8.0, 12  # After so many seconds and steps, the rest is extrapolated.
PLOT = Path(__file__).parent.parent / "docs" / "time-to-posterior.png"


class Clock:
    """Is called after each step."""

    def __init__(self, patience: float = PATIENCE) -> None:
        self.times, self.losses, self._patience = [time.perf_counter()], [], patience

    def __call__(self, step: int, loss: float) -> bool:
        self.times.append(time.perf_counter())
        self.losses.append(loss)
        settled = self.times[FEWEST_STEPS // 2 :]
        return len(self.losses) >= FEWEST_STEPS and settled[-1] - settled[0] > self._patience

    def result(self, steps: int) -> dict:
        gaps = [b - a for a, b in zip(self.times, self.times[1:])]
        step = statistics.median(gaps[len(gaps) // 2 :])
        total = sum(gaps) + (steps - len(gaps)) * step
        return {"total": total, "step": step, "gaps": gaps, "losses": self.losses}


def _rate(name: str) -> float:
    return 0.001 if "vae" in name else 0.01


def _seconds(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _ours(name: str) -> tuple:
    model, guide, args = workload_named(name)()
    torch.set_num_threads(1)  # Some libraries change it as they load.
    elbo = pyro_amp.AmpTraceELBO(compile="strict")
    return pyro_amp.SVI(model, guide, pyro_amp.optim.Adam({"lr": _rate(name)}), elbo), args, elbo


def stock(name: str, steps: int, patience: float = PATIENCE) -> dict:
    model, guide, args = workload_named(name)()
    torch.set_num_threads(1)
    svi = pyro.infer.SVI(
        model, guide, pyro.optim.Adam({"lr": _rate(name)}), pyro.infer.Trace_ELBO()
    )
    clock = Clock(patience)
    for step in range(steps):
        if clock(step, svi.step(*args)):
            break
    return clock.result(steps)


def whole_stock(name: str, steps: int) -> dict:
    return stock(name, steps, float("inf"))


def fit(name: str, steps: int) -> dict:
    svi, args, _ = _ours(name)
    return {"total": _seconds(lambda: svi.fit(steps, args, progress=False))}


def steady(name: str, steps: int) -> dict:
    """A fit, and then the cost of further steps in `fit` and in a loop, checks included."""
    svi, args, _ = _ours(name)
    total = _seconds(lambda: svi.fit(steps, args, progress=False))
    in_fit = [_seconds(lambda: svi.fit(steps, args, progress=False)) for _ in range(5)]
    in_loop = [_seconds(lambda: [svi.step(*args) for _ in range(steps // 2)]) for _ in range(5)]
    fit_step, loop_step = statistics.median(in_fit) / steps, statistics.median(in_loop) * 2 / steps
    return {"total": total, "step": fit_step, "loop": loop_step}


def watched(name: str, steps: int) -> dict:
    """A fit whose steps are long enough to time one by one."""
    svi, args, elbo = _ours(name)
    clock, backends = Clock(), []

    def callback(step: int, loss: float) -> bool:
        backends.append(getattr(elbo.compile_status, "backend", None))
        return clock(step, loss)

    svi.fit(steps, args, callback=callback, progress=False)
    result = clock.result(steps)
    return {**result, "start": sum(result["gaps"][: 1 + backends.index(backends[-1])])}


def curve(name: str, steps: int) -> dict:
    svi, args, _ = _ours(name)
    clock = Clock(float("inf"))
    losses = svi.fit(steps, args, callback=clock, callback_every=50, progress=False)
    return {"gaps": clock.result(0)["gaps"], "losses": losses}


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


def _total(run: dict, steps: int) -> float:
    return sum(run["gaps"][:steps]) + max(steps - len(run["gaps"]), 0) * run["step"]


def _in_turns(tasks: list, name: str, steps: int, rounds: int = 5) -> list[dict]:
    """Each task's median figures, as one short run is at the mercy of the machine."""
    results = []
    for runs in zip(*([measure(task, name, steps) for task in tasks] for _ in range(rounds))):
        figures = runs[0].keys() & {"total", "step", "loop"}
        typical = sorted(runs, key=lambda run: run["step"])[rounds // 2]
        results.append(typical | {k: statistics.median(run[k] for run in runs) for k in figures})
    return results


def _small_models() -> None:
    steps, fits = [], []
    for name in SMALL:
        tasks = [stock, steady, numpyro] if importlib.util.find_spec("numpyro") else [stock, steady]
        theirs, ours, jax, *_ = *_in_turns(tasks, name, 10_000), {}
        others = ours["step"], ours["loop"], jax.get("step", float("nan"))
        ratios = [f"{theirs['step'] / seconds:.0f}x" for seconds in others]
        steps.append([f"`{name}`", duration(theirs["step"]), *ratios])
        for count in (300, 1000, 10_000):
            mine = (ours if count == 10_000 else measure(fit, name, count))["total"]
            other = duration(jax["total"]) if jax and count == 10_000 else ""
            wait = _total(theirs, count)
            fits.append(
                [
                    f"`{name}`",
                    f"{count:,}",
                    duration(wait),
                    duration(mine),
                    f"{wait / mine:.1f}x",
                    other,
                ]
            )
    table("A step", ["workload", "stock", "in `fit`", "`svi.step`", "NumPyro's scan"], steps)
    header = ["workload", "steps", "stock", "ours", "ratio", "NumPyro's `run`"]
    table("A whole fit, from an empty cache", header, fits)


def heavy_models(names=HEAVY) -> None:
    """With `BASELINE` set to the folder of another `pyro_amp`, compares steps with that too."""
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            theirs = measure(stock, name, 300)
            cold, warm = (measure(watched, name, 300, cache) for _ in range(2))
        starts = [f"{run['start'] / theirs['step']:.0f}" for run in (cold, warm)]
        ratios = [f"{theirs[key] / cold[key]:.1f}x" for key in ("step", "total")]
        rows.append([f"`{name}`", duration(theirs["step"]), *ratios, " / ".join(starts)])
        if baseline := os.getenv("BASELINE"):
            before = measure(watched, name, 300, library=baseline)["step"]
            rows[-1].append(f"{before / warm['step']:.2f}x")
    header = ["workload", "stock step", "a step", "300 steps", "start in stock steps, cold / warm"]
    table("Heavy models", header + ["against the baseline"] * bool(os.getenv("BASELINE")), rows)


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


def plot(name: str = "hierarchical", steps: int = 3000) -> None:
    """Draws the README's figure."""
    import matplotlib.pyplot as plt
    import numpy as np

    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for label, task in ("Pyro", whole_stock), ("NumPyro", numpyro), ("pyro_amp", curve):
        run = measure(task, name, steps)
        ends = np.cumsum(run["gaps"])
        seconds = np.interp(np.linspace(0, 1, steps), np.linspace(0, 1, len(ends)), ends)
        smooth = np.median(np.reshape(run["losses"], (-1, 10)), axis=1)
        axes.plot(seconds[9::10], smooth, label=f"{label}: {ends[-1]:.1f} s")
    axes.set(xlabel="seconds since the first step began, compiling included", ylabel="loss", xlim=0)
    axes.set_title(f"{steps:,} steps of a hierarchical regression, one core, empty caches")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PLOT, dpi=110)


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # XLA cannot be held to one thread in any other way.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    pyro.set_rng_seed(0)
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))))
