"""Combining the ranks' gradients, in name order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro.optim import PyroOptim
from torch import Tensor, nn

from pyro_amp._internal._upstream import foreach_copy, foreach_mul, subsample_marks
from pyro_amp._internal.finite import all_finite, one
from pyro_amp.distributed.layout import Layout
from pyro_amp.optim.row_wise import row_gradient
from pyro_amp.optim.state import has_momentum
from pyro_amp.train.group import Group
from pyro_amp.train.messages import Message


class _Usage(NamedTuple):
    """How many ranks used a parameter, have a gradient of each kind, or have only momentum."""

    used: float
    dense: float
    sparse: float
    with_momentum: float


class Reduction:
    """Writes a step's gradients into a message, and puts the sum over the ranks in their place."""

    def __init__(self, group: Group, layout: Layout, optim: Callable[[], PyroOptim]) -> None:
        self._group, self._layout = group, layout
        self._optim = optim  # Gives the present one.
        self.norms: list[nn.Module] = []  # Their running statistics are averaged.
        self._by_rows: list[str] = []  # Global parameters whose last gradients were sparse.

    def _statistics(self) -> list[Tensor]:
        return [b for norm in self.norms for b in norm.buffers() if b.is_floating_point()]

    @property
    def _is_row_wise(self) -> bool:
        return getattr(self._optim(), "row_wise", False)

    def _is_sent(self, name: str) -> bool:
        return name not in self._layout.local_axes and name not in self._by_rows

    def write(self, used: dict[str, Tensor], are_finite: bool, numbers: tuple = ()) -> Message:
        """This rank's message. Unsent gradients add a number that is finite if they are."""
        counts: list[int] = []
        optim_objs = self._optim().optim_objs
        tensors, witness = [], one(self._group.device)
        for name, param in self._layout.params.items():
            if not param.requires_grad:
                continue
            # A plate's marks tell of this rank's rows alone, so the optimizer must not see them.
            if self._is_row_wise and (marks := subsample_marks(param)):
                param.grad = None if param.grad is None else row_gradient(param, {})
                marks.clear()
            if (grad := param.grad) is None:
                counts += name in used, False, False, has_momentum(param, optim_objs.get(param))
            else:
                counts += name in used, not grad.is_sparse, grad.is_sparse, False
            if self._is_sent(name):
                tensors.append(torch.zeros_like(param) if grad is None else grad.to_dense())
            elif grad is not None and not are_finite:
                values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
                witness = witness + values.sum().abs().to(witness)
        return Message(numbers, counts, [*tensors, *self._statistics(), witness])

    def deliver(
        self, total: Message, used: dict[str, Tensor], factor: float
    ) -> tuple[dict[str, Tensor], bool]:
        """Make global gradients their sum times `factor`, and average the running statistics.

        Returns the parameters that any rank used, and whether all gradients are surely finite.
        Each parameter has a gradient on all ranks or on none.
        """
        group, layout, counts = self._group, self._layout, iter(total.counts)
        trained = [name for name, param in layout.params.items() if param.requires_grad]
        usage = dict(zip(trained, map(_Usage, counts, counts, counts, counts)))
        sparse = [name for name, ranks in usage.items() if ranks.sparse and not ranks.dense]
        by_rows = [name for name in sparse if name not in layout.local_axes]
        if by_rows != self._by_rows:  # Rounding must not depend on what earlier steps were like.
            self._by_rows = by_rows
            _, total = group.pool("summing", lambda: None, lambda _: self.write(used, False))
        sums, grads, totals = iter(total.tensors), [], []
        for name, ranks in usage.items():
            param: Any = layout.params[name]
            if name in by_rows:
                param.grad = _sum_rows(group, name, param) * factor
            elif param.grad is None and name in sparse:
                param.grad = _no_rows(param)
            elif param.grad is None and (ranks.dense or (ranks.used and ranks.with_momentum)):
                param.grad = torch.zeros_like(param)
            if self._is_sent(name):
                summed = next(sums)
                if ranks.dense:
                    param.grad = param.grad.to_dense()
                    grads.append(param.grad)
                    totals.append(summed if param.is_complex() else summed.real)
            elif ranks.dense and ranks.sparse and self._is_row_wise and not param.grad.is_sparse:
                # This shard fits in one batch, but its state must be like the others'.
                param.grad = param.grad.to_sparse(layout.local_axes[name] + 1)
        with torch.no_grad():
            if grads:
                foreach_copy(grads, totals)
                if factor != 1:
                    foreach_mul(grads, factor)
            for buffer, summed in zip(self._statistics(), sums):
                buffer.copy_(summed.real / group.size)
        if not total.is_finite:
            spread_non_finite(group, layout)
        # A sum can overflow later too: when it is narrowed, or when repeated rows add up.
        is_plain = not by_rows and all(g.dtype is t.dtype for g, t in zip(grads, totals))
        result = {name: layout.params[name] for name, ranks in usage.items() if ranks.used}
        return result, total.is_finite and is_plain


def _no_rows(param: Tensor, dims: int = 1) -> Tensor:
    rows = torch.zeros(dims, 0, dtype=torch.long, device=param.device)
    values = param.new_zeros(0, *param.shape[dims:])
    return torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=False)


def _sum_rows(group: Group, name: str, param: Tensor) -> Tensor:
    """Sends only the rows in use, and keeps those whose gradient is zero: they too must age."""
    grad = None if param.grad is None else param.grad.detach().coalesce()
    table = torch.zeros(2, group.size, dtype=torch.long, device="cpu")
    if grad is not None:
        table[0, group.rank], table[1, group.rank] = len(grad.values()), grad.sparse_dim()
    sizes, dims = group.sum(table).tolist()
    if len(set(dims) - {0}) > 1:
        raise ValueError(f"The ranks pick rows of {name!r} along different dimensions. Use one.")
    grad, everyone = _no_rows(param, max(dims)) if grad is None else grad, []
    for own in (grad.indices().T, grad.values()):
        everyone.append(own.new_zeros(sum(sizes), *own.shape[1:]))
        everyone[-1].split(sizes)[group.rank].copy_(own)
    rows, values = map(group.sum, everyone)
    return torch.sparse_coo_tensor(rows.T, values, param.shape, check_invariants=False).coalesce()


def spread_non_finite(group: Group, layout: Layout) -> None:
    """Local gradients are never sent, so mirror their NaN, for all optimizers to skip alike."""
    grads = {name: p.grad for name, p in layout.params.items() if name in layout.local_axes}
    own = [name for name, grad in grads.items() if grad is not None and not all_finite([grad])]
    for name in set().union(*group.exchange(own)):
        layout.params[name].grad = torch.full_like(layout.params[name], math.nan)


def whole_norms(group: Group, layout: Layout, params: list[Tensor], norms: Tensor) -> Tensor:
    local = {id(layout.params.get(name)) for name in layout.local_axes}
    is_local = [id(param) in local for param in params]
    if not any(is_local):
        return norms
    wholes = group.sum(norms.square()).sqrt()
    return torch.stack([pair[split] for split, pair in zip(is_local, zip(norms, wholes))])
