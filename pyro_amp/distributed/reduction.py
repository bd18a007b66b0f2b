"""Combining the ranks' gradients, in name order."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pyro_amp._internal.finite import all_finite
from pyro_amp.distributed.layout import Layout
from pyro_amp.train.group import Group, Message


def _like(total: Tensor, tensor: Tensor) -> Tensor:
    return (total if tensor.is_complex() else total.real).to(tensor)


def _stored(grad: Tensor) -> Tensor:
    return grad.coalesce().values() if grad.is_sparse else grad


class Reduction:
    """Writes a step's gradients into a message, and puts the sum over the ranks in their place."""

    def __init__(
        self, group: Group, layout: Layout, has_momentum: Callable[[Tensor], bool]
    ) -> None:
        self._group, self._layout, self._has_momentum = group, layout, has_momentum
        self.norms: list[nn.Module] = []  # Their running statistics are averaged.
        self._by_rows: list[str] = []  # Global parameters whose last gradients were sparse.

    def _trained(self) -> dict[str, Tensor]:
        return {name: param for name, param in self._layout.params.items() if param.requires_grad}

    def _statistics(self) -> list[Tensor]:
        return [b for norm in self.norms for b in norm.buffers() if b.is_floating_point()]

    @torch.no_grad()
    def write(self, used: dict[str, Tensor], are_finite: bool, numbers: tuple = ()) -> Message:
        """Changes nothing. A local gradient adds only a number that is finite if all of it is."""
        counts: list[int] = []
        tensors, unsent = [], []
        for name, param in self._trained().items():
            grad = param.grad
            if grad is None:
                counts += name in used, False, False, self._has_momentum(param)
            else:
                counts += name in used, not grad.is_sparse, grad.is_sparse, False
            if name not in self._layout.local_axes and name not in self._by_rows:
                tensors.append(torch.zeros_like(param) if grad is None else grad.to_dense())
            elif grad is not None and not are_finite:
                unsent.append(_stored(grad).sum().real.float().to(self._group.device))
        witness = sum(unsent, torch.zeros((), dtype=torch.float32, device=self._group.device))
        return Message(numbers, counts, [*tensors, *self._statistics(), witness])

    @torch.no_grad()
    def deliver(
        self, total: Message, used: dict[str, Tensor], factor: float
    ) -> tuple[dict[str, Tensor], bool]:
        """Make global gradients their sum times `factor`, and average the running statistics.

        Returns the parameters that any rank used, and whether all gradients are surely finite.
        Each parameter has a gradient on all ranks or on none.
        """
        group, layout, trained = self._group, self._layout, self._trained()
        flags = dict(zip(trained, zip(*(total.counts[i::4] for i in range(4)))))
        by_rows = [n for n, f in flags.items() if f[2] and not f[1] and n not in layout.local_axes]
        if by_rows != self._by_rows:  # Rounding must not depend on what earlier steps were like.
            self._by_rows = by_rows
            _, total = group.pool("summing", lambda: None, lambda _: self.write(used, False))
        if not total.is_finite:
            spread_non_finite(group, layout)
        sums, result = iter(total.tensors), {}
        for name, param in trained.items():
            is_used, is_dense, is_sparse, coasts = flags[name]
            if name in layout.local_axes:
                summed = param.grad
            else:
                summed = _sum_rows(group, param) if name in by_rows else _like(next(sums), param)
                summed = summed if factor == 1 else summed.mul_(factor)
            if (is_dense or is_sparse) and summed is not None:
                param.grad = summed
            elif is_dense or is_sparse or (is_used and coasts):
                param.grad = _no_rows(param) if is_sparse else torch.zeros_like(param)
            if is_used:
                result[name] = param
        for buffer, summed in zip(self._statistics(), sums):
            buffer.copy_(summed.real / group.size)
        # A sum can overflow later too: when it is narrowed, or when repeated rows add up.
        is_plain = not by_rows and all(p.dtype is total.tensors[0].dtype for p in result.values())
        return result, total.is_finite and is_plain


def _no_rows(param: Tensor) -> Tensor:
    rows = torch.zeros(1, 0, dtype=torch.long, device=param.device)
    return torch.sparse_coo_tensor(rows, param[:0].clone(), param.shape, check_invariants=False)


def _sum_rows(group: Group, param: Tensor) -> Tensor:
    """Sends only the rows in use, and keeps those whose gradient is zero: they too must age."""
    grad = _no_rows(param) if param.grad is None else param.grad
    grad = (grad if grad.sparse_dim() == 1 else grad.to_dense().to_sparse(1)).coalesce()
    counts = torch.zeros(group.size, dtype=torch.long, device="cpu")
    counts[group.rank] = len(grad.values())
    sizes, everyone = group.sum(counts).tolist(), []
    for own in (grad.indices()[0], grad.values()):
        everyone.append(own.new_zeros(sum(sizes), *own.shape[1:]))
        everyone[-1].split(sizes)[group.rank].copy_(own)
    rows, values = map(group.sum, everyone)
    summed = torch.sparse_coo_tensor(rows[None], values, param.shape, check_invariants=False)
    return summed.coalesce()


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
