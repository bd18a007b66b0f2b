"""cell2location's whole pipeline, stock and with `accelerate`, each in a process with no cache."""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import pyro_amp
from benchmarks.measure import duration, table

EPOCHS = {"RegressionModel": 250, "Cell2location": 30_000}


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _measured(call) -> tuple[float, int]:
    """Seconds, and the most memory added."""
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that training has freed would be used unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets this process's peak.
    before, start = _resident_bytes("VmRSS"), time.perf_counter()
    call()
    return time.perf_counter() - start, _resident_bytes("VmHWM") - before


def _run(is_ours: bool, fraction: float) -> dict:
    import scvi
    from cell2location.models import Cell2location, RegressionModel

    from benchmarks.cell2location_workload import reference_cells, simulate
    from pyro_amp.scvi import accelerate

    torch.set_num_threads(1)
    scvi.settings.seed = 0
    spots, signatures = simulate(spots=500, genes=1000, types=15)
    cells = reference_cells(signatures, 6000)
    stages, overheads, spans, step = {}, {}, [], pyro_amp.SVI.step

    def timed_step(*args, **kwargs):
        start, loss = time.perf_counter(), step(*args, **kwargs)
        spans.append((start, time.perf_counter()))
        return loss

    pyro_amp.SVI.step = timed_step

    def fit_and_export(model):
        name = type(model).__name__
        scvi.settings.seed = 0
        model = accelerate(model) if is_ours else model
        epochs = round(EPOCHS[name] * fraction)
        stages[f"`{name}.train`"] = _measured(lambda: model.train(max_epochs=epochs))
        stages[f"`{name}.export_posterior`"] = _measured(
            lambda: model.export_posterior(model.adata)
        )
        if late := spans[len(spans) // 2 :]:
            overheads[name] = (late[-1][1] - late[0][0]) / sum(end - start for start, end in late)
        spans.clear()

    RegressionModel.setup_anndata(cells, labels_key="type")
    fit_and_export(RegressionModel(cells))
    Cell2location.setup_anndata(spots)
    learned = cells.varm["means_per_cluster_mu_fg"]
    fit_and_export(Cell2location(spots, learned, N_cells_per_location=10, detection_alpha=20))
    abundances = spots.obsm["means_cell_abundance_w_sf"].to_numpy().ravel().tolist()
    return {"stages": stages, "overheads": overheads, "abundances": abundances}


def _in_a_new_process(contender: str, fraction: float) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.pipeline", f"--fraction={fraction}", "--child"]
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "PYRO_AMP_CACHE_DIR"), folder)
        subprocess.run(
            [*command, contender, f"{folder}/result"],
            env=os.environ | caches,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return json.loads(Path(folder, "result").read_text())


def compare(fraction: float = 0.04) -> None:
    """Ours runs every epoch. Stock runs `fraction` of them, and its training time is scaled up."""
    stock, ours = _in_a_new_process("stock", fraction), _in_a_new_process("ours", 1)
    rows, totals = [], np.zeros(2)
    for stage, (theirs, their_bytes) in stock["stages"].items():
        mine, my_bytes = ours["stages"][stage]
        is_training = "train" in stage
        theirs /= fraction if is_training else 1
        totals += theirs, mine
        memory = "" if is_training else f"{their_bytes / 1e6:.0f} MB / {my_bytes / 1e6:.0f} MB"
        rows.append([stage, f"{theirs:.0f} s", duration(mine), f"{theirs / mine:.1f}x", memory])
    rows.append(["all", *(f"{t:.0f} s" for t in totals), f"{totals[0] / totals[1]:.1f}x", ""])
    header = ["stage", "stock", "ours", "speed-up", "added memory, stock / ours"]
    table(f"The pipeline, one thread; stock trained for {fraction:.0%} of the epochs", header, rows)
    for name, ratio in ours["overheads"].items():
        print(f"\nAn epoch of {name} takes {ratio:.2f} times as long as its steps.")
    alike = ours if fraction == 1 else _in_a_new_process("ours", fraction)
    found, expected = np.array(alike["abundances"]), np.array(stock["abundances"])
    correlation = np.corrcoef(found, expected)[0, 1]
    print(
        f"\nAfter equal epochs, mean abundances correlate at {correlation:.5f}"
        f" and differ by {np.linalg.norm(found - expected) / np.linalg.norm(expected):.2g}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fraction", type=float, default=0.04, help=compare.__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        contender, path = options.child
        Path(path).write_text(json.dumps(_run(contender == "ours", options.fraction)))
    else:
        compare(options.fraction)
