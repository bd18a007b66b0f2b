"""The mean, sd and quantiles of a stream of draws, in memory that hardly grows with it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BUFFERED_DRAWS = 256
_ROWS_AT_ONCE = 1024  # So that a merge works within the processor's cache.
_LARGE_INTEGER = 2**16  # Beyond this, float32 would keep too few decimals of a mean.


class SiteSummary(NamedTuple):
    """`mean` and `sd` have the site's shape, and `quantiles` has a row of it for each level."""

    mean: Tensor
    sd: Tensor
    quantiles: Tensor


def _sorted_rows(rows: Tensor) -> Tensor:
    if not rows.is_cpu:
        return rows.sort().values
    rows.numpy().sort()  # Over ten times as fast as torch, which also sorts the indices.
    return rows


def _row_norms(rows: Tensor) -> Tensor:
    """The norm of each row. It scales them in place first, since squares overflow sooner."""
    scale = rows.abs().amax(1).clamp_min(torch.finfo(rows.dtype).tiny)
    return rows.div_(scale[:, None]).square_().sum(1).sqrt() * scale


class _Window:
    """For each element, the draws that rank nearest to one quantile, and how many rank below.

    Among independent draws so far, the rank of the final quantile strays from where it is expected
    as a Brownian bridge does. The window reaches five times that bridge's largest sd to each side.
    """

    def __init__(self, level: float, count: int, like: Tensor) -> None:
        self._level = level
        spread = math.sqrt(level * (1 - level) * max(count, 10_000)) / 2
        self._draws = like.new_empty(len(like), min(count, 2 * math.ceil(5 * spread) + 16))
        self._below = torch.zeros_like(like, dtype=torch.long)[:, None]

    def merge(self, rows: slice, new: Tensor, seen: int) -> None:
        """Take in `new`, a column for each draw, after `seen` earlier ones."""
        draws, below, width = self._draws[rows], self._below[rows], self._draws.shape[1]
        merged = _sorted_rows(torch.cat([draws[:, :seen], new], 1))
        if merged.shape[1] <= width:
            draws[:, : merged.shape[1]] = merged
            return
        first, last = torch.zeros_like(below), torch.full_like(below, merged.shape[1] - width)
        if seen > width:  # A new draw beyond an end has no known rank among those dropped there.
            lowest, highest = draws[:, :1].contiguous(), draws[:, -1:].contiguous()
            first = torch.searchsorted(merged, lowest).where(below > 0, first)
            known = torch.searchsorted(merged, highest, right=True)
            last = (known - width).where(below + width < seen, last)
        centre = round(self._level * (seen + new.shape[1] - 1))
        start = (centre - width // 2 - below).clamp(first, last).clamp(0, merged.shape[1] - width)
        torch.gather(merged, 1, start + torch.arange(width, device=start.device), out=draws)
        below += start

    def quantile(self, seen: int) -> Tensor:
        """Interpolated between two draws, as by `torch.quantile`."""
        rank = self._level * (seen - 1)
        pair = self._below.new_tensor([math.floor(rank), math.ceil(rank)]) - self._below
        low, high = self._draws.gather(1, pair.clamp(0, self._draws.shape[1] - 1)).unbind(1)
        return low.lerp(high, rank % 1).where(low.isfinite() & high.isfinite(), low + high)


class RunningStatistics:
    """The mean, sd and quantiles of `count` draws of a vector such as `like`."""

    def __init__(self, like: Tensor, count: int, levels: Sequence[float]) -> None:
        # Integers count from an origin, where even float64 would round them.
        is_integer = like.dtype in (torch.int32, torch.int64)
        self._origin = like.long().where(like.long().abs() > 2**50, 0) if is_integer else None
        like = like.to(
            torch.float64 if is_integer or like.dtype is torch.float64 else torch.float32
        )
        self._buffer = like.new_empty(min(count, BUFFERED_DRAWS), len(like))
        self._windows = [_Window(level, count, like) for level in levels]
        self._mean = torch.zeros_like(like)
        self._norm = torch.zeros_like(like)  # Of the deviations from the mean.
        self._has_nan = torch.zeros_like(like, dtype=torch.bool)
        self._filled = self._seen = 0

    def add(self, draws: Tensor) -> None:
        if self._origin is not None:
            draws = draws - self._origin
        while len(draws):
            part = draws[: len(self._buffer) - self._filled]
            self._buffer[self._filled : self._filled + len(part)] = part
            self._filled, draws = self._filled + len(part), draws[len(part) :]
            if self._filled == len(self._buffer):
                self._merge()

    def _merge(self) -> None:
        seen, added = self._seen, self._filled
        for start in range(0, len(self._mean), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            new = self._buffer[:added, rows].T.contiguous()
            for window in self._windows:
                window.merge(rows, new, seen)
            self._has_nan[rows] |= new.amax(1).isnan()
            origin = new[:, 0].nan_to_num(0, 0, 0)
            mean = origin + (new - origin[:, None]).mean(1)  # Exact for a constant.
            shift = mean - self._mean[rows]  # Chan's rule for joining two samples.
            between = shift * math.sqrt(seen * added / (seen + added))
            self._norm[rows] = self._norm[rows].hypot(
                _row_norms(new - mean[:, None]).hypot(between)
            )
            self._mean[rows] += (shift * (added / (seen + added))).where(shift.isfinite(), mean)
        self._seen, self._filled = seen + added, 0

    def result(self) -> SiteSummary:
        if self._filled:
            self._merge()
        quantiles = self._mean.new_empty(len(self._windows), len(self._mean))
        for row, window in zip(quantiles, self._windows):
            row.copy_(window.quantile(self._seen))
        sd = (self._norm / math.sqrt(self._seen - 1)).where(self._mean.isfinite(), math.nan)
        mean, quantiles = self._mean, quantiles.masked_fill(self._has_nan, math.nan)
        if self._origin is None:
            return SiteSummary(mean, sd, quantiles)
        parts = mean + self._origin, sd, quantiles + self._origin
        is_large = any(part.abs().gt(_LARGE_INTEGER).any() for part in parts)
        return SiteSummary(*(part if is_large else part.float() for part in parts))
