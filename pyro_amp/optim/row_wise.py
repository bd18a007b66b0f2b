"""Updates that move, and age, only the rows of a parameter that were in the batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import transform_to
from torch.optim import Optimizer

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.rows import Rows
from pyro_amp._internal.warnings import warn
from pyro_amp.optim.rules import RULES, ParamGroup, Rule

aten = torch.ops.aten
AGES = "row_steps"  # In a parameter's state: how many updates each row has had.
_FEWEST_ROWS, _SUSPICIOUS_SHARE = 16, 0.25


def check_kind(kind: type) -> None:
    if kind not in RULES:
        name = kind.__name__
        raise ValueError(f"row_wise=True needs Adam, AdamW, ClippedAdam or SGD, not {name}.")


def dim_of(state: dict[str, Tensor]) -> int | None:
    """The dimension of the rows, if this is the state of a parameter that moves by rows."""
    return state[AGES].dim() - 1 if AGES in state else None


class Selection(NamedTuple):
    """The rows of a parameter that one update moves."""

    key: list[Tensor | None]  # Indexes them.
    all_ages: Tensor
    ages: Tensor  # Of these rows, before the update.


def update(
    rule: Rule,
    group: ParamGroup,
    coefficients: tuple,
    rows: Selection,
    param: Tensor,
    grad: Tensor,
    moments: Sequence[Tensor],
) -> None:
    """Apply `rule` to some rows. One may come twice, if it has the same gradient both times."""
    ages, wholes = rows.ages + 1, [param, *moments]
    parts = [aten.index(whole, rows.key) for whole in wholes]
    aligned = ages.view(*ages.shape, *[1] * (grad.dim() - ages.dim()))
    rule.apply(group, rule.for_rows(group, coefficients, aligned), parts[0], grad, parts[1:])
    for whole, part in zip([*wholes, rows.all_ages], [*parts, ages]):
        aten.index_put_(whole, rows.key, part)


class RepeatedRows:
    """Adds up the gradients of a row that comes more than once, in tensors of fixed shapes.

    Each place in the batch writes its number over its row's age, and the one that stays there
    stands for that row. `update` must follow, to write the new ages.
    """

    def __init__(self, rows: Rows, ages: Tensor) -> None:
        key = [*[None] * rows.dim, rows.numbers]
        self.selection, self._dim = Selection(key, ages, aten.index(ages, key)), rows.dim
        places = torch.arange(len(rows.numbers), device=ages.device).to(ages.dtype)
        aten.index_put_(ages, key, places)
        self._leaders = aten.index(ages, key)[(0,) * rows.dim].long()

    def summed(self, grad: Tensor) -> Tensor:
        """With each row's total in one of its places, and zero in the others."""
        return torch.zeros_like(grad).index_add_(self._dim, self._leaders, grad)

    def spread(self, summed: Tensor) -> Tensor:
        return summed.index_select(self._dim, self._leaders)


def applies(param: Tensor, optimizer: Optimizer) -> bool:
    """Whether this parameter is to be updated by rows."""
    if (grad := param.grad) is None:
        return False
    has_rows = grad.sparse_dim() if grad.is_sparse else upstream.subsample_marks(param)
    return bool(has_rows) or AGES in optimizer.state.get(param, ())


def _in_use(grad: Tensor, dim: int) -> Tensor:
    return (grad != 0).movedim(dim, 0).reshape(grad.shape[dim], -1).any(1)


def _added_dims(param: Tensor) -> int:
    """Plates count dimensions from the right of the constrained value, which may have more."""
    constraint = upstream.stored_constraints().get(pyro.get_param_store().param_name(param) or "")
    if constraint is None:
        return 0
    transform = transform_to(constraint)
    return transform.codomain.event_dim - transform.domain.event_dim


def row_gradient(param: Tensor, state: dict[str, Tensor]) -> Tensor:
    """`.grad` as a sparse tensor of the rows in the batch.

    A plate marks the rows that it picked last. Any others in use have a gradient.
    """
    grad, marks = param.grad, upstream.subsample_marks(param)
    assert grad is not None
    if not grad.is_sparse:
        marked = next(iter(marks), None)
        dim = dim_of(state) if marked is None else marked + _added_dims(param)
        assert dim is not None
        in_use = _in_use(grad, dim)
        if marked is not None:
            in_use[marks[marked].to(grad.device)] = True
        rows = Rows(dim % grad.dim(), in_use.nonzero()[:, 0])
        grad = rows.sparse(grad.index_select(*rows), grad.shape)
    marks.clear()  # A batch of all rows leaves none of its own.
    return grad.coalesce()


def _complete(state: dict[str, Tensor], names: list[str], param: Tensor, dims: int) -> None:
    """Add the ages and moments that are missing. Rows begin as old as the parameter is."""
    if AGES not in state:
        age = float(state.get("step", state.get("momentum_buffer") is not None))
        state[AGES] = param.real.new_full(param.shape[:dims], age)
    elif (missing := dims - state[AGES].dim()) > 0:
        state[AGES] = state[AGES][(..., *[None] * missing)].expand(param.shape[:dims]).contiguous()
    for name in names:
        if state.get(name) is None:
            state[name] = torch.zeros_like(param)


@torch.no_grad()
def _step(optimizer: Optimizer) -> None:
    rule, options = RULES[type(optimizer)], optimizer.param_groups[0]
    (param,) = options["params"]
    state, names = optimizer.state[param], rule.moments(options)
    grad = row_gradient(param, state)
    _complete(state, names, param, grad.sparse_dim())
    numbers = rule.table(options, np.full(1, math.inf))[0]
    coefficients = rule.coefficients(*param.real.new_tensor(numbers))
    key: list = list(grad.indices())
    rows = Selection(key, state[AGES], aten.index(state[AGES], key))
    tensors = [param, grad.values(), *(state[name] for name in names)]
    if param.is_complex():  # As in torch, the two parts have moments of their own.
        tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
    update(rule, options, coefficients, rows, tensors[0], tensors[1], tensors[2:])
    if "lrd" in options:
        options["lr"] *= options["lrd"]
        state["step"] = state.get("step", 0) + 1
    elif "betas" in options:
        state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu")).add_(1)


def step(optimizer: Optimizer) -> None:
    """Update the optimizer's one parameter by rows, in place of its own `step`."""
    has_hooks = upstream.has_step_hooks(optimizer)
    (Optimizer.profile_hook_step(_step) if has_hooks else _step)(optimizer)


def warn_if_picked(name: str, grad: Tensor) -> None:
    """Warn if a gradient is about to move every row, though few rows have any."""
    for dim, length in enumerate(grad.shape):
        if length >= _FEWEST_ROWS and 0 < _in_use(grad, dim).sum() <= _SUSPICIOUS_SHARE * length:
            return warn(
                f"Few rows of {name!r} have a gradient, but row_wise cannot tell which are in the "
                "batch, so all of them move. Declare it inside the plate with event_dim=, or use "
                "pyro_amp.SVI and index it by a tensor before anything else is done with it."
            )
