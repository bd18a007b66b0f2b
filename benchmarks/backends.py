"""The back ends side by side, and how near the C one comes to the limits of the machine."""

import importlib.util
import os
import statistics
import tempfile
from unittest import mock

import torch

import pyro_amp
from benchmarks import contenders, waiting, workloads
from benchmarks.measure import Contender, duration, race, table, threads
from pyro_amp.jit import Jit, tiers
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.inductor import INDUCTOR
from pyro_amp.jit.backends.replay import REPLAY


def _only(backend):
    """Whatever is first compiled inside keeps this back end."""
    return mock.patch.object(tiers, "BACKENDS", [backend._replace(break_even=lambda graph: 0)])


def _compiled(backend, workload) -> Contender:
    with _only(backend):
        return contenders.compiled(workload)


def speed() -> None:
    rows = []
    with threads(1), tempfile.TemporaryDirectory() as cache:
        folders = {"PYRO_AMP_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        for name in ("eight_schools", "hierarchical", "vae", "spatial_counts"):
            workload = getattr(workloads, name)
            with mock.patch.dict(os.environ, folders):
                field = {b.name: _compiled(b, workload) for b in (REPLAY, C, INDUCTOR)}
            times = race({"stock": contenders.stock(workload), **field})
            gains = [f"{times['stock'] / times[key]:.3g}x" for key in field]
            rows.append([f"`{name}`", duration(times["stock"]), *gains])
    table("`svi.step` on each back end", ["", "stock", "replay", "C", "Inductor"], rows)


def _fitting(workload, steps: int) -> Contender:
    """Its step is a whole `fit` of so many."""

    def build():
        model, guide, args = workload()
        elbo = pyro_amp.AmpTraceELBO(compile="strict")
        svi = pyro_amp.SVI(model, guide, pyro_amp.optim.Adam({"lr": 1e-3}), elbo)
        return lambda: svi.fit(steps, args, progress=False)

    return Contender(build)


def float64() -> None:
    rows = []
    for name, steps in ("hierarchical", 3000), ("spatial_counts", 200):
        workload, row = getattr(workloads, name), [f"`{name}`"]
        for dtype in torch.float64, torch.float32:
            torch.set_default_dtype(dtype)
            with threads(1):
                field = {"stock": contenders.stock(workload), "ours": _fitting(workload, steps)}
                stock, ours = race(field, rounds=3).values()
            row += [duration(stock), f"{stock * steps / ours:.3g}x"]
        rows.append(row)
    header = ["", "stock, float64", "ours", "stock, float32", "ours"]
    table("A step inside `fit`, against stock Pyro in the same dtype", header, rows)


def against_baseline() -> None:
    """Compares with the `pyro_amp` in the folder that `BASELINE` names, in new processes."""
    if not (baseline := os.getenv("BASELINE")):
        return print("\nSet BASELINE to the folder of another pyro_amp, to compare with it.")
    runs = {"eight_schools": 5000, "hierarchical": 3000, "spatial_counts": 200}
    runs |= {"vae": 60, "wide_vae": 4}
    rows = []
    for name, steps in (runs | {"cell2location": 200}).items():
        if name in runs or importlib.util.find_spec(name):
            pairs = [
                [waiting.measure(waiting.steady, name, steps, library=x) for x in (baseline, "")]
                for _ in range(3)
            ]
            gains = [[old[key] / new[key] for old, new in pairs] for key in ("step", "total")]
            rows.append([f"`{name}`", steps, *(f"{statistics.median(x):.2f}x" for x in gains)])
    header = ["", "steps", "a step inside `fit`", "the first `fit`, with an empty cache"]
    table("Speed against the baseline", header, rows)


def _in_c(function, *args) -> Contender:
    jit = Jit(function, mode="strict")
    with _only(C):
        return Contender(lambda: lambda: jit(*args))


def _special_functions(counts, shape, rate):
    """The six that GammaPoisson and its gradient need for each count."""
    total = counts + shape
    logs = total.log() + rate.log() + (rate + 1).log()
    return ((counts + 1).lgamma() + (total + 1).lgamma() + (total + 1).digamma() + logs).sum()


def _products(abundance, signatures, gradient):
    return (abundance @ signatures)[0], gradient @ signatures.t()


def limits() -> None:
    with threads(1):
        counts, signatures = workloads.spatial_counts()[2]
        shape, rate = torch.rand(counts.shape[1]) + 1, torch.rand_like(counts) + 0.1
        abundance = torch.rand(len(counts), len(signatures))
        mean, gradient = torch.empty_like(counts), torch.empty_like(counts)

        def traffic():
            torch.add(mean.fill_(1), counts, out=gradient).sum()

        times = race(
            {
                "memory traffic alone": Contender(lambda: traffic),
                "special functions alone": _in_c(_special_functions, counts, shape, rate),
                "two products alone": _in_c(_products, abundance, signatures, rate),
                "the whole step": _compiled(C, workloads.spatial_counts),
            }
        )
    whole = times["the whole step"]
    rows = [[name, duration(seconds), f"{seconds / whole:.0%}"] for name, seconds in times.items()]
    table("What bounds `spatial_counts`", ["", "time", "of the step"], rows)
