"""A loader's batches: where their rows belong in the data, and cutting and merging them."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from pyro_amp._internal.sandbox import Sandbox

Column = Tensor | np.ndarray | list | tuple  # Or what has their `shape`, as a table does.


class Places(NamedTuple):
    """The indices of a batch's rows among `size` rows."""

    indices: Tensor
    size: int


class PlacedBatch(NamedTuple):
    """A batch as arguments. Without `places`, its rows follow those of the batch before it.

    Neither holds if it `is_reordered`: then the loader has changed the order within the batch.
    """

    args: tuple
    places: Places | None = None
    is_reordered: bool = False


@runtime_checkable
class _Minibatches(Protocol):
    """Our own loader, whose batches begin with their rows' indices."""

    tensors: tuple
    shuffle: bool

    def epoch(self, skip: int = 0) -> Iterator[tuple]: ...


def batches(loader: Iterable) -> Iterator[PlacedBatch]:
    """Go through `loader` once. Loaders give None for a batch that they dropped."""
    is_empty = True
    for batch, places in _with_places(loader):
        batch, is_reordered = batch if isinstance(batch, _Collated) else (batch, False)
        if batch is not None:
            is_empty = False
            args = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
            yield PlacedBatch(args, places, is_reordered)
    if is_empty:
        raise ValueError("The loader gave no batches, so there is nothing to summarise.")


def _with_places(loader: Iterable) -> Iterable[tuple[object, Places | None]]:
    if isinstance(loader, _Minibatches):
        return ((batch, Places(batch[0], loader.tensors[0].shape[0])) for batch in loader)
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        field = "sampler" if loader.batch_sampler is None else "batch_sampler"
        order = list(getattr(loader, field))
        # The order is drawn once, here, and a copy of the loader is made to follow it.
        loader = copy.copy(loader)
        vars(loader).update({field: order, "persistent_workers": False, "in_order": True})
        if field == "batch_sampler" and loader.collate_fn is not default_collate:
            loader.collate_fn = partial(_collate_and_test, loader.collate_fn)
        if (indices := _shuffled_indices(order)) is not None:
            size = len(loader.dataset)  # type: ignore[arg-type]
            return zip(loader, (Places(rows, size) for rows in indices), strict=True)
    return ((batch, None) for batch in loader)


class _Collated(NamedTuple):
    batch: object
    is_reordered: bool


def _collate_and_test(collate: Callable, items: object) -> _Collated:
    """Collate, and see if moving the first item to the end does the same to the batch's rows."""
    if not isinstance(items, list) or (count := len(items)) < 2:
        return _Collated(collate(items), False)
    with Sandbox(buffers=None):  # It may draw noise, and change its items in place.
        rotated = collate([_map(_copied, item) for item in (*items[1:], items[0])])
    batch, follows = collate(items), []

    def compare(leaf: Column, other: Column) -> Column:
        if isinstance(leaf, list | tuple) and _shape(leaf) == (count,):
            follows.append([*leaf[1:], leaf[0]] == list(other))
        elif isinstance(leaf, Tensor | np.ndarray) and count in leaf.shape:
            dims = [dim for dim, size in enumerate(leaf.shape) if size == count]
            follows.append(any(_is_rotation(leaf, other, dim) for dim in dims))
        return leaf

    _map(compare, {"batch": batch}, {"batch": rotated})
    return _Collated(batch, not all(follows))


def _copied(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf)


def _is_rotation(rows: Any, rotated: Any, dim: int) -> bool:
    if isinstance(rows, Tensor):
        expected, rotated = rows.to_dense().roll(-1, dim), rotated.to_dense()
    else:
        expected = np.roll(rows, -1, dim)
    if expected.shape != rotated.shape:
        return False
    is_nan = (expected != expected) & (rotated != rotated)
    return bool(((expected == rotated) | is_nan).all())


def _shuffled_indices(order: list) -> list[Tensor] | None:
    """Each batch's indices, unless they rise throughout or are keys of another kind."""
    arrays = [np.asarray(keys).reshape(-1) for keys in order]
    if not arrays or any(array.dtype.kind not in "iu" for array in arrays):
        return None
    is_rising = (np.diff(np.concatenate(arrays).astype(np.int64)) > 0).all()
    return None if is_rising else [torch.from_numpy(array.astype(np.int64)) for array in arrays]


def _is_column(item: object) -> bool:
    """Whether it may have rows: an array, a table, or a list of plain values such as names."""
    if isinstance(item, list | tuple):
        return bool(item) and all(isinstance(part, str | int | float) for part in item)
    return bool(getattr(item, "shape", ()))


def _map(function: Callable, first: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of batches that have the same structure."""
    if isinstance(first, Mapping):
        mapped = {key: _map(function, first[key], *(o[key] for o in others)) for key in first}
        if not isinstance(first, MutableMapping):
            return mapped
        (result := copy.copy(first)).update(mapped)
        return result
    if dataclasses.is_dataclass(first) or isinstance(first, SimpleNamespace):
        record = copy.copy(first)
        fields = dataclasses.fields(first) if dataclasses.is_dataclass(first) else ()
        for key in [field.name for field in fields] or vars(first):
            parts = (getattr(batch, key) for batch in (first, *others))
            object.__setattr__(record, key, _map(function, *parts))
        return record
    if isinstance(first, list | tuple) and not _is_column(first):
        items = [_map(function, *parts) for parts in zip(first, *others, strict=True)]
        return first._make(items) if hasattr(first, "_make") else type(first)(items)
    return function(first, *others)


def _shape(leaf: Column) -> tuple[int, ...]:
    if not _is_column(leaf):
        return ()
    return (len(leaf),) if isinstance(leaf, list | tuple) else tuple(leaf.shape)


def row_count(args: tuple) -> int:
    """The commonest length in a batch, or 0. If that is not its rows', experiments will show it."""
    shapes: list[tuple[int, ...]] = []
    _map(lambda leaf: shapes.append(_shape(leaf)), dict(enumerate(args)))
    lengths = Counter(shape[0] for shape in shapes if shape)
    return max(lengths, key=lengths.__getitem__, default=0)


def take(args: tuple, rows: list[int]) -> tuple:
    """A batch with these rows of `args`."""
    count = row_count(args)

    def cut(leaf: Column) -> Column:
        if count not in (shape := _shape(leaf)):
            return leaf
        if isinstance(leaf, list | tuple):
            return type(leaf)(leaf[row] for row in rows)
        if isinstance(leaf, Tensor):
            return leaf.index_select(shape.index(count), torch.tensor(rows, device=leaf.device))
        return leaf.take(rows, axis=shape.index(count)) if hasattr(leaf, "take") else leaf[rows]

    return tuple(_map(cut, arg) for arg in args)


def merge(first: tuple, second: tuple) -> tuple | None:
    """A batch with the rows of both, or None if they differ in more than their rows."""
    counts = row_count(first), row_count(second)

    def join(one: Column, other: Column) -> Column:
        sizes = list(zip(_shape(one), _shape(other), strict=True))
        if counts not in sizes:
            if one is not other and not np.array_equal(one, other):
                raise ValueError
            return one
        if isinstance(one, list | tuple):
            return type(one)([*one, *other])
        if not isinstance(one, Tensor | np.ndarray):
            raise TypeError
        concatenate: Callable = torch.cat if isinstance(one, Tensor) else np.concatenate
        return concatenate([one, other], sizes.index(counts))

    try:
        return tuple(_map(join, *pair) for pair in zip(first, second, strict=True))
    except (KeyError, RuntimeError, TypeError, ValueError):
        return None
