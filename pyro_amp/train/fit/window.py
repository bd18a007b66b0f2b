"""What the parameters did over a stretch of steps, from running sums."""

from types import SimpleNamespace

import torch
from torch import Tensor

BLOCKS = 32
_INDEX_VARIANCE = (BLOCKS**2 - 1) / 12


class Window(SimpleNamespace):
    """Samples are averaged in `BLOCKS` blocks. Sums are of offsets from the first, for float32."""

    def begin(self, block_size: int) -> None:
        self.block_size, self.samples = block_size, 0

    @property
    def is_full(self) -> bool:
        return self.samples == self.block_size * BLOCKS

    def add(self, sample: Tensor) -> None:
        if not self.samples:
            self.origin, self.sums = sample, sample.new_zeros(6, len(sample))
        elif self.sums.device != sample.device:  # Just loaded.
            self.origin, self.sums = self.origin.to(sample.device), self.sums.to(sample.device)
        self.sums[0].add_(sample - self.origin)
        self.samples += 1
        if self.samples % self.block_size == 0:
            block, last, total, squares, jumps, by_index = self.sums
            mean, index = block / self.block_size, self.samples // self.block_size - 1
            if index:
                jumps += (mean - last).square()
            total += mean
            squares += mean.square()
            by_index += mean * (index - (BLOCKS - 1) / 2)
            last.copy_(mean)
            block.zero_()

    def mean(self) -> Tensor:
        block, _, total, *_ = self.sums
        return self.origin + (total * self.block_size + block) / self.samples

    def roughness(self, without_trend: bool = False) -> Tensor:
        """Von Neumann's ratio: 2 for independent blocks, and near 0 for a smooth curve."""
        jumps = self.sums[4] / (BLOCKS - 1) - without_trend * self._slope().square()
        return (jumps + 2 * self._rounding()) / (self._variance(without_trend) + self._rounding())

    def standard_error(self, without_trend: bool = False) -> Tensor:
        """Of `mean`, taking the blocks for an autoregression."""
        inflation = 4 / self.roughness(without_trend).clamp(0.1, 2) - 1
        return (self._variance(without_trend) * inflation / BLOCKS).sqrt()

    def drift(self) -> Tensor:
        """The slope of a line through the blocks, in its own standard errors."""
        error = self.standard_error(without_trend=True).square() + self._rounding() / BLOCKS
        return (self._slope().square() * _INDEX_VARIANCE / error).sqrt()

    def _slope(self) -> Tensor:
        return self.sums[5] / BLOCKS / _INDEX_VARIANCE

    def _variance(self, without_trend: bool) -> Tensor:
        _, _, total, squares, *_ = self.sums / BLOCKS
        trend = without_trend * self._slope().square() * _INDEX_VARIANCE
        return (squares - total.square() - trend).clamp(min=0)

    def _rounding(self) -> Tensor:
        return (torch.finfo(self.origin.dtype).eps * self.origin).square() + 1e-24
