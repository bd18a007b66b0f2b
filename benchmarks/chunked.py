"""The memory of a full-batch step taken in chunks."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

import pyro_amp
from benchmarks.measure import Contender, duration, peak_bytes, race, table, threads

CELLS, GENES = 5000, 1000


def _elbo(compile: object) -> pyro_amp.AmpTraceELBO:
    """If compiled, it is on the back end of a long run from the first step."""
    elbo = pyro_amp.AmpTraceELBO(compile=compile)
    elbo.objective.expect(10**6)
    return elbo


def _cells(rows, counts):
    return pyro.plate("cells", CELLS, subsample=rows, dim=-1)


def _model(rows, counts):
    mean = pyro.sample("mean", dist.Gamma(2.0, 1.0).expand([GENES]).to_event(1))
    shape = pyro.sample("shape", dist.Gamma(4.0, 1.0).expand([GENES]).to_event(1))
    with _cells(rows, counts):
        depth = pyro.sample("depth", dist.Gamma(20.0, 20.0))
        likelihood = dist.GammaPoisson(shape, shape / (mean * depth[:, None]))
        pyro.sample("counts", likelihood.to_event(1), obs=counts)


def _contender(chunks: int, compile: object) -> Contender:
    def build():
        counts, rows = torch.poisson(torch.full((CELLS, GENES), 2.0)), torch.arange(CELLS)
        guide, elbo = (
            AutoNormal(_model, create_plates=_cells),
            _elbo(compile),
        )
        svi = pyro_amp.SVI(_model, guide, pyro_amp.optim.Adam({}), elbo)
        if chunks == 1:
            return lambda: svi.step(rows, counts)
        return lambda: svi.step_chunked(((r, counts[r]) for r in rows.chunk(chunks)), "cells")

    return Contender(build)


def memory() -> None:
    rows = []
    with threads(1):
        for name, compile in (("eager", False), ("compiled", "strict")):
            field = {chunks: _contender(chunks, compile) for chunks in (1, 10)}
            whole, parts = map(peak_bytes, field.values())
            times = map(duration, race(field, rounds=3).values())
            rows.append(
                [
                    name,
                    f"{whole / 1e6:.0f} MB",
                    f"{parts / 1e6:.0f} MB",
                    f"{whole / parts:.1f}x",
                    " / ".join(times),
                ]
            )
    header = ["step", "whole", "ten chunks", "saving", "time, whole / chunks"]
    table("Peak memory of a count model, 5,000 cells x 1,000 genes", header, rows)
