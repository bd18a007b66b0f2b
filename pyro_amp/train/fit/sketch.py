"""Sketches: a few numbers that tell whether two arrays are the same but for rounding.

A checksum would not do, since another machine or thread count rounds computed data differently.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from numbers import Number
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pyro_amp._internal.modules import is_opaque, references
from pyro_amp.train.minibatches import Minibatches

# The shape, the norm, and projections whose distance is about that of the arrays. Files hold it.
Sketch = tuple[tuple[int, ...], float, list[float]]
_MOST_ELEMENTS = 2**24  # Of a larger array, only evenly spaced rows are read.
_MOST_LISTED, _MOST_ARRAYS, _DEPTH, _WIDTH = 64, 2**13, 8, 4096
_TOLERANCE = 1e-5


def sketch(data: Tensor | np.ndarray | float) -> Sketch:
    """Sum up an array in a few numbers."""
    shape = tuple(np.shape(data))
    flat = _as_numpy(data).reshape(-1)
    flat = np.concatenate([flat.real, flat.imag]) if flat.dtype.kind == "c" else flat
    width = min(max(len(flat), 1), _WIDTH)
    square = np.zeros((math.ceil(len(flat) / width), width))
    square.reshape(-1)[: len(flat)] = flat
    np.nan_to_num(square, copy=False, nan=0.37, posinf=7.3, neginf=-7.3)
    square.clip(-1e100, 1e100, out=square)
    # Each element gets a weight of size one, in a direction of its own.
    across, down = _directions(width), _directions(len(square)) ** 3
    point = down @ (square @ across.real + 1j * (square @ across.imag))
    mean = square.sum() / math.sqrt(max(len(flat), 1))
    return shape, float(np.linalg.norm(square)), [float(x) for x in (point.real, point.imag, mean)]


def _directions(count: int) -> np.ndarray:
    return np.exp(2.39996j * np.arange(count) ** 2)


def _as_numpy(data: Tensor | np.ndarray | float) -> np.ndarray:
    if isinstance(data, Tensor) and data.layout is not torch.strided:
        is_csr = data.layout is torch.sparse_csr  # Its values need no copy.
        data = data.values() if is_csr else data.to_sparse_coo().coalesce().values()
    if isinstance(data, Tensor | np.ndarray) and data.ndim:
        data = data[:: 1 + math.prod(data.shape) // _MOST_ELEMENTS]
    if not isinstance(data, Tensor):
        return np.asarray(data)
    is_small_float = data.is_floating_point() and data.element_size() < 4  # NumPy lacks these.
    return (data.float() if is_small_float else data).numpy(force=True)


def distance(first: Sketch, second: Sketch) -> float:
    """Estimate the Euclidean distance between two arrays."""
    if first[0] != second[0]:
        return math.inf
    return max(abs(first[1] - second[1]), math.dist(first[2], second[2]))


def is_close(first: Sketch, second: Sketch) -> bool:
    return distance(first, second) <= _TOLERANCE * first[1]


def sketch_data(roots: Mapping[str, object]) -> dict[str, Sketch]:
    """Sketch the arrays and the lists of numbers that `roots` hold outside of modules, by path."""
    found: dict[str, Sketch] = {}
    seen: dict[int, object] = {}
    for name, root in roots.items():
        for path, array in islice(_arrays(name, root, _DEPTH, seen), _MOST_ARRAYS):
            found.setdefault(path, sketch(array))
    return found


def differences(first: Mapping[str, Sketch], second: Mapping[str, Sketch]) -> list[str]:
    """The paths that both have, and at which they differ."""
    return [path for path in first if path in second and not is_close(first[path], second[path])]


def _arrays(
    path: str, data: object, depth: int, seen: dict[int, object]
) -> Iterator[tuple[str, Tensor | np.ndarray]]:
    if isinstance(data, DataLoader):
        data = data.dataset
    elif isinstance(data, Minibatches):
        data = data.tensors
    if isinstance(data, Tensor):
        if not (data.requires_grad or data.is_nested):  # Training changes the first kind.
            yield path, data
    elif isinstance(data, np.ndarray):
        if data.dtype.kind in "biufc":
            yield path, data
        elif data.dtype.hasobject:  # Its text is left out, as it may be the paths of files.
            cells = data.reshape(-1)[:: 1 + data.size // 2**20]
            yield path, np.array([x for x in cells if isinstance(x, Number)], dtype=complex)
    elif hasattr(type(data), "__array__") and getattr(data, "shape", None):
        # A table, maybe on disk.
        yield from _arrays(path, np.asarray(_spaced(cast(Sequence, data), 2**12)), depth, seen)
    elif isinstance(data, list | tuple | range) and _are_numbers(some := _spaced(data, 2**16)):
        yield path, np.array([len(data), *some], dtype=complex)
    elif depth and id(data) not in seen and not isinstance(data, nn.Module | type):
        seen[id(data)] = data
        if isinstance(data, list | tuple) and len(data) > _MOST_LISTED:  # Keeps the file small.
            inner = (_arrays(path, item, depth - 1, seen) for item in _spaced(data, _MOST_ARRAYS))
            if sketches := [sketch(a) for _, a in islice(chain.from_iterable(inner), _MOST_ARRAYS)]:
                yield path, np.array([(norm, *points) for _, norm, points in sketches])
        elif not is_opaque(data):
            for key, part in references(data):
                yield from _arrays(path if key is None else f"{path}.{key}", part, depth - 1, seen)


def _spaced(items: Sequence, most: int) -> Sequence:
    return items[:: 1 + len(items) // most]


def _are_numbers(items: Sequence) -> bool:
    return bool(items) and all(isinstance(item, Number) for item in items)
