"""`SVI`: Pyro's, with less overhead, chunked steps, a training loop and checkpoints."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyro.infer
from pyro.optim import PyroOptim

from pyro_amp._internal.files import StrPath
from pyro_amp.train.engine import Engine
from pyro_amp.train.fitting import Fit
from pyro_amp.train.state import RunState


class SVI(pyro.infer.SVI):
    """Takes the arguments of `pyro.infer.SVI`, and any Pyro optimizer and loss."""

    def __init__(
        self,
        model: Callable,
        guide: Callable,
        optim: PyroOptim,
        loss: Any,
        loss_and_grads: Callable | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, guide, optim, loss, loss_and_grads, *args, **kwargs)
        self._engine = Engine(RunState(self, loss))

    @property
    def steps_taken(self) -> int:
        """The steps so far, skipped ones and those before a `load` included."""
        return self._engine.state.steps_taken

    @steps_taken.setter
    def steps_taken(self, count: int) -> None:
        self._engine.state.steps_taken = count

    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one step and return the loss. Non-finite gradients skip the update."""
        return self._engine.step(args, kwargs).loss

    def step_chunked(self, chunks: Iterable, plate: str) -> float:
        """Take one step on the full-batch gradient, in the memory of one chunk.

        Each chunk is a tuple of arguments that subsamples `plate`; together they must cover each
        of its rows once. Returns the full loss.
        """
        return self._engine.step_chunked(chunks, plate).loss

    def fit(
        self,
        num_steps: int,
        args: tuple = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        loader: Iterable | None = None,
        callback: Callable[[int, float], bool | None] | None = None,
        checkpoint: StrPath | None = None,
        checkpoint_every: int = 1000,
        progress: bool = True,
    ) -> list[float]:
        """Take `num_steps` steps, and return their losses.

        Args:
            args, kwargs: Passed to every step, after the batch if there is a `loader`.
            loader: A `DataLoader`, or a list of batches, gone through again and again.
            callback: Called with `steps_taken` and the loss after each step; True stops.
            checkpoint: A file saved every `checkpoint_every` steps, at the end and on Ctrl-C.
                If it exists, the run continues from it, and its steps count towards `num_steps`.
            progress: Whether to show a progress bar.
        """
        is_wrapped = getattr(self.step, "__func__", None) is not SVI.step
        options = args, kwargs, loader, callback, checkpoint, checkpoint_every
        return Fit(self._engine, self.step, is_wrapped, num_steps, *options).run(progress)

    def save(self, path: StrPath) -> None:
        """Write all that a run needs to continue. An earlier file stays whole if this fails."""
        self._engine.save(path)

    def load(self, path: StrPath) -> None:
        """Continue from a file that `save` wrote, whether or not the model has run yet."""
        self._engine.load(path)

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """The loss, without taking a step."""
        return self._engine.evaluate_loss(args, kwargs)
