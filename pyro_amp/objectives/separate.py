"""A pass whose gradients are kept apart, to be judged or compiled before anyone sees them."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.gradients import accumulate
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.rows import Rows
from pyro_amp.jit import Refusal, is_recording
from pyro_amp.objectives import compiling
from pyro_amp.objectives.passes import Inspector, Loss, LossCall, as_tensors, total
from pyro_amp.objectives.picks import RowPicks
from pyro_amp.objectives.stash import HookHoldingStash, Replacement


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
