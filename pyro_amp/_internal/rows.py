"""Some rows of a parameter."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    dim: int
    numbers: Tensor

    def sparse(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The tensor that has `values` in these rows, summed where one repeats, and else zero."""
        leading = [torch.arange(length, device=values.device) for length in shape[: self.dim]]
        indices = torch.stack(torch.meshgrid(*leading, self.numbers, indexing="ij")).flatten(1)
        values = values.flatten(0, self.dim)
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
