"""Parameters and buffers: gathering them, and putting saved ones where the model will use them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor, nn
from torch.distributions import Transform, constraints, transform_to
from torch.distributions.utils import lazy_property

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.files import StrPath, plain
from pyro_amp._internal.modules import by_path, reachable
from pyro_amp._internal.params import site_names
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.train.checkpoint.format import decode_constraint, encode_constraint, usable_device
from pyro_amp.train.checkpoint.prototypes import is_lazy_guide

Modules = Mapping[str, nn.Module]
_EXTRAS = ("attributes", "extra_state", "local_stores")  # Keys that older files lack.


class Holders:
    """The modules and the transforms that `roots` can reach, by path."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        found = list(reachable(roots))
        self.modules, self._transforms = by_path(found, nn.Module), by_path(found, Transform)

    def attributes(self) -> dict[str, tuple[object, str]]:
        """Locate the tensors in plain attributes of transforms and of a lazy guide's layers.

        Such a tensor, a permutation say, may have been drawn when its holder was made.
        """
        guides = filter(is_lazy_guide, self.modules.values())
        layers = {layer for guide in guides for layer in guide.modules()}
        holders = {**{p: m for p, m in self.modules.items() if m in layers}, **self._transforms}
        registered = set(map(id, module_tensors(self.modules).values()))
        return {
            f"{path}.{name}": (holder, name)
            for path, holder in holders.items()
            for name, value in vars(holder).items()
            if type(value) is Tensor and not value.requires_grad and id(value) not in registered
            if not _is_cached(holder, name)
        }

    def local_stores(self) -> Iterator[tuple[str, dict]]:
        """Give the stores in which `pyro.param` files things under `module_local_params`."""
        for path, module in self.modules.items():
            context = (
                upstream.pyro_context(module) if isinstance(module, pyro.nn.PyroModule) else None
            )
            if store := getattr(context, "param_state", None):
                yield path, store


def _is_cached(holder: object, name: str) -> bool:
    return isinstance(getattr(type(holder), name, None), lazy_property)


def has_extra_state(module: nn.Module) -> bool:
    """Whether it defines `get_extra_state`. Our Lightning module's is the whole run."""
    method = type(module).get_extra_state
    return method is not nn.Module.get_extra_state and not method.__module__.startswith("pyro_amp.")


def _extra_states(modules: Modules) -> dict[str, object]:
    found = {}
    for path, module in modules.items():
        if has_extra_state(module):
            try:
                found[path] = plain(module.get_extra_state(), f"the extra state of {path!r}")
            except TypeError as error:
                warn(f"{error} The rest is saved.")
    return found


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


def gather(holders: Holders, used: Mapping[str, Tensor]) -> dict:
    """Collect the values for a checkpoint. `used` adds module-local ones, which are in no store."""
    stored, rules = upstream.stored_params(), upstream.stored_constraints()
    params = {**used, **stored} if pyro.settings.get("module_local_params") else dict(stored)
    names = {id(param): name for name, param in params.items()}
    tensors = module_tensors(holders.modules)
    return {
        "params": params,
        "constraints": {name: encode_constraint(rules[name]) for name in stored},
        "devices": {name: str(param.device) for name, param in params.items()},
        "module_params": {path: names[id(t)] for path, t in tensors.items() if id(t) in names},
        "module_tensors": {path: t for path, t in tensors.items() if id(t) not in names},
        "attributes": {path: vars(own)[key] for path, (own, key) in holders.attributes().items()},
        "extra_state": _extra_states(holders.modules),
        "local_stores": {
            path: {k: encode_constraint(c) for k, c in store["constraints"].items() if k in params}
            for path, store in holders.local_stores()
            if store["params"]
        },
    }


def drop_param(name: str) -> None:
    """Remove a name from the store, if it is there."""
    if (leaf := upstream.stored_params().get(name)) is not None:
        # A flow guide files one tensor under two names, and `del` fails for the second.
        upstream.store_param(name, leaf, constraints.real)
        del pyro.get_param_store()[name]


class Mismatch(ValueError):
    """A saved value does not fit the model."""

    difference = "the shape of a parameter"


