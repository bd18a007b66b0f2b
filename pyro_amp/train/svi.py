"""`SVI`: Pyro's, with less overhead, chunked steps, a training loop and checkpoints."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import pyro.infer
from pyro.infer import ELBO
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_amp._internal.files import StrPath
from pyro_amp.train.fit.loop import Fit
from pyro_amp.train.fit.options import Options
from pyro_amp.train.fit.report import Report
from pyro_amp.train.state import RunState
from pyro_amp.train.stepper import Stepper


class SVI(pyro.infer.SVI):
    """Takes the arguments of `pyro.infer.SVI`, and any Pyro optimizer and loss.

    Attributes:
        report: What the last `fit` did, also after a `load`, or None before the first.
    """

    _checkpointed_at: tuple[str, int] | None = None  # The file and the step of the last `fit`.

    def __init__(
        self,
        model: Callable,
        guide: Callable,
        optim: PyroOptim,
        loss: ELBO | Callable,
        loss_and_grads: Callable | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, guide, optim, loss, loss_and_grads, *args, **kwargs)
        self._stepper = Stepper(RunState(self, loss))
        self._failed_at: tuple[str, int] | None = None
        self.report: Report | None = None

    def __copy__(self) -> Self:
        """Make an `SVI` that shares the model, guide, optimizer and loss until given others."""
        duplicate, stepper = object.__new__(type(self)), copy.copy(self._stepper)
        stepper.state = copy.copy(stepper.state)
        stepper.parts = stepper.state.parts = duplicate
        vars(duplicate).update(vars(self), _stepper=stepper)
        return duplicate

    def __setstate__(self, fields: dict) -> None:
        vars(self).update(fields)
        if "_engine" in fields:  # As release 0.2.0 pickled it.
            engine = vars(vars(self).pop("_engine"))
            self._stepper = Stepper(engine["state"], engine["group"])
            vars(self._stepper)["_our_loss_and_grads"] = engine["_our_loss_and_grads"]

    @property
    def steps_taken(self) -> int:
        """The steps so far, skipped ones and those before a `load` included."""
        return self._stepper.state.steps_taken

    @steps_taken.setter
    def steps_taken(self, count: int) -> None:
        self._stepper.state.steps_taken = count

    def step(self, *args: object, **kwargs: object) -> float:
        """Take one step and return the loss. Non-finite gradients skip the update."""
        losses, error, _ = self._stepper.run(args, kwargs)
        if error is not None:
            raise error
        return losses[0]

    def step_chunked(self, chunks: Iterable, plate: str) -> float:
        """Take one step on the full-batch gradient, in the memory of one chunk.

        Each chunk is a tuple of arguments that subsamples `plate`; together they must cover each
        of its rows once. Returns the full loss.
        """
        return self._stepper.step_chunked(chunks, plate)

    def fit(
        self,
        num_steps: int,
        args: tuple = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        loader: Iterable | None = None,
        callback: Callable[[int, float], bool | None] | None = None,
        checkpoint: StrPath | None = None,
        checkpoint_every: int | None = None,
        progress: bool = True,
        callback_every: int = 1,
        until_converged: bool = False,
        validation: tuple | Callable[[], float | Tensor] | None = None,
        schedules: Mapping[str, Callable[[int], float | Tensor]] | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        recover: bool = False,
        patience: int = 5,
    ) -> list[float]:
        """Take up to `num_steps` steps, and return their losses. `report` then says how it went.

        Args:
            args: Passed to every step, after the batch if there is a `loader`.
            kwargs: Passed to every step, as they are at that time.
            loader: A `DataLoader`, or a list of batches, gone through again and again.
            callback: Called with `steps_taken` and the loss. Only a true boolean stops the run,
                be it Python's, NumPy's or a tensor.
            checkpoint: A file saved now and then, at the end, and on Ctrl-C, SIGTERM or an error
                in the model, a schedule, the callback or the loader. If it exists, the run
                continues from it, and its steps count towards `num_steps`. A file of another
                model or other data is a `ValueError`.
            checkpoint_every: The steps between saves. By default 1,000, or a multiple of that
                where saving so often would take over a twentieth of the time.
            progress: Whether to show a progress bar.
            callback_every: Call the callback only when `steps_taken` is a multiple of this.
            until_converged: Lower the rate and average the parameters until more steps would not
                change the posterior, and warn if `num_steps` comes first.
            validation: All the model's positional arguments, for a held-out ELBO; or a function
                without arguments that returns your own held-out loss. The run stops when that no
                longer improves, and ends on the best state.
            schedules: Keyword arguments of the model, each as a function of `steps_taken`.
            scheduler_interval: When to step the optimizer, if it is a scheduler.
            recover: After a blow-up, go on from the last good state at a lower rate.
            patience: How many held-out losses in a row without a new best stop the run.
        """
        options = Options(
            num_steps=num_steps,
            args=args,
            kwargs={} if kwargs is None else kwargs,
            loader=loader,
            callback=callback,
            callback_every=callback_every,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            progress=progress,
            until_converged=until_converged,
            validation=validation,
            schedules={} if schedules is None else schedules,
            scheduler_interval=scheduler_interval,
            recover=recover,
            patience=patience,
        )
        is_wrapped = getattr(self.step, "__func__", None) is not SVI.step
        run = Fit(self._stepper, options, self.step if is_wrapped else None)
        earlier, self.report = self.report, run.report
        try:
            here = self._place(checkpoint) if checkpoint else None
            # A retry of a run that failed redoes the steps since its checkpoint.
            losses = run.run(may_go_back=self._failed_at == here)
        except BaseException:
            if run.report.steps and checkpoint:
                self._failed_at = self._place(checkpoint)
            if not run.has_started:
                self.report = earlier
            raise
        self._checkpointed_at = self._place(checkpoint) if checkpoint else None
        return losses

    def _place(self, path: StrPath) -> tuple[str, int]:
        return os.path.realpath(path), self.steps_taken

    def save(self, path: StrPath) -> None:
        """Write all that a run needs to continue. An earlier file stays whole if this fails."""
        stepper, fit = self._stepper, None
        # Saving over the run's own checkpoint must not lose what a resume needs and checks.
        if self._checkpointed_at == self._place(path) and stepper.group.any(os.path.isfile(path)):
            saved = stepper.read(path)
            fit = saved.get("fit") if saved["steps"] == self.steps_taken else None
        stepper.save(path, fit, self.report.state_dict() if self.report and not fit else None)

    def load(self, path: StrPath) -> None:
        """Take the state in a file that `save` or `fit` wrote, to predict or to train on."""
        saved = self._stepper.read(path)
        report = self._stepper.load(saved, path) or saved.get("report")
        self._checkpointed_at = None
        self.report = Report().load_state_dict(report) if report else None

    def evaluate_loss(self, *args: object, **kwargs: object) -> float:
        """The loss, without taking a step."""
        return self._stepper.evaluate_loss(args, kwargs)
