"""Making a loaded model and guide give the trained posterior, before they have seen arguments."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial

from pyro import poutine
from pyro.distributions import Distribution
from pyro.infer.autoguide import AutoContinuous
from pyro.nn import PyroModule
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.files import StrPath
from pyro_amp._internal.modules import find_modules
from pyro_amp._internal.params import site_names
from pyro_amp._internal.python_state import PythonState
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import some_of
from pyro_amp.train.checkpoint import format as file_format
from pyro_amp.train.checkpoint import prototypes
from pyro_amp.train.checkpoint.values import Mismatch, Restoration, drop_param, module_tensors

_ADVICE = (
    "Build the model and guide as they were in training. If they are, call svi.load(path) and then "
    "svi.evaluate_loss with the training arguments before you predict."
)


def load(path: StrPath, model: Callable, guide: Callable) -> None:
    """Put a saved fit into a model and a guide, for prediction.

    It needs no optimizer, loss or training data, and leaves the random generators alone. To train
    on, use `SVI.load`.

    Args:
        path: A file that `SVI.save` or `fit(checkpoint=...)` wrote.
    """
    state, roots = file_format.read(path), {"model": model, "guide": guide}
    loaded = ReadyToPredict(state, path, roots)
    lost, untrained = loaded.unreachable(), loaded.left_untrained()
    if lost or untrained:
        loaded.take_down()
        loaded.restoration.undo()
        if not lost:
            raise _untrained(path, untrained)
        raise ValueError(
            f"Cannot load {path}: it has weights for {some_of(lost)}, which this model and guide "
            f"do not hold. {_ADVICE}"
        )
    loaded.restoration.forget_undo()


def outline_guides(modules: Mapping[str, nn.Module]) -> dict[str, list[dict | None]]:
    """The outline of each lazy guide, or None if it is not built. Guides may share a name."""
    found: dict[str, list[dict | None]] = {}
    for guide in filter(prototypes.is_lazy_guide, modules.values()):
        outline = prototypes.outline(guide) if prototypes.is_built(guide) else None
        found.setdefault(upstream.pyro_name(guide), []).append(outline)
    return found


class ReadyToPredict:
    """Loads saved values, and sees to it that whatever is lazy gets its own or raises.

    Autoguides are built at once from their outlines. For the rest, hooks wait on the modules
    concerned. Training needs the real model's prototype, so it calls `take_down` first.
    """

    def __init__(self, state: dict, source: StrPath, roots: Mapping[str, object]) -> None:
        self.restoration = Restoration(state, source, roots, {})
        self._source, self._roots = source, roots
        self._paths = dict(state["module_params"])
        self._undo: list[Callable[[], object]] = []
        self._watched: list[_WatchedTable] = []
        try:
            self._build_guides(state)
            self.restoration.claim_existing({})
        except BaseException:
            self.take_down()
            self.restoration.undo()
            raise
        self._guard_networks()
        self._watch()

    def take_down(self) -> None:
        """Remove the hooks, and make the guides lazy again. The values stay."""
        self._unwatch()
        while self._undo:
            self._undo.pop()()

    def unreachable(self) -> list[str]:
        """The paths of saved weights that no module holds, or is likely to make in a call."""
        modules = find_modules(self._roots)

        def may_appear(path: str) -> bool:
            while path and path not in modules:
                path = path.rpartition(".")[0]
            is_list = type(modules.get(path)) in (nn.ModuleList, nn.Sequential, nn.ParameterList)
            return bool(path) and not is_list

        return [path for path in self._waiting() if not may_appear(path)]

    def left_untrained(self) -> list[str]:
        """The paths of weights that got no value, though others in their network did."""
        has_filled = self.restoration.has_filled
        found: dict[int, str] = {}
        for path, module in find_modules(self._roots).items():
            weights = dict(module.named_parameters(prefix=path))
            if any(map(has_filled, weights.values())):
                found |= {id(p): name for name, p in weights.items() if not has_filled(p)}
        return list(found.values())

    def _waiting(self) -> list[str]:
        return [p for p, name in self._paths.items() if name in self.restoration.unclaimed_params]

    def _override(self, module: nn.Module, name: str, method: Callable) -> None:
        """Give one module its own version of a method."""
        if name not in vars(module):
            vars(module)[name] = method
            self._undo.append(partial(vars(module).pop, name, None))

    def _build_guides(self, state: dict) -> None:
        outlines = {name: iter(own) for name, own in state.get("guides", {}).items()}
        for guide in find_modules(self._roots).values() if state["params"] else ():
            if isinstance(guide, GuideMessenger):
                observed, names = state.get("observed", ()), state["params"].keys()
                own = _TrainedPosterior(guide, str(self._source), observed, set(names))
                self._override(guide, "get_posterior", own)
            elif prototypes.is_lazy_guide(guide):
                saved = next(outlines.get(upstream.pyro_name(guide), iter(())), None) or {}
                if not prototypes.is_built(guide) and not self._build_from(guide, saved):
                    build = partial(self._build_on_arguments, guide, saved.get("latent"))
                    self._override(guide, upstream.SETUP_PROTOTYPE, build)
                    for name in filter(partial(hasattr, guide), ("median", "quantiles")):
                        self._override(guide, name, partial(self._once_built, guide, name))

    def _build_from(self, guide: nn.Module, outline: dict) -> bool:
        """False if the outline is not enough, as for a subclass that looks at the arguments."""
        if "sites" not in outline:
            return False
        try:
            self._build(guide, partial(prototypes.build, guide, outline))
        except (TypeError, AttributeError, LookupError, NotImplementedError):
            return False
        return True

    def _build_on_arguments(
        self, guide: nn.Module, latent: list[str] | None, /, *args: object, **kwargs: object
    ) -> None:
        """Build a guide in its first call, without the sites that were not latent in training."""

        def is_new(msg: Message) -> bool:
            is_latent = msg["type"] == "sample" and not (
                msg["is_observed"] or site_is_subsample(msg)
            )
            return is_latent and latent is not None and msg["name"] not in latent

        self._unwatch()
        try:
            hide = partial(poutine.block, hide_fn=is_new)
            self._build(guide, partial(prototypes.set_up, guide, hide, args, kwargs))
        finally:
            self._watch()

    def _build(self, guide: nn.Module, set_up: Callable[[], None]) -> None:
        """Run `set_up`, and fill what it makes. On an error, the guide stays as it was."""
        before = PythonState({"guide": guide})
        stored, known = set(upstream.stored_params()), set(guide.parameters())
        try:
            with self.restoration.undone_on_error():
                with Sandbox(), poutine.block():
                    set_up()
                self.restoration.claim_existing({})
                self._check_trained(guide, known)
        except BaseException as error:
            for undo in before.changes():
                undo()
            _drop_new_params(stored)
            if isinstance(error, Mismatch):
                raise ValueError(f"{error} {_ADVICE}") from None
            raise
        self._undo += before.changes()

    def _check_trained(self, guide: nn.Module, known: set[nn.Parameter]) -> None:
        """Raise if a parameter of the guide, other than those `known`, has got no saved value."""
        made = [(name, p) for name, p in guide.named_parameters() if p not in known]
        untrained = [name for name, p in made if not self.restoration.has_filled(p)]
        loc = vars(guide)[upstream.PARAMETERS].get("loc")  # It has come from the store.
        if isinstance(guide, AutoContinuous) and loc is not None:
            untrained += ["loc"] * (loc.numel() != guide.latent_dim)
        if untrained:
            raise _untrained(self._source, [n.removesuffix("_unconstrained") for n in untrained])

    def _once_built(self, guide: nn.Module, name: str, /, *args: object, **kwargs: object) -> dict:
        """Call `median` or `quantiles`, which may be given the arguments that build the guide."""
        if not prototypes.is_built(guide):
            model_args = args[name == "quantiles" :]
            try:
                with Sandbox(), poutine.block():
                    guide(*model_args, **kwargs)
            except TypeError as error:
                raise ValueError(
                    f"{self._source} does not tell enough to build this guide. Give {name} the "
                    "model's arguments, with the observations that it was trained on."
                ) from error
        return getattr(type(guide), name)(guide, *args, **kwargs)

    def _guard_networks(self) -> None:
        """While saved values wait, a network that has got none may be the one that lacks them."""
        if not (self._waiting() or self.restoration.unclaimed_tensors):
            return
        for path, module in find_modules(self._roots).items():
            tensors = module_tensors({path: module}).items()
            if names := [name for name, t in tensors if not self.restoration.has_filled(t)]:
                refuse = partial(_refuse_call, str(self._source), names)
                self._undo.append(module.register_forward_pre_hook(refuse).remove)

    def _watch(self) -> None:
        """Have the modules in which saved values belong tell us when they get something new."""
        waiting = [*self._waiting(), *self.restoration.unclaimed_tensors]
        for path, module in find_modules(self._roots).items() if waiting else ():
            if any(each.startswith(f"{path}.") for each in waiting):
                for key in (upstream.PARAMETERS, upstream.BUFFERS, upstream.MODULES):
                    self._watched.append(_WatchedTable(vars(module), key, self._fill))

    def _unwatch(self) -> None:
        while self._watched:
            self._watched.pop().remove()

    def _fill(self, new: object) -> None:
        self._unwatch()
        self.restoration.claim_existing({})
        self._watch()
        for module in new.modules() if isinstance(new, nn.Module) else ():
            if not prototypes.is_lazy_guide(module) and list(module.parameters(recurse=False)):
                _keep_until_called(module)


class _WatchedTable(dict):
    """Stands in for a module's dict of parameters, buffers or children, and reports additions."""

    def __init__(self, fields: dict, key: str, report: Callable[[object], None]) -> None:
        super().__init__(fields[key])
        self._fields, self._key, self._original, self._report = fields, key, fields[key], report
        fields[key] = self

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        self._report(value)

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)

    def remove(self) -> None:
        self._original.clear()
        self._original.update(self)
        self._fields[self._key] = self._original


