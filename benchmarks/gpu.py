"""The three speed targets for a GPU. On a CPU the workloads are small, and nothing is judged."""

import importlib
import os
import time
from functools import partial
from unittest import mock

import pyro
import torch

import pyro_amp
from benchmarks import contenders, workloads
from benchmarks.measure import duration, peak_bytes, race, table
from pyro_amp.jit.backends.cuda_graphs import SWITCH

_HEADER = ["ours", "stock step", "our step", "speed-up", "target"]
_SECONDS_OF_FIT, _BLOCK = 3.0, 200


def _is_gpu() -> bool:
    return torch.get_default_device().type != "cpu"


def _target(text: str, is_met: bool) -> str:
    return f"{text}: {'met' if is_met else 'MISSED'}" if _is_gpu() else "none on a CPU"


def _row(name: str, stock: float, ours: float, target: float) -> list[str]:
    verdict = _target(f"{target}x", stock / ours >= target)
    return [name, duration(stock), duration(ours), f"{stock / ours:.1f}x", verdict]


def wide_vae() -> None:
    workload = workloads.wide_vae if _is_gpu() else workloads.vae
    field = {
        "stock": contenders.stock(workload),
        "not compiled": contenders.ours(workload, compile=False),
        "compiled": contenders.compiled(workload, pyro.infer.SVI),
    }
    times = race(field, rounds=5)
    stock = times.pop("stock")
    rows = [_row(name, stock, seconds, 3) for name, seconds in times.items()]
    table(f"`{workload.__name__}`, with our loss and optimizer in Pyro's `SVI`", _HEADER, rows)


def cell2location() -> None:
    sizes = {"spots": 4000, "genes": 12_000} if _is_gpu() else {"spots": 400, "genes": 1200}
    try:
        name = "cell2location"
        workload = importlib.import_module("benchmarks.cell2location_workload").workload
    except Exception as error:  # It needs particular versions of many packages.
        print(f"\ncell2location did not import ({error!r}), so a model like it takes its place.")
        name, workload = "`spatial_counts`", workloads.spatial_counts
    workload = partial(workload, **sizes)
    field = {"stock": contenders.stock(workload), "ours": contenders.compiled(workload)}
    row = _row("compiled", *race(field, rounds=5).values(), 5)
    memory = peak_bytes(field["ours"]) / peak_bytes(field["stock"])
    table(
        f"{name}, {sizes['spots']:,} spots x {sizes['genes']:,} genes",
        [*_HEADER, "memory / stock", "target"],
        [[*row, f"{memory:.2f}", _target("0.5", memory <= 0.5)]],
    )


def _under_fit() -> tuple[str, float]:
    """The back end of a long `fit`, and its seconds a step once that has been compiled."""
    pyro.clear_param_store()
    model, guide, args = workloads.eight_schools()
    elbo, moments = pyro_amp.AmpTraceELBO(compile="strict"), []

    def has_run_enough(step: int, loss: float) -> bool:
        moments.append(time.perf_counter())
        return moments[-1] - moments[0] > _SECONDS_OF_FIT

    svi = pyro_amp.SVI(model, guide, pyro_amp.optim.Adam({"lr": 1e-3}), elbo)
    svi.fit(10**7, args, callback=has_run_enough, callback_every=_BLOCK, progress=False)
    return elbo.compile_status.backend, (moments[-1] - moments[0]) / (len(moments) - 1) / _BLOCK


def eight_schools() -> None:
    stock = race({"stock": contenders.stock(workloads.eight_schools)}, rounds=5)["stock"]
    table("`eight_schools` under `fit`", _HEADER, [])
    for setting in ("0", "1") if _is_gpu() else ("0",):
        with mock.patch.dict(os.environ, {SWITCH: setting}):
            backend, seconds = _under_fit()
        print(f"| {' | '.join(_row(backend, stock, seconds, 50))} |", flush=True)
