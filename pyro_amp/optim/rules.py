"""Updates as plain tensor arithmetic, which the compiler records behind a step's gradients.

Every option is an input, so a new rate or momentum needs no new graph.
"""

from collections.abc import Callable
from itertools import chain, islice
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor
from torch.optim import Optimizer

from pyro_amp._internal._upstream import has_step_hooks
from pyro_amp.optim.kernels import StepCounts

Options = dict[str, Any]
_RATES_AHEAD = 256
_STATE = attrgetter("state")


def _adam_rates(options: Options, steps: np.ndarray) -> tuple:
    rate, (beta1, beta2), decay = options["lr"], options["betas"], options["weight_decay"]
    size, root = 1 / (1 - beta1**steps), np.sqrt(1 - beta2**steps)
    if "lrd" in options:  # Pyro's adds eps before the bias correction, and torch's after it.
        rate = np.cumprod([rate, *[options["lrd"]] * len(steps)])[1:]
        size, root = size * root, 1.0
    decay = 1 - rate * decay if options.get("decoupled_weight_decay") else decay
    fixed = 1 - beta1, beta2, 1 - beta2, options["eps"], options.get("clip_norm", 0.0)
    return rate * size, 1 / root, decay, *fixed


def _adam(options: Options, param: Tensor, grad: Tensor, moments: list, rates: tuple) -> None:
    size, correction, decay, mean_share, beta2, square_share, eps, limit = rates
    mean, square, *largest = moments
    if "lrd" in options:
        grad = grad.minimum(limit).maximum(-limit)
    if options["weight_decay"] and options.get("decoupled_weight_decay"):
        param.mul_(decay)
    elif options["weight_decay"]:
        grad = grad + decay * param
    mean.add_((grad - mean) * mean_share)
    square.mul_(beta2).add_(square_share * grad * grad)
    if largest:
        square = largest[0].copy_(largest[0].maximum(square))
    param.sub_(size * mean / (square.sqrt() * correction + eps))


def _sgd_rates(options: Options, steps: np.ndarray) -> tuple:
    return options["lr"], options["weight_decay"], options["momentum"], 1 - options["dampening"]


def _sgd(options: Options, param: Tensor, grad: Tensor, moments: list, rates: tuple) -> None:
    rate, decay, momentum, share = rates
    if options["weight_decay"]:
        grad = grad + decay * param
    for velocity in moments:
        velocity.mul_(momentum).add_(share * grad)
        grad = grad + momentum * velocity if options["nesterov"] else velocity
    param.sub_(rate * grad)


class _Rule(NamedTuple):
    moments: Callable[[Options], list[str]]
    rates: Callable[[Options, np.ndarray], tuple]  # Numbers, or one for each of these steps.
    apply: Callable[[Options, Tensor, Tensor, list, tuple], None]


_ADAM = _Rule(
    lambda options: ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * options.get("amsgrad", 0)],
    _adam_rates,
    _adam,
)
_SGD = _Rule(lambda options: ["momentum_buffer"] * bool(options["momentum"]), _sgd_rates, _sgd)
_RULES = {
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    ClippedAdam: _ADAM,
    torch.optim.SGD: _SGD,
}
_SWITCHES = (
    "weight_decay",
    "decoupled_weight_decay",
    "amsgrad",
    "maximize",
    "momentum",
    "nesterov",
)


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
    """One update of `params`, as an `Effect` on a result of a loss and then their gradients."""

    def __init__(
        self, params: list[Tensor], optimizers: list[Optimizer], limits: list[dict[str, float]]
    ) -> None:
        self._params, self._optimizers, self._limits = params, optimizers, limits
        self._options = [dict(optimizer.param_groups[0]) for optimizer in optimizers]
        self._rules = [_RULES[type(optimizer)] for optimizer in optimizers]
        self._names = [rule.moments(options) for rule, options in zip(self._rules, self._options)]
        self._states = [optimizer.state[p] for optimizer, p in zip(optimizers, params)]
        moments = [
            (state, name) for state, names in zip(self._states, self._names) for name in names
        ]
        self.tensors = [*params, *(state[name] for state, name in moments)]
        self._steps = [float(state.get("step", 0)) for state in self._states]
        self._counters = [s["step"] for s in self._states if isinstance(s.get("step"), Tensor)]
        self._counts = StepCounts()
        self._taken = 0
        self._table, self._table_start, self._table_end = torch.empty(0), 0, 0  # Of rates.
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
        switches = [[bool(options.get(name)) for name in _SWITCHES] for options in self._options]
        self.key = repr((list(map(type, optimizers)), self._leaders, switches, limits))

    @staticmethod
    def can_serve(param: Tensor, optimizer: Optimizer) -> bool:
        """Not before the optimizer's first step, which makes its state."""
        if (rule := _RULES.get(type(optimizer))) is None or has_step_hooks(optimizer):
            return False
        options, state = optimizer.param_groups[0], optimizer.state.get(param, {})
        moments = [state.get(name) for name in rule.moments(options)]
        numbers = (*options.values(), *options.get("betas", ()))
        return (
            len(optimizer.param_groups) == len(options["params"]) == 1
            and param.dtype in (torch.float32, torch.float64)
            and not any(isinstance(value, Tensor) for value in numbers)
            and not any(map(options.get, ("centered_variance", "differentiable", "capturable")))
            and all(m is not None and _layout(m) == _layout(param) for m in moments)
        )

    def _present_contents(self) -> tuple[list, list]:
        """The optimizers' state as objects, and the counts that tensors among them hold."""
        states = list(chain.from_iterable(map(dict.values, map(_STATE, self._optimizers))))
        objects = [*states, *chain.from_iterable(map(dict.values, states))]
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
            self._table = torch.from_numpy(np.stack(columns, 1, dtype=np.float64))
            self._table_start, self._table_end = self._taken, self._taken + len(ahead)
        row = self._taken - self._table_start
        return self._table[row] if count == 1 else self._table[row : row + count].view(-1)

    def apply(self, outputs: list[Tensor], tensors: list[Tensor], rates: Tensor) -> None:
        count, own_rates, rest = len(self._params), {}, iter(rates.unbind())
        for index in self._distinct:
            width = len(self._rules[index].rates(self._options[index], np.ones(1)))
            own_rates[index] = list(islice(rest, width))
        moments = iter(tensors[count:])
        for index, grad in enumerate(_clipped(outputs[1 : 1 + count], self._limits)):
            options, param = self._options[index], tensors[index]
            self._rules[index].apply(
                options,
                param,
                -grad if options.get("maximize") else grad,
                list(islice(moments, len(self._names[index]))),
                tuple(rate.to(param.dtype) for rate in own_rates[self._leaders[index]]),
            )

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
