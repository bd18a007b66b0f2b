"""Runs the GPU's tests and then its benchmarks within a time limit, and writes a report.

It installs nothing. Each part is a process of its own, so that a crash or a hang costs only that.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
_OWN_TESTS = "tests/devices/test_on_a_gpu.py", "tests/devices/test_cuda_rules.py"
_PACKAGES = "torch", "triton", "pyro-ppl", "numpy", "pytest", "hypothesis", "cell2location"
# Another environment has other warnings and plugins than ours.
_PYTEST = "-m pytest -q --tb=short --show-capture=no -p no:cacheprovider -o filterwarnings="
_PYTEST += " --disable-warnings --color=no"
_PYTEST += " --continue-on-collection-errors"
_IMPORTED = "<imported>"
_NAME_THE_GPU = (
    "import torch; torch.ones(1, device='cuda').item(); gpu = torch.cuda.get_device_properties(); "
    "print(f'{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}, '"
    "f'CUDA {torch.version.cuda}; {torch.cuda.device_count()} visible.')"
)
_MOST_LINES, _SECONDS_TO_STOP = 60, 4


class Part(NamedTuple):
    title: str
    weight: float  # Its share of the time that is left when it starts.
    arguments: list[str]


def _files_with_device_tests() -> dict[str, list[str]]:
    """For each, the packages that it imports and this environment lacks."""
    sources = {path: path.read_text() for path in sorted(ROOT.glob("tests/**/test_*.py"))}
    return {
        path.relative_to(ROOT).as_posix(): [
            name
            for name in sorted(set(re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE)))
            if importlib.util.find_spec(name) is None
        ]
        for path, source in sources.items()
        if re.search(r"def test_\w+\([^)]*\bdevice\b", source)
    }


def parts(device: str) -> list[Part]:
    """The most important first."""
    pytest, is_cpu = _PYTEST.split(), device == "cpu"
    own = [*pytest, *_OWN_TESTS, *["--stand-in"] * is_cpu]
    files = [name for name, missing in _files_with_device_tests().items() if not missing]
    others = [*pytest, *files, "-k", device]

    def benchmark(section: str, weight: float) -> Part:
        return Part(
            f"Benchmark {section}", weight, ["-m", "benchmarks", section, "--device", device]
        )

    return [
        Part("Tests of the device" + ", on a stand-in" * is_cpu, 7, own),
        Part("Other tests with a variant for the device", 7, others),
        benchmark("gpu-wide-vae", 4),
        benchmark("gpu-cell2location", 6),
        benchmark("gpu-eight-schools", 4),
    ]


def run(arguments: list[str], seconds: float) -> tuple[str, str]:
    """The verdict and the output. It has ended, with all that it started, within `seconds`."""
    if seconds <= _SECONDS_TO_STOP:
        return "out of time", ""
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
    environment["PYTHONWARNINGS"] = "ignore::SyntaxWarning"  # Pyro 1.9.1's, under Python 3.12.
    if "pytest" in arguments:  # cuDNN would round stock Pyro's float32 beyond our tolerances.
        environment["NVIDIA_TF32_OVERRIDE"] = "0"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log}
        process = subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options)
        try:
            verdict = "FAILED" if process.wait(seconds - _SECONDS_TO_STOP) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
        finally:
            _stop(process)
        log.seek(0)
        return verdict, log.read()


def _stop(process: subprocess.Popen) -> None:
    """An interrupt comes first, on which pytest still tells what it has found."""
    for number in signal.SIGINT, signal.SIGKILL:
        try:
            os.killpg(process.pid, number)
            process.wait(_SECONDS_TO_STOP / 2)
        except (ProcessLookupError, subprocess.TimeoutExpired):
            pass


def _shortened(output: str) -> str:
    output = output.replace(str(ROOT), ".").replace(sys.prefix, "<environment>")
    lines, half = [line[:200] for line in output.strip().splitlines()], _MOST_LINES // 2
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[:half], "...", *lines[-half:]])


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _can_start(device: str, seconds: float, tell: Callable[[str], None]) -> bool:
    probe = f"import pyro_amp, pytest; print({_IMPORTED!r})"
    verdict, output = run(["-c", probe + f"; {_NAME_THE_GPU}" * (device == "cuda")], seconds)
    has_imported, output = _IMPORTED in output, _shortened(output.replace(_IMPORTED, ""))
    if output:
        tell(output if verdict == "passed" else f"```text\n{output}\n```")
    if verdict == "out of time":
        tell(f"**Nothing ran: torch did not start within {seconds:.0f} s.** Try again.")
    elif not has_imported:
        tell("**Nothing ran.** Set PYTHON to a Python with torch 2.11 or later, Pyro and pytest.")
    elif verdict != "passed":
        tell(
            "**Nothing ran: this Python finds no usable GPU.** Use a machine that has one, and set "
            "PYTHON to a Python with a CUDA build of torch. DEVICE=cpu runs without a GPU."
        )
    return verdict == "passed"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=530, help="the limit for all parts")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    end = time.monotonic() + options.seconds
    with options.report.open("w") as report:

        def tell(text: str) -> None:
            for stream in sys.stdout, report:
                print(text, end="\n\n", file=stream, flush=True)

        tell(f"# pyro_amp on {options.device}")
        python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        tell(f"{python}; {', '.join(map(_version, _PACKAGES))}.")
        if not _can_start(options.device, min(options.seconds, 120), tell):
            return 1
        for name, missing in _files_with_device_tests().items():
            if missing:
                tell(f"Left out for lack of {' and '.join(missing)}: `{name}`.")
        waiting, unfinished = parts(options.device), []
        while waiting:
            start, weights, part = time.monotonic(), sum(p.weight for p in waiting), waiting.pop(0)
            # Few parts need all of their share, so each may borrow from those behind it.
            verdict, output = run(
                part.arguments, (end - start) * min(1.5 * part.weight / weights, 1)
            )
            is_table = verdict == "passed" and "benchmarks" in part.arguments
            word = "ran" if is_table else verdict  # Its table says whether it met the target.
            tell(f"## {part.title}: {word}, {time.monotonic() - start:.0f} s")
            tell(_shortened(output) if is_table else f"```text\n{_shortened(output)}\n```")
            unfinished += [f"{part.title} ({verdict})"] * (verdict != "passed")
        tell(f"**Did not pass:** {'; '.join(unfinished)}." if unfinished else "**All parts ran.**")
    print(f"Please paste {options.report} into an issue.")
    return int(bool(unfinished))


if __name__ == "__main__":
    sys.exit(main())
