"""The back ends side by side, and how near the C one comes to the limits of the machine."""

import os
import tempfile
from unittest import mock

import torch

from benchmarks import contenders, workloads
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