def _keep_until_called(layer: nn.Module) -> None:
    """Undo, at a new layer's first call, the initialisation that may follow its creation."""
    values = Sandbox(random=False, buffers=None)
    values.save(layer.parameters(recurse=False))

    def put_back(module: nn.Module, args: tuple) -> None:
        hook.remove()
        values.roll_back()

    hook = layer.register_forward_pre_hook(put_back)


class _TrainedPosterior:
    """A Messenger guide's `get_posterior`, which would take a missing observation for a latent."""

    def __init__(
        self, guide: nn.Module, source: str, observed: Collection[str], saved: set[str]
    ) -> None:
        self.guide, self.source, self.observed, self.saved = guide, source, observed, saved
        self.checked: set[str] = set()

    def __call__(self, name: str, prior: Distribution) -> Distribution | Tensor:
        if name in self.observed:
            return prior
        guide, get_posterior = self.guide, type(self.guide).get_posterior  # type: ignore[attr-defined]
        if name in self.checked:
            return get_posterior(guide, name, prior)
        stored, known = set(upstream.stored_params()), set(guide.parameters())
        posterior = get_posterior(guide, name, prior)
        owners = [module for module in guide.modules() if isinstance(module, PyroModule)]
        made = [(own, key) for own in owners for key, p in site_names(own) if p not in known]
        if untrained := [(own, key) for own, key in made if key not in self.saved]:
            for owner, key in untrained:
                with suppress(AttributeError):  # It lies in a plain submodule.
                    delattr(owner, key.rpartition(".")[2])
            _drop_new_params(stored)
            raise _untrained(self.source, [key for _, key in untrained])
        self.checked.add(name)
        return posterior


def _drop_new_params(known: set[str]) -> None:
    for name in upstream.stored_params().keys() - known:
        drop_param(name)


def _refuse_call(source: str, names: list[str], module: nn.Module, args: tuple) -> None:
    raise _untrained(source, names)


def _untrained(source: StrPath, names: list[str]) -> ValueError:
    return ValueError(f"{source} has no trained value for {some_of(names)}. {_ADVICE}")
