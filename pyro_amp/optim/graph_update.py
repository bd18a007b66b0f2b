"""An optimizer's update in the form that the compiler records behind a step's gradients."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pyro_amp._internal._upstream import has_step_hooks, step_hooks
from pyro_amp._internal.dict_versions import versions_of
from pyro_amp._internal.rows import Rows
from pyro_amp.optim import clipping, row_wise
from pyro_amp.optim.huge_pages import use_huge_pages
from pyro_amp.optim.kernels import StepCounts
from pyro_amp.optim.rules import RULES, SWITCHES, ParamGroup
from pyro_amp.optim.state import OptimObj, optimizer_of

_STEPS_AHEAD = 256  # Coefficients are worked out for so many steps at once.
_first = itemgetter(0)


class RecordedStep(Protocol):
    """What an optimizer must know of a compiled step to join it."""

    @property
    def params(self) -> Mapping[str, Tensor]:
        """All that the step uses."""

    @property
    def leaves(self) -> list[Tensor]:
        """Those that get a gradient."""

    @property
    def dims(self) -> list[int | None]:
        """For each gradient that covers only some rows, the dimension of those."""

    @property
    def can_be_updated_in_graph(self) -> bool: ...

    @property
    def subsampled(self) -> list[tuple[Tensor, int, Tensor]]:
        """The parameters of which a plate took rows, though their gradients are whole."""


class GraphUpdate:
    """One update of `params` by their `Rule`s, as the compiler's `Effect`."""

    def __init__(
        self,
        params: list[Tensor],
        dims: list[int | None],
        optim_objs: dict[Tensor, OptimObj],
        limits: list[dict[str, float]],
    ) -> None:
        optimizers = [optimizer_of(optim_objs[param]) for param in params]
        self._dims, self._optimizers, self._limits = dims, optimizers, limits
        self._groups = [dict(optimizer.param_groups[0]) for optimizer in optimizers]
        self._rules = [RULES[type(optimizer)] for optimizer in optimizers]
        self._states = [optimizer.state[p] for optimizer, p in zip(optimizers, params)]
        moments = [
            [state[name] for name in rule.moments(group)]
            for rule, group, state in zip(self._rules, self._groups, self._states)
        ]
        self._moment_counts = list(map(len, moments))
        self.tensors = [*params, *(moment for own in moments for moment in own)]
        self.tensors += [state[row_wise.AGES] for state in self._states if row_wise.AGES in state]
        for param, state, dim in zip(params, self._states, dims):
            if dim is not None:
                use_huge_pages([param, *state.values()])

        # Parameters with equal options and step counts share the coefficients of the first.
        self._first_steps = [
            float(state.get("step", 0)) if dim is None else math.inf
            for state, dim in zip(self._states, dims)
        ]
        firsts: dict[str, int] = {}
        self._leaders = [
            firsts.setdefault(repr((type(optimizer), {**group, "params": 0}, step)), index)
            for index, (optimizer, group, step) in enumerate(
                zip(optimizers, self._groups, self._first_steps)
            )
        ]
        switches = [[bool(group.get(name)) for name in SWITCHES] for group in self._groups]
        self.key = repr((list(map(type, optimizers)), self._leaders, switches, limits, dims))

        self._counters = [s["step"] for s in self._states if isinstance(s.get("step"), Tensor)]
        self._counts = StepCounts()
        self._group_lists = [optimizer.param_groups for optimizer in optimizers]
        self._live_groups = list(map(_first, self._group_lists))
        tables: list[dict] = [
            table for optimizer in optimizers for table in (vars(optimizer), optimizer.state)
        ]
        tables += [optim_objs, *self._live_groups, *self._states, *step_hooks(optimizers)]
        self._versions = versions_of(tables)
        self._clipped_adams = [i for i, group in enumerate(self._groups) if "lrd" in group]
        self._taken = self._table_start = self._table_end = 0
        self._table = np.empty(0)
        self._known_versions = self._versions().tobytes()
        # False once something else has stepped the optimizers, or written to their counts.
        self.has_same_counts = partial(self._counts.follow, self._counters)
        self.has_same_counts()

    @staticmethod
    def can_serve(param: Tensor, dim: int | None, optimizer: Optimizer) -> bool:
        """Whether it has a rule and plain options, and has taken the step that makes its state."""
        if (rule := RULES.get(type(optimizer))) is None or has_step_hooks(optimizer):
            return False
        group, state = optimizer.param_groups[0], optimizer.state.get(param, {})
        moments = [state.get(name) for name in rule.moments(group)]
        numbers = (*group.values(), *group.get("betas", ()))
        return (
            len(optimizer.param_groups) == len(group["params"]) == 1
            and param.dtype in (torch.float32, torch.float64)
            and not any(isinstance(value, Tensor) for value in numbers)
            and not any(map(group.get, ("differentiable", "capturable")))
            and row_wise.dim_of(state) == dim
            and all(m is not None and _layout(m) == _layout(param) for m in moments)
        )

    def has_same_dicts(self) -> bool:
        """False once a scheduler, a user or `load` has changed the optimizers' dicts."""
        return (
            self._versions().tobytes() == self._known_versions
            and [*map(_first, self._group_lists)] == self._live_groups
        )

    def coefficients(self, count: int) -> Tensor:
        if self._taken + count > self._table_end:
            self._table = self._table_of(max(count, _STEPS_AHEAD), self._groups)
            row = self._table[:1].copy()
            self._row_as_tensor = torch.from_numpy(row)
            self._row, self._cells = row.ravel().data, self._table.ravel().data
            self._table_start, self._table_end = self._taken, self._taken + len(self._table)
        at, width = self._taken - self._table_start, len(self._row)
        if count > 1:
            return torch.from_numpy(self._table[at : at + count])
        self._row[:] = self._cells[at * width : (at + 1) * width]  # Cheaper than a new tensor.
        return self._row_as_tensor

    def table(self, count: int, groups: Mapping[Optimizer, ParamGroup]) -> np.ndarray | None:
        """The next coefficients for other options, in which a number may be an array of `count`.

        None unless the parameters that share coefficients are given one and the same group.
        """
        given = [groups[optimizer] for optimizer in self._optimizers]
        is_shared = all(group is given[leader] for group, leader in zip(given, self._leaders))
        return self._table_of(count, given) if is_shared else None

    def _table_of(self, count: int, groups: list[ParamGroup]) -> np.ndarray:
        ahead = np.arange(count) + (self._taken + 1.0)
        leaders = dict.fromkeys(self._leaders)
        return np.hstack(
            [self._rules[i].table(groups[i], self._first_steps[i] + ahead) for i in leaders]
        )

    def apply(self, outputs: list[Tensor], tensors: list[Tensor], coefficients: Tensor) -> None:
        """`outputs` are the loss, the gradients, and the rows of those that have a dimension."""
        count = len(self._rules)
        params, state = tensors[:count], iter(tensors[count:])
        moments = [list(islice(state, number)) for number in self._moment_counts]
        grads, row_numbers = outputs[1 : 1 + count], iter(outputs[1 + count :])
        batches = {}
        for index, dim in enumerate(self._dims):
            if dim is not None:
                batches[index] = row_wise.RepeatedRows(Rows(dim, next(row_numbers)), next(state))
                grads[index] = batches[index].summed(grads[index])
        remaining = iter(coefficients.unbind())
        shared = {
            leader: list(islice(remaining, len(self._rules[leader].coefficients._fields)))
            for leader in dict.fromkeys(self._leaders)
        }
        for index, grad in enumerate(clipping.clipped(grads, self._limits)):
            rule, group, param = self._rules[index], self._groups[index], params[index]
            own = rule.coefficients(*(c.to(param.dtype) for c in shared[self._leaders[index]]))
            if (batch := batches.get(index)) is None:
                rule.apply(group, own, param, grad, moments[index])
            else:
                grad = batch.spread(grad)
                row_wise.update(rule, group, own, batch.selection, param, grad, moments[index])

    def advance(self, count: int) -> None:
        self._taken += count
        self._counts.advance(self._counters, count)
        for index in self._clipped_adams:  # It keeps its count and its decayed rate in Python.
            group = self._groups[index]
            self._states[index]["step"] += count
            for _ in range(count if group["lrd"] != 1 else 0):  # A power would round otherwise.
                group["lr"] *= group["lrd"]
            self._optimizers[index].param_groups[0]["lr"] = group["lr"]
        if self._clipped_adams:
            self._known_versions = self._versions().tobytes()


def _layout(tensor: Tensor) -> tuple:
    return tensor.layout, tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()
