"""Stepping many one-tensor optimizers together.

As in Pyro, every parameter has a torch optimizer of its own, which holds its options and state.
Those whose options agree are stepped as one batch.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from pyro.optim.adagrad_rmsprop import AdagradRMSProp
from pyro.optim.clipped_adam import ClippedAdam
from pyro.optim.dct_adam import DCTAdam
from torch import Tensor
from torch.optim import Optimizer

from pyro_amp._internal._upstream import (
    HAS_FUSED_UPDATES,
    has_step_hooks,
    set_grad_enabled,
    step_hooks,
)
from pyro_amp.optim.kernels import KERNELS, StepCounts
from pyro_amp.optim.rules import ParamGroup

# In these, no tensor's update depends on which others share its optimizer.
_TORCH_NAMES = (
    "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD "
    "SparseAdam"
)
SEPARABLE = frozenset(
    [getattr(torch.optim, name) for name in _TORCH_NAMES.split()]
    + [AdagradRMSProp, ClippedAdam, DCTAdam]
)
_TAKES_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)


def bare_method(kind: type, name: str) -> Callable:
    """A method of an optimizer class, without torch's decorators if we know the class.

    They import Dynamo, which takes seconds. Around `step` they also run hooks and set grad mode.
    """
    return inspect.unwrap(getattr(kind, name)) if kind in SEPARABLE else getattr(kind, name)


def new_optimizer(constructor: Callable, param: Tensor, options: ParamGroup) -> Optimizer:
    """`constructor([param], **options)`, without importing Dynamo if we know the class."""
    if not (isinstance(constructor, type) and constructor in SEPARABLE):
        return constructor([param], **options)
    optimizer: Optimizer = object.__new__(constructor)
    add_param_group = partial(bare_method(constructor, "add_param_group"), optimizer)
    vars(optimizer)["add_param_group"] = add_param_group
    type(optimizer).__init__(optimizer, [param], **options)
    del optimizer.add_param_group
    return optimizer


def layout_problem(optimizer: Optimizer, grad: Tensor | None) -> str | None:
    """Why this optimizer would fail on this gradient, halfway through an update."""
    if grad is None:
        return None
    kind = type(optimizer)
    if kind is torch.optim.SparseAdam and not grad.is_sparse:
        return "SparseAdam needs sparse gradients; use Adam"
    if grad.is_sparse and kind in SEPARABLE:
        if kind not in _TAKES_SPARSE:
            return f"{kind.__name__} needs dense gradients; use SparseAdam, SGD or Adagrad"
        if optimizer.param_groups[0].get("weight_decay"):
            return "weight decay needs dense gradients; set weight_decay=0"
    return None


class Batch:
    """Optimizers of one separable class and equal options, over tensors of one kind."""

    def __init__(self, optimizers: list[Optimizer], params: list[Tensor], fusable: bool) -> None:
        self.optimizers, self.params = optimizers, params
        self._groups = [dict(optimizer.param_groups[0]) for optimizer in optimizers]
        self._kernel = KERNELS.get(type(optimizers[0])) if fusable and HAS_FUSED_UPDATES else None
        self._counts, self._hooks = StepCounts(), step_hooks(optimizers)

    def is_current(self) -> bool:
        """False once a scheduler or a user has changed an option, or added a hook."""
        groups = [optimizer.param_groups[0] for optimizer in self.optimizers]
        return groups == self._groups and not any(self._hooks)

    def step(self) -> None:
        options = self._groups[0].copy()
        states = [optimizer.state[p] for optimizer, p in zip(self.optimizers, self.params)]
        was_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            if not self._step_fused(options, states):
                self._step_together(options, states)
        finally:
            set_grad_enabled(was_enabled)
        if options.get("lr") is not self._groups[0].get("lr"):
            for optimizer, group in zip(self.optimizers, self._groups):  # The rate decayed.
                optimizer.param_groups[0]["lr"] = group["lr"] = options["lr"]

    def _step_fused(self, options: ParamGroup, states: list[dict]) -> bool:
        if self._kernel is None or not all(map(Tensor.is_contiguous, self.params)):
            return False
        grads: list = [p.grad for p in self.params]
        if not all(map(Tensor.is_contiguous, grads)):
            return False
        return self._kernel(options, self.params, grads, states, self._counts)

    def _step_together(self, options: ParamGroup, states: list[dict]) -> None:
        """Run the class's own `step` once, on a stand-in that shares everyone's state."""
        first = self.optimizers[0]
        stand_in = object.__new__(type(first))
        vars(stand_in).update(vars(first))
        options["params"] = self.params
        stand_in.param_groups = [options]
        stand_in.state = defaultdict(dict, zip(self.params, states))
        bare_method(type(first), "step")(stand_in)
        if type(first) in KERNELS and not options.get("fused"):
            for state in states:  # torch 2.11 makes a count on the default device.
                if isinstance(state.get("step"), Tensor):
                    state["step"] = state["step"].cpu()


def _batch_key(optimizer: Optimizer, param: Tensor) -> tuple | None:
    """Equal for those that can share a batch; None for one that must step alone."""
    if type(optimizer) not in SEPARABLE or has_step_hooks(optimizer):
        return None
    options = optimizer.param_groups[0].copy()
    if len(options.pop("params")) != 1 or len(optimizer.param_groups) != 1:
        return None
    if options.get("differentiable") or options.get("capturable"):
        return None
    values = tuple(tuple(v) if isinstance(v, list) else v for v in options.values())
    flat = (*values, *options.get("betas", ()))
    if not all(isinstance(v, float | int | str | tuple | None) for v in flat):
        return None
    fusable = (
        param.dtype in (torch.float32, torch.float64)
        and (param.is_cpu or param.is_cuda)
        and param.is_contiguous()
        and param.grad is not None
        and param.grad.is_contiguous()
    )
    return fusable, type(optimizer), param.dtype, param.device, tuple(options), values


class Plan:
    """How to step one list of parameters, valid while their options stay as they are."""

    def __init__(self, optimizers: list[Optimizer], params: list[Tensor]) -> None:
        members: dict[tuple | None, tuple[list, list]] = defaultdict(lambda: ([], []))
        for optimizer, param in zip(optimizers, params):
            batch_optimizers, batch_params = members[_batch_key(optimizer, param)]
            batch_optimizers.append(optimizer)
            batch_params.append(param)
        self._alone = members.pop(None, ([], []))[0]
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self._alone):
            raise TypeError(
                "LBFGS must evaluate the loss many times in a step, which SVI does not offer. Use "
                "Adam; or give torch.optim.LBFGS the tensors of pyro_amp.materialize, and a "
                "closure that calls the ELBO's loss_and_grads."
            )
        self._batches = [Batch(*member, fusable=key[0]) for key, member in members.items() if key]

    def is_current(self) -> bool:
        return all(map(Batch.is_current, self._batches))

    def step(self) -> None:
        for optimizer in self._alone:
            optimizer.step()
        for batch in self._batches:
            batch.step()
