"""The two-line change against stock Pyro."""

import functools

import torch
from torch import nn

from benchmarks import contenders, workloads
from benchmarks.measure import THREAD_COUNTS, duration, peak_bytes, race, table, threads


class _ByHand(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def _by_hand():
    model, guide, args = workloads.vae(hidden=2048, batch=8192)
    for cell in (*model.__closure__, *guide.__closure__):
        if isinstance(cell.cell_contents, nn.Sequential):
            cell.cell_contents = _ByHand(*cell.cell_contents)
    return model, guide, args


def speed() -> None:
    rows = []
    for name in ("eight_schools", "vae", "wide_vae"):
        workload = getattr(workloads, name)
        for count in THREAD_COUNTS:
            with threads(count):
                field = {
                    "stock": contenders.stock(workload),
                    "ours": contenders.ours(workload, compile=False),
                    "bfloat16": contenders.ours(workload, dtype=torch.bfloat16, compile=False),
                    "autocast": contenders.plain_autocast(workload),
                }
                stock, *rest = race(field, rounds=7 if name == "wide_vae" else 21).values()
            rows.append([f"`{name}`", count, duration(stock), *(f"{stock / t:.2f}x" for t in rest)])
    header = ["workload", "threads", "stock step", "ours", "ours, bfloat16", "plain autocast"]
    table("The two-line change", header, rows)


def memory() -> None:
    rows = []
    large = functools.partial(workloads.vae, hidden=2048, batch=8192)
    for name, workload in (("`nn.Sequential`", large), ("hand-written `forward`", _by_hand)):
        exact = peak_bytes(contenders.stock(workload))
        low = peak_bytes(contenders.ours(workload, dtype=torch.bfloat16, compile=False))
        rows.append([name, f"{exact / 1e6:.0f} MB", f"{low / exact:.2f}"])
    table(
        "Peak step memory of `vae(hidden=2048, batch=8192)`",
        ["networks", "stock", "bfloat16 / stock"],
        rows,
    )
