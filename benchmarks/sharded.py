"""`spatial_counts` sharded over two one-thread ranks."""

import functools
import statistics
import tempfile
import time
from unittest import mock

import pyro
import torch
import torch.distributed as dist

import pyro_amp
from benchmarks import workloads
from benchmarks.measure import Contender, duration, table
from pyro_amp.distributed import DistributedSVI, shard
from pyro_amp.optim.state import moments_of


def _contender(spots: int, compile: object, is_sharded: bool) -> Contender:
    def build():
        model, guide, (counts, signatures) = workloads.spatial_counts(spots=spots)
        kind = (
            functools.partial(DistributedSVI, shard_plate="spots") if is_sharded else pyro_amp.SVI
        )
        svi = kind(model, guide, pyro_amp.optim.Adam({}), pyro_amp.AmpTraceELBO(compile=compile))
        return functools.partial(svi.step, shard(counts) if is_sharded else counts, signatures)

    return Contender(build)


def _state_bytes(contender: Contender) -> int:
    with contender.active():
        states = contender.step.func.__self__.optim.get_state().values()
        moments = [tensor for state in states for tensor in moments_of(state).values()]
        params = [param for _, param in pyro.get_param_store().named_parameters()]
    return sum(tensor.nbytes for tensor in [*params, *moments])


def _bytes_sent(contender: Contender) -> int:
    with contender.active(), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        contender.step()
    return sum(call.args[0].nbytes for call in spy.call_args_list)


def _seconds(contender: Contender | None) -> float:
    """While one rank runs alone, the other sleeps at the barrier."""
    dist.barrier()
    slowest = torch.zeros(())
    if contender is not None:
        with contender.active():
            contender.step()  # Wakes the process and fills its caches.
            start = time.perf_counter()
            for _ in range(5):
                contender.step()
            slowest += (time.perf_counter() - start) / 5
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def _rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", world_size=2, rank=rank)
    rows = []
    for spots, compile in ((1000, False), (1000, "strict"), (10_000, "strict")):
        alone = None if rank else _contender(spots, compile, is_sharded=False)
        shared = _contender(spots, compile, is_sharded=True)
        # What the machine allows: both ranks work on half of the spots, and never talk.
        apart = _contender(spots // 2, compile, is_sharded=False)
        samples = [(_seconds(alone), _seconds(shared), _seconds(apart)) for _ in range(25)]
        one, two, ideal = map(statistics.median, zip(*samples))
        sent, fullest = _bytes_sent(shared), torch.tensor(_state_bytes(shared))
        dist.all_reduce(fullest, dist.ReduceOp.MAX)
        if alone is not None:
            share = fullest.item() / _state_bytes(alone)
            kind = "compiled" if compile else "ordinary"
            rows.append(
                [
                    f"{spots:,}",
                    kind,
                    duration(one),
                    f"{one / two:.2f}x",
                    f"{one / ideal:.2f}x",
                    f"{share:.2f}",
                    f"{sent:,}",
                ]
            )
    if rank == 0:
        header = [
            "spots",
            "step",
            "one rank",
            "two ranks",
            "two unconnected halves",
            "parameter and optimizer memory, fuller rank",
            "bytes sent a step",
        ]
        table("`spatial_counts` over two gloo ranks of one thread", header, rows)
    dist.destroy_process_group()


def speed() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)
