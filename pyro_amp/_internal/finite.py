"""Whether tensors hold only finite numbers, with one host sync for each kind of tensor."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter

import torch
from torch import Tensor

from pyro_amp._internal._upstream import flag_non_finite

_kind = attrgetter("dtype", "device", "layout")


@cache
def one(device: torch.device) -> Tensor:
    """The number 1 on `device`, shared by all callers."""
    return torch.ones((), dtype=torch.float32, device=device)


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Whether no tensor, dense or sparse, holds a NaN or an infinity."""
    kinds = set(map(_kind, tensors))
    if len(kinds) != 1:
        return all(all_finite([t for t in tensors if _kind(t) == kind]) for kind in kinds)
    dtype, device, layout = kinds.pop()
    if layout is not torch.strided:
        return all_finite([t.to_sparse_coo().coalesce().values() for t in tensors])
    # CUDA's kernel narrows each number to float32, and so would call 1e39 infinite.
    if dtype is torch.float32 or (dtype is torch.float64 and device.type == "cpu"):
        found = torch.zeros_like(one(device))
        try:
            flag_non_finite(list(tensors), found, one(device))
            return not found.item()
        except RuntimeError:  # It writes back, so it refuses expanded tensors.
            pass
    return bool(torch.stack([t.isfinite().all() for t in tensors]).all())
