"""The training loop behind `SVI.fit`."""

import itertools
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from pyro_amp._internal import random_state
from pyro_amp._internal.files import StrPath
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.warnings import warn


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, so that the step can finish. A second one interrupts at once."""
    pressed = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def handler(*details: Any) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    signal.signal(signal.SIGINT, handler)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Batches:
    """A loader's batches without end, from a position that can be saved.

    A shuffle cannot be saved, so the position is the random state in which the epoch began and the
    number of batches since.
    """

    def __init__(self, loader: Iterable, position: dict[str, Any] | None) -> None:
        self._loader = loader
        sampler = getattr(loader, "sampler", None)
        self._set_epoch = getattr(sampler, "set_epoch", lambda epoch: None)
        owners = (loader, sampler)
        self._generators = [g for o in owners if (g := getattr(o, "generator", None)) is not None]
        self._iterator: Iterator = iter(())
        self.position = position or {"epoch": -1, "taken": 0}
        if position is not None and position["epoch"] >= 0:
            with random_state.preserved():
                random_state.set_state(position["random"])
                for generator, state in zip(self._generators, position["generators"]):
                    generator.set_state(state)
                self._set_epoch(position["epoch"])
                self._iterator = iter(loader)
                for _ in itertools.islice(self._iterator, position["taken"]):
                    pass

    def next(self) -> tuple:
        batch = next(self._iterator, None)
        if batch is None:
            self.position = {
                "epoch": self.position["epoch"] + 1,
                "taken": 0,
                "random": random_state.get_state(),
                "generators": [generator.get_state() for generator in self._generators],
            }
            self._set_epoch(self.position["epoch"])
            self._iterator = iter(self._loader)
            if (batch := next(self._iterator, None)) is None:
                raise ValueError(
                    "The loader gave no batches. It must be one that can be gone through again, "
                    "such as a DataLoader or a list, and not a spent generator."
                )
        self.position["taken"] += 1
        return tuple(batch) if isinstance(batch, list | tuple) else (batch,)


class Fit:
    def __init__(
        self,
        svi: Any,
        num_steps: int,
        args: tuple,
        kwargs: Mapping[str, Any] | None,
        loader: Iterable | None,
        checkpoint: StrPath | None,
        checkpoint_every: int,
    ) -> None:
        if not isinstance(num_steps, int) or num_steps < 0:
            raise ValueError(f"num_steps must be a whole number of at least 0; got {num_steps!r}.")
        if not isinstance(checkpoint_every, int) or checkpoint_every < 1:
            raise ValueError(f"checkpoint_every must be 1 or more; got {checkpoint_every!r}.")
        if isinstance(args, DataLoader):
            raise TypeError("Pass a DataLoader by keyword: fit(num_steps, loader=loader).")
        self._args, self._kwargs = as_arguments(args), dict(kwargs or {})
        self._svi, self._num_steps = svi, num_steps
        self._checkpoint, self._every = checkpoint, checkpoint_every
        self._faults_named: set[str] = set()
        self.losses: list[float] = []
        position = None
        if checkpoint is not None:
            if not os.path.isdir(folder := os.path.dirname(os.path.abspath(checkpoint))):
                raise FileNotFoundError(f"Create the folder {folder} for the checkpoint first.")
            if svi._agree(os.path.exists(checkpoint)):
                if progress := svi._load(checkpoint):
                    self.losses, position = progress["losses"].tolist(), progress["position"]
                else:  # Written by `save`, which knows no losses.
                    self.losses = [math.nan] * svi.steps_taken
        self._batches = None if loader is None else _Batches(loader, position)

    def run(self, callback: Callable | None, progress: bool) -> list[float]:
        svi, losses = self._svi, self.losses
        hidden = not (progress and svi._is_first_process())
        bar = tqdm(total=self._num_steps, initial=len(losses), unit="step", disable=hidden)
        saved_at = len(losses)
        if losses and len(losses) >= self._num_steps:  # Finished before; just build the guide.
            with random_state.preserved():
                svi.evaluate_loss(*self._next_arguments(), **self._kwargs)
        with bar, _deferred_interrupt() as interrupted:
            while len(losses) < self._num_steps:
                losses.append(self._step())
                if not hidden:
                    postfix = f"loss={losses[-1]:.6g}, skipped={svi._skips.total}"
                    bar.set_postfix_str(postfix, refresh=False)
                    bar.update()
                wish = callback is not None and bool(callback(svi.steps_taken, losses[-1]))
                if svi._agree(wish or interrupted.is_set()):
                    break
                if len(losses) % self._every == 0:
                    saved_at = self._save()
            if saved_at != len(losses):
                self._save()
            if svi._agree(interrupted.is_set()):
                raise KeyboardInterrupt
        return losses

    def _save(self) -> int:
        if self._checkpoint is not None:
            progress = {
                "losses": torch.tensor(self.losses, dtype=torch.float64),
                "position": None if self._batches is None else self._batches.position,
            }
            self._svi._save(self._checkpoint, progress)
        return len(self.losses)

    def _next_arguments(self) -> tuple:
        return self._args if self._batches is None else self._batches.next() + self._args

    def _step(self) -> float:
        svi = self._svi
        args = self._next_arguments()
        draws = random_state.torch_state()
        svi._tolerates_faults = True
        try:
            loss = svi.step(*args, **self._kwargs)
        except FloatingPointError as error:
            if fault := svi._fault(args, self._kwargs, draws):
                error.add_note(f"In the last step, {fault}.")
            raise
        finally:
            svi._tolerates_faults = False
        if svi._skips.last_was_skipped or not math.isfinite(loss):
            self._name_fault(args, draws)
        return loss

    def _name_fault(self, args: tuple, draws: dict[str, Tensor]) -> None:
        fault = self._svi._fault(args, self._kwargs, draws)
        if fault is not None and fault not in self._faults_named:
            self._faults_named.add(fault)
            warn(f"Step {self._svi.steps_taken} was not finite: {fault}.")
