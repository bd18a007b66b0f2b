"""A group of processes, whose collectives end in an error on every rank, rather than in a hang."""

import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pyro_amp._internal.warnings import warn

Result = TypeVar("Result")
_FIELDS = 6  # In a rank's header: whether it has failed, what it is doing, and its numbers.
_CHEAP_PADDING = 2**18  # Elements.


class Message(NamedTuple):
    """What a rank adds to a sum, or the sum."""

    numbers: Sequence[float] = ()  # Up to four, which keep their float64 precision.
    counts: Sequence[int] = ()
    tensors: Sequence[Tensor] = ()  # Their sums have the widest of their dtypes.
    is_finite: bool = False  # Set in a sum, if its tensors surely are.


class _Envelope:
    """The length and dtype of the next collective.

    They must be equal on all ranks, also on one that has failed or is out of step.
    """

    def __init__(self, length: int) -> None:
        self.shape = self._last = self._smallest = length, torch.float32

    def follow(self, shape: tuple[int, torch.dtype]) -> None:
        """Fit the messages that recur, but do not pad many short ones to a great length."""
        if shape != self._smallest and (shape[0] <= _CHEAP_PADDING or shape == self._last):
            self.shape = shape
        elif self.shape[0] > _CHEAP_PADDING:
            self.shape = self._smallest
        self._last = shape


_ENVELOPES: WeakKeyDictionary[Any, _Envelope] = WeakKeyDictionary()  # For each process group.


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
        # Not `get_backend`, which says "undefined" if torch has chosen.
        backends = dict(p.split(":") for p in dist.get_backend_config(process_group).split(","))
        for kind, backend in backends.items():
            if backend != backends.get("cpu"):
                group.device = torch.device(kind, torch.get_device_module(kind).current_device())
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
        result, total = self.pool(action, work, lambda result: Message(numbers(result)))
        return result, total.numbers

    def pool(
        self, action: str, work: Callable[[], Result], write: Callable[[Result], Message]
    ) -> tuple[Result, Message]:
        """`together`, which also sums a message about the result.

        If messages of this shape recur, that takes one collective and one wait for the device.
        """
        if self.size == 1:
            return (result := work()), write(result)
        failure: BaseException | None = None
        try:
            own = write(result := work())
            flat = self._pack(action, own)
        except BaseException as error:
            failure, own = error, Message()
            flat = self._pack(action, own, has_failed=True)
        start, shape = self.size * _FIELDS * 4, (len(flat), flat.dtype)
        end = start + len(own.counts)
        envelope = _ENVELOPES.setdefault(self._group or dist.group.WORLD, _Envelope(start + 1))
        if shape != envelope.shape:  # The header goes ahead, alone.
            padded = flat.new_zeros(envelope.shape[0], dtype=envelope.shape[1])
            padded[:start] = flat[:start].real
            front = self.sum(padded)[:start].cpu()
            numbers = self._check_headers(front, action, failure)
        if shape == envelope.shape or own.counts or own.tensors:
            self.sum(flat)
            flat[end] = flat[end:].sum()  # Finite only if each term is.
            front = flat[: end + 1].cpu()
            numbers = self._check_headers(front[:start], action, failure)
        envelope.follow(shape)
        *counts, witness = front[start:].real.tolist() or [0.0]
        parts = flat[end + 1 :].split_with_sizes([tensor.numel() for tensor in own.tensors])
        sums = [part.view(tensor.shape) for part, tensor in zip(parts, own.tensors)]
        return result, Message(numbers[: len(own.numbers)], counts, sums, math.isfinite(witness))

    def _pack(self, action: str, own: Message, has_failed: bool = False) -> Tensor:
        dtype = reduce(torch.promote_types, {t.dtype for t in own.tensors}, torch.float32)
        parts = [tensor.to(self.device, dtype).reshape(-1) for tensor in own.tensors]
        code = zlib.crc32(f"{action}{dtype}{[len(own.counts), *map(Tensor.numel, parts)]}".encode())
        # Each rank fills only its own row, in pieces of 16 bits, so that the sum loses nothing.
        headers = np.zeros((self.size, _FIELDS))
        headers[self.rank, : 2 + len(own.numbers)] = has_failed, code, *own.numbers
        front = np.concatenate([headers.view(np.uint16).ravel(), [*own.counts, 0]], dtype="float32")
        return torch.cat([torch.from_numpy(front).to(self.device, non_blocking=True), *parts])

    def _check_headers(self, summed: Tensor, action: str, failure: Any) -> list[float]:
        """Raise if any rank has failed or is out of step, or else sum the ranks' numbers."""
        headers = summed.real.numpy().astype(np.uint16).view(np.float64).reshape(-1, _FIELDS)
        failures, codes, *numbers = headers.T.tolist()
        if any(failures):
            reports = self.exchange(failure and f"{type(failure).__name__}: {failure}")
            if failure is not None:
                raise failure
            rank, report = next(pair for pair in enumerate(reports) if pair[1])
            raise RuntimeError(f"Rank {rank} failed, so all ranks stop. It raised {report}")
        if len(set(codes)) > 1:
            doing = "; ".join(f"rank {r}: {a[:200]}" for r, a in enumerate(self.exchange(action)))
            raise RuntimeError(
                f"The ranks are out of step ({doing}). Every rank must make the same calls in the "
                "same order, and freeze the same parameters."
            )
        return list(map(sum, numbers))
