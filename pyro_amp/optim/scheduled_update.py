"""A compiled update whose learning-rate scheduler is stepped between the steps of a block."""

import copy
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pyro_amp._internal._upstream import tree_leaves
from pyro_amp.optim.graph_update import GraphUpdate
from pyro_amp.optim.rules import ParamGroup


def _options(scheduler: LRScheduler) -> ParamGroup:
    return {k: v for k, v in scheduler.optimizer.param_groups[0].items() if k != "params"}


def _description(scheduler: LRScheduler) -> str | None:
    """A text that is equal for schedulers with the same future; None if that cannot be known.

    It can for torch's own, unless they hold a function of the user's or follow the loss.
    """
    kind = type(scheduler)
    if kind.__module__ != lr_scheduler.__name__ or kind is ReduceLROnPlateau:
        return None
    fields = {name: value for name, value in vars(scheduler).items() if name != "optimizer"}
    state = {name: dict(v) if isinstance(v, dict) else v for name, v in fields.items()}
    options = _options(scheduler)
    is_plain = all(isinstance(x, int | float | str | None) for x in tree_leaves([state, options]))
    decays_itself = options.get("lrd", 1) != 1  # As ClippedAdam does.
    is_single = len(scheduler.optimizer.param_groups) == 1
    return repr((kind, state, options)) if is_plain and is_single and not decays_itself else None


class _Forecast:
    """A copy of a scheduler, stepped ahead. `options` has its param group before each step."""

    def __init__(self, scheduler: LRScheduler, steps: int) -> None:
        optimizer = object.__new__(type(scheduler.optimizer))  # `copy` would drop attributes.
        group = _options(scheduler)
        vars(optimizer).update(vars(scheduler.optimizer), param_groups=[group])
        self._scheduler = copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})
        self.options = [group.copy()]
        self.is_whole = False
        with suppress(ValueError):  # Past its last step. The real one will raise in its turn.
            for _ in range(steps):
                self._scheduler.step()
                self.options.append(group.copy())
            self.is_whole = True

    def columns(self, count: int) -> ParamGroup:
        """The param group, with an array of `count` values for each option that changes."""
        rows, group = self.options[:count], dict(self.options[0])
        for name, first in group.items():
            if (values := [row[name] for row in rows]).count(first) < count:
                group[name] = np.array(values).T  # So that "betas" is still a pair.
        return group

    def usable_steps(self) -> int:
        """How many steps the first one's graph serves. SGD has another with no momentum."""
        has_momentum = [bool(row.get("momentum")) for row in self.options]
        return [*has_momentum, not has_momentum[0]].index(not has_momentum[0])

    def hand_over(self, scheduler: LRScheduler) -> None:
        """Bring a scheduler that was like the original to where the copy is now."""
        state = self._scheduler.state_dict()
        scheduler.load_state_dict({name: copy.copy(value) for name, value in state.items()})
        scheduler.optimizer.param_groups[0].update(self.options[-1])


class ScheduledUpdate:
    """`update` as an `Effect` that also steps `schedulers` after each step of a block but the last.

    Equal schedulers are stepped as one. If any cannot be foreseen, a block is a single step.
    """

    def __init__(self, update: GraphUpdate, schedulers: list[LRScheduler]) -> None:
        self.key, self.tensors, self.apply = update.key, update.tensors, update.apply
        self._update, self._schedulers = update, schedulers
        self._forecasts: list[tuple[_Forecast, list[LRScheduler]]] = []

    def coefficients(self, count: int) -> Tensor:
        alike = defaultdict(list)
        for scheduler in self._schedulers if count > 1 else ():
            alike[_description(scheduler)].append(scheduler)
            if None in alike:
                return self._update.coefficients(1)
        self._forecasts = [(_Forecast(each[0], count - 1), each) for each in alike.values()]
        count = min([count, *(forecast.usable_steps() for forecast, _ in self._forecasts)])
        groups: dict[Optimizer, ParamGroup] = {}
        for forecast, schedulers in self._forecasts:
            groups |= dict.fromkeys(
                [each.optimizer for each in schedulers], forecast.columns(count)
            )
        table = self._update.table(count, groups) if count > 1 else None
        return self._update.coefficients(1) if table is None else torch.from_numpy(table)

    def advance(self, count: int) -> None:
        self._update.advance(count)
        for forecast, schedulers in self._forecasts if count > 1 else ():
            if len(forecast.options) != count or not forecast.is_whole:
                forecast = _Forecast(schedulers[0], count - 1)
            for scheduler in schedulers:
                forecast.hand_over(scheduler)
