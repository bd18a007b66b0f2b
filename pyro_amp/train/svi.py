"""`SVI`: Pyro's, with less overhead, chunked steps, a training loop and checkpoints."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import pyro.infer
import torch
from pyro.infer.util import torch_item
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.buffers import BufferLog
from pyro_amp._internal.files import StrPath, save_atomically
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.params import ParamCollector, Usage, run_pair
from pyro_amp._internal.reach import find_modules
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.objectives.faults import first_fault
from pyro_amp.objectives.result import Outcome
from pyro_amp.optim import AmpOptim
from pyro_amp.optim.skips import SkipCounter
from pyro_amp.train import chunks as chunking
from pyro_amp.train import fitting
from pyro_amp.train.checkpoint import format as file_format
from pyro_amp.train.checkpoint.run_state import Checkpoints

_NOTHING = nullcontext()


class SVI(pyro.infer.SVI):
    """Takes the arguments of `pyro.infer.SVI`, and any Pyro optimizer and loss.

    Attributes:
        steps_taken: The steps so far, skipped ones and those before a `load` included.
    """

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
        if isinstance(loss, type):
            raise TypeError(f"loss must be an instance: write loss={loss.__name__}().")
        super().__init__(model, guide, optim, loss, loss_and_grads, *args, **kwargs)
        self.steps_taken = 0
        self._elbo = loss
        is_ours = getattr(type(loss), "loss_and_grads", None) is AmpELBO.loss_and_grads
        self._direct = self.loss_and_grads if is_ours else None
        self._own_skips = SkipCounter()
        self._params: dict[str, Tensor] = {}
        self._tolerates_faults = False
        self._checkpoints = Checkpoints(self)

    @property
    def _skips(self) -> SkipCounter:
        return self.optim._skips if isinstance(self.optim, AmpOptim) else self._own_skips

    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one step and return the loss. Non-finite gradients skip the update."""
        loss, usage = self._local_step(args, kwargs)
        self._update(usage.params, usage.is_finite)
        return loss

    def step_chunked(self, chunks: Iterable, plate: str) -> float:
        """Take one step on the full-batch gradient, in the memory of one chunk.

        Each chunk is a tuple of arguments that subsamples `plate`; together they must cover each
        of its rows once. Returns the full loss.
        """
        statistics = BufferLog(
            find_modules(self._checkpoints.roots()).values(), statistics_only=True
        )
        try:
            total = self._sum_chunks(chunks, plate)
            try:
                chunking.check_covered(plate, total.counts)
            except ValueError:
                clear_gradients(total.params)
                raise
        except BaseException:
            statistics.restore()
            raise
        self._update(total.params)
        return total.loss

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
        run = fitting.Fit(self, num_steps, args, kwargs, loader, checkpoint, checkpoint_every)
        return run.run(callback, progress)

    def save(self, path: StrPath) -> None:
        """Write all that a run needs to continue. An earlier file stays whole if this fails."""
        self._save(path, None)

    def load(self, path: StrPath) -> None:
        """Continue from a file that `save` wrote, whether or not the model has run yet."""
        self._load(path)

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """The loss, without taking a step."""
        self._before_step(args, kwargs)
        with self._checkpoints.restoration or _NOTHING, torch.no_grad():
            return _number(self.loss(*self._functions(), *args, **kwargs))

    def _functions(self) -> tuple[Callable, Callable]:
        """The model and guide as the loss should see them."""
        return self.model, self.guide

    def _loss_and_usage(
        self, args: tuple, kwargs: dict, plate: str | None = None
    ) -> tuple[float, Usage]:
        model, guide = self._functions()
        with self._checkpoints.restoration or _NOTHING:
            if self.loss_and_grads is self._direct:
                result = self._elbo.gradient_step(model, guide, args, kwargs, plate)
                is_finite = result.outcome is Outcome.FINITE
                return result.loss, Usage(result.params, dict(result.plates), is_finite)
            with ParamCollector() as collector:
                loss = self.loss_and_grads(model, guide, *args, **kwargs)
        return _number(loss), collector.usage

    def _local_step(self, args: tuple, kwargs: dict) -> tuple[float, Usage]:
        self._before_step(args, kwargs)
        if not self._tolerates_faults:
            return self._loss_and_usage(args, kwargs)
        draws = random_state.torch_state()
        try:
            return self._loss_and_usage(args, kwargs)
        except (ValueError, RuntimeError):
            # Validation has met a NaN. That is a step to skip, like one that got as far as NaN.
            params = self._params or dict(stored_params())
            if not params or SVI._fault(self, args, kwargs, draws) is None:
                raise
        for param in params.values():
            param.grad = torch.full_like(param, math.nan)
        return math.nan, Usage(params, {})

    def _sum_chunks(self, chunks: Iterable, plate: str) -> chunking.ChunkSum:
        def run(args: tuple) -> tuple[float, Usage]:
            self._before_step(args, {})
            return self._loss_and_usage(args, {}, plate)

        return chunking.accumulate_chunks(chunks, plate, run, self._params.values())

    def _update(self, params: dict[str, Tensor], is_finite: bool = False) -> None:
        listed = list(params.values())
        self._params = params
        # Pyro's SVI leaves zeros behind, so a parameter unused this time coasts on its momentum.
        for param in listed:
            if param.grad is None and param.requires_grad and self._has_momentum(param):
                param.grad = torch.zeros_like(param)
        try:
            if isinstance(self.optim, AmpOptim):
                is_plain = type(self.optim).__call__ is AmpOptim.__call__
                (self.optim._step_checked if is_finite and is_plain else self.optim)(listed)
            elif all_finite([param.grad for param in listed if param.grad is not None]):
                self.optim(listed)
                self._own_skips.accept()
            else:
                self._own_skips.reject(params)
        finally:
            clear_gradients(params)
        self.steps_taken += 1

    def _has_momentum(self, param: Tensor) -> bool:
        stepper = self.optim.optim_objs.get(param)
        optimizer = getattr(stepper, "optimizer", stepper)
        takes_dense = not isinstance(optimizer, torch.optim.SparseAdam)
        return optimizer is not None and takes_dense and bool(optimizer.state.get(param))

    def _fault(self, args: tuple, kwargs: dict, draws: dict[str, Tensor]) -> str | None:
        return first_fault(lambda: self.loss(*self._functions(), *args, **kwargs), draws)

    def _agree(self, wish: bool) -> bool:
        """Whether any process wishes it."""
        return wish

    def _is_first_process(self) -> bool:
        return True

    def _before_step(self, args: tuple, kwargs: dict) -> None:
        if not self._params or self._checkpoints.is_unsettled:
            self._checkpoints.settle(args, kwargs)

    def _dry_run(self, args: tuple, kwargs: dict) -> None:
        """Run the loss once so that lazy state appears, drawing and updating nothing."""
        with random_state.preserved(), BufferLog() as buffers, pyro.validation_enabled(False):
            try:
                # The ELBO would guess this out of our handlers' sight, creating parameters there.
                if getattr(self._elbo, "max_plate_nesting", 0) == math.inf:
                    run_pair(*self._functions(), args, kwargs)
                self.loss(*self._functions(), *args, **kwargs)
            finally:
                buffers.restore()

    def _save(self, path: StrPath, fit_progress: dict[str, Any] | None) -> None:
        save_atomically(self._checkpoints.state(fit_progress), path)

    def _load(self, path: StrPath) -> dict[str, Any] | None:
        """Returns what `fit` had added to the file."""
        state = file_format.read(path)
        self._checkpoints.load(state, path)
        return state.get("fit")


def _number(loss: Any) -> Any:
    """Some of Pyro's losses are pairs."""
    return tuple(map(torch_item, loss)) if isinstance(loss, tuple) else torch_item(loss)


def clear_gradients(params: dict[str, Tensor]) -> None:
    for param in params.values():
        param.grad = None
