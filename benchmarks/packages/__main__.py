"""Prints the table of docs/no-edit.md: CPU time after imports, each run in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import describe_machine
from benchmarks.packages.programs import PROGRAMS

ROOT = Path(__file__).parents[2]


def run(name: str, *launcher: str) -> tuple[float, np.ndarray, list[str]]:
    """The seconds, the answer, and the launcher's report. The cache of compiled code is empty."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
        settings = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYRO_AMP_CACHE_DIR": f"{folder}/c"}
        done = subprocess.run(
            [sys.executable, *launcher, "-m", "benchmarks.packages.programs", name, "result.json"],
            cwd=folder,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-5000:]}")
        seconds, answer = json.loads(Path(folder, "result.json").read_text())
    report = [line for line in done.stderr.splitlines() if line.startswith("pyro_amp: ")]
    return seconds, np.array(answer), report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packages", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(PROGRAMS)}; by default all")
    names = parser.parse_args().names or list(PROGRAMS)
    if unknown := set(names) - PROGRAMS.keys():
        parser.error(f"no such package: {', '.join(unknown)}")
    print(describe_machine())
    print("\n| Package | Stock, s | Launcher, s | Gain | Difference of the answers |")
    print("|---|---|---|---|---|")
    reports = []
    for name in names:
        stock, expected, _ = run(name)
        ours, answer, report = run(name, "-m", "pyro_amp")
        difference = np.linalg.norm(answer - expected) / np.linalg.norm(expected)
        cells = f"{stock:.1f} | {ours:.1f} | {stock / ours:.2f}x | {difference:.0e}"
        print(f"| {name} | {cells} |", flush=True)
        reports += report
    print("", *reports, sep="\n")


if __name__ == "__main__":
    main()
