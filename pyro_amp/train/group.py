"""A group of processes, whose collectives end in an error on every rank, rather than in a hang."""

import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from pyro_amp._internal.warnings import warn
from pyro_amp.train.messages import Bucket, BucketCache, Message

Result = TypeVar("Result")
# Up to so many bytes, sending everything to everyone in one round beats gloo's ring of many.
_MOST_AT_ONCE = 2**19
_BUCKETS: WeakKeyDictionary["dist.ProcessGroup | None", BucketCache] = WeakKeyDictionary()
_SECONDS_AWAKE = 0.02


def _await(work: "dist.Work") -> None:
    """Wait for a collective, polling at first: an idle core can take a millisecond to wake."""
    end = time.perf_counter() + _SECONDS_AWAKE
    while hasattr(os, "sched_yield") and not work.is_completed() and time.perf_counter() < end:
        os.sched_yield()
    work.wait()


class Group:
    """The ranks that train together. `Group()` is this process alone."""

    def __init__(
        self, rank: int = 0, size: int = 1, process_group: "dist.ProcessGroup | None" = None
    ) -> None:
        self.rank, self.size, self._group = rank, size, process_group
        self.device = torch.device("cpu")

    @classmethod
    def of(cls, process_group: "dist.ProcessGroup | None" = None) -> Self:
        """The members of a process group, by default of the world if there is one."""
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                warn(
                    "This is one of several processes, but there is no process group, so each "
                    "works alone. Call torch.distributed.init_process_group() first."
                )
            return cls()
        group = cls(dist.get_rank(process_group), dist.get_world_size(process_group), process_group)
        if group.rank < 0:
            raise ValueError("This process is not in `group`. Use it only on its members.")
        # Not `get_backend`, which says "undefined" if torch has chosen.
        backends = dict(p.split(":") for p in dist.get_backend_config(process_group).split(","))
        for kind, backend in backends.items():
            if backend != backends.get("cpu"):
                # `init_process_group(device_id=...)` binds a device, but does not make it current.
                bound = getattr(process_group or dist.group.WORLD, "bound_device_id", None)
                index = bound.index if bound else torch.get_device_module(kind).current_device()
                group.device = torch.device(kind, index)
        return group

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Run a collective on the group's device, and name the cause if it fails."""
        try:
            if self.device.type == "cpu":
                yield
            else:  # NCCL sends objects through whichever device is current.
                with torch.get_device_module(self.device).device(self.device.index):
                    yield
        except RuntimeError as error:
            if "Duplicate GPU" in str(error):
                raise RuntimeError(
                    f"Rank {self.rank} shares {self.device} with another rank, and NCCL needs a "
                    'GPU for each. Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) '
                    "at the start of the program."
                ) from error
            raise RuntimeError(
                f"Rank {self.rank} has lost contact with another rank, which has died, finished "
                "early or hung. See that rank's output, and resume from the last checkpoint."
            ) from error

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks (all-reduce). It overwrites a `tensor` on the group's device."""
        if self.size == 1:
            return tensor
        staged = tensor.to(self.device)
        with self._connected():
            if staged.is_cpu and staged.nbytes * self.size <= _MOST_AT_ONCE:
                copies = torch.stack([staged] * self.size)
                terms = torch.empty_like(copies)
                _await(dist.all_to_all_single(terms, copies, group=self._group, async_op=True))
                reduce(partial(torch.add, out=staged), terms.unbind())
            else:
                dist.all_reduce(staged, group=self._group)
        return staged.to(tensor.device)

    def copy_from_first(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with the first rank's (broadcast)."""
        if self.size > 1:
            staged = tensor.detach().to(self.device).contiguous()
            with self._connected():
                dist.broadcast(staged, group=self._group, group_src=0)
            tensor.data.copy_(staged)

    def exchange(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank (all-gather)."""
        values = [value] * self.size
        if self.size > 1:
            with self._connected():
                dist.all_gather_object(values, value, group=self._group)
        return values

    def collect(self, value: Result) -> list[Result] | None:
        """Every rank's value on the first rank, and None on the others (gather)."""
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            with self._connected():
                dist.gather_object(value, values, group=self._group, group_dst=0)
        return values

    def any(self, wish: bool) -> bool:
        """Whether `wish` is true on any rank."""
        return wish if self.size == 1 else self.tally("fit", lambda: wish, lambda w: [w])[1][0] > 0

    def together(self, action: str, work: Callable[[], Any] = lambda: None) -> Any:
        """Do `work` on every rank.

        If it raises anywhere, or the ranks are not all at the same `action`, it raises everywhere.
        Every other collective follows one of these, so that its size is agreed.
        """
        return self.tally(action, work, lambda result: ())[0]

    def tally(
        self, action: str, work: Callable[[], Result], numbers: Callable[[Result], Sequence[float]]
    ) -> tuple[Result, Sequence[float]]:
        """Do `work` as `together` does, and sum a few numbers about its result over the ranks."""
        result, total = self.pool(action, work, lambda result: Message(numbers(result)))
        return result, total.numbers

    def pool(
        self, action: str, work: Callable[[], Result], write: Callable[[Result], Message]
    ) -> tuple[Result, Message]:
        """Do `work` as `together` does, and sum a message about its result over the ranks.

        If messages of this shape recur, that takes one collective and one wait for the device.
        """
        if self.size == 1:
            return (result := work()), write(result)
        if (buckets := _BUCKETS.get(key := self._group or dist.group.WORLD)) is None:
            buckets = _BUCKETS[key] = BucketCache(self.rank, self.size, self.device)
        try:
            own = write(result := work())
            bucket = buckets.bucket_for(own)
            bucket.fill(own)
        except BaseException as error:
            self._send(buckets.expected, action, 0, Message(), error)
            raise
        if bucket is not buckets.expected:  # The header goes ahead, to agree on the rest.
            total = self._send(buckets.expected, action, bucket.code, Message(own.numbers))
        if bucket is buckets.expected or bucket is not buckets.header_only:
            total = self._send(bucket, action, bucket.code, own)
        buckets.note_sent(bucket)
        return result, total

    def _send(
        self,
        bucket: Bucket,
        action: str,
        code: int,
        own: Message,
        failure: BaseException | None = None,
    ) -> Message:
        """Sum `bucket` over the ranks, and raise if another has failed or is out of step."""
        bucket.write_header(failure is not None, zlib.crc32(action.encode(), code), own)
        self.sum(bucket.flat)
        failures, codes, total = bucket.read(own)
        if any(failures):
            reports = self.exchange(failure and f"{type(failure).__name__}: {failure}")
            if failure is None:
                rank, report = next(pair for pair in enumerate(reports) if pair[1])
                raise RuntimeError(f"Rank {rank} failed, so all ranks stop. It raised {report}")
        elif len(set(codes)) > 1:
            doing = "; ".join(f"rank {r}: {a[:200]}" for r, a in enumerate(self.exchange(action)))
            raise RuntimeError(
                f"The ranks are out of step ({doing}). Every rank must make the same calls in the "
                "same order, and freeze the same parameters."
            )
        return total
