"""A group of processes, whose collectives end in an error on every rank, rather than in a hang."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pyro_amp._internal.warnings import warn

Result = TypeVar("Result")
_NUMBERS = 4


class Group:
    """The ranks that train together. `Group()` is this process alone."""

    def __init__(self, rank: int = 0, size: int = 1, process_group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, process_group
        self.device = torch.device("cpu")

    @classmethod
    def of(cls, process_group: Any = None) -> Self:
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
        if "nccl" in dist.get_backend(process_group):
            group.device = torch.device("cuda", torch.cuda.current_device())
        return group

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

    def any(self, wish: bool) -> bool:
        """Whether any rank wishes it."""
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
        """`together`, which also sums a few numbers about the result."""
        if self.size == 1:
            return (result := work()), numbers(result)
        failure: BaseException | None = None
        values: list[float] = []
        try:
            result = work()
            values = [float(number) for number in numbers(result)]
        except BaseException as error:
            failure = error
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
