"""`until_converged=True`: lower the rate and average, until more would not change the posterior.

At a constant rate the parameters come to wander about a point, which their average finds, and
which is off by about a constant times the rate. So averages at two rates give that bias.
"""

import math
from functools import partial

from torch import Tensor

from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.warnings import warn
from pyro_amp.train import optimizers
from pyro_amp.train.fit.distance import assign, flatten, loss_at, ruler
from pyro_amp.train.fit.monitor import LastStep, Monitor
from pyro_amp.train.fit.report import Report
from pyro_amp.train.fit.window import Window
from pyro_amp.train.stepper import Stepper

_TOLERANCE = 0.1  # In posterior sds, for the bias and three standard errors together.
_RATE_FACTOR = 0.25
_FIRST_BLOCK = 42  # Steps. A slow drift shows best before the rate is lowered, and given time.
# Steps between samples: primes, so as not to meet the same batches in each epoch.
_STRIDES = (7, 11, 13, 17, 23, 29, 37, 47, 59, 73, 97)
_GROWTH = 1.5
_AT_REST = "the average over a whole window may still be"


class Convergence(Monitor):
    name = "converged"
    memory: Window

    def __init__(self, stepper: Stepper, report: Report) -> None:
        super().__init__(stepper, report)
        self._params: dict[str, Tensor] = {}
        self.memory = Window(names=[], recoveries=0)
        self._start_afresh()

    def _begin_window(self, block_steps: float) -> None:
        """A sample leaves the compiled loop, so long windows take them less often."""
        memory = self.memory
        memory.stride = min(_STRIDES, key=lambda stride: abs(stride - 0.6 * block_steps**0.5))
        memory.due = self.report.steps + memory.stride
        memory.begin(math.ceil(block_steps / memory.stride))

    def _start_afresh(self) -> None:
        memory = self.memory
        self._begin_window(_FIRST_BLOCK)
        memory.earlier = None  # The average at the rate before.
        memory.rate = None  # The lowest, as we left it.
        memory.obstacle = "that is too few steps to tell"

    def check(self, last: LastStep) -> bool:
        memory = self.memory
        memory.due = self.report.steps + memory.stride
        params = self._trained()
        if (now := self._setting()) != (
            memory.names,
            memory.recoveries,
        ) or not last.schedules_are_final:
            memory.names, memory.recoveries = now
            self._start_afresh()
        if not last.schedules_are_final:
            memory.obstacle = "the schedules had not reached their final values for long"
        elif params:
            memory.add(flatten(params))
        return memory.is_full and self._judge(last, params)

    def _setting(self) -> tuple[list[str], int]:
        """A window's samples belong together only while this stays the same."""
        return list(self._params), len(self.report.recoveries)

    def _trained(self) -> list[Tensor]:
        """Every parameter met so far: a step need not use them all."""
        used = {name: p for name, p in self.stepper.state.params.items() if p.requires_grad}
        if any(self._params.get(name) is not param for name, param in used.items()):
            stored = stored_params()
            known = {name: stored[name] for name in self.memory.names if name in stored}
            self._params = dict(sorted({**known, **self._params, **used}.items()))
        return list(self._params.values())

    def _judge(self, last: LastStep, params: list[Tensor]) -> bool:
        memory, group = self.memory, self.stepper.group
        mean, drift = memory.mean(), memory.drift().nan_to_num(math.inf)
        rate = min(optimizers.rates(self.stepper.parts.optim), default=1.0)
        memory.rate = memory.rate or rate
        # The largest of many standard normals is about sqrt(2 log n).
        if group.any(bool(drift.max() > 2.7 + math.sqrt(2 * math.log(len(drift))))):
            memory.obstacle = f"{self._name_at(int(drift.argmax()))!r} was still moving"
        elif group.any(not rate > memory.rate / 10):
            memory.obstacle = "something else lowers the rate, which hides whether it has"
        elif memory.earlier is None:
            self._lower_rate(mean)
        else:
            size, change = ruler(self.stepper, last, params, mean), mean - memory.earlier.to(mean)
            noise, distance = 3 * size(memory.standard_error().copysign(change)), size(change)
            bias = distance * _RATE_FACTOR / (1 - _RATE_FACTOR)
            if noise + bias < _TOLERANCE:
                return True
            memory.obstacle = f"{_AT_REST} {noise + bias:.2g} posterior sds off"
            # Where even the slowest parameter forgets itself within a block, a lower rate is free.
            is_jittery = not group.any(bool(memory.roughness().min() < 1.2))
            if is_jittery or bias > _TOLERANCE / 2 and distance > noise:
                self._lower_rate(mean)
        self._begin_window(memory.block_size * memory.stride * _GROWTH)
        return False

    def _lower_rate(self, mean: Tensor) -> None:
        self.scale_rates(_RATE_FACTOR)
        self.memory.earlier, self.memory.rate = mean, self.memory.rate * _RATE_FACTOR

    def _name_at(self, index: int) -> str:
        for name, param in self._params.items():
            if (index := index - len(flatten([param]))) < 0:
                return name
        raise IndexError(index)

    def finish(self, last: LastStep) -> None:
        memory, report = self.memory, self.report
        params = self._trained()
        if memory.samples and (memory.names, memory.recoveries) == self._setting():
            # An average of parameters that are still on their way may lag behind.
            mean, loss = memory.mean(), partial(loss_at, self.stepper, last, params, draws=8)
            is_at_rest = report.reason == self.name or memory.obstacle.startswith(_AT_REST)
            if is_at_rest or loss(mean) < loss(flatten(params)):
                assign(params, mean)
        if report.reason == "num_steps":
            warn(
                f"fit has not converged in {report.steps} steps: {memory.obstacle}. Raise "
                "num_steps. Centring and scaling the data often saves many."
            )
