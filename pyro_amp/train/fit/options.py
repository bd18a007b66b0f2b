"""The arguments of `SVI.fit`, checked before any step."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import pyro.infer
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_amp._internal._upstream import tree_leaves
from pyro_amp._internal.counts import check_count
from pyro_amp._internal.files import StrPath
from pyro_amp._internal.params import as_arguments


@dataclass(frozen=True)
class Options:
    num_steps: int
    args: tuple
    kwargs: Mapping[str, object]  # The caller's own, which a callback may change.
    loader: Iterable | None
    callback: Callable[[int, float], object] | None
    callback_every: int
    checkpoint: StrPath | None
    checkpoint_every: int | None
    progress: bool
    until_converged: bool
    validation: tuple | Callable[[], float | Tensor] | None
    schedules: Mapping[str, Callable[[int], float | Tensor]]
    scheduler_interval: str | None
    recover: bool
    patience: int

    def check(self, parts: pyro.infer.SVI) -> None:
        """Raise for an argument that is wrong in itself, or for this model and optimizer."""
        counts = {"num_steps": 0, "callback_every": 1, "patience": 1}
        counts |= {} if self.checkpoint_every is None else {"checkpoint_every": 1}
        for name, least in counts.items():
            check_count(name, getattr(self, name), least)
        if isinstance(self.args, DataLoader):
            raise TypeError("Pass a DataLoader by keyword: fit(num_steps, loader=loader).")
        as_arguments(self.args)
        for name, kind, wanted in (
            ("kwargs", Mapping, "a dict of the model's keyword arguments"),
            ("callback", Callable | None, "a function of the step count and the loss"),
            ("checkpoint", str | os.PathLike | None, "the path of a file"),
            ("until_converged", bool, "True or False"),
            ("recover", bool, "True or False"),
            (
                "validation",
                tuple | list | Callable | None,
                "a tuple of the model's arguments, such as (x,), or a function that returns a loss",
            ),
            ("schedules", Mapping, "a dict such as {'kl_weight': lambda step: ...}"),
        ):
            if not isinstance(value := getattr(self, name), kind):  # type: ignore[arg-type]
                raise TypeError(f"{name} must be {wanted}; got a {type(value).__name__}.")
        self._check_schedules(parts.model)
        if callable(self.validation):
            try:
                inspect.signature(self.validation).bind()
            except TypeError as error:
                raise TypeError(
                    f"A function for validation is called without arguments ({error}). Write "
                    "validation=lambda: held_out_loss(...)."
                ) from None
        elif self.validation is not None:
            self._check_held_out(parts.model, self.validation)
        self._check_scheduler_interval(parts.optim)

    def _check_held_out(self, model: Callable, held_out: tuple) -> None:
        kwargs = kwargs_beside(held_out, model, self.kwargs)
        with _as_call_of(model, "validation") as signature:
            signature.bind(*held_out, **dict.fromkeys([*kwargs, *self.schedules]))
        # With other shapes, the model itself fails on a keyword that has the training rows.
        shapes = _shapes(held_out)
        if shapes[: len(trained := _shapes(self.args))] != trained or not trained:
            return
        lengths = {length for shape in shapes for length in shape} - {1}
        for name, value in kwargs.items():
            if any(lengths.intersection(shape) for shape in _shapes(value)):
                raise ValueError(
                    f"kwargs has {name!r}, which may hold training rows, and the held-out loss "
                    "would get it too. Give its held-out form in `validation`, among the "
                    "positional arguments; or make `validation` a function."
                )

    def _check_schedules(self, model: Callable) -> None:
        for name, schedule in self.schedules.items():
            if not (isinstance(name, str) and callable(schedule)):
                raise TypeError(
                    f"schedules must map keywords to functions of the step; got {name!r}: "
                    f"{schedule!r}. Pass a constant in kwargs."
                )
            if name in self.kwargs:
                raise ValueError(f"{name!r} is in both schedules and kwargs. Keep one.")
            with _as_call_of(model, "schedules") as signature:
                signature.bind_partial(**{name: None})

    def _check_scheduler_interval(self, optim: PyroOptim) -> None:
        if (interval := self.scheduler_interval) is None:
            return
        if interval not in ("step", "epoch"):
            problem = "must be 'step', 'epoch' or None"
        elif not isinstance(optim, PyroLRScheduler):
            problem = "needs a scheduler as the optimizer, such as pyro_amp.optim.ExponentialLR"
        elif interval == "epoch" and self.loader is None:
            problem = "needs a loader. Without one, use 'step'"
        elif self.until_converged:
            problem = "cannot go with until_converged, which lowers the rate itself. Keep one"
        else:
            return
        raise ValueError(f"scheduler_interval={interval!r} {problem}.")


def kwargs_beside(args: tuple, model: Callable, kwargs: Mapping[str, object]) -> dict:
    """Those of `kwargs` that `args` do not give already."""
    with _as_call_of(model, "validation") as signature:
        given = signature.bind_partial(*args).arguments
    return {name: value for name, value in kwargs.items() if name not in given}


def _shapes(data: object) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in tree_leaves(data) if hasattr(leaf, "shape")]


@contextmanager
def _as_call_of(model: Callable, option: str) -> Iterator[inspect.Signature]:
    try:
        signature = inspect.signature(getattr(model, "forward", model), follow_wrapped=False)
    except ValueError:  # One of Pyro's handlers is around it.
        signature = inspect.signature(lambda *args, **kwargs: None)
    try:
        yield signature
    except TypeError as error:
        raise ValueError(
            f"{option} does not fit the model: {error}. Give what it takes, which is {signature}."
        ) from None
