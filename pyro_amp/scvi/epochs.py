"""The batches that a loader of scvi-tools would give, cut from data that stay on the device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from scvi import REGISTRY_KEYS
from scvi.dataloaders import AnnDataLoader
from scvi.module.base import PyroBaseModuleClass
from torch import Tensor
from torch.utils.data import RandomSampler

from pyro_amp._internal._upstream import tree_leaves
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.scvi import _upstream as upstream

# Larger data stay as they are, perhaps sparse or on disk, and are loaded batch by batch.
MOST_RESIDENT_BYTES = 2**30
_COUNTS = REGISTRY_KEYS.X_KEY


class Epochs:
    """Each iteration is one of the loader's epochs, as arguments for a function from `adapt`.

    Counts come as float32. They are kept and gathered as small integers where that loses nothing,
    since a compiled step converts them as it reads them.
    """

    def __init__(
        self, loader: AnnDataLoader, module: PyroBaseModuleClass, device: torch.device
    ) -> None:
        self._loader, self._module, self._device = loader, module, device
        self._is_shuffled = isinstance(loader.sampler.sampler, RandomSampler)
        self._data: dict[str, Tensor] = {}
        self._widening: tuple[int, torch.dtype] | None = None
        dataset = loader.dataset
        row_bytes = sum(value.nbytes for value in dataset[[0]].values())
        if len(loader) == 1 or row_bytes * len(dataset) <= MOST_RESIDENT_BYTES:
            data = self._data = self._load(list(range(len(dataset))))
            if (position := _position_of_counts(module, data)) is not None:
                self._widening = position, data[_COUNTS].dtype
                data[_COUNTS] = _narrowed(data[_COUNTS])

    def adapt(self, function: Callable) -> Callable:
        """The model or guide as one that takes the counts as they are kept here."""
        # Pyro looks for a Messenger guide in a partial's second argument.
        return partial(_call_widened, self._widening, function) if self._widening else function

    def __iter__(self) -> Iterator[tuple[tuple, dict]]:
        _draw_seed()  # As a DataLoader does for its workers, so that we follow scvi-tools' run.
        return self._batches()

    def _batches(self) -> Iterator[tuple[tuple, dict]]:
        for rows in self._order().split(self._loader.sampler.batch_size)[: len(self._loader)]:
            batch = self._gather(rows.to(self._device)) if self._data else self._load(rows.tolist())
            yield upstream.arguments(self._module, batch)

    def _order(self) -> Tensor:
        """The sampler's own, which it would hand over one Python number at a time."""
        size = len(self._loader.dataset)
        if not self._is_shuffled:
            return torch.arange(size, device="cpu")
        generator = torch.Generator().manual_seed(_draw_seed())
        return torch.randperm(size, generator=generator, device="cpu")

    def _gather(self, rows: Tensor) -> dict[str, Tensor]:
        return {key: value.index_select(0, rows) for key, value in self._data.items()}

    def _load(self, rows: list[int]) -> dict[str, Tensor]:
        batch = self._loader.dataset[rows]
        return {key: torch.as_tensor(value, device=self._device) for key, value in batch.items()}


def _draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _position_of_counts(module: PyroBaseModuleClass, data: dict[str, Tensor]) -> int | None:
    """Among the model's arguments, if the module hands the counts on without looking at them."""
    opaque, batch = object(), {key: value[:2].clone() for key, value in data.items()}
    try:
        with Sandbox(buffers=None):
            args, kwargs = upstream.arguments(module, {**batch, _COUNTS: opaque})
    except Exception:
        return None
    is_once = sum(leaf is opaque for leaf in tree_leaves((args, kwargs))) == 1
    return next((i for i, arg in enumerate(args) if arg is opaque and is_once), None)


def _narrowed(counts: Tensor) -> Tensor:
    for dtype in (torch.uint8, torch.int16):
        if all(part.to(dtype).to(counts.dtype).equal(part) for part in counts.split(1024)):
            return counts.to(dtype)
    return counts


def _call_widened(widening: tuple, function: Callable, /, *args: Any, **kwargs: Any) -> object:
    position, dtype = widening
    return function(*args[:position], args[position].to(dtype), *args[position + 1 :], **kwargs)
