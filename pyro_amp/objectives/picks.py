"""Gradients for just those rows of a parameter that a pass picks out.

The rows become a leaf of their own, and the constraint is applied to them again. Its result for
the whole parameter is then unused, so backward never visits it and a graph leaves it out.
"""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import pyro
import torch
import torch.nn.functional as F
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.overrides import TorchFunctionMode

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.gradients import GRADIENT_HOOK_SETTERS, accumulate
from pyro_amp._internal.nested import find
from pyro_amp._internal.params import leaf_of
from pyro_amp._internal.rows import Rows

_ELEMENTWISE = frozenset(
    {"abs", "add", "clamp", "div", "exp", "log", "mul", "neg", "pow", "sigmoid", "softplus"}
    | {"sqrt", "square", "sub", "tanh", "expm1", "log1p", "reciprocal", "rsqrt", "clamp_min"}
    | {"__rdiv__", "__rpow__", "__rsub__"}
)
_UNTRACKED = Tensor.detach, inspect.getattr_static(Tensor, "data").__get__
_DESCRIPTIONS = int, torch.Size, torch.dtype, torch.device
_INDEX_TYPES = torch.int64, torch.int32


class _Recipe(NamedTuple):
    """How a tensor comes from a parameter, in the same way for each row."""

    leaf: Tensor
    dims: int  # So many of the first dimensions can be those of rows.
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()


class Gradient(NamedTuple):
    """A parameter's gradient, for all of it or for some rows."""

    leaf: Tensor
    values: Tensor
    rows: Rows | None = None  # Where the values belong, unless they are for the whole.


def _coupled_dims(constraint: constraints.Constraint) -> int:
    """How many last dimensions a constraint ties together, or treats unequally."""
    if isinstance(constraint, constraints.cat | constraints.stack):
        return 64
    parts = vars(constraint).values()
    bounds = [part.dim() for part in parts if isinstance(part, Tensor)]
    inner = [_coupled_dims(part) for part in parts if isinstance(part, constraints.Constraint)]
    return max([constraint.event_dim, *bounds, *inner])


