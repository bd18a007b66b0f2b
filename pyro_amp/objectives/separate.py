"""A pass whose gradients are kept apart, to be judged or compiled before anyone sees them."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.gradients import GradientStash, accumulate
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.rows import Rows
from pyro_amp.jit import Refusal, is_recording
from pyro_amp.objectives import compiling
from pyro_amp.objectives.passes import Inspector, Loss, LossCall, as_tensors, total
from pyro_amp.objectives.picks import RowPicks


class Params(NamedTuple):
    """The parameters that a pass used, in a form that the compiler gives back as it is."""

    trained: dict[str, Tensor]
    frozen: dict[str, weakref.ref]  # It would take these for results, and copy them.

    @classmethod
    def of(cls, params: dict[str, Tensor]) -> "Params":
        frozen = {name: weakref.ref(p) for name, p in params.items() if not p.requires_grad}
        return cls({name: p for name, p in params.items() if name not in frozen}, frozen)

    def by_name(self) -> dict[str, Tensor]:
        alive = {name: p for name, ref in self.frozen.items() if (p := ref()) is not None}
        return self.trained | alive


class Replacement(NamedTuple):
    """The whole `.grad`, earlier gradients included, of a leaf whose `.grad` the loss has used."""

    leaf: Tensor
    grad: Tensor | None
    is_in_place: bool  # False if the loss assigned another tensor.

    def deliver(self) -> None:
        if self.is_in_place:
            self.leaf.grad.copy_(self.grad)  # type: ignore[union-attr, arg-type]
        else:
            self.leaf.grad = self.grad


class Pass(NamedTuple):
    """The loss and the gradients of one step, and all that an optimizer must know of them.

    Keep `loss`, `gradients` and `rows` first: `GraphUpdate.apply` gets their tensors by position.
    """

    loss: Tensor
    gradients: dict[str, Tensor]
    rows: list[Tensor]  # For each gradient that is for some rows alone,
    dims: list[int | None]  # which are along this dimension.
    leaves: list[Tensor]  # One for each gradient. One with hooks comes once for each backward.
    used: Params
    has_hooks: bool
    used_float16: bool
    plates: dict[str, tuple[int, Tensor]]
    subsampled: list[tuple[Tensor, int, Tensor]]  # A parameter, an axis, and the rows in use.
    parts: tuple = ()  # If the loss is given as several, of which `loss` is the sum.
    replaced: Sequence[Replacement] = ()
    sums_seen: Sequence[Tensor] = ()  # They show an overflow that the loss has clipped away.

    @property
    def params(self) -> dict[str, Tensor]:
        return self.used.by_name() if self.used.frozen else self.used.trained

    @property
    def can_be_updated_in_graph(self) -> bool:
        return not (self.has_hooks or self.parts or self.replaced)

    def is_finite(self) -> bool:
        replacements = [each.grad for each in self.replaced if each.grad is not None]
        tensors = [*self.gradients.values(), *replacements, *self.sums_seen]
        return math.isfinite(self.loss) and all_finite(tensors)

    def deliver(self) -> bool:
        """Leave in `.grad` what an eager pass would. Returns whether it holds just these."""
        for replacement in self.replaced:
            replacement.deliver()
        is_plain = not self.has_hooks and all(p.grad is None for p in self.params.values())
        rows, held, added = iter(self.rows), [], []
        for leaf, dim, grad in zip(self.leaves, self.dims, self.gradients.values()):
            if dim is not None:
                accumulate(leaf, Rows(dim, next(rows)).sparse(grad, leaf.shape))
            elif self.has_hooks:
                leaf.backward(grad)
            elif (earlier := leaf.grad) is None or not _is_plain(earlier):
                accumulate(leaf, grad)
            else:  # Pyro's SVI leaves zeros there. One call adds to them all.
                held.append(earlier)
                added.append(grad)
        if held:
            upstream.foreach_add(held, added)
        self.mark_subsampled()
        return is_plain

    def mark_subsampled(self) -> None:
        for leaf, dim, rows in self.subsampled:
            upstream.subsample_marks(leaf)[dim] = rows


def _is_plain(grad: Tensor) -> bool:
    return not (grad.is_sparse or grad.is_conj() or grad.is_neg())


class HookHoldingStash(GradientStash):
    """A stash that also holds back gradient hooks, to run them once, on true gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.hooks: dict[Tensor, list[tuple[dict, dict]]] = {}
        self._revealed: dict[Tensor, Tensor | None] = {}  # With the copy that the loss changes.
        self._earlier: list[tuple[Tensor, Tensor]] = []
        self._versions: dict[Tensor, int] = {}  # Of the gradients that are set aside.

    def hold(self, leaves: Iterable[Tensor]) -> None:
        for leaf in self.hooks:  # A hook sees each backward pass apart.
            if leaf.grad is not None:
                self._earlier.append((leaf, leaf.grad))
                leaf.grad = None
        super().hold(leaves := [leaf for leaf in leaves if leaf not in self._revealed])
        for leaf in leaves:
            if (held := self._held[leaf]) is not None:
                self._versions.setdefault(held, upstream.version_of(held))
            for hooks in filter(None, upstream.gradient_hooks(leaf)):
                self.hooks.setdefault(leaf, []).append((hooks, hooks.copy()))
                hooks.clear()

    def reveal(self, leaf: Tensor) -> None:
        """Let `leaf.grad` be what it would be with no stash, until this one is closed."""
        if leaf in self._revealed:
            return
        self.hold([leaf])
        if leaf in self.hooks and is_recording():  # They would be in the graph, unguarded.
            raise Refusal(
                "the loss uses the `.grad` of a parameter with hooks", "Remove the hooks."
            )
        new = [grad for owner, grad in self.gradients() if owner is leaf]
        self._release_hooks(leaf)
        held = self._held[leaf]
        leaf.grad = self._revealed[leaf] = None if held is None else held.clone()
        for grad in new:
            leaf.backward(grad)

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        found = *self._earlier, *super().gradients()
        return [(leaf, grad) for leaf, grad in found if leaf not in self._revealed]

    def was_bypassed(self) -> bool:
        """Whether a gradient that is set aside has been written to, as through a flat buffer."""
        return any(upstream.version_of(held) != then for held, then in self._versions.items())

    def replacements(self) -> list[Replacement]:
        return [
            Replacement(leaf, leaf.grad, copy is not None and leaf.grad is copy)
            for leaf, copy in self._revealed.items()
        ]

    def _release_hooks(self, leaf: Tensor) -> None:
        for hooks, before in self.hooks.pop(leaf, ()):
            hooks.update(before)

    def close(self) -> None:
        for leaf in list(self.hooks):
            self._release_hooks(leaf)
        self.drop()


