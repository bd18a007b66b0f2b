"""What a checkpoint adds to a long fit of a small model."""

import statistics
import tempfile
import time
from pathlib import Path

import pyro

import pyro_amp
from benchmarks import workloads
from benchmarks.measure import duration, table, threads

STEPS, ROUNDS = 1_000_000, 3


def _seconds(steps: int, checkpoint: Path | None) -> float:
    """By the clock, so that waiting for the disk counts."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    model, guide, args = workloads.eight_schools()
    svi = pyro_amp.SVI(model, guide, pyro_amp.optim.Adam({"lr": 1e-3}), pyro_amp.AmpTraceELBO())
    start = time.perf_counter()
    svi.fit(steps, args, checkpoint=checkpoint, progress=False)
    return time.perf_counter() - start


def overhead() -> None:
    plain, saving = [], []
    with threads(1), tempfile.TemporaryDirectory() as folder:
        _seconds(2000, None)  # Fills the cache of compiled code.
        for index in range(ROUNDS):
            path = Path(folder, f"{index}.pt")
            plain.append(_seconds(STEPS, None))
            saving.append(_seconds(STEPS, path))
        megabytes = path.stat().st_size / 1e6
    without, with_one = statistics.median(plain), statistics.median(saving)
    table(
        f"{STEPS:,} steps of `eight_schools` in `fit`",
        ["no checkpoint", "with one", "ratio", "the file"],
        [
            [
                duration(without),
                duration(with_one),
                f"{with_one / without:.2f}",
                f"{megabytes:.1f} MB",
            ]
        ],
    )