def draw_rows(size: int, count: int, device: torch.device | str | None) -> Tensor:
    """One row from each of `count` equal stretches of a circle that starts anywhere."""
    start = torch.randint(size, (), device=device)
    within = torch.randint(size // count, (count,), device=device)
    rows = start + torch.tensor([i * size // count for i in range(count)], device=device) + within
    return rows.where(rows < size, rows - size)


class RowPicks(Messenger):
    """Inside, picking rows of a parameter sends their gradient here, and not to its `.grad`."""

    def __init__(self) -> None:
        self._mode = _RowPickMode()

    def __enter__(self) -> Self:
        self._mode.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._mode.__exit__(*exception)

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and site_is_subsample(msg):
            plate = msg["fn"]
            if 0 < (plate.subsample_size or 0) < plate.size and not plate.use_cuda:
                msg["value"] = draw_rows(plate.size, plate.subsample_size, plate.device)

    def _pyro_post_param(self, msg: Any) -> None:
        value, leaf = msg["value"], leaf_of(msg["value"])
        if not (leaf.requires_grad and leaf.is_leaf) or any(upstream.gradient_hooks(leaf)):
            return
        self._mode.follow(leaf, _Recipe(leaf, leaf.dim()))
        stored = upstream.stored_constraints().get(pyro.get_param_store().param_name(leaf) or "")
        is_local = pyro.settings.get("module_local_params") and "constraint" in msg["kwargs"]
        constraint = msg["kwargs"]["constraint"] if is_local else stored
        if value is not leaf and hasattr(value, "unconstrained") and constraint is not None:
            transform = transform_to(constraint)
            dims = value.dim() - _coupled_dims(constraint), leaf.dim() - transform.domain.event_dim
            self._mode.follow(value, _Recipe(leaf, min(dims), (transform,)))

    @property
    def leaves(self) -> Iterable[Tensor]:
        """The picked rows, each of which is a leaf."""
        return self._mode.picked.keys()

    def gather(self, found: Iterable[tuple[Tensor, Tensor]]) -> list[Gradient]:
        """One gradient for each parameter, given leaves and their gradients, picks included."""
        picked, gradients = self._mode.picked, []
        by_source: dict[Tensor, list[tuple[Rows, Tensor]]] = defaultdict(list)
        for leaf, grad in found:
            if leaf in picked:
                by_source[picked[leaf][0]].append((picked[leaf][1], grad))
            else:
                gradients.append(Gradient(leaf, grad))
        wholes = {gradient.leaf: gradient.values for gradient in gradients}
        for leaf, parts in by_source.items():
            dim = parts[0][0].dim
            if leaf in wholes or any(rows.dim != dim for rows, _ in parts):
                if leaf not in wholes:
                    gradients.append(Gradient(leaf, whole := torch.zeros_like(leaf)))
                    wholes[leaf] = whole
                for rows, grad in parts:
                    wholes[leaf].index_add_(rows.dim, rows.numbers, grad)
            else:
                rows = Rows(dim, torch.cat([rows.numbers for rows, _ in parts]))
                gradients.append(Gradient(leaf, torch.cat([grad for _, grad in parts], dim), rows))
        return gradients

    def deliver(self) -> None:
        """Add what the picks hold to their parameters' `.grad`."""
        found = [(leaf, leaf.grad) for leaf in self._mode.picked if leaf.grad is not None]
        for leaf, values, rows in self.gather(found):
            accumulate(leaf, values if rows is None else rows.sparse(values, leaf.shape))


class _RowPickMode(TorchFunctionMode):
    """Follows parameters through element-wise functions, and intercepts indexing of their rows."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes: dict[int, tuple[weakref.ref, _Recipe]] = {}
        self._hooked: set[Tensor] = set()  # Leaves whose gradient must pass through a hook.
        self.picked: dict[Tensor, tuple[Tensor, Rows]] = {}

    def follow(self, tensor: Tensor, recipe: _Recipe) -> None:
        self._recipes[id(tensor)] = weakref.ref(tensor), recipe

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            self._refuse_sources(args[1])
        source = args[func is F.embedding] if args else None
        known = self._recipes.get(id(source))
        if known is None or known[0]() is not source:
            return func(*args, **kwargs)
        recipe, name = known[1], getattr(func, "__name__", "")
        if func in GRADIENT_HOOK_SETTERS:
            self._note_hook(recipe.leaf)
        if (pick := _PICKS.get(func)) is not None:
            result = pick(lambda *where: self._take(recipe, *where), *args, **kwargs)
            if result is not None:
                return result
        result = func(*args, **kwargs)
        is_alone = len(find(Tensor, (args, *kwargs.values()))) == 1
        if name in _ELEMENTWISE and is_alone and result.requires_grad:
            steps = *recipe.steps, lambda rows: func(rows, *args[1:], **kwargs)
            self.follow(result, recipe._replace(steps=steps))
        elif not isinstance(result, _DESCRIPTIONS):
            self._expect_write(func, source, recipe)
        return result

    def _expect_write(self, func: Callable, source: Any, recipe: _Recipe) -> None:
        """Stop picking from tensors whose recipes `func` may make wrong, by a write."""
        if recipe.steps:
            self.follow(source, recipe._replace(dims=0))
        elif func in _UNTRACKED or not torch.is_grad_enabled():  # Only so can a leaf be written.
            for key, (tensor, other) in list(self._recipes.items()):
                if other.leaf is source and other.steps:
                    self._recipes[key] = tensor, other._replace(dims=0)

    def _note_hook(self, leaf: Tensor) -> None:
        if any(source is leaf for source, _ in self.picked.values()):
            raise RuntimeError(
                "With row_wise=True, a gradient hook on a parameter cannot see rows that were "
                "already picked from it. Register the hook before indexing, or on the rows."
            )
        self._hooked.add(leaf)

    def _take(self, recipe: _Recipe, dim: int, index: Tensor) -> Tensor | None:
        leaf = recipe.leaf
        if not (isinstance(index, Tensor) and index.dtype in _INDEX_TYPES and index.numel()):
            return None
        if not (0 <= dim < recipe.dims and torch.is_grad_enabled()) or upstream.is_rerun_later():
            return None
        if leaf in self._hooked:
            return None
        rows = Rows(dim, index.reshape(-1).to(leaf.device, torch.int64, copy=True))
        picked = leaf.detach().index_select(dim, rows.numbers).requires_grad_()
        self.picked[picked] = leaf, rows
        result = picked.clone()  # A leaf may not be written to.
        for step in recipe.steps:
            result = step(result)
        return result

    def _refuse_sources(self, inputs: Iterable) -> None:
        sources = {id(leaf) for leaf, _ in self.picked.values()}
        recipes = [self._recipes.get(id(tensor)) for tensor in inputs]
        if any(
            known and known[0]() is not None and id(known[1].leaf) in sources for known in recipes
        ):
            raise RuntimeError(
                "With row_wise=True, torch.autograd.grad cannot reach a parameter through rows "
                "picked from it. Differentiate with respect to the rows, or turn row_wise off."
            )


def _index_select(take: Callable, x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    is_plain = isinstance(dim, int) and index.dim() == 1
    return take(dim + x.dim() * (dim < 0), index) if is_plain else None


def _getitem(take: Callable, x: Tensor, key: Any) -> Tensor | None:
    """The rows that the first tensor in `key` names, indexed by `key` with their new places."""
    items = list(key) if type(key) is tuple else [key]
    tensors = [i for i, item in enumerate(items) if isinstance(item, Tensor)]
    others = [item for item in items if not isinstance(item, Tensor)]
    if not tensors or any(items[i].dtype not in _INDEX_TYPES for i in tensors):
        return None
    if not all(type(item) in (int, slice) or item is None or item is ... for item in others):
        return None
    at = tensors[0]
    dim = sum(item is not None for item in items[:at])
    if any(item is ... for item in items[:at]):
        dim = x.dim() - sum(item is not None for item in items[at:])
    index = items[at]
    if not 0 <= dim < x.dim():
        return None
    if (rows := take(dim, index.where(index >= 0, index + x.shape[dim]))) is None:
        return None
    items[at] = torch.arange(index.numel(), device=x.device).view(index.shape)
    return rows[tuple(items)]


def _embedding(take: Callable, index: Tensor, x: Tensor, **options: float | None) -> Tensor | None:
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        return None
    if (rows := take(0, index)) is None:
        return None
    rows = rows.view(*index.shape, *rows.shape[1:])
    if (padding := options.get("padding_idx")) is None:
        return rows
    return rows.where((index != padding % len(x))[..., None], rows.detach())


_PICKS: dict[Callable, Callable] = {
    torch.index_select: _index_select,
    Tensor.index_select: _index_select,
    Tensor.__getitem__: _getitem,
    F.embedding: _embedding,
}