def separate_pass(
    call: LossCall,
    plate: str | None,
    scale: float | None,
    inspect: Inspector,
    dtype: torch.dtype | None = None,
    backward: Callable | None = None,
) -> Pass:
    """Compute the loss and gradients without touching `.grad`.

    If float16 fails outright, the loss is infinite. `backward` stands in for `call.backward`.
    """
    stash, picks, found = HookHoldingStash(), RowPicks(), []
    loss: Loss = math.inf
    has_hooks, replaced = False, []
    with (
        closing(stash),
        call.surviving_float16(dtype, scale is not None) as policy,
        ParamCollector() as collector,
        compiling.recordable(call.elbo),
        picks if call.picks_rows else nullcontext(),
    ):
        loss = (backward or call.backward)(policy, scale, stash, inspect)
        stash.count_as_new(picks.leaves)  # The model may have called `backward` itself.
        found = picks.gather(stash.gradients())
        has_hooks, replaced = bool(stash.hooks), stash.replacements()
    if is_recording() and stash.was_bypassed():
        raise Refusal("the step changes a `.grad` through another tensor", "Use `param.grad`.")
    names = {id(leaf): name for name, leaf in collector.params.items()}
    gradients: dict[str, Tensor] = {}
    for position, (leaf, grad, _) in enumerate(found):
        name = names.get(id(leaf), "a tensor")
        gradients[f"{name} #{position}" if name in gradients else name] = grad
    in_use = {id(rows) for _, rows in collector.plates.values()}
    return Pass(
        as_tensors(total(loss)),
        gradients,
        [rows.numbers for _, _, rows in found if rows],
        [rows and rows.dim for _, _, rows in found],
        [leaf for leaf, _, _ in found],
        Params.of(collector.params),
        has_hooks,
        policy.used_float16,
        {name: rows for name, rows in collector.plates.items() if name == plate},
        [
            (leaf, dim, rows)
            for leaf, _, picked in found
            for dim, rows in upstream.subsample_marks(leaf).items()
            if id(rows) in in_use and not picked
        ],
        as_tensors(loss) if isinstance(loss, tuple) else (),
        replaced,
        stash.sums_seen,
    )
