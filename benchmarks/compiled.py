"""The compiled step."""

import functools
import importlib.util

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks import contenders, workloads
from benchmarks.measure import THREAD_COUNTS, duration, peak_bytes, race, table, threads

WITH_NUMPYRO = ("eight_schools", "hierarchical", "spatial_counts")
SHORT_STEPS = ("eight_schools", "hierarchical", "vae")


def workload_named(name: str) -> contenders.Builder:
    if name == "cell2location":
        return importlib.import_module("benchmarks.cell2location_workload").workload
    return functools.partial(_many_sites, int(name)) if name.isdigit() else getattr(workloads, name)


def _many_sites(tensors: int) -> workloads.Workload:
    def model(y):
        level = 0.0
        for index in range(tensors // 2):
            level = pyro.sample(
                f"level{index}", dist.Normal(level + torch.zeros(8), 1.0).to_event(1)
            )
        pyro.sample("y", dist.Normal(level, 1.0).to_event(1), obs=y)

    return model, AutoNormal(model), (torch.randn(8),)


def _compare(names: list[str]) -> None:
    rows = []
    for name in names:
        workload = workload_named(name)
        for count in THREAD_COUNTS:
            with threads(count):
                field = {
                    "stock": contenders.stock(workload),
                    "ours": contenders.compiled(workload),
                    "stock SVI": contenders.compiled(workload, pyro.infer.SVI),
                    "jit": contenders.jit(workload),
                }
                # XLA cannot be held to one thread, so it runs beside the others on all.
                if (
                    name in WITH_NUMPYRO
                    and count == THREAD_COUNTS[-1]
                    and importlib.util.find_spec("numpyro")
                ):
                    field["numpyro"] = importlib.import_module(
                        "benchmarks.numpyro_workloads"
                    ).contender(name)
                times = race(field, rounds=21 if name in SHORT_STEPS else 9)
                if count == 1:
                    memory = f"{peak_bytes(field['ours']) / peak_bytes(field['stock']):.2f}"
            ratios = [
                f"{times['stock'] / times[k]:.1f}x" if k in times else ""
                for k in ("ours", "stock SVI", "jit", "numpyro")
            ]
            rows.append(
                [
                    f"`{name}`",
                    count,
                    duration(times["stock"]),
                    *ratios,
                    memory if count == 1 else "",
                ]
            )
    header = [
        "workload",
        "threads",
        "stock step",
        "ours",
        "ours, stock `SVI`",
        "`JitTrace_ELBO`",
        "NumPyro",
        "memory / stock",
    ]
    table("The compiled step", header, rows)


def speed() -> None:
    _compare([*WITH_NUMPYRO, "vae", "wide_vae"])


def cell2location() -> None:
    if importlib.util.find_spec("cell2location"):
        _compare(["cell2location"])
    else:
        print("\ncell2location is not installed: `make bench-cell2location` sets it up.")


def scaling() -> None:
    with threads(1):
        sizes = {n: functools.partial(workloads.spatial_counts, spots=n) for n in (1000, 10_000)}
        few, many = race({n: contenders.compiled(w) for n, w in sizes.items()}, rounds=5).values()
    rows = [
        [
            "`spatial_counts` step, 1,000 and 10,000 spots",
            duration(few),
            duration(many),
            f"{many / few:.1f}",
        ],
    ]
    table("At ten times the size", ["measure", "small", "large", "ratio"], rows)
