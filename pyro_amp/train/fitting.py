"""The training loop behind `SVI.fit`."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from pyro_amp._internal.files import StrPath
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.train.batches import Batches
from pyro_amp.train.engine import Block, Engine

_SECONDS_PER_BLOCK = 0.1  # So that the bar and Ctrl-C stay lively.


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


@dataclass
class Fit:
    """One call of `SVI.fit`. It goes in blocks: steps between which nothing needs Python."""

    engine: Engine
    step: Callable[..., float]
    is_step_wrapped: bool  # By a subclass, which must then see every step.
    num_steps: int
    args: tuple
    kwargs: Mapping[str, Any] | None
    loader: Iterable | None
    callback: Callable[[int, float], bool | None] | None
    checkpoint: StrPath | None
    checkpoint_every: int

    def __post_init__(self) -> None:
        for name, least in (("num_steps", 0), ("checkpoint_every", 1)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}.")
        if isinstance(self.args, DataLoader):
            raise TypeError("Pass a DataLoader by keyword: fit(num_steps, loader=loader).")
        self._args, self._kwargs = as_arguments(self.args), dict(self.kwargs or {})
        self._losses: list[float] = []
        self._lively_block = 1
        position = None
        if self.checkpoint is not None:
            if not os.path.isdir(folder := os.path.dirname(os.path.abspath(self.checkpoint))):
                raise FileNotFoundError(f"Create the folder {folder} for the checkpoint first.")
            if self.engine.group.any(os.path.exists(self.checkpoint)):
                if saved := self.engine.load(self.checkpoint):
                    self._losses, position = saved["losses"].tolist(), saved["position"]
                else:  # Written by `save`, which knows no losses.
                    self._losses = [math.nan] * self.engine.state.steps_taken
        self._batches = None if self.loader is None else Batches(self.loader, position)
        self._saved_at = len(self._losses)

    def run(self, progress: bool) -> list[float]:
        state, group, losses = self.engine.state, self.engine.group, self._losses
        hidden = not (progress and group.rank == 0)
        bar = tqdm(total=self.num_steps, initial=len(losses), unit="step", disable=hidden)
        if losses and len(losses) >= self.num_steps:  # Finished before; just build the guide.
            with Sandbox(buffers=None):
                self.engine.evaluate_loss(self._next_arguments(), self._kwargs)
        with bar, _deferred_interrupt() as interrupted:
            while len(losses) < self.num_steps:
                losses += self._take_block()
                if not hidden:
                    postfix = f"loss={losses[-1]:.6g}, skipped={state.skips.total}"
                    bar.set_postfix_str(postfix, refresh=False)
                    bar.update(len(losses) - bar.n)
                stops = self.callback is not None and self.callback(state.steps_taken, losses[-1])
                if group.any(bool(stops) or interrupted.is_set()):
                    break
                if len(losses) % self.checkpoint_every == 0:
                    self._save()
            self._save()
            if group.any(interrupted.is_set()):
                raise KeyboardInterrupt
        return losses

    def _take_block(self) -> list[float]:
        most, start = min(self._steps_until_due(), self._lively_block), time.perf_counter()
        losses = self.engine.take_steps(
            Block(most, self.step, self._next_arguments(), self._kwargs)
        )
        pace = len(losses) / max(time.perf_counter() - start, 1e-6)
        self._lively_block = max(1, int(pace * _SECONDS_PER_BLOCK))
        return losses

    def _steps_until_due(self) -> int:
        """How many steps may pass before Python is needed."""
        if self.is_step_wrapped or self._batches or self.callback or self.engine.group.size > 1:
            return 1
        done = len(self._losses)
        return min(self.num_steps - done, self.checkpoint_every - done % self.checkpoint_every)

    def _next_arguments(self) -> tuple:
        return self._args if self._batches is None else self._batches.next() + self._args

    def _save(self) -> None:
        if self.checkpoint is not None and self._saved_at != len(self._losses):
            losses = torch.tensor(self._losses, dtype=torch.float64)
            position = self._batches and self._batches.position
            self.engine.save(self.checkpoint, {"losses": losses, "position": position})
            self._saved_at = len(self._losses)
