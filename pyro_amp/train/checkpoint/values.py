"""Parameters and buffers: gathering them, and putting saved ones where the model will use them."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.params import site_names
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.train.checkpoint.format import decode_constraint, encode_constraint

Modules = Mapping[str, nn.Module]


def module_tensors(modules: Modules) -> dict[str, Tensor]:
    """The parameters and persistent buffers of `modules`, by path."""
    found = {}
    for path, module in modules.items():
        fields = vars(module)
        for name, tensor in (
            *fields[upstream.PARAMETERS].items(),
            *fields[upstream.BUFFERS].items(),
        ):
            is_ready = tensor is not None and not nn.parameter.is_lazy(tensor)
            if is_ready and name not in fields[upstream.NON_PERSISTENT]:
                found[f"{path}.{name}"] = tensor
    return found


def gather(modules: Modules, used: Mapping[str, Tensor]) -> dict[str, Any]:
    """`used` names the parameters of the last step, of which module-local ones are in no store."""
    stored, rules = upstream.stored_params(), upstream.stored_constraints()
    params = {**used, **stored} if pyro.settings.get("module_local_params") else dict(stored)
    names = {id(param): name for name, param in params.items()}
    tensors = module_tensors(modules)
    return {
        "params": params,
        "constraints": {name: encode_constraint(rules[name]) for name in stored},
        "devices": {name: str(param.device) for name, param in params.items()},
        "module_params": {path: names[id(t)] for path, t in tensors.items() if id(t) in names},
        "module_tensors": {path: t for path, t in tensors.items() if id(t) not in names},
    }


def _usable(device: str) -> torch.device:
    """Where a value waits until the model claims it and shows where it belongs."""
    kind = torch.device(device).type
    return torch.device(kind if kind != "cpu" and getattr(torch, kind).is_available() else "cpu")


class Mismatch(ValueError):
    """A saved value does not fit the model."""


class Restoration(Messenger):
    """Puts saved values into what exists now, and as a handler, into what appears later.

    Pyro lets a network keep its own weights when the store has others, and then trains the store's.
    So each value must go into the very tensor that the model uses.
    """

    acts_on_new_params_only = True  # So a compiled step may run inside it.

    def __init__(
        self,
        state: dict[str, Any],
        source: Any,
        modules: Modules,
        used: Mapping[str, Tensor],
    ) -> None:
        self.mismatch: Mismatch | None = None
        self._can_undo = True
        self.source = source
        self._state = state
        self._undo: list[Callable[[], object]] = []
        self.unclaimed_params = dict(state["params"])
        self.unclaimed_tensors = dict(state["module_tensors"])
        self._placed: dict[str, Tensor] = {}  # In the store, but not yet met by the model.
        try:
            stored = upstream.stored_params()
            self.claim_existing(modules, {n: p for n, p in used.items() if stored.get(n) is p})
            self._place_the_rest()
        except BaseException:
            self.undo()
            raise

    @property
    def is_complete(self) -> bool:
        return not self.unclaimed_params and not self.unclaimed_tensors

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def commit(self, used: Mapping[str, Tensor]) -> None:
        """Let go of the file and of what undoing needs, and report what found no match."""
        absent = sorted(used.keys() - self._state["params"].keys())
        self._undo.clear()
        self._can_undo = False
        self._state = {key: self._state[key] for key in ("constraints", "module_params")}
        if names := [*self.unclaimed_params, *self.unclaimed_tensors]:
            warn(
                f"{self.source} holds values that nothing in this model has claimed: "
                f"{some_of(names)}. Check their names; a parameter that appears later gets its own."
            )
        if absent:
            warn(f"{self.source} has no value for {some_of(absent)}, which keep their own.")

    def _check_shape(self, name: str, saved: Any, needed: Any) -> None:
        if saved != needed:
            raise Mismatch(
                f"Cannot load {self.source}: {name!r} has shape {tuple(saved)} there, but "
                f"{tuple(needed)} in this model. Build the model and data as they were."
            )

    def _copy(self, name: str, saved: Tensor, target: Tensor) -> None:
        self._check_shape(name, saved.shape, target.shape)
        before = target.detach().to("cpu", copy=True)
        if not (target.layout is torch.strided and before.equal(saved.to(before))):
            self._undo.append(lambda: target.data.copy_(before))
            target.data.copy_(saved)

    def _file(self, name: str, leaf: Tensor) -> None:
        if name not in self._state["constraints"]:  # Module-local.
            return
        try:
            constraint = decode_constraint(self._state["constraints"][name], leaf.device)
        except ValueError as error:
            raise ValueError(f"Cannot load {self.source}: for {name!r}, {error}") from None
        store = pyro.get_param_store()
        if name in store:
            before = upstream.stored_params()[name], upstream.stored_constraints()[name]
            self._undo.append(lambda: upstream.store_param(name, *before))
        else:
            self._undo.append(lambda: store.__delitem__(name) if name in store else None)
        upstream.store_param(name, leaf, constraint)

    def _claim(self, name: str, target: Tensor) -> None:
        saved = self.unclaimed_params.pop(name)
        placed = self._placed.pop(name, None)
        if placed is None or placed.untyped_storage() is not target.untyped_storage():
            self._copy(name, saved if placed is None else placed.detach(), target)
        self._file(name, target)

    def claim_existing(self, modules: Modules, used: Mapping[str, Tensor]) -> None:
        """`used` are parameters that the model is known to use, by name."""
        targets = dict(used)
        for module in modules.values():
            if isinstance(module, pyro.nn.PyroModule) and upstream.pyro_name(module):
                targets.update(site_names(module))
        live = module_tensors(modules)
        paths = self._state["module_params"]
        targets.update({name: live[path] for path, name in paths.items() if path in live})
        for name, target in targets.items():
            if name in self.unclaimed_params:
                self._claim(name, target)
        for path in self.unclaimed_tensors.keys() & live.keys():
            self._copy(path, self.unclaimed_tensors.pop(path), live[path])

    def _place_the_rest(self) -> None:
        """So that `pyro.param(name)` and a lazy guide find them without a step."""
        for name, saved in self.unclaimed_params.items():
            if name not in self._state["constraints"]:
                continue
            if (leaf := upstream.stored_params().get(name)) is not None:
                self._copy(name, saved, leaf)
            else:
                device = _usable(self._state["devices"][name])
                leaf = saved.detach().to(device, copy=True).requires_grad_()
            self._placed[name] = leaf
            self._file(name, leaf)
        for name in [name for name in self._placed if name.startswith(upstream.BASELINE_PREFIX)]:
            del self._placed[name], self.unclaimed_params[name]  # The loss's, not the model's.

    def _process_message(self, msg: Any) -> None:
        name = msg["name"]
        if msg["type"] != "param" or name not in self._placed:
            return
        if name not in upstream.stored_params():  # Cleared since: the user wants a fresh start.
            del self._placed[name], self.unclaimed_params[name]
            return
        try:
            self._meet(name, msg["args"][1] if len(msg["args"]) > 1 else None)
        except Mismatch as mismatch:
            if not self._can_undo:
                raise
            # Raising here would leave a lazy guide half built, so let it finish without us.
            self.mismatch = self.mismatch or mismatch
            del pyro.get_param_store()[name]

    def _meet(self, name: str, init: Any) -> None:
        """The model has reached the param statement of a value that waits in the store."""
        current, rule = upstream.stored_params()[name], upstream.stored_constraints()[name]
        self._placed[name] = current
        if callable(init):
            with Sandbox(buffers=None):
                init = init()
        if init is not None:
            transform = transform_to(rule)
            self._check_shape(name, transform.forward_shape(current.shape), init.shape)
            if isinstance(init, nn.Parameter) and rule is constraints.real:
                current = init
            else:
                current.data = current.data.to(init.device)
                self._undo.append(lambda: current.data.copy_(transform.inv(init.detach())))
        self._claim(name, current)

    def add_unclaimed(self, state: dict[str, Any]) -> None:
        """Saving again must not lose what is still waiting."""
        state["params"] = {**self.unclaimed_params, **state["params"]}
        state["devices"] = {**dict.fromkeys(self.unclaimed_params, "cpu"), **state["devices"]}
        state["module_tensors"] = {**self.unclaimed_tensors, **state["module_tensors"]}
        paths = {
            p: n for p, n in self._state["module_params"].items() if n in self.unclaimed_params
        }
        state["module_params"] = {**paths, **state["module_params"]}
