"""Numbers, counts and tensors in one flat buffer, which a single collective sums."""

import math
import struct
import zlib
from collections.abc import Sequence
from functools import reduce
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_amp._internal._upstream import foreach_copy

_HEADER = struct.Struct("<?xI4d")  # Whether a rank has failed, what it is doing, and its numbers.
_PIECES = struct.Struct(f"<{_HEADER.size // 2}H")
_CHEAP_PADDING = 2**20  # Bytes.
_kind = attrgetter("shape", "dtype")


class Message(NamedTuple):
    """What a rank adds to a sum, or the sum."""

    numbers: Sequence[float] = ()  # Up to four, which keep float64's precision.
    counts: Sequence[float] = ()
    tensors: Sequence[Tensor] = ()  # Their sums last until the next message, in the widest dtype.
    is_finite: bool = False  # Set in a sum, if its tensors surely are.


class Bucket:
    """The buffer for messages of one shape: a header for each rank, the counts, the tensors."""

    def __init__(self, rank: int, size: int, device: torch.device, shape: tuple = (0, [])) -> None:
        counts, kinds = self.shape = shape
        self.code = zlib.crc32(repr(shape).encode())
        width = _HEADER.size // 2
        self._own, self._counts = slice(rank * width, (rank + 1) * width), size * width
        sizes = [self._counts + counts + 1, *(math.prod(dims) for dims, _ in kinds)]
        dtype = reduce(torch.promote_types, (dtype for _, dtype in kinds), torch.float32)
        with torch.inference_mode(False):
            self.flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
            parts = self.flat.split(sizes)[1:]
            self._parts = [part.view(dims) for part, (dims, _) in zip(parts, kinds)]
            reals = self.flat.view(dtype.to_real())
            self._front, self._body = reals[: sizes[0]], reals[sizes[0] * (1 + dtype.is_complex) :]
            self._total, self._host = self._front[-1], self._front.cpu()
        self._array = self._host.numpy()

    def fill(self, own: Message) -> None:
        """Copy the message's tensors in."""
        if own.tensors:
            with torch.no_grad():
                foreach_copy(self._parts, list(own.tensors))

    def write_header(self, has_failed: bool, code: int, own: Message) -> None:
        """Write this rank's header and counts.

        Each rank has a place of its own, and writes pieces of 16 bits, so the sum loses nothing.
        """
        header = _HEADER.pack(has_failed, code, *own.numbers, *[0] * (4 - len(own.numbers)))
        self._array.fill(0)
        self._array[self._own] = _PIECES.unpack(header)
        self._array[self._counts : self._counts + len(own.counts)] = own.counts
        if self._host is not self._front:
            self._front.copy_(self._host, non_blocking=True)

    def read(self, own: Message) -> tuple[tuple, tuple, Message]:
        """Whether each rank has failed, its code, and the sum. Waits for the device once."""
        torch.sum(self._body, 0, out=self._total)  # Finite only if each term is.
        if self._host is not self._front:
            self._host.copy_(self._front)
        headers = self._array[: self._counts].astype(np.dtype("<u2"))
        failures, codes, *columns = zip(*_HEADER.iter_unpack(headers.data))
        *counts, total = self._array[self._counts :].tolist()
        numbers = list(map(sum, columns[: len(own.numbers)]))
        return failures, codes, Message(numbers, counts, self._parts, math.isfinite(total))


class BucketCache:
    """Keeps a group's buckets, and which of them is `expected`.

    Every rank sends that one next, even a rank that has failed or is out of step, so the sizes in a
    collective always agree.
    """

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self._place = rank, size, device
        self.header_only = self.expected = self._spare = Bucket(*self._place)
        self._last_code = self.header_only.code

    def bucket_for(self, own: Message) -> Bucket:
        shape = len(own.counts), list(map(_kind, own.tensors))
        for bucket in (self.expected, self.header_only, self._spare):
            if bucket.shape == shape:
                return bucket
        self._spare = Bucket(*self._place, shape)
        return self._spare

    def note_sent(self, sent: Bucket) -> None:
        """Choose the bucket to expect next: the same, unless short messages would pay for it."""
        is_again, self._last_code = sent.code == self._last_code, sent.code
        if sent is not self.header_only and (is_again or sent.flat.nbytes <= _CHEAP_PADDING):
            self.expected = sent
        elif self.expected.flat.nbytes > _CHEAP_PADDING:
            self.expected = self.header_only
