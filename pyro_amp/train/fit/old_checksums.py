"""The checksums in files of release 0.2.0, which have no fingerprint to tell their run by."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from pyro_amp.train.fit.options import Options
from pyro_amp.train.minibatches import Minibatches

_MOST_ELEMENTS = 2**24  # Of a larger array, only evenly spaced rows are read.


def other_checksums(fit: dict, options: Options) -> list[str]:
    """Name what differs from the checksums in a file's `fit` section, if it has any."""
    found = []
    if "data" in fit and fit["data"] != digest([options.args, options.loader]):
        found.append("the data in args or the loader")
    if "kwargs" in fit and digest(options.kwargs) not in map(fit["kwargs"].get, ("began", "now")):
        found.append("kwargs")
    for step, checksums in fit.get("schedules", {}).items():
        if checksums != {name: digest(own(step) * 1.0) for name, own in options.schedules.items()}:
            return [*found, f"the schedules at step {step}"]
    return found


def digest(data: object) -> int:
    """Make a checksum of numbers and arrays, also in containers, loaders and datasets."""
    total = 0
    for piece in _pieces(data, is_field=False, depth=8):
        total = zlib.crc32(piece, total)
    return total


def _pieces(data: Any, is_field: bool, depth: int) -> Iterator[bytes]:
    """An object's single numbers are left out, since they are often counters."""
    parts: Iterable = ()
    if isinstance(data, int | float | np.number) and not is_field:
        yield str(data).encode()
    elif isinstance(data, Tensor | np.ndarray):
        yield from _array_pieces(data)
    elif isinstance(data, Mapping):
        parts = [data[key] for key in sorted(data, key=str)]
    elif isinstance(data, list | tuple | range):
        parts, is_field = data[:: 1 + len(data) // 2**16], False
    elif isinstance(data, DataLoader):
        parts = data.dataset, data.sampler, data.batch_size
    elif isinstance(data, Minibatches):
        parts = data.tensors, data.batch_size, data.shuffle
    elif hasattr(type(data), "tocsr"):  # One of SciPy's sparse matrices.
        parts = [(matrix := data.tocsr()).data, matrix.indices, matrix.indptr]
    elif isinstance(data, Dataset | Sampler):
        fields = getattr(data, "__dict__", {})
        parts, is_field = [fields[name] for name in sorted(fields) if name[0] != "_"], True
    elif hasattr(type(data), "__array__"):  # Such as a data frame, which may be on disk.
        parts = [np.asarray(data[:: 1 + len(data) // 2**12])] if np.shape(data) else ()
    for part in parts if depth else ():
        yield from _pieces(part, is_field, depth - 1)


def _array_pieces(data: Tensor | np.ndarray) -> Iterator[bytes]:
    if isinstance(data, Tensor):
        if data.requires_grad or data.is_nested:  # Training changes the first kind.
            return
        data = data.values() if data.layout is torch.sparse_csr else data  # Without a copy.
        data = data if data.layout is torch.strided else data.to_sparse_coo().coalesce().values()
    yield repr(tuple(data.shape)).encode()
    if data.ndim:
        data = data[:: 1 + int(np.prod(data.shape)) // _MOST_ELEMENTS]
    if isinstance(data, Tensor):  # NumPy lacks some of torch's types.
        flat = data.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy().tobytes()
    elif not data.dtype.hasobject:
        yield data.tobytes()
