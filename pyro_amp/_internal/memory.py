"""Whether tensors share memory."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch import Tensor


def span(tensor: Tensor) -> tuple[int, int]:
    """The address of its first byte, and of the one after its last."""
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size


def overlap(tensors: Iterable[Tensor]) -> bool:
    """Whether any two may share an element. Separate parts of one buffer do not."""
    spans = sorted(span(tensor) for tensor in tensors if tensor.numel())
    return any(later[0] < earlier[1] for earlier, later in pairwise(spans))


def writes_to_shared_memory(tensors: Sequence[Tensor], written: Iterable[int]) -> bool:
    """Whether a tensor at one of the positions `written` has the storage of another."""
    storages = list(map(Tensor.untyped_storage, tensors))
    return any(storages.count(storages[position]) > 1 for position in written)
