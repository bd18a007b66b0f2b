"""Dividing the rows of data among the ranks."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyro_amp._internal._upstream import tree_leaves, tree_map_only
from pyro_amp.train.group import Group

if TYPE_CHECKING:  # A torch without distributed support lacks it.
    from torch.distributed import ProcessGroup


def shard(
    data: Any,
    dim: int = 0,
    *,
    device: torch.device | str | int | None = None,
    group: "ProcessGroup | None" = None,
) -> Any:
    """This rank's consecutive share of the rows of `data`, as a copy on its device.

    `data` is a tensor or an array, such as data or the indices of a subset, or a tuple, list or
    dict of them. The device is the current GPU under NCCL, and otherwise the data's own.
    """
    ranks = Group.of(group)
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

    def take(part: Tensor | np.ndarray) -> Tensor:
        rows = part[(slice(None),) * (dim % part.ndim) + (slice(start, stop),)]
        if isinstance(rows, np.ndarray):  # Slicing first reads only these rows of a memory map.
            return torch.tensor(np.ascontiguousarray(rows), device=device)
        return rows.to(device or rows.device, copy=True, memory_format=torch.contiguous_format)

    return tree_map_only((Tensor, np.ndarray), take, data)
