"""Programs as people write them, and the callers of a loss other than `SVI.step`."""

import contextlib
import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import pyro_amp
from benchmarks import workloads
from benchmarks.measure import Contender, duration, race, table, threads
from benchmarks.programs import PROGRAMS, REALISTIC
from benchmarks.programs.base import Program

LONG_RUN = 100_000


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, PYRO_AMP_CACHE_DIR=folder),
    ):
        yield


def _svi(program: Program, loss: object = None) -> pyro.infer.SVI:
    """Stock Pyro's, unless it is given one of our losses."""
    runner, library = (
        (pyro.infer.SVI, pyro.optim) if loss is None else (pyro_amp.SVI, pyro_amp.optim)
    )
    return runner(program.model, program.guide, library.Adam({"lr": 1e-3}), loss or program.loss())


class _Trainer(Contender):
    """Ours takes the back end of a run of `steps`. `waited` is what its first steps took."""

    def __init__(self, builder: Callable[[], Program], steps: int | None = None) -> None:
        def build() -> Callable:
            program = builder()
            self.loss = None if steps is None else program.our_loss(compile="strict")
            if steps:
                self.loss.objective.expect(steps)
            svi = _svi(program, self.loss)
            self._start = time.perf_counter()
            return partial(svi.step, *program.args)

        super().__init__(build)
        self.waited = time.perf_counter() - self._start


def programs() -> None:
    rows, figures = [], []
    with threads(1), _empty_cache():
        _Trainer(partial(PROGRAMS["custom_loss"], 1))  # Pays for stock Pyro's lazy imports.
        for name, builder in PROGRAMS.items():
            build = partial(builder, REALISTIC)
            runs = {"stock": _Trainer(build), "short": _Trainer(build, 0)}
            runs["long"] = _Trainer(build, LONG_RUN)
            step = race(runs, rounds=3, seconds=0.1)
            ratios = [step["stock"] / step[run] for run in ("short", "long")]
            break_evens = [
                (runs[run].waited - runs["stock"].waited) / (step["stock"] - step[run]) + 3
                if step[run] < step["stock"]
                else math.inf
                for run in ("short", "long")
            ]
            figures.append([*ratios, *break_evens])
            backend = runs["long"].loss.compile_status.backend
            rows.append([name, duration(step["stock"]), *_cells(figures[-1]), backend])
    rows.append(["median", "", *_cells(list(map(statistics.median, zip(*figures)))), ""])
    table(
        "Programs like Pyro's examples: one thread, an empty cache, break-even in steps",
        ["program", "stock step", "first steps", "long run"]
        + ["break-even, first steps", "break-even, long run", "back end"],
        rows,
    )


def _cells(figures: list[float]) -> list[str]:
    return [*(f"{x:.1f}x" for x in figures[:2]), *(f"{x:.0f}" for x in figures[2:])]


def _location(x: torch.Tensor) -> None:
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(mean, 1.0), obs=x)


def _censored(x: torch.Tensor) -> None:
    """A draw decides how many rows count, so hardly two steps have the same shapes."""
    _location(x[torch.rand(len(x)) < 0.1 + torch.rand(()) / 2])


def _whole_runs(model: Callable, batches: list[torch.Tensor]) -> list[str]:
    """Both runs in turns, from nothing, so that every capture and check counts."""
    scopes, seconds = [{"params": {}, "constraints": {}} for _ in range(2)], []
    programs = [Program(model, AutoNormal(model), ()) for _ in range(2)]
    runs = [_svi(programs[0]), _svi(programs[1], programs[1].our_loss(compile=True))]
    for start in range(0, len(batches), 100):
        for index, svi in enumerate(runs):
            with pyro.get_param_store().scope(scopes[index]):
                began = time.perf_counter()
                for batch in batches[start : start + 100]:
                    svi.step(batch)
                seconds.append(time.perf_counter() - began)
    stock, ours, half = seconds[::2], seconds[1::2], len(seconds) // 4
    ratios = [f"{sum(stock[start:]) / sum(ours[start:]):.2f}x" for start in (0, half)]
    return [str(len(batches)), duration(sum(stock)), *ratios]


def changing_shapes() -> None:
    with threads(1), _empty_cache(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Running uncompiled")
        _Trainer(partial(PROGRAMS["custom_loss"], 1))
        sizes = _whole_runs(_location, [torch.randn(rows) for rows in range(20, 50)] * 100)
        missing = _whole_runs(_censored, [torch.randn(5000)] * 3000)
    table(
        "Whole runs whose shapes change: one thread, an empty cache",
        ["run", "steps", "stock", "ours", "ours, second half"],
        [["thirty batch sizes", *sizes], ["another shape in every step", *missing]],
    )


def _torch_loop(elbo: Trace_ELBO, **options: bool) -> Callable:
    model, guide, args = workloads.hierarchical()
    params = pyro_amp.materialize(model, guide, args).values()
    optimizer = torch.optim.Adam(params, lr=1e-3, **options)

    def step() -> None:
        optimizer.zero_grad()
        elbo.differentiable_loss(model, guide, *args).backward()
        optimizer.step()

    return step


def _evaluation(elbo: Trace_ELBO) -> Callable:
    model, guide, args = workloads.hierarchical()
    return partial(pyro.infer.SVI(model, guide, pyro.optim.Adam({}), elbo).evaluate_loss, *args)


def callers() -> None:
    rows = []
    loops = {
        "`differentiable_loss` with `torch.optim.Adam`": _torch_loop,
        "the same, with `fused=True`": partial(_torch_loop, fused=True),
        "`evaluate_loss`": _evaluation,
    }
    for name, loop in loops.items():
        with threads(1), _empty_cache():
            elbo = pyro_amp.AmpTraceELBO(compile=True)
            runs = {"stock": Contender(partial(loop, Trace_ELBO()))}
            runs["ours"] = ours = Contender(partial(loop, elbo))
            with ours.active():
                for _ in range(2000):  # Nobody announces these calls, so they earn their back end.
                    ours.step()
            call = race(runs, rounds=31, seconds=0.1)
        ratio = f"{call['stock'] / call['ours']:.1f}x"
        rows.append([name, duration(call["stock"]), ratio, elbo.compile_status.backend])
    table(
        "Other callers, on `hierarchical`: one thread", ["call", "stock", "ours", "back end"], rows
    )
