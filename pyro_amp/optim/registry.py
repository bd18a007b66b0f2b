"""The torch optimizer, name and clipping limits of each parameter seen so far."""

import copy
from collections.abc import Callable
from typing import Any

import pyro
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyro_amp._internal._upstream import mark_stepped, stored_params
from pyro_amp._internal.params import find_names
from pyro_amp._internal.warnings import warn
from pyro_amp.optim.state import MISSED, Parked, load_state, optimizer_of, state_of

Builder = Callable[[Tensor], Any]


class Registry:
    def __init__(self) -> None:
        self.steppers: dict[Tensor, Any] = {}
        self.limits: dict[Tensor, dict[str, float]] = {}
        self.names = WeakIdKeyDictionary()
        self.parked = WeakIdKeyDictionary()
        # Loaded state stays until its name is stepped: the tensor of that name may yet change.
        self.waiting: dict[str, dict] = {}
        self._from_store: set[Tensor] = set()
        self._made_up: dict[str, int] = {}
        self._named_at_random = False

    def in_name_order(self, params: list[Tensor], ordered: bool) -> list[Tensor]:
        """`params` without repeats, naming any that are new."""
        params = list({id(p): p for p in params}.values())
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(
                    f"Expected parameter tensors, got a {type(param).__name__}. "
                    "For a dict of parameters, pass its `.values()`."
                )
        new = [p for p in params if p not in self.names]
        found, store = find_names(new), pyro.get_param_store()
        for param in new:
            name = found.get(id(param), "unnamed")
            if store.param_name(param) is None:
                count = self._made_up[name] = self._made_up.get(name, 0) + 1
                if count > 1:
                    name = f"{name}#{count}"
                    self._named_at_random |= not ordered
            self.names[param] = name
        return sorted(params, key=self.names.__getitem__)

    def park_the_departed(self, current: list[Tensor]) -> None:
        """Let go of parameters that left the store. A module may bring one back, so keep state."""
        store = stored_params()
        for param in self._from_store.difference(current):
            if store.get(self.names[param]) is not param:
                self._from_store.remove(param)
                limits = self.limits.pop(param)
                if (stepper := self.steppers.pop(param, None)) is not None:
                    self.parked[param] = Parked(stepper, limits).detach(param)

    def admit(
        self, params: list[Tensor], build: Builder, limits_for: Callable[[str], dict[str, float]]
    ) -> list[Tensor]:
        """Give all of `params` an optimizer, or on an error none. Returns those never seen."""
        built = {}
        for param in params:
            name = self.names[param]
            if param not in self.steppers and (param not in self.parked or name in self.waiting):
                built[param] = self._build(param, build, self.waiting.get(name)), limits_for(name)
        first_seen = [param for param in built if param not in self.parked]
        for param in params:
            parked = self.parked.pop(param, None)
            if param in built:
                self.steppers[param], self.limits[param] = built[param]
            elif parked is not None:
                parked.attach(param)
                self.steppers[param], self.limits[param] = parked.stepper, parked.limits
            self.waiting.pop(self.names[param], None)
            if stored_params().get(self.names[param]) is param:
                self._from_store.add(param)
            mark_stepped(optimizer_of(self.steppers[param]))
        return first_seen

    def _build(self, param: Tensor, build: Builder, state: dict | None) -> Any:
        stepper = build(param)
        if state is not None:
            load_state(stepper, state, self.names[param], param)
        return stepper

    def defer_schedule_step(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Loaded schedules must not miss a step taken before their parameter comes back."""
        for name, state in self.waiting.items():
            self.waiting[name] = {**state, MISSED: [*state.get(MISSED, ()), (args, kwargs)]}

    def _live(self) -> dict[str, Tensor]:
        """Known parameters by name, less those that another tensor has replaced in the store."""
        store = stored_params()
        named = ((self.names[param], param) for param in self.steppers)
        return {name: p for name, p in named if store.get(name, p) is p}

    def get_state(self) -> dict[str, dict]:
        if self._named_at_random:
            warn(
                "Some parameters have no name of their own and came in a set, so their saved "
                "state may load onto the wrong ones. Pass them in a list, or name their modules."
            )
        live = {name: state_of(self.steppers[p]) for name, p in self._live().items()}
        return dict(sorted({**self.waiting, **live}.items()))

    def set_state(self, states: dict[str, dict], build: Builder, forget_rest: bool = False) -> None:
        live = self._live()
        loaded = {name: param for name, param in live.items() if name in states}
        for name, param in loaded.items():  # A trial, so that bad state changes nothing.
            self._build(param, build, states[name])
        for name, param in loaded.items():
            load_state(self.steppers[param], states[name], name, param)
        if forget_rest:
            self.waiting.clear()
            self.parked.clear()
            for name in live.keys() - states.keys():
                self.steppers[live[name]] = build(live[name])
        self.waiting.update(copy.deepcopy(states))
