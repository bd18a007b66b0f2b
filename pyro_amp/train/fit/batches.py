"""A loader's batches without end, from a position that can be saved."""

from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import tree_map_only
from pyro_amp._internal.python_state import GENERATORS
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.jit import Feed
from pyro_amp.train.fit.sketch import differences, sketch_data
from pyro_amp.train.group import Group
from pyro_amp.train.minibatches import Epoch, Minibatches

_END = object()
_MOST_BYTES_AHEAD = 2**22


class Batches:
    """Goes through a loader again and again, and can go back to a saved position.

    A shuffle cannot be saved, so a position is how the epoch began, and the batches since.

    Args:
        replicas: The ranks of which each estimates the loss of the whole data.
        keeps_first: Whether to keep `first`.

    Attributes:
        first: A copy of the epoch's first batch, which a resume is sure to come across.
    """

    def __init__(self, loader: Iterable, replicas: Group, keeps_first: bool = False) -> None:
        # A subclass may iterate in a way of its own, so it is treated as any other loader.
        self.is_minibatches = type(loader) is Minibatches
        if type(loader) is Minibatches and replicas.size > 1:
            data = replicas.together("dividing the batches", partial(sketch_data, {"": loader}))
            first, *others = replicas.exchange((data, loader.batch_size, loader.shuffle))
            # Otherwise the user has divided the data.
            if all(own[1:] == first[1:] and not differences(first[0], own[0]) for own in others):
                loader = loader.divided(replicas)
        self._loader: Any = loader
        batch_sampler = getattr(loader, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
        self._samplers = list({id(s): s for s in (*samplers, batch_sampler)}.values())
        dataset = getattr(loader, "dataset", None)
        owners = loader, *self._samplers, dataset, getattr(dataset, "dataset", None)
        fields = [getattr(owner, "generator", None) for owner in owners[:2]]  # In every file.
        fields += [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
        self._generators = [(g, *GENERATORS[type(g)]) for g in fields if type(g) in GENERATORS]
        # Such a loader makes each batch when asked, so a replay need only begin as the epoch did.
        self._has_no_memory = (
            isinstance(loader, DataLoader)
            and not loader.num_workers
            and not isinstance(dataset, IterableDataset)
        )
        self._iterator: Iterator = iter(())
        self._start: dict = {"epoch": -1}
        self._taken = 0
        self._witness: object = None  # A batch that a faithful replay gives again.
        self._keeps_first = keeps_first
        self.first: tuple | None = None
        self._before: tuple = self._start, self._taken, self._witness, self.first

    @property
    def epoch(self) -> int:
        return self._start["epoch"]

    @property
    def epochs_done(self) -> int:
        """The number of whole epochs. Without a length, the end of one shows only later."""
        loader = self._loader
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        is_over = isinstance(loader, Sized) and not is_stream and self._taken == len(loader)
        return self.epoch + is_over

    def position(self) -> dict:
        last_batch = sketch_data({"batch": self._witness})
        return {**self._start, "taken": self._taken, "last_batch": last_batch}

    def replay_first(self, position: dict) -> None:
        """Begin the position's epoch, and read only as far as `first`."""
        self._replay(position, 0)

    def first_again(self, position: dict) -> tuple | None:
        """Replay the epoch once more, as far as now, and give its first batch."""
        self._replay(position, self._taken)
        return self.first

    def _replay(self, position: dict, taken: int) -> None:
        with Sandbox(buffers=None):
            if position["epoch"] and getattr(self._loader, "persistent_workers", False):
                iter(self._loader)  # Starting the workers draws a seed; later epochs draw none.
            self._set_generators(position)
            self._begin(position["epoch"])
            while self.first is None or (self._taken < taken and not self.is_minibatches):
                if (batch := next(self._iterator, _END)) is _END:
                    break
                self._count(batch)
            if self.is_minibatches and taken > 1:
                first = self.first
                self._set_generators(position)
                self._begin(position["epoch"], taken)
                self.first = first

    def resume(self, position: dict) -> None:
        """Go to a position by replaying its epoch. Warns if that gives other batches."""
        self._replay(position, position["taken"])
        if differences(position.get("last_batch", {}), sketch_data({"batch": self._witness})):
            warn(
                "The loader now gives other batches than before the checkpoint, so this run goes "
                "on, but not exactly as an unbroken one. For that, shuffle by torch's generator or "
                "by one in an attribute of the sampler or dataset, and if the dataset draws, do "
                "not use persistent_workers."
            )

    def next(self) -> tuple:
        """The next batch that is not None, which loaders give for one that they dropped."""
        self._before = self._start, self._taken, self._witness, self.first
        for is_new_epoch in (False, True):
            if is_new_epoch:
                self._begin(self.epoch + 1)
            for batch in self._iterator:
                self._count(batch)
                if batch is not None:
                    return _as_arguments(batch)
        raise ValueError(
            "The loader gave no batches. It must be one that can be gone through again, "
            "such as a DataLoader or a list, and not a spent generator."
        )

    def as_feeds(self, batch: tuple[Tensor, ...]) -> tuple[Feed, ...]:
        """For the batch that `next` has just given, feeds that go on with those after it."""
        epoch = cast(Epoch, self._iterator)
        most = max(_MOST_BYTES_AHEAD // sum(part.nbytes for part in batch), 1)
        stacks: list[Tensor] = []

        def upcoming(position: int, count: int) -> Tensor:
            stacks[:] = stacks or epoch.stacked(min(count, most))  # One gather serves all parts.
            return stacks[position]

        return tuple(Feed(part, partial(upcoming, i)) for i, part in enumerate(batch))

    def advance(self, count: int) -> tuple:
        """Go past `count` batches that the feeds gave after their first, and give the last."""
        cast(Epoch, self._iterator).taken += count - 1
        self._taken += count - 1
        return self.next()

    def take_back(self) -> None:
        """Make the position what it was before the last `next`, which no step has used."""
        if self._start is not self._before[0]:
            random_state.set_state(self._start["random"])
        self._start, self._taken, self._witness, self.first = self._before

    def _count(self, batch: object) -> None:
        self._taken += 1
        if self._keeps_first and self.first is None and batch is not None:
            self.first = tree_map_only(Tensor, Tensor.clone, _as_arguments(batch))
        if not self.is_minibatches and (self._taken == 1 or not self._has_no_memory):
            self._witness = batch

    def _begin(self, epoch: int, skip: int = 0) -> None:
        states = [get(generator) for generator, get, _ in self._generators]
        states = tree_map_only(np.ndarray, np.ndarray.tolist, states)
        self._start = {"epoch": epoch, "random": random_state.get_state(), "generators": states}
        self._taken, self._witness, self.first = skip, None, None
        for sampler in self._samplers:
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
        self._iterator = self._loader.epoch(skip) if skip else iter(self._loader)

    def _set_generators(self, start: dict) -> None:
        random_state.set_state(start["random"])
        for (generator, _, set_state), state in zip(self._generators, start["generators"]):
            set_state(generator, state)


def _as_arguments(batch: object) -> tuple:
    return tuple(batch) if isinstance(batch, list | tuple) else (batch,)
