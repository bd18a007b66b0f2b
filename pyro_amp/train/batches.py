"""A loader's batches without end, from a position that can be saved."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from pyro_amp._internal import random_state
from pyro_amp._internal.sandbox import Sandbox


class Batches:
    """A shuffle cannot be saved, so `position` is how the epoch began, and the batches since."""

    def __init__(self, loader: Iterable, position: dict[str, Any] | None) -> None:
        self._loader = loader
        sampler = getattr(loader, "sampler", None)
        self._set_epoch = getattr(sampler, "set_epoch", lambda epoch: None)
        owners = (loader, sampler)
        self._generators = [g for o in owners if (g := getattr(o, "generator", None)) is not None]
        self._iterator: Iterator = iter(())
        self.position = position or {"epoch": -1, "taken": 0}
        if position is not None and position["epoch"] >= 0:
            with Sandbox(buffers=None):
                random_state.set_state(position["random"])
                for generator, state in zip(self._generators, position["generators"]):
                    generator.set_state(state)
                self._begin(position["epoch"])
                for _ in itertools.islice(self._iterator, position["taken"]):
                    self.position["taken"] += 1

    def _begin(self, epoch: int) -> None:
        self.position = {
            "epoch": epoch,
            "taken": 0,
            "random": random_state.get_state(),
            "generators": [generator.get_state() for generator in self._generators],
        }
        self._set_epoch(epoch)
        self._iterator = iter(self._loader)

    def next(self) -> tuple:
        if (batch := next(self._iterator, None)) is None:
            self._begin(self.position["epoch"] + 1)
            if (batch := next(self._iterator, None)) is None:
                raise ValueError(
                    "The loader gave no batches. It must be one that can be gone through again, "
                    "such as a DataLoader or a list, and not a spent generator."
                )
        self.position["taken"] += 1
        return tuple(batch) if isinstance(batch, list | tuple) else (batch,)
