"""A loader's batches without end, from a position that can be saved."""

import random
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import tree_map_only
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.train.fit.digest import digest
from pyro_amp.train.group import Group
from pyro_amp.train.minibatches import Minibatches

# The kinds of generator, each with how to read and how to set its state.
_GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


class Batches:
    """A shuffle cannot be saved, so a position is how the epoch began, and the batches since."""

    def __init__(self, loader: Iterable, replicas: Group) -> None:
        """`replicas` are the ranks of which each estimates the loss of the whole data."""
        # A subclass may iterate in a way of its own, so it is treated as any other loader.
        self._can_skip = type(loader) is Minibatches
        if type(loader) is Minibatches and replicas.size > 1:
            data = replicas.together("dividing the batches", partial(digest, loader))
            if len(set(replicas.exchange(data))) == 1:  # Or the user has divided the data.
                loader = loader.divided(replicas)
        self._loader: Any = loader
        batch_sampler = getattr(loader, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
        self._samplers = list({id(s): s for s in (*samplers, batch_sampler)}.values())
        dataset = getattr(loader, "dataset", None)
        owners = loader, *self._samplers, dataset, getattr(dataset, "dataset", None)
        fields = [getattr(owner, "generator", None) for owner in owners[:2]]  # In every file.
        fields += [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
        self._generators = [(g, *_GENERATORS[type(g)]) for g in fields if type(g) in _GENERATORS]
        # Such a loader makes each batch when asked, so a replay need only begin as the epoch did.
        self._has_no_memory = (
            isinstance(loader, DataLoader)
            and not loader.num_workers
            and not isinstance(dataset, IterableDataset)
        )
        self._iterator: Iterator = iter(())
        self._start: dict[str, Any] = {"epoch": -1}
        self._taken = 0
        self._witness: Any = None  # A batch that a faithful replay gives again.
        self._before = self._start, self._taken, self._witness

    @property
    def epoch(self) -> int:
        return self._start["epoch"]

    @property
    def epochs_done(self) -> int:
        """Without a length, the end of an epoch shows only when the next begins."""
        loader = self._loader
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        is_over = isinstance(loader, Sized) and not is_stream and self._taken == len(loader)
        return self.epoch + is_over

    def position(self) -> dict[str, Any]:
        return {**self._start, "taken": self._taken, "witness": digest(self._witness)}

    def resume(self, position: dict[str, Any]) -> None:
        if position["epoch"] < 0:
            return
        with Sandbox(buffers=None):
            if position["epoch"] and getattr(self._loader, "persistent_workers", False):
                iter(self._loader)  # Starting the workers draws a seed; later epochs draw none.
            self._set_generators(position)
            self._begin(position["epoch"], position["taken"] if self._can_skip else 0)
            for _, batch in zip(range(self._taken, position["taken"]), self._iterator):
                self._count(batch)
        if position.get("witness", replayed := digest(self._witness)) != replayed:
            warn(
                "The loader now gives other batches than before the checkpoint, so this run goes "
                "on, but not exactly as an unbroken one. For that, shuffle by torch's generator or "
                "by one in an attribute of the sampler or dataset, and if the dataset draws, do "
                "not use persistent_workers."
            )

    def next(self) -> tuple:
        """The next batch that is not None, which loaders give for one that they dropped."""
        self._before = self._start, self._taken, self._witness
        for is_new_epoch in (False, True):
            if is_new_epoch:
                self._begin(self.epoch + 1)
            for batch in self._iterator:
                self._count(batch)
                if batch is not None:
                    return tuple(batch) if isinstance(batch, list | tuple) else (batch,)
        raise ValueError(
            "The loader gave no batches. It must be one that can be gone through again, "
            "such as a DataLoader or a list, and not a spent generator."
        )

    def take_back(self) -> None:
        """Make the position what it was before the last `next`, which no step has used."""
        if self._start is not self._before[0]:
            random_state.set_state(self._start["random"])
        self._start, self._taken, self._witness = self._before

    def _count(self, batch: Any) -> None:
        self._taken += 1
        if not self._can_skip and (self._taken == 1 or not self._has_no_memory):
            self._witness = batch

    def _begin(self, epoch: int, skip: int = 0) -> None:
        states = [get(generator) for generator, get, _ in self._generators]
        states = tree_map_only(np.ndarray, np.ndarray.tolist, states)
        self._start = {"epoch": epoch, "random": random_state.get_state(), "generators": states}
        self._taken, self._witness = skip, None
        for sampler in self._samplers:
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
        self._iterator = self._loader.epoch(skip) if skip else iter(self._loader)

    def _set_generators(self, start: dict[str, Any]) -> None:
        random_state.set_state(start["random"])
        for (generator, _, set_state), state in zip(self._generators, start["generators"]):
            set_state(generator, state)
