"""Timing and memory, always of several contenders side by side."""

import contextlib
import gc
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import pyro
import torch
from torch.profiler import ProfilerActivity, profile

from pyro_amp.precision.devices import fast_dtype

Step = Callable[[], object]


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Contender:
    """A step function with a param store of its own. Making it takes the first step."""

    def __init__(self, build: Callable[[], Step]) -> None:
        self._scope = {"params": {}, "constraints": {}}
        self._threads = torch.get_num_threads()
        with self.active():
            pyro.set_rng_seed(0)
            self.step = build()
        with self.active():
            self.first_step_seconds = _seconds(self.step, 1)
            for _ in range(3):
                self.step()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        torch.set_num_threads(self._threads)  # Some libraries change it as they load.
        with pyro.get_param_store().scope(self._scope):
            yield


def _seconds(step: Step, count: int) -> float:
    _synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    _synchronize()
    return (time.perf_counter() - start) / count


def race(
    contenders: Mapping[str, Contender], rounds: int = 9, seconds: float = 0.3
) -> dict[str, float]:
    """The median seconds a step, over rounds in which the contenders take turns."""
    counts, times = {}, {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            with contender.active():
                warm = _seconds(contender.step, 1)
                if name not in counts:
                    warm = min(warm, _seconds(contender.step, 5)) if warm < 0.01 else warm
                    counts[name] = max(1, round(seconds / warm))
                times[name].append(_seconds(contender.step, counts[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def peak_bytes(contender: Contender) -> int:
    """The most tensor memory that a step holds beyond parameters, optimizer state and data."""
    # Of two steps, at most one is a compiled step's rare check against the eager one.
    return min(_peak_bytes(contender) for _ in range(2))


def _peak_bytes(contender: Contender) -> int:
    from pyro_amp.jit.backends.base import Executable  # A baseline release may lack it.

    with contender.active():
        gc.collect()
        for candidate in gc.get_objects():
            if Executable in type(candidate).__mro__:  # Buffers kept from the last step count too.
                candidate.release_memory()
        return peak_bytes_of(contender.step)


def peak_bytes_of(step: Step) -> int:
    """The most tensor memory that one call adds."""
    if torch.get_default_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


ALL_THREADS = torch.get_num_threads()
THREAD_COUNTS = sorted({1, ALL_THREADS})


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def describe_machine() -> str:
    device, name = torch.get_default_device(), platform.processor()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif (info := Path("/proc/cpuinfo")).exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].partition(": ")[2] if lines else name
    return (
        f"{name}, {ALL_THREADS} threads, torch {torch.__version__}, Pyro {pyro.__version__}; "
        f"dtype=None means {fast_dtype(device)} here."
    )
