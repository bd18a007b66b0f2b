"""An optimizer's update in the form that the compiler records behind a step's gradients."""

import math
from gc import get_referents
from itertools import islice
from operator import is_

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pyro_amp._internal._upstream import has_step_hooks
from pyro_amp._internal.rows import Rows
from pyro_amp.optim import row_wise
from pyro_amp.optim.huge_pages import use_huge_pages
from pyro_amp.optim.kernels import StepCounts
from pyro_amp.optim.rules import RULES, SWITCHES

_RATES_AHEAD = 256


def _clipped(grads: list[Tensor], limits: list[dict[str, float]]) -> list[Tensor]:
    """What `clipping.clip` does in place."""
    grads = list(grads)
    for key in ("clip_global_norm", "clip_norm"):
        sharing: dict[tuple, list[int]] = {}
        for index, own in enumerate(limits):
            if key in own:
                sharing.setdefault((own[key], key == "clip_norm" and index), []).append(index)
        for (limit, _), members in sharing.items():
            norm = torch.stack([grads[i].double().square().sum() for i in members]).sum().sqrt()
            factor = (limit / (norm + 1e-6)).clamp(max=1.0)
            for index in members:
                grads[index] = grads[index] * factor.to(grads[index].dtype)
    bounds = [own.get("clip_value") for own in limits]
    return [grad if top is None else grad.clamp(-top, top) for grad, top in zip(grads, bounds)]


