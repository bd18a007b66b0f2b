"""Updates for a stock `PyroOptim`, whose own torch optimizers go on holding all the state."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from pyro.infer.util import zero_grads
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor

from pyro_amp._internal._upstream import mark_stepped
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.memory import overlap
from pyro_amp.launcher._upstream import admit_to_optim, clip_limits
from pyro_amp.launcher.calls import Attachment, package_of
from pyro_amp.objectives.separate import Pass
from pyro_amp.optim.batches import SEPARABLE, Plan, new_optimizer
from pyro_amp.optim.graph_update import GraphUpdate
from pyro_amp.optim.state import optimizer_of

_UNPATCHED = {"pyro", "pyro_amp"}


class _LastPlan(Attachment, Plan):
    def __init__(self, optimizers: list[torch.optim.Optimizer], params: list[Tensor]) -> None:
        super().__init__(optimizers, params)
        self.optimizers = optimizers


def update_in_batches(stock: Callable, optim: PyroOptim, params: Iterable[Tensor]) -> None:
    """`PyroOptim.__call__`, with one kernel for many tensors. What is unusual goes to `stock`."""
    params = list(params)
    if not _are_usual(optim, params):
        return stock(optim, params)
    for param in params:
        if param not in optim.optim_objs:
            admit_to_optim(optim, param, new_optimizer)
    optimizers = [optimizer_of(optim.optim_objs[param]) for param in params]
    plan = vars(optim).get("_pyro_amp_plan")
    if plan is None or plan.optimizers != optimizers or not plan.is_current():
        if not all(map(_holds_just, optimizers, params)):
            return stock(optim, params)
        plan = vars(optim)["_pyro_amp_plan"] = _LastPlan(optimizers, params)
        for optimizer in optimizers:
            mark_stepped(optimizer)
    for param in params:
        if (clip := optim.grad_clip[param]) is not None:
            clip(param)
    plan.step()


def _are_usual(optim: PyroOptim, params: list[Tensor]) -> bool:
    """Whether the optimizer is one that we know, and each parameter has a finite dense gradient."""
    grads = [getattr(param, "grad", None) for param in params]
    return (
        isinstance(optim.pt_optim_constructor, type)
        and optim.pt_optim_constructor in SEPARABLE
        and all(grad is not None and grad.layout is torch.strided for grad in grads)
        and len(set(params)) == len(params)
        and all_finite(grads)  # type: ignore[arg-type]
    )


def _holds_just(optimizer: torch.optim.Optimizer, param: Tensor) -> bool:
    """Whether it is of a class that we know, and no subclass has given it other tensors."""
    return type(optimizer) in SEPARABLE and optimizer.param_groups[0]["params"][0] is param


class JoinedUpdate:
    """The update of one `SVI` inside its compiled step, where that does just what Pyro would."""

    def __init__(self) -> None:
        self._update: GraphUpdate | None = None
        self._made_for: tuple = ()
        self._trained: list[Tensor] = []
        self._idle: list[Tensor] = []  # The parameters that the step uses and gives no gradient.
        self._clips: list[Callable | None] = []
        self._addresses: list[int] = []  # Of the gradients, with their bytes.
        self._bytes: list[np.ndarray] = []

    def effect_for(self, optim: PyroOptim, step: Pass) -> GraphUpdate | None:
        """The update to run inside this step, or None if it must be made afterwards."""
        update = self._update
        if (
            update is None
            or self._made_for != (id(step), id(optim), id(optim.optim_objs))
            or self._clips != [*map(optim.grad_clip.get, self._trained)]
            or not (update.has_same_dicts() and update.has_same_counts())
        ):
            update = self._update = self._join(optim, step)
        return update if update is not None and self._are_gradients_zero() else None

    def finish(self, optim: PyroOptim) -> None:
        """Pyro also steps those without a gradient, which moves them by their momentum."""
        if self._idle:
            optim(self._idle)
            zero_grads(self._idle)

    def _join(self, optim: PyroOptim, step: Pass) -> GraphUpdate | None:
        trained, params = step.leaves, set(step.params.values())
        if (
            type(optim).__call__ not in (PyroOptim.__call__, PyroLRScheduler.__call__)
            or {package_of(type(optim).__call__), package_of(PyroOptim.__call__)} - _UNPATCHED
            or not (trained and step.can_be_updated_in_graph)
            or not all(param in params and param in optim.optim_objs for param in trained)
        ):
            return None
        optimizers = [optimizer_of(optim.optim_objs[param]) for param in trained]
        limits = [clip_limits(optim, param) for param in trained]
        if (
            None in limits
            or not all(map(_holds_just, optimizers, trained))
            or not all(map(GraphUpdate.can_serve, trained, step.dims, optimizers))
            or overlap(trained)
        ):
            return None
        self._step, self._optim = step, optim  # So that their ids stay theirs.
        self._made_for = id(step), id(optim), id(optim.optim_objs)
        self._trained, self._idle = trained, list(params.difference(trained))
        self._clips = [optim.grad_clip[param] for param in trained]
        return GraphUpdate(trained, step.dims, optim.optim_objs, limits)  # type: ignore[arg-type]

    def _are_gradients_zero(self) -> bool:
        """Pyro leaves zeros in `.grad`. Whatever a program has added since must be counted."""
        grads = [grad for param in self._trained if (grad := param.grad) is not None]
        if any(grad.is_sparse for grad in grads):
            return False
        if (addresses := [*map(Tensor.data_ptr, grads)]) != self._addresses:
            self._addresses = addresses
            self._bytes = [
                torch.empty(0, dtype=torch.uint8).set_(grad.untyped_storage()).numpy()
                for grad in grads
            ]
        return not any(map(np.count_nonzero, self._bytes))
