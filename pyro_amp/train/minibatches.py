"""`Minibatches`: a loader that gathers each batch straight from the data."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from pyro_amp._internal.counts import check_count
from pyro_amp.train.group import Group

ROWS_AT_ONCE = 2**14  # So much of an epoch's order is worked out ahead.
_ROUNDS = 6


class _ScipySparse(Protocol):
    """What is used of SciPy's sparse matrices, which need not be installed."""

    def tocsr(self) -> Self: ...
    def toarray(self) -> np.ndarray: ...
    def __getitem__(self, rows: np.ndarray) -> Self: ...


class Minibatches:
    """A loader for `fit`, `summarize` or a `for` loop, which gives `(rows, *slices)`.

    `rows` are the batch's indices, for a plate's `subsample=`. Each slice is a dense tensor with
    its source's dtype, on its source's device. An epoch gives every row once.

    Args:
        tensors: Tensors, NumPy arrays (memory-mapped too) or sparse matrices of torch or SciPy,
            with equally many rows. None is copied, except a sparse one that is not CSR.
        batch_size: The rows in a batch. An epoch's last may have fewer.
        shuffle: Whether each epoch has a new order, which torch's seed governs.
    """

    def __init__(
        self, *tensors: "Tensor | np.ndarray | _ScipySparse", batch_size: int, shuffle: bool = True
    ) -> None:
        self.batch_size = check_count("batch_size", batch_size, 1)
        self.tensors = tuple(map(_checked, tensors))
        self.shuffle, self.group = shuffle, Group()
        lengths = [data.shape[0] for data in self.tensors]
        if len(set(lengths)) != 1 or not lengths[0]:
            raise ValueError(
                "Minibatches needs one or more tensors with equally many rows, and at least one "
                f"row; got lengths {lengths}. Pass data that have no rows in fit's `args`."
            )
        self._size = lengths[0]

    def divided(self, group: Group) -> Self:
        """This rank's share of each epoch, where all ranks of `group` have the same data."""
        share = copy.copy(self)
        share.group = group
        return share

    def __len__(self) -> int:
        return math.ceil(self._size / (self.group.size * self.batch_size))

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return self.epoch()

    def epoch(self, skip: int = 0) -> "Epoch":
        """A new epoch, less its first `skip` batches."""
        # Pyro does not reorder local parameters for a subsample that has all of a plate's rows.
        if not self.shuffle or self.batch_size >= self._size:
            return Epoch(self, np.asarray, skip)
        seed = torch.randint(2**62, (), device="cpu")
        self.group.copy_from_first(seed)
        return Epoch(self, _shuffled(self._size, int(seed)), skip)