class Restoration(Messenger):
    """Puts saved values into what exists now, and as a handler, into what appears later.

    Pyro lets a network keep its own weights when the store has others, and then trains the store's.
    So each value must go into the very tensor that the model uses.
    """

    acts_on_new_params_only = True  # So a compiled step may run inside it.

    def __init__(
        self, state: dict, source: StrPath, roots: Mapping[str, object], used: Mapping[str, Tensor]
    ) -> None:
        self.mismatch: Mismatch | None = None
        self._can_undo = True
        self.source = source
        self._state, self._roots = state, roots
        self._undo: list[Callable[[], object]] = []
        self.unclaimed_params = dict(state["params"])
        self.unclaimed_tensors = dict(state["module_tensors"])
        self._unclaimed_extras = {key: dict(state.get(key, {})) for key in _EXTRAS}
        self.filled: dict[int, Tensor] = {}  # The tensors that have got their values, by id.
        self._placed: dict[str, Tensor] = {}  # In the store, but not yet met by the model.
        try:
            stored = upstream.stored_params()
            self.claim_existing({n: p for n, p in used.items() if stored.get(n) is p})
            self._place_the_rest()
        except BaseException:
            self.undo()
            raise

    @property
    def is_complete(self) -> bool:
        return not self.unclaimed_params and not self.unclaimed_tensors

    def has_filled(self, tensor: Tensor) -> bool:
        return id(tensor) in self.filled

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """On an error, take back the claims made inside, so that they can be made again."""
        tables = self.unclaimed_params, self.unclaimed_tensors, self._placed, self.filled
        copies = [(table, dict(table)) for table in (*tables, *self._unclaimed_extras.values())]
        earlier = len(self._undo)
        try:
            yield
        except BaseException:
            while len(self._undo) > earlier:
                self._undo.pop()()
            for table, items in copies:
                table.clear()
                table.update(items)
            raise

    def forget_undo(self) -> None:
        """Let go of the file and of what undoing needs."""
        self._undo.clear()
        self._can_undo = False
        kept = ("constraints", "module_params", "devices")
        self._state = {key: self._state[key] for key in kept}

    def commit(self, used: Mapping[str, Tensor]) -> None:
        """Make the load final, and warn of what found no match."""
        absent = sorted(used.keys() - self._state["params"].keys())
        self.forget_undo()
        if names := [*self.unclaimed_params, *self.unclaimed_tensors]:
            warn(
                f"{self.source} holds values that nothing in this model has claimed: "
                f"{some_of(names)}. Check their names; a parameter that appears later gets its own."
            )
        if absent:
            warn(f"{self.source} has no value for {some_of(absent)}, which keep their own.")

    def _check_shape(self, name: str, saved: Iterable[int], needed: Iterable[int]) -> None:
        if saved != needed:
            mismatch = Mismatch(
                f"Cannot load {self.source}: {name!r} has shape {tuple(saved)} there, but "
                f"{tuple(needed)} in this model. Build the model and data as they were."
            )
            mismatch.difference = (
                f"the shape of {name!r} ({tuple(saved)} there, {tuple(needed)} here)"
            )
            raise mismatch

    def _copy(self, name: str, saved: Tensor, target: Tensor) -> None:
        self._check_shape(name, saved.shape, target.shape)
        self.filled[id(target)] = target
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
        if name in pyro.get_param_store():
            before = upstream.stored_params()[name], upstream.stored_constraints()[name]
            self._undo.append(lambda: upstream.store_param(name, *before))
        else:
            self._undo.append(partial(drop_param, name))
        upstream.store_param(name, leaf, constraint)

    def _claim(self, name: str, target: Tensor) -> None:
        saved = self.unclaimed_params.pop(name)
        placed = self._placed.pop(name, None)
        if placed is None or placed.untyped_storage() is not target.untyped_storage():
            self._copy(name, saved if placed is None else placed.detach(), target)
        self.filled[id(target)] = target
        self._file(name, target)

    def claim_existing(self, used: Mapping[str, Tensor]) -> None:
        """Fill what exists now. `used` are parameters that the model is known to use, by name."""
        holders = Holders(self._roots)
        modules, targets = holders.modules, dict(used)
        self._size_lazy_layers(modules)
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
        self._claim_extras(holders)

    def _size_lazy_layers(self, modules: Modules) -> None:
        """Give the tensors of layers such as `nn.LazyLinear` their saved shapes."""
        for path, module in modules.items():
            fields = vars(module)
            for name, tensor in {**fields[upstream.PARAMETERS], **fields[upstream.BUFFERS]}.items():
                if nn.parameter.is_lazy(tensor):
                    saved = self.unclaimed_params.get(
                        self._state["module_params"].get(f"{path}.{name}")
                    )
                    if (saved := self.unclaimed_tensors.get(f"{path}.{name}", saved)) is not None:
                        self._undo.append(partial(_make_lazy_again, tensor, type(tensor)))
                        tensor.materialize(saved.shape)

    def _claim_extras(self, holders: Holders) -> None:
        attributes, states, stores = self._unclaimed_extras.values()
        for path, (holder, name) in holders.attributes().items() if attributes else ():
            fields, saved = vars(holder), attributes.pop(path, None)
            if saved is not None and saved.shape == fields[name].shape:
                old = {k: fields.pop(k) for k in list(fields) if k == name or _is_cached(holder, k)}
                self._undo.append(partial(_put_back, holder, old))
                is_same = saved.to(old[name]).equal(old[name])  # Others may hold it too.
                fields[name] = old[name] if is_same else saved.to(old[name], copy=True)
        for path in states.keys() & holders.modules.keys():
            if has_extra_state(module := holders.modules[path]):
                before = copy.deepcopy(module.get_extra_state())
                self._undo.append(partial(module.set_extra_state, before))
                module.set_extra_state(copy.deepcopy(states.pop(path)))
        for path, store in holders.local_stores() if stores else ():
            for name, rule in stores.pop(path, {}).items():
                if name in self.unclaimed_params and name not in store["params"]:
                    device = usable_device(self._state["devices"][name])
                    leaf = self.unclaimed_params[name].to(device, copy=True).requires_grad_()
                    store["params"][name] = leaf
                    store["constraints"][name] = decode_constraint(rule, device)
                    self._undo.append(partial(_forget_local_param, holders.modules[path], name))
                if name in self.unclaimed_params:
                    self._claim(name, store["params"][name])

    def _place_the_rest(self) -> None:
        """Put unclaimed values in the store, where `pyro.param` and a lazy guide find them."""
        for name, saved in self.unclaimed_params.items():
            if name not in self._state["constraints"]:
                continue
            if (leaf := upstream.stored_params().get(name)) is not None:
                self._copy(name, saved, leaf)
            else:
                device = usable_device(self._state["devices"][name])
                leaf = saved.detach().to(device, copy=True).requires_grad_()
            self._placed[name] = leaf
            self._file(name, leaf)
        for name in [name for name in self._placed if name.startswith(upstream.BASELINE_PREFIX)]:
            del self._placed[name], self.unclaimed_params[name]  # The loss's, not the model's.

    def _process_message(self, msg: Message) -> None:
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
            drop_param(name)

    def _meet(self, name: str, init: Tensor | Callable[[], Tensor] | None) -> None:
        """Claim a value that waits in the store, as the model has reached its param statement."""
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

    def add_unclaimed(self, state: dict) -> None:
        """Add what is still waiting to a state that is about to be saved."""
        for key, waiting in self._unclaimed_extras.items():
            state[key] = {**waiting, **state[key]}
        state["params"] = {**self.unclaimed_params, **state["params"]}
        state["devices"] = {**dict.fromkeys(self.unclaimed_params, "cpu"), **state["devices"]}
        state["module_tensors"] = {**self.unclaimed_tensors, **state["module_tensors"]}
        paths = {
            p: n for p, n in self._state["module_params"].items() if n in self.unclaimed_params
        }
        state["module_params"] = {**paths, **state["module_params"]}


def _put_back(holder: object, fields: dict) -> None:
    for name in [name for name in vars(holder) if _is_cached(holder, name)]:
        del vars(holder)[name]
    vars(holder).update(fields)


def _make_lazy_again(tensor: Tensor, kind: type) -> None:
    tensor.data = tensor.data.new_empty(0)
    tensor.__class__ = kind


def _forget_local_param(module: nn.Module, name: str) -> None:
    for table in upstream.pyro_context(module).param_state.values():
        table.pop(name, None)
