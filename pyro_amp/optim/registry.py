"""The torch optimizer, name and clipping limits of each parameter seen so far."""

import copy
from collections.abc import Callable

import pyro
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyro_amp._internal._upstream import mark_stepped, stored_params
from pyro_amp._internal.params import find_names
from pyro_amp._internal.warnings import warn
from pyro_amp.optim.state import (
    MISSED,
    DetachedOptimizer,
    OptimObj,
    load_state,
    optimizer_of,
    state_of,
)

MakeOptimObj = Callable[[Tensor], OptimObj]


class Registry:
    """Keeps them for an `AmpOptim`, with loaded state that waits for its parameter."""

    def __init__(self) -> None:
        self.optim_objs: dict[Tensor, OptimObj] = {}
        self.limits: dict[Tensor, dict[str, float]] = {}
        self.names = WeakIdKeyDictionary()
        self.detached = WeakIdKeyDictionary()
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

    def release_removed(self, current: list[Tensor]) -> None:
        """Let go of parameters that left the store. A module may bring one back, so keep state."""
        store = stored_params()
        for param in self._from_store.difference(current):
            if store.get(self.names[param]) is not param:
                self._from_store.remove(param)
                limits = self.limits.pop(param)
                if (optim_obj := self.optim_objs.pop(param, None)) is not None:
                    self.detached[param] = DetachedOptimizer(optim_obj, limits).detach(param)

    def admit(
        self,
        params: list[Tensor],
        build: MakeOptimObj,
        limits_for: Callable[[str], dict[str, float]],
    ) -> list[Tensor]:
        """Give all of `params` an optimizer, or on an error none. Returns those never seen."""
        built = {}
        for param in params:
            name = self.names[param]
            if param not in self.optim_objs and (
                param not in self.detached or name in self.waiting
            ):
                built[param] = self._build(param, build, self.waiting.get(name)), limits_for(name)
        first_seen = [param for param in built if param not in self.detached]
        for param in params:
            detached = self.detached.pop(param, None)
            if param in built:
                self.optim_objs[param], self.limits[param] = built[param]
            elif detached is not None:
                detached.attach(param)
                self.optim_objs[param], self.limits[param] = detached.optim_obj, detached.limits
            self.waiting.pop(self.names[param], None)
            if stored_params().get(self.names[param]) is param:
                self._from_store.add(param)
            mark_stepped(optimizer_of(self.optim_objs[param]))
        return first_seen

    def _build(self, param: Tensor, build: MakeOptimObj, state: dict | None) -> OptimObj:
        optim_obj = build(param)
        if state is not None:
            load_state(optim_obj, state, self.names[param], param)
        return optim_obj

    def defer_schedule_step(self, args: tuple, kwargs: dict) -> None:
        """Loaded schedules must not miss a step taken before their parameter comes back."""
        for name, state in self.waiting.items():
            self.waiting[name] = {**state, MISSED: [*state.get(MISSED, ()), (args, kwargs)]}

    def _live(self) -> dict[str, Tensor]:
        """Known parameters by name, less those that another tensor has replaced in the store."""
        store = stored_params()
        named = ((self.names[param], param) for param in self.optim_objs)
        return {name: p for name, p in named if store.get(name, p) is p}

    def get_state(self) -> dict[str, dict]:
        if self._named_at_random:
            warn(
                "Some parameters have no name of their own and came in a set, so their saved "
                "state may load onto the wrong ones. Pass them in a list, or name their modules."
            )
        live = {name: state_of(self.optim_objs[p]) for name, p in self._live().items()}
        return dict(sorted({**self.waiting, **live}.items()))

    def set_state(
        self, states: dict[str, dict], build: MakeOptimObj, forget_rest: bool = False
    ) -> None:
        live = self._live()
        loaded = {name: param for name, param in live.items() if name in states}
        for name, param in loaded.items():  # A trial, so that bad state changes nothing.
            self._build(param, build, states[name])
        for name, param in loaded.items():
            load_state(self.optim_objs[param], states[name], name, param)
        if forget_rest:
            self.waiting.clear()
            self.detached.clear()
            for name in live.keys() - states.keys():
                self.optim_objs[live[name]] = build(live[name])
        self.waiting.update(copy.deepcopy(states))