class Epoch:
    """An iterator over one epoch's batches, which can also give several at once.

    Args:
        order: A function from places in the epoch to rows.
        taken: How many batches have been given. Raise it to pass over some.
    """

    def __init__(self, loader: Minibatches, order: Callable, taken: int) -> None:
        self.taken = taken
        self._tensors, self._batch_size, self._order = loader.tensors, loader.batch_size, order
        self._rank, self._ranks = loader.group.rank, loader.group.size
        self._size = loader.tensors[0].shape[0]
        self._end = math.ceil(self._size / self._ranks)
        self._devices = [d.device if isinstance(d, Tensor) else "cpu" for d in loader.tensors]
        self._known = range(0)  # The places whose rows have been worked out,
        self._rows: dict[torch.device | str, Tensor] = {}  # and those rows, on each device.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Tensor, ...]:
        if (start := self.taken * self._batch_size) >= self._end:
            raise StopIteration
        rows = self._rows_at(start, self._batch_size)
        self.taken += 1
        return rows[0].clone(), *map(_gather, self._tensors, rows)

    def stacked(self, most: int) -> tuple[Tensor, ...]:
        """The last batch and up to `most - 1` more of its size, along a new first dimension."""
        start = (self.taken - 1) * self._batch_size
        size = min(self._batch_size, self._end - start)
        count = min(most, (self._known.stop - start) // size)
        rows = self._rows_at(start, count * size)
        parts = rows[0], *map(_gather, self._tensors, rows)
        return tuple(part.view(count, size, *part.shape[1:]) for part in parts)

    def _rows_at(self, start: int, count: int) -> list[Tensor]:
        """Up to `count` rows from this place on, for each tensor on its device."""
        if start not in self._known:
            length = self._batch_size * math.ceil(ROWS_AT_ONCE / self._batch_size)
            self._known = range(start, min(start + length, self._end))
            # Wrapping around gives all ranks equally many rows.
            places = (self._rank + self._ranks * np.arange(start, self._known.stop)) % self._size
            rows = torch.from_numpy(self._order(places))
            self._rows = {device: rows.to(device) for device in set(self._devices)}
        first = start - self._known.start
        parts = {device: rows[first : first + count] for device, rows in self._rows.items()}
        return [parts[device] for device in self._devices]


def _shuffled(size: int, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """A random permutation, as a function from places in the epoch to rows."""
    generator = np.random.default_rng(seed)
    if size <= ROWS_AT_ONCE:
        return generator.permutation(size).take
    side = math.isqrt(size - 1) + 1
    return partial(_feistel, generator.integers(side, size=(_ROUNDS, side)), size)


def _feistel(shifts: np.ndarray, size: int, places: np.ndarray) -> np.ndarray:
    """Permute `places` without a table: lay them in a square, and rotate its lines in turn."""
    side = shifts.shape[1]
    line, offset = np.divmod(places, side)
    for shift in shifts:
        line, offset = (offset + shift[line]) % side, line
    rows = line * side + offset
    if (outside := rows >= size).any():  # Going on along its cycle leads back into the data.
        rows[outside] = _feistel(shifts, size, rows[outside])
    return rows


def _checked(data: Any) -> Any:
    """`data` as a dense tensor, a plain array or a CSR matrix. Raises for anything else."""
    is_sparse = data.layout != torch.strided if isinstance(data, Tensor) else hasattr(data, "tocsr")
    if not (is_sparse or isinstance(data, Tensor | np.ndarray)) or np.ma.isMaskedArray(data):
        raise TypeError(
            "Minibatches takes tensors, NumPy arrays and sparse matrices, each as an argument of "
            f"its own, not a {type(data).__name__}. Convert it, and pass any mask as another."
        )
    if data.ndim == 0 or (is_sparse and data.ndim != 2):
        raise ValueError(
            "Minibatches needs data with rows, and two dimensions if they are sparse; got shape "
            f"{tuple(data.shape)}. Reshape them, or pass them in fit's `args`."
        )
    if isinstance(data, Tensor):
        if is_sparse and data.dense_dim():
            raise ValueError(
                "Minibatches cannot take a partly sparse tensor. Call to_dense() first."
            )
        is_ready = data.layout in (torch.strided, torch.sparse_csr)
        return data if is_ready else data.to_sparse_coo().to_sparse_csr()
    if data.dtype.kind not in "biufc":
        raise TypeError(f"Minibatches needs numbers, not {data.dtype}. Encode labels as integers.")
    return data.tocsr() if is_sparse else np.asarray(data)


def _gather(data: "Tensor | np.ndarray | _ScipySparse", rows: Tensor) -> Tensor:
    if isinstance(data, Tensor):
        return data.index_select(0, rows) if data.layout is torch.strided else _densify(data, rows)
    part = data[rows.numpy()]
    part = part if isinstance(part, np.ndarray) else part.toarray()
    return torch.from_numpy(np.ascontiguousarray(part, part.dtype.newbyteorder("=")))


def _densify(matrix: Tensor, rows: Tensor) -> Tensor:
    """These rows of a CSR matrix as a dense tensor, for which torch has no operator."""
    bounds, values = matrix.crow_indices(), matrix.values()
    ends = bounds[1:].index_select(0, rows)
    lengths = (ends - bounds.index_select(0, rows)).long()
    line = torch.repeat_interleave(lengths)  # Of each entry, in the batch.
    entries = (ends - lengths.cumsum(0)).index_select(0, line)
    entries += torch.arange(len(line), device=line.device)
    places = line * matrix.shape[1] + matrix.col_indices().index_select(0, entries)
    dense = values.new_zeros(len(rows), matrix.shape[1])
    dense.view(-1).index_add_(0, places, values.index_select(0, entries))
    return dense
