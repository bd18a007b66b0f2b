"""The overrides of one call, whether keyed as in a module or as in the param store."""

import gc
import threading
from collections.abc import Callable, Iterable, Mapping

import torch
from pyro.nn import PyroModule
from pyro.params.param_store import user_param_name
from torch import Tensor, nn
from torch.distributions import constraints, transform_to
from torch.distributions.constraints import Constraint

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal._upstream import BUFFERS, PARAMETERS
from pyro_amp._internal.modules import find_modules
from pyro_amp._internal.params import site_names
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import some_of
from pyro_amp.functional import keys
from pyro_amp.functional.instances import Swaps
from pyro_amp.functional.keys import CONSTRAINED, PARAMETRIZED, Index
from pyro_amp.functional.plain import PlainMatch, match_plain
from pyro_amp.functional.store import InitialValue, site_value

_SUFFIX = "_unconstrained"
# The key, the raw value, and the constrained one if that is what was given.
Choice = tuple[str, Tensor, Tensor | None]


def _conflict(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first!r} and {second!r} name the same tensor but were given different values. "
        "Pass only one of them."
    )


class Overrides:
    """Matches the keys of one call to what they replace, and answers the store's questions."""

    def __init__(self, target: Callable, params: Mapping[str, Tensor], strict: bool) -> None:
        self._target, self._params, self._strict = target, params, strict
        self._index = Index()
        self._chosen: dict[int, Choice] = {}  # By the id of the tensor that it replaces.
        self.swaps = Swaps(replaced=self._chosen)
        self._originals: dict[int, Tensor] = {}  # By the id of the replacement.
        self.by_site: dict[str, Tensor] = {}  # Keys that only the store can answer.
        self._used: set[str] = set()
        self._sites_seen: set[str] = set()
        self._modules_called: set[int] = set()
        self._unindexed: PlainMatch | None = None  # Most plain trees never meet the store.

    def install(self) -> None:
        if isinstance(self._target, nn.Module):
            if not self._strict and (match := match_plain(self._target, self._params)):
                self._unindexed = match
                self.swaps.put_plain(match.by_module)
                return
            self._index.add(self._target)
            if self._index.pyro_modules and (lazy := self._index.lazy_guides()):
                raise keys.lazy_error(f"The {type(lazy[0]).__name__} guide")
            self._choose_by_attribute()
        else:
            self._choose_by_site()
        self._apply(self._index.places.values())
        for module in self._index.with_buffers:
            self.swaps.protect_buffers(module)

    def before_module(self, module: nn.Module, args: tuple) -> None:
        """A hook for all modules, since a function may call one that nothing led to."""
        if threading.get_ident() == self.swaps.thread:
            self._modules_called.add(id(module))
            self.swaps.protect_buffers(module)

    def _choose_by_attribute(self) -> None:
        places, chosen = self._index.places, self._chosen
        computed: dict[tuple[int, str], Choice] = {}
        for key, value in self._params.items():
            if (place := places.get(key)) is None:
                if not isinstance(key, str) or not self._is_free_site(key):
                    raise keys.unknown_key_error(key, places)
                self._note_site(key, value)
                continue
            module, kind, name, original = place
            if kind == CONSTRAINED:
                self._choose(key, value, original, upstream.pyro_params(module)[name][0])
            elif original is None:
                shape = getattr(module, name).shape if kind == PARAMETRIZED else None
                keys.check_value(key, value, shape)
                earlier = computed.setdefault((id(module), name), (key, value, None))
                if earlier[1] is not value:
                    raise _conflict(earlier[0], key)
                self.swaps.put(module, kind, name, value)
            else:
                self._choose(key, value, original, None)
        covered = self._covered_by(computed)
        for identity in covered.keys() & chosen.keys():
            raise _conflict(covered[identity], chosen[identity][0])
        if self._strict:
            given = chosen.keys() | covered.keys()
            held = {k: place[3] for k, place in places.items() if place[1] in (PARAMETERS, BUFFERS)}
            _require_none_missing([key for key, tensor in held.items() if id(tensor) not in given])

    def _is_free_site(self, key: str) -> bool:
        """Whether a module's key names a `pyro.param` that no module in the tree holds."""
        stored = upstream.stored_params()
        leaf = stored.get(key, stored.get(key.removesuffix(_SUFFIX)))
        return leaf is not None and not self._index.places_of(leaf)

    def _covered_by(self, computed: Mapping[tuple[int, str], Choice]) -> dict[int, str]:
        """The tensors behind each parametrized attribute that was given whole."""
        covered = {}
        for key, _, _ in computed.values():
            module, kind, name, _ = self._index.places[key]
            if kind == PARAMETRIZED:
                recipe = module.get_submodule(f"parametrizations.{name}")
                covered.update({id(t): key for t in (*recipe.parameters(), *recipe.buffers())})
        return covered

    def _choose(
        self, key: str, value: Tensor, original: Tensor, constraint: Constraint | None
    ) -> None:
        """Note that `value` replaces `original`. It is constrained if `constraint` is given."""
        if nn.parameter.is_lazy(original):
            raise keys.lazy_error(f"The lazy layer of {key!r}")
        if constraint is None:
            keys.check_value(key, value, original.shape)
            choice: Choice = key, value, None
        else:
            keys.check_constrained(key, value, original, constraint)
            choice = key, transform_to(constraint).inv(value), value
        earlier = self._chosen.setdefault(id(original), choice)
        # Equal copies conflict too when they need gradients, since only one could get them.
        if earlier is not choice and not _interchangeable(earlier, choice):
            raise _conflict(earlier[0], key)

    def _apply(self, places: Iterable[keys.Place]) -> None:
        chosen, originals, swaps = self._chosen, self._originals, self.swaps
        for module, kind, name, original in places:
            if (choice := chosen.get(id(original))) is not None:
                originals[id(choice[1])] = original
                if kind is PARAMETERS:
                    swaps.put_parameter(module, name, choice[1], choice[2])
                elif kind is BUFFERS:
                    swaps.put(module, kind, name, choice[1])

    def _note_site(self, key: str, value: Tensor) -> None:
        keys.check_value(key, value, None)
        self.by_site[key] = value
        if key.endswith(_SUFFIX) and key.removesuffix(_SUFFIX) in self._params:
            raise _conflict(key.removesuffix(_SUFFIX), key)

    def _choose_by_site(self) -> None:
        """Match a function's keys, also to the modules that hold them, which ignore the store."""
        modules = find_modules({"": self._target})
        children = {id(child) for module in modules.values() for child in module.children()}
        for path, module in modules.items():
            if id(module) not in children:
                self._index.add(module, f"{path}:")
        for guide in self._index.lazy_guides():
            prefix = upstream.pyro_name(guide)  # type: ignore[arg-type]
            if any(key.startswith(prefix) for key in self._params):
                raise keys.lazy_error(f"The {type(guide).__name__} guide")
        rules = {
            id(leaf): upstream.pyro_params(module)[name][0]
            for module, kind, name, leaf in self._index.places.values()
            if kind == CONSTRAINED
        }
        held = [
            site for m in modules.values() if isinstance(m, PyroModule) for site in site_names(m)
        ]
        sites = {**upstream.stored_params(), **dict(held)}
        self._known_sites = list(sites)
        for key, value in self._params.items():
            self._note_site(key, value)
            name = key if key in sites else key.removesuffix(_SUFFIX)
            if name in sites:
                rule = rules.get(id(sites[name]), upstream.stored_constraints().get(name))
                self._choose(key, value, sites[name], rule if name == key else None)
                self._used.add(key)

    def answer(
        self, name: str, init: InitialValue | None, constraint: Constraint | None
    ) -> Tensor | None:
        """The value of a param site, or None to leave it to the store."""
        if (match := self._unindexed) is not None:
            self._unindexed = None
            for key, original in match.originals.items():
                self._chosen[id(original)] = key, self._params[key], None
                self._originals[id(self._params[key])] = original
        if (
            isinstance(init, Tensor) and id(init) in self._originals
        ):  # `pyro.module` passes on what we put into a module.
            return site_value(init, self._originals[id(init)])
        stored = upstream.stored_params().get(name)
        constraint = upstream.stored_constraints().get(name, constraint) or constraints.real
        key = name if name in self.by_site else name + _SUFFIX
        if key in self.by_site:
            value = self.by_site[key]
            if key not in self._used or user_param_name(name) != name:
                self._meet(
                    key, name, init if init is not None else stored, constraint, init is None
                )
            return site_value(value if key == name else transform_to(constraint)(value), stored)
        if (choice := self._chosen.get(id(stored))) is not None:
            value = transform_to(constraint)(choice[1]) if choice[2] is None else choice[2]
            return site_value(value, stored)
        self._sites_seen.add(name)
        return None

    def _meet(
        self, key: str, name: str, like: InitialValue | None, constraint: Constraint, is_raw: bool
    ) -> None:
        """Check a key against its param statement, and hand it to the module that holds it."""
        self._used.add(key)
        if callable(like):
            with Sandbox(buffers=None):
                like = like()
        if like is None:
            return
        transform = transform_to(constraint)
        shape = transform.forward_shape(like.shape) if is_raw else like.shape
        keys.check_value(
            key, self.by_site[key], shape if key == name else transform.inverse_shape(shape)
        )
        if user_param_name(name) == name or is_raw:
            return
        index = self._index
        if not index.places_of(like):
            index = Index()
            for module in gc.get_objects():
                if issubclass(type(module), nn.Module) and any(
                    param is like for param in vars(module).get(PARAMETERS, {}).values()
                ):
                    index.add(module, f"{id(module)}:")
        places = index.places_of(like)
        if any(id(place[0]) in self._modules_called for place in places):
            raise keys.lazy_error(f"The module of {key!r} ran before `pyro.module`, so the store")
        self._choose(key, self.by_site[key], like, None)
        self._apply(places)

    def must_watch_modules(self) -> bool:
        return not isinstance(self._target, nn.Module) or len(self._used) < len(self.by_site)

    def finish(self) -> None:
        """Check a function's keys against what it used, which is known only once it has run."""
        if isinstance(self._target, nn.Module):
            return
        for key in self.by_site.keys() - self._used:
            raise keys.unknown_key_error(key, {*self._known_sites, *self._sites_seen})
        if self._strict:
            _require_none_missing(sorted(self._sites_seen))


def _interchangeable(first: Choice, second: Choice) -> bool:
    if first[1] is second[1] or (first[2] is not None and first[2] is second[2]):
        return True
    if first[1].requires_grad or second[1].requires_grad:
        return False
    try:
        return torch.equal(first[1], second[1])
    except RuntimeError:  # Under vmap, values cannot be compared.
        return False


def _require_none_missing(missing: list[str]) -> None:
    if missing:
        raise KeyError(f"strict=True, but there is no value for {some_of(missing)}.")