class GraphUpdate:
    """One update of `params`, as an `Effect`.

    The result holds a loss, their gradients, and then the rows of those with a dimension in `dims`.
    """

    def __init__(
        self,
        params: list[Tensor],
        dims: list[int | None],
        optimizers: list[Optimizer],
        limits: list[dict[str, float]],
    ) -> None:
        self._dims = dims
        self._params, self._optimizers, self._limits = params, optimizers, limits
        self._options = [dict(optimizer.param_groups[0]) for optimizer in optimizers]
        self._rules = [RULES[type(optimizer)] for optimizer in optimizers]
        self._names = [rule.moments(options) for rule, options in zip(self._rules, self._options)]
        self._states = [optimizer.state[p] for optimizer, p in zip(optimizers, params)]
        moments = [
            (state, name) for state, names in zip(self._states, self._names) for name in names
        ]
        self.tensors = [*params, *(state[name] for state, name in moments)]
        self.tensors += [state[row_wise.AGES] for state in self._states if row_wise.AGES in state]
        for param, state, dim in zip(params, self._states, dims):
            if dim is not None:
                use_huge_pages([param, *state.values()])
        self._steps = [
            float(state.get("step", 0)) if dim is None else math.inf
            for state, dim in zip(self._states, dims)
        ]
        self._counters = [s["step"] for s in self._states if isinstance(s.get("step"), Tensor)]
        self._counts = StepCounts()
        self._taken = 0
        self._table, self._table_start, self._table_end = np.empty(0), 0, 0  # Of rates.
        self._clipped_adams = [i for i, options in enumerate(self._options) if "lrd" in options]
        self._contents = self._present_contents()
        # Parameters with equal options and age share their rates.
        kinds = [
            repr((type(o), {**g, "params": 0}, s))
            for o, g, s in zip(optimizers, self._options, self._steps)
        ]
        firsts: dict[str, int] = {}
        self._leaders = [firsts.setdefault(kind, index) for index, kind in enumerate(kinds)]
        self._distinct = list(firsts.values())
        switches = [[bool(options.get(name)) for name in SWITCHES] for options in self._options]
        self.key = repr((list(map(type, optimizers)), self._leaders, switches, limits, dims))

    @staticmethod
    def can_serve(param: Tensor, dim: int | None, optimizer: Optimizer) -> bool:
        """Not before the optimizer's first step, which makes its state."""
        if (rule := RULES.get(type(optimizer))) is None or has_step_hooks(optimizer):
            return False
        options, state = optimizer.param_groups[0], optimizer.state.get(param, {})
        moments = [state.get(name) for name in rule.moments(options)]
        numbers = (*options.values(), *options.get("betas", ()))
        return (
            len(optimizer.param_groups) == len(options["params"]) == 1
            and param.dtype in (torch.float32, torch.float64)
            and not any(isinstance(value, Tensor) for value in numbers)
            and not any(map(options.get, ("differentiable", "capturable")))
            and row_wise.dim_of(state) == dim
            and all(m is not None and _layout(m) == _layout(param) for m in moments)
        )

    def _present_contents(self) -> tuple[list, list]:
        """The optimizers' state as objects, and the counts that tensors among them hold."""
        tables = [optimizer.state for optimizer in self._optimizers]
        objects = get_referents(*tables, *self._states)  # What these dicts hold, in one call.
        return objects, list(map(Tensor.item, self._counters))

    def is_current(self) -> bool:
        """Schedulers, users and `load` change options and state between steps."""
        (objects, counts), (known, known_counts) = self._present_contents(), self._contents
        return (
            [optimizer.param_groups[0] for optimizer in self._optimizers] == self._options
            and counts == known_counts
            and len(objects) == len(known)
            and all(map(is_, objects, known))
            and not has_step_hooks(*self._optimizers)
        )

    def rates(self, count: int) -> Tensor:
        if self._taken + count > self._table_end:
            ahead = np.arange(max(count, _RATES_AHEAD)) + (self._taken + 1.0)
            columns = [
                np.broadcast_to(column, ahead.shape)
                for i in self._distinct
                for column in self._rules[i].rates(self._options[i], self._steps[i] + ahead)
            ]
            self._table = np.stack(columns, 1, dtype=np.float64)
            self._table_start, self._table_end = self._taken, self._taken + len(ahead)
            self._row = np.empty(len(columns))
            self._row_as_tensor = torch.from_numpy(self._row)
        row = self._taken - self._table_start
        if count > 1:
            return torch.from_numpy(self._table[row : row + count].ravel())
        self._row[:] = self._table[row]  # Cheaper than a new tensor for each step.
        return self._row_as_tensor

    def apply(self, outputs: list[Tensor], tensors: list[Tensor], rates: Tensor) -> None:
        count, own_rates, rest = len(self._params), {}, iter(rates.unbind())
        for index in self._distinct:
            width = len(self._rules[index].rates(self._options[index], np.ones(1)))
            own_rates[index] = list(islice(rest, width))
        state = iter(tensors[count:])
        moments = [list(islice(state, len(names))) for names in self._names]
        grads, numbers = outputs[1 : 1 + count], iter(outputs[1 + count :])
        batches = {}
        for index, dim in enumerate(self._dims):
            if dim is not None:
                batches[index] = row_wise.Repeats(Rows(dim, next(numbers)), next(state))
                grads[index] = batches[index].summed(grads[index])
        for index, grad in enumerate(_clipped(grads, self._limits)):
            rule, options, param = self._rules[index], self._options[index], tensors[index]
            own = tuple(rate.to(param.dtype) for rate in own_rates[self._leaders[index]])
            grad = -grad if options.get("maximize") else grad
            if (batch := batches.get(index)) is None:
                rule.apply(options, param, grad, moments[index], own)
            else:
                grad = batch.spread(grad)
                row_wise.update(rule, options, batch.visit, param, grad, moments[index], own)

    def advance(self, count: int) -> None:
        self._taken += count
        self._counts.advance(self._counters, count)
        self._contents = self._contents[0], [known + count for known in self._contents[1]]
        for index in self._clipped_adams:
            options = self._options[index]
            self._states[index]["step"] += count
            for _ in range(count if options["lrd"] != 1 else 0):  # A power would round otherwise.
                options["lr"] *= options["lrd"]
            self._optimizers[index].param_groups[0]["lr"] = options["lr"]
        if self._clipped_adams:
            self._contents = self._present_contents()


def _layout(tensor: Tensor) -> tuple:
    return tensor.layout, tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()
