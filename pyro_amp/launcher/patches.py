"""`install` and `uninstall`: which of Pyro's methods are replaced, and when they stand aside."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

import pyro
from pyro import infer
from pyro.infer import ELBO, SVI
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_amp._internal._upstream import HANDLER_STACK
from pyro_amp._internal.warnings import warn
from pyro_amp.jit.status import is_switched_off
from pyro_amp.launcher.calls import Place, StockCall, StockLoss, place
from pyro_amp.launcher.runs import GradientsRun, Run, StepRun, TensorRun, ValueRun
from pyro_amp.launcher.updates import update_in_batches
from pyro_amp.objectives import compiling
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.objectives.passes import Loss
from pyro_amp.objectives.wrapped import JIT_CLASSES, Routed

TESTED_PYRO = ("1.9.1", "1.9.2")
# Any loss is compiled inside `SVI.step`. These also are when a loop calls them itself.
_ELBOS = (
    infer.Trace_ELBO,
    infer.TraceMeanField_ELBO,
    infer.TraceEnum_ELBO,
    infer.TraceGraph_ELBO,
    infer.TraceTMC_ELBO,
    infer.RenyiELBO,
    *JIT_CLASSES,
)
_RUNS: dict[str, Callable[[Callable], Run]] = {
    "loss": ValueRun,
    "differentiable_loss": TensorRun,
    "loss_and_grads": GradientsRun,
}
_STARTUP = str(Path(__file__).with_name("startup"))
_replaced: dict[tuple[type, str], tuple[Callable, Callable]] = {}  # Pyro's method, and ours.
_warned_of: set[str] = set()


def install() -> AbstractContextManager:
    """Put Pyro's own training steps and ELBOs on the fast path, here and in child processes.

    It works on code that has been imported already. It lasts until `uninstall()`, or to the end
    of `with install():`. At exit, a few lines on stderr tell what happened to each model.
    """
    undo = ExitStack()
    if pyro.__version__ not in TESTED_PYRO:
        if pyro.__version__ not in _warned_of:
            _warned_of.add(pyro.__version__)
            warn(
                f"pyro_amp has not been tested with Pyro {pyro.__version__}, so it leaves Pyro as "
                f"it is. Upgrade pyro_amp, or use Pyro {TESTED_PYRO[-1]}."
            )
    elif not _replaced:
        for kind, name, ours in list(_patches()):
            _replaced[kind, name] = vars(kind)[name], wraps(vars(kind)[name])(ours)
            setattr(kind, name, ours)
        _set_python_path([_STARTUP])
        undo.callback(uninstall)
    return undo


def uninstall() -> None:
    """Undo `install()`. Training can go on with the same objects, as stock Pyro."""
    for (kind, name), (stock, ours) in _replaced.items():
        if vars(kind)[name] is ours:  # If another patch has been put over it, ours stands aside.
            setattr(kind, name, stock)
    _replaced.clear()
    _set_python_path([])


def load_ipython_extension(shell: object) -> None:
    install()


def unload_ipython_extension(shell: object) -> None:
    uninstall()


def _set_python_path(first: list[str]) -> None:
    now = os.environ.pop("PYTHONPATH", "")
    others = [entry for entry in now.split(os.pathsep) if now and entry != _STARTUP]
    if first or others:
        os.environ["PYTHONPATH"] = os.pathsep.join(first + others)


def _patches() -> Iterator[tuple[type, str, Callable]]:
    yield SVI, "step", _step(SVI.step)
    yield PyroOptim, "__call__", _optim_call(PyroOptim.__call__)
    for kind in _ELBOS:
        for name in _RUNS.keys() & vars(kind):
            yield kind, name, _elbo_method(kind, name)


def _is_active() -> bool:
    # An `SVI` keeps its ELBO's bound methods, so ours may be called after `uninstall`.
    return bool(_replaced) and place.get() is Place.OUTSIDE


def _step(stock: Callable) -> Callable:
    def step(self: SVI, /, *args: Any, **kwargs: Any) -> Loss:
        loss = self.loss_and_grads
        if HANDLER_STACK or not _is_active() or isinstance(getattr(loss, "__self__", 0), AmpELBO):
            return stock(self, *args, **kwargs)
        run = vars(self).get("_pyro_amp_step")
        if run is None or run.svi is not self:  # `copy.copy` shares attributes.
            run = vars(self)["_pyro_amp_step"] = StepRun(self.model, self, stock)
        return run(StockCall.of(StockLoss(loss, ()), self.model, self.guide, args, kwargs))

    return step


def _elbo_method(kind: type, name: str) -> Callable:
    stock, attribute = vars(kind)[name], f"_pyro_amp_{name}"

    def method(self: ELBO, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> Loss:
        if place.get() is Place.IN_A_PASS and type(self) is kind and kind in JIT_CLASSES:
            return getattr(kind.__base__, name)(self, model, guide, *args, **kwargs)
        if not _is_active() or isinstance(self, AmpELBO | Routed) or compiling.PYRO.obstacle():
            return stock(self, model, guide, *args, **kwargs)
        if (run := vars(self).get(attribute)) is None:
            run = vars(self)[attribute] = _RUNS[name](model)
        return run(StockCall.of(StockLoss(method, (self,)), model, guide, args, kwargs))

    return method


def _optim_call(stock: Callable) -> Callable:
    def call(self: PyroOptim, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        if args or kwargs or not _replaced or is_switched_off("auto"):
            return stock(self, params, *args, **kwargs)
        return update_in_batches(stock, self, params)

    return call
