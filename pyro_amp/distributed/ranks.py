"""Collectives that end in an error on every rank, rather than in a hang."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pyro_amp._internal._upstream import tree_leaves, tree_map_only
from pyro_amp._internal.warnings import warn

Result = TypeVar("Result")
_NUMBERS = 3


class Ranks:
    """A process group, or without one, this process alone."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank, self.size, self.device = 0, 1, torch.device("cpu")
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError("This process is not in `group`. Use it only on its members.")
            if "nccl" in dist.get_backend(group):
                self.device = torch.device("cuda", torch.cuda.current_device())
        elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
            warn(
                "This is one of several processes, but there is no process group, so each works "
                "alone. Call torch.distributed.init_process_group() first."
            )

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} has lost contact with another rank, which has died, finished "
                "early or hung. See that rank's output, and resume from the last checkpoint."
            ) from error

    def sum(self, tensor: Tensor) -> Tensor:
        """May overwrite `tensor`."""
        if self.size == 1:
            return tensor
        staged = tensor.to(self.device)
        with self._connected():
            dist.all_reduce(staged, group=self._group)
        return staged.to(tensor.device)

    def copy_from_first(self, tensor: Tensor) -> None:
        if self.size > 1:
            staged = tensor.detach().to(self.device).contiguous()
            with self._connected():
                dist.broadcast(staged, group=self._group, group_src=0)
            tensor.data.copy_(staged)

    def exchange(self, value: Any) -> list[Any]:
        """Everyone's value, for everyone."""
        values = [value] * self.size
        if self.size > 1:
            with self._connected():
                dist.all_gather_object(values, value, group=self._group)
        return values

    def collect(self, value: Any) -> list[Any] | None:
        """Everyone's value, for the first rank."""
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            with self._connected():
                dist.gather_object(value, values, group=self._group, group_dst=0)
        return values

    def together(
        self,
        action: str,
        work: Callable[[], Result],
        numbers: Callable[[Result], Sequence[float]] = lambda result: (),
    ) -> tuple[Result, list[float]]:
        """Do `work` on every rank, and sum up to three numbers about its result.

        If it raises anywhere, or the ranks are not all at the same `action`, it raises everywhere.
        Every other collective follows one of these, so that its size is agreed.
        """
        failure: BaseException | None = None
        values: list[float] = []
        try:
            result = work()
            values = [float(number) for number in numbers(result)]
        except BaseException as error:
            if self.size == 1:
                raise
            failure = error
        if self.size == 1:
            return result, values
        # The sum and the sum of squares show whether all codes are equal.
        code = zlib.crc32(action.encode()) % 2**20
        header = [failure is not None, code, code**2, *values, *[0.0] * (_NUMBERS - len(values))]
        failures, codes, squares, *sums = self.sum(
            torch.tensor(header, dtype=torch.float64)
        ).tolist()
        if failures:
            reports = self.exchange(failure and f"{type(failure).__name__}: {failure}")
            if failure is not None:
                raise failure
            rank, report = next(pair for pair in enumerate(reports) if pair[1])
            raise RuntimeError(f"Rank {rank} failed, so all ranks stop. It raised {report}")
        if (codes, squares) != (self.size * code, self.size * code**2):
            doing = "; ".join(f"rank {r}: {a[:200]}" for r, a in enumerate(self.exchange(action)))
            raise RuntimeError(
                f"The ranks are out of step ({doing}). Every rank must make the same calls in the "
                "same order, and freeze the same parameters."
            )
        return result, sums[: len(values)]


def shard(data: Any, dim: int = 0, *, device: Any = None, group: Any = None) -> Any:
    """This rank's consecutive share of the rows of `data`, as a copy on its device.

    `data` is a tensor or an array, such as data or the indices of a subset, or a tuple, list or
    dict of them. The device is the current GPU under NCCL, and otherwise the data's own.
    """
    ranks = Ranks(group)
    if isinstance(data, range) or (isinstance(data, list) and all(type(i) is int for i in data)):
        data = torch.tensor(data)
    parts = tree_leaves(data)
    if not parts or not all(isinstance(part, Tensor | np.ndarray) for part in parts):
        raise TypeError("shard takes a tensor or an array, or a tuple, list or dict of them.")
    lengths = {part.shape[dim] for part in parts}
    if len(lengths) > 1:
        raise ValueError(f"These differ in length along dim {dim}: {sorted(lengths)}.")
    if (length := lengths.pop()) < ranks.size:
        raise ValueError(f"Cannot split {length} rows over {ranks.size} ranks. Use fewer ranks.")
    if device is None and ranks.device.type != "cpu":
        device = ranks.device
    start, stop = (length * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))

    def take(part: Any) -> Tensor:
        rows = part[(slice(None),) * (dim % part.ndim) + (slice(start, stop),)]
        if isinstance(rows, np.ndarray):  # Slicing first reads only these rows of a memory map.
            return torch.tensor(np.ascontiguousarray(rows), device=device)
        return rows.to(device or rows.device, copy=True, memory_format=torch.contiguous_format)

    return tree_map_only((Tensor, np.ndarray), take, data)
