"""`spatial_counts` sharded over two one-thread ranks."""

import functools
import os
import statistics
import sys
import tempfile
import time
import timeit
from unittest import mock

import pyro
import torch
import torch.distributed as dist

import pyro_amp
from benchmarks import workloads
from benchmarks.measure import Contender, duration, table
from pyro_amp.distributed import DistributedSVI, shard
from pyro_amp.optim.state import moments_of
from pyro_amp.train.group import Group

# The network that the estimates assume: seconds for each hop, and bytes a second.
_LATENCY, _BANDWIDTH = 25e-6, 1.25e9
_DEVICES = 8, 64


def _contender(spots: int, compile: object, is_sharded: bool) -> Contender:
    def build():
        model, guide, (counts, signatures) = workloads.spatial_counts(spots=spots)
        kind = (
            functools.partial(DistributedSVI, shard_plate="spots") if is_sharded else pyro_amp.SVI
        )
        elbo = pyro_amp.AmpTraceELBO(compile=compile)
        elbo.objective.expect(10**6)  # So that it gets the back end of a long run.
        svi = kind(model, guide, pyro_amp.optim.Adam({}), elbo)
        return functools.partial(svi.step, shard(counts) if is_sharded else counts, signatures)

    return Contender(build)


def _state_bytes(contender: Contender) -> int:
    with contender.active():
        states = contender.step.func.__self__.optim.get_state().values()
        moments = [tensor for state in states for tensor in moments_of(state).values()]
        params = [param for _, param in pyro.get_param_store().named_parameters()]
    return sum(tensor.nbytes for tensor in [*params, *moments])


def _collectives(contender: Contender) -> list[int]:
    """The bytes of each."""
    watching = mock.patch.object(Group, "sum", autospec=True, side_effect=Group.sum)
    with contender.active(), watching as spy:
        contender.step()
    return [call.args[1].nbytes for call in spy.call_args_list]


def _seconds(contender: Contender | None, steps: int) -> float:
    """While one rank runs alone, the other sleeps at the barrier."""
    dist.barrier()
    slowest = torch.zeros(())
    if contender is not None:
        with contender.active():
            contender.step()  # Wakes the process and fills its caches.
            start = time.perf_counter()
            for _ in range(steps):
                contender.step()
            slowest += (time.perf_counter() - start) / steps
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def _overlap(contender: Contender) -> list[str]:
    """The local update, which could run during the collective; and the copies to take it back."""
    with contender.active():
        stored = dict(pyro.get_param_store().named_parameters())
    local = [p.detach().clone() for n, p in stored.items() if n.endswith(("depth", "abundance"))]
    for param in local:
        param.grad = torch.randn_like(param)
    adam = torch.optim.Adam(local, fused=True)
    adam.step()
    state = [*local, *(t for own in adam.state.values() for t in own.values() if t.dim())]
    works = adam.step, lambda: [tensor.clone() for tensor in state]
    return [duration(min(timeit.repeat(work, number=1, repeat=50))) for work in works]


def _estimates(half: float, two: float, sent: list[int]) -> list[str]:
    """The work divides evenly, what two ranks add stays, and each collective is a ring."""
    cells = []
    for n in _DEVICES:
        ring = 2 * (n - 1) * (len(sent) * _LATENCY + sum(sent) / n / _BANDWIDTH)
        added = max(two - half, 0) + ring
        cells += [f"{2 * half / (2 * half / n + added):.1f}x", f"{half / (half + added):.0%}"]
    return cells


def _rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", world_size=2, rank=rank)
    speeds, costs, estimates = [], [], []
    for spots, compile, steps in ((1000, False, 1), (1000, "strict", 20), (10_000, "strict", 4)):
        alone = None if rank else _contender(spots, compile, is_sharded=False)
        shared = _contender(spots, compile, is_sharded=True)
        # What the machine allows: both ranks work on half of the spots, and never talk.
        apart = _contender(spots // 2, compile, is_sharded=False)
        samples = [[_seconds(each, steps) for each in (alone, shared, apart)] for _ in range(21)]
        one, two, half = map(statistics.median, zip(*samples))
        sent, fullest = _collectives(shared), torch.tensor(_state_bytes(shared))
        dist.all_reduce(fullest, dist.ReduceOp.MAX)
        if alone is not None:
            case = [f"{spots:,}", "compiled" if compile else "eager"]
            gains = f"{one / two:.2f}x", f"{one / half:.2f}x", f"{half / two:.0%}"
            speeds.append([*case, duration(one), *gains])
            memory = f"{fullest.item() / _state_bytes(alone):.2f}"
            costs.append([*case, len(sent), f"{sum(sent):,}", memory, *_overlap(shared)])
            estimates.append([*case, *_estimates(half, two, sent)])
    if rank == 0:
        first = ["spots", "step"]
        header = ["one rank", "two ranks", "two unconnected halves", "share of that reached"]
        table("`spatial_counts` over two gloo ranks of one thread", first + header, speeds)
        header = ["collectives", "bytes", "memory, fuller rank", "local update", "its undo copy"]
        table("What a step costs", first + header, costs)
        header = [f"{n} devices, {way}" for n in _DEVICES for way in ("same spots", "more spots")]
        network = f"{_LATENCY * 1e6:g} µs a hop and {_BANDWIDTH * 8e-9:g} Gbit/s"
        table(f"Estimates, not measurements: a ring with {network}", first + header, estimates)
    dist.destroy_process_group()


def speed() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)
