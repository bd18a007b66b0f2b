"""`AmpOptim`: a `PyroOptim` whose update is batched, and whole or absent."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyro.optim import PyroOptim
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pyro_amp._internal.files import MapLocation, StrPath, load_safely, plain, save_atomically
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.memory import overlap
from pyro_amp._internal.warnings import warn
from pyro_amp.optim import arguments, clipping
from pyro_amp.optim import row_wise as by_rows
from pyro_amp.optim.batches import Plan, layout_problem, new_optimizer
from pyro_amp.optim.graph_update import GraphUpdate, RecordedStep
from pyro_amp.optim.registry import Registry
from pyro_amp.optim.rules import ParamGroup
from pyro_amp.optim.skips import MAX_CONSECUTIVE_SKIPS, ScalerTarget, SkipCounter
from pyro_amp.optim.state import OptimObj, has_momentum, optimizer_of

OptimArgs = ParamGroup | Callable[..., ParamGroup]


class Peers(NamedTuple):
    """What an update must know of other processes that take part in it."""

    whole_norms: clipping.WholeNorms | None = None
    elsewhere: frozenset[int] = frozenset()  # The ids of parameters to clip, but not to update.


ALONE = Peers()


@dataclass
class _Cache:
    """What was worked out for one list of parameters, and holds while calls look the same."""

    given: list[int]  # Their ids.
    params: list[Tensor]  # In name order.
    elsewhere: frozenset[int]
    are_sparse: list[bool | None] | None = None  # Their gradients; None for a missing one.
    optim_objs: list[OptimObj] | None = None
    limits: list[dict[str, float]] | None = None
    plan: Plan | None = None
    apart: frozenset[Tensor] = frozenset()  # Those left out of the plan, to be updated by rows.


class _Joined(NamedTuple):
    """The update that was last made for a compiled step, and what it was made from."""

    step: RecordedStep
    params: list[Tensor]
    update: GraphUpdate


class AmpOptim(PyroOptim):
    """Wraps a torch optimizer class for parameters that appear while a model runs.

    Args:
        optim_constructor: A torch optimizer class, or a function that makes an optimizer.
        optim_args: Its options, or a function from a parameter's name to its options.
        clip_args: Any of `clip_global_norm`, `clip_norm` and `clip_value`, or such a function.
        max_consecutive_skips: Raise `FloatingPointError` once this many steps in a row had
            non-finite gradients. None never raises.
        row_wise: Move and age only those rows of a subsampled parameter that are in the batch.
            For Adam, AdamW, ClippedAdam and SGD.
    """

    pt_optim_constructor: Callable
    row_wise = False

    def __init__(
        self,
        optim_constructor: Callable,
        optim_args: OptimArgs,
        clip_args: OptimArgs | None = None,
        *,
        max_consecutive_skips: int | None = MAX_CONSECUTIVE_SKIPS,
        row_wise: bool = False,
    ) -> None:
        if not isinstance(row_wise, bool):
            raise TypeError(f"row_wise must be True or False, not {row_wise!r}.")
        if row_wise and isinstance(optim_constructor, type):
            by_rows.check_kind(optim_constructor)
        self.row_wise = row_wise
        clip_args = {} if clip_args is None else clip_args
        arguments.check_dict_or_callable(optim_args, "optim_args", "{'lr': 0.01}")
        arguments.check_dict_or_callable(clip_args, "clip_args", "{'clip_norm': 10.0}")
        if isinstance(optim_args, dict):
            arguments.check_constructor_keys(optim_constructor, optim_args)
        if isinstance(clip_args, dict):
            clipping.checked_limits(clip_args)
        self._start_afresh()
        PyroOptim.__init__(self, optim_constructor, optim_args, clip_args)
        self._skips = SkipCounter(max_consecutive_skips)

    def _start_afresh(self) -> None:
        self.registry = Registry()
        self._hooks: OrderedDict[int, Callable[[str, Tensor], object]] = OrderedDict()
        self._cache: _Cache | None = None
        self._joined: _Joined | None = None
        self._scaler_target = ScalerTarget()
        self._peers = ALONE

    @property
    def optim_objs(self) -> dict[Tensor, OptimObj]:
        """Each parameter's own torch optimizer, or scheduler. Changes to one take effect."""
        return self.registry.optim_objs

    @optim_objs.setter
    def optim_objs(self, optim_objs: dict[Tensor, OptimObj]) -> None:
        self.registry.optim_objs, self._joined = optim_objs, None

    @property
    def skips(self) -> SkipCounter:
        return self._skips

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last call changed nothing, because a gradient was not finite."""
        return self._skips.last_was_skipped

    @property
    def skipped_steps(self) -> int:
        """How many calls have been skipped."""
        return self._skips.total

    def register_param_hook(self, fn: Callable[[str, Tensor], object]) -> RemovableHandle:
        """Call `fn(name, param)` once for each parameter, before its first update.

        Parameters that are known already are passed at once. `.remove()` the result to stop.
        """
        names = self.registry.names
        for param in sorted([*self.optim_objs, *self.registry.detached], key=names.__getitem__):
            fn(names[param], param)
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = fn
        return handle

    def __call__(
        self,
        params: Iterable[Tensor],
        *args: Any,
        grad_scaler: GradScaler | None = None,
        **kwargs: Any,
    ) -> None:
        """Unscale, clip and update `params`; or, if any gradient is not finite, change nothing.

        With a `grad_scaler`, call its `update()` afterwards as usual. Other arguments go to each
        parameter's `step`, as in Pyro.
        """
        if args and isinstance(args[0], GradScaler):
            grad_scaler, args = args[0], args[1:]
        cache = self._cache_for(params)
        params = [p for p in cache.params if p.requires_grad]
        searching = False
        if grad_scaler is not None and grad_scaler.is_enabled():
            searching = self._scaler_target.unscale(grad_scaler, params)
        if all_finite([grad for p in params if (grad := p.grad) is not None]):
            self._apply(cache, params, args, kwargs)
        else:
            self._skips.reject({self.registry.names[p]: p for p in params}, searching)

    def apply_gradients(self, params: list[Tensor], are_finite: bool, peers: Peers) -> None:
        """Update for `SVI`, which may have checked the gradients, and may have other ranks."""
        self._peers = peers
        try:
            if are_finite and type(self).__call__ is AmpOptim.__call__:
                cache = self._cache_for(params)
                self._apply(cache, [p for p in cache.params if p.requires_grad], (), {})
            else:
                self(params)
        finally:
            self._peers = ALONE

    def graph_update(self, step: RecordedStep) -> GraphUpdate | None:
        """The update to run inside this compiled step, or None if it must be made afterwards."""
        joined = self._joined
        update = joined.update if joined is not None and joined.step is step else None
        if not (update and update.has_same_dicts() and update.has_same_counts()):
            if (joined := self._join(step)) is None:
                return None
            self._joined = joined
        assert joined is not None
        for param in joined.params:
            if param.grad is not None:  # It must be added to first.
                return None
        return joined.update

    def _join(self, step: RecordedStep) -> _Joined | None:
        has_own_call = type(self).__call__ is not AmpOptim.__call__
        if has_own_call or not step.can_be_updated_in_graph or (self.row_wise and step.subsampled):
            return None
        registry, cache = self.registry, self._cache_for(step.params.values())
        moving, trained = [p for p in cache.params if p.requires_grad], step.leaves
        is_known = (p in self.optim_objs or registry.names[p] in registry.waiting for p in moving)
        if not set(trained) <= set(moving) or not all(is_known):
            return None
        if not all(map(self.optim_objs.__contains__, moving)):  # Loaded state is waiting.
            self._prepare(cache, moving)
            cache.are_sparse = None
        optimizers = list(map(self._optimizer, trained))
        if (
            not all(map(GraphUpdate.can_serve, trained, step.dims, optimizers))
            or any(has_momentum(p, self.optim_objs[p]) for p in set(moving).difference(trained))
            or overlap(trained)
        ):
            return None
        update = GraphUpdate(
            trained, step.dims, self.optim_objs, [registry.limits[p] for p in trained]
        )
        return _Joined(step, cache.params, update)

    def _apply(self, cache: _Cache, params: list[Tensor], args: tuple, kwargs: dict) -> None:
        """Clip and update, given that the gradients are finite."""
        self._joined = None
        are_sparse = [grad if (grad := p.grad) is None else grad.is_sparse for p in params]
        if are_sparse != cache.are_sparse or cache.optim_objs != list(
            map(self.optim_objs.get, params)
        ):
            params = self._prepare(cache, params)
        if cache.limits is not None:
            clipping.clip(params, cache.limits, self._peers.whole_norms)
        if cache.elsewhere:
            params = [p for p in params if id(p) not in cache.elsewhere]
        if self.row_wise:
            params = self._update_rows(cache, params)
        if args or kwargs:
            for param in params:
                self._optimizer(param).step(*args, **kwargs)
        else:
            if cache.plan is None or not cache.plan.is_current():
                cache.plan = Plan(list(map(self._optimizer, params)), params)
            cache.plan.step()
        self._skips.accept()

    def _update_rows(self, cache: _Cache, params: list[Tensor]) -> list[Tensor]:
        """Update those that move by rows, and return the others."""
        optimizers = {param: self._optimizer(param) for param in params}
        apart = frozenset(p for p in params if by_rows.applies(p, optimizers[p]))
        if apart != cache.apart:
            cache.apart, cache.plan = apart, None
        for param, optimizer in optimizers.items():
            if param in apart:
                by_rows.step(optimizer)
        return [param for param in params if param not in apart]

    def _cache_for(self, params: Iterable[Tensor]) -> _Cache:
        listed = [params] if isinstance(params, Tensor) else list(params)
        given = list(map(id, listed))
        cache, elsewhere = self._cache, self._peers.elsewhere
        if cache is None or cache.given != given or cache.elsewhere != elsewhere:
            ordered = self.registry.in_name_order(listed, not isinstance(params, set | frozenset))
            self.registry.release_removed(ordered)
            cache = self._cache = _Cache(given, ordered, elsewhere)
        return cache

    def _prepare(self, cache: _Cache, params: list[Tensor]) -> list[Tensor]:
        """Meet new parameters, and refuse now what would fail halfway through the update."""
        names = self.registry.names
        newcomers = self.registry.admit(params, self._get_optim, self._limits_for)
        for param in newcomers:
            for hook in list(self._hooks.values()):
                hook(names[param], param)
        params = [p for p in params if p.requires_grad]  # A hook may freeze one.
        optim_objs = [self.optim_objs[p] for p in params]
        for param, optimizer in zip(params, map(optimizer_of, optim_objs)):
            if self.row_wise:
                by_rows.check_kind(type(optimizer))
            else:
                optimizer.state.get(param, {}).pop(by_rows.AGES, None)
            is_whole = not (self.row_wise and by_rows.applies(param, optimizer))
            if is_whole and (problem := layout_problem(optimizer, param.grad)):
                raise ValueError(f"Cannot update {names[param]!r}: {problem}.")
            if id(param) in cache.elsewhere:
                optimizer.state.pop(param, None)
        for param in newcomers if self.row_wise else ():
            if param.grad is not None and not by_rows.applies(param, self._optimizer(param)):
                by_rows.warn_if_picked(names[param], param.grad)
        limits = [self.registry.limits[p] for p in params]
        cache.are_sparse = [p.grad if p.grad is None else p.grad.is_sparse for p in params]
        cache.optim_objs, cache.plan = optim_objs, None
        cache.limits = limits if any(limits) else None
        return params

    def _optimizer(self, param: Tensor) -> Optimizer:
        return optimizer_of(self.optim_objs[param])

    def _get_optim(self, params: Tensor) -> OptimObj:  # type: ignore[override]
        return new_optimizer(self.pt_optim_constructor, params, self._get_optim_args(params))

    def _get_optim_args(self, param: Tensor) -> ParamGroup:  # type: ignore[override]
        name = self.registry.names.get(param) or "unnamed"
        options = arguments.per_parameter(self.pt_optim_args, name, "optim_args")
        if options is not self.pt_optim_args:
            arguments.check_constructor_keys(self.pt_optim_constructor, options)
        return options

    def _limits_for(self, name: str) -> dict[str, float]:
        clip_args = arguments.per_parameter(self.pt_clip_args, name, "clip_args")
        return clipping.checked_limits(clip_args)

    def get_state(self) -> dict[str, dict]:
        """A copy of the state of every parameter by name, in Pyro's format."""
        return copy.deepcopy(self.registry.get_state())

    def set_state(self, state_dict: dict[str, dict]) -> None:
        """Take state from `get_state`, ours or Pyro's, for known and future parameters."""
        if not isinstance(state_dict, dict) or not all(
            isinstance(state, dict) and ("param_groups" in state or "scheduler" in state)
            for state in state_dict.values()
        ):
            raise ValueError("This is not optimizer state. Pass what `get_state` or `save` gave.")
        if None in state_dict:
            warn("Ignoring optimizer state that Pyro saved without a name; it fits no parameter.")
            state_dict = {name: state for name, state in state_dict.items() if name is not None}
        self.registry.set_state(state_dict, self._get_optim)
        self._cache = self._joined = None

    def replace_state(self, state_dict: dict[str, dict]) -> None:
        """Like `set_state`, but parameters that it does not mention start afresh."""
        self.registry.set_state(state_dict, self._get_optim, forget_rest=True)
        self._cache = self._joined = None

    def save(self, filename: StrPath) -> None:
        """Write the state. If that fails or is killed, an earlier file stays whole."""
        save_atomically(plain(self.registry.get_state()), filename)

    def load(
        self, filename: StrPath, map_location: MapLocation = None, weights_only: bool = True
    ) -> None:
        """Read state. `weights_only=False` also opens files that run code: trust them first."""
        state = load_safely(filename, map_location, weights_only)
        try:
            self.set_state(state)
        except ValueError as error:
            raise ValueError(f"Cannot load {filename}: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        """State travels by name, as in a file. Hooks stay behind, as with torch's optimizers."""
        live = ("registry", "_hooks", "_cache", "_joined", "_scaler_target", "_peers")
        state = {key: value for key, value in vars(self).items() if key not in live}
        return {**state, "_saved": self.get_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()
        self.registry.waiting = vars(self).pop("_saved")
