"""Combining the ranks' gradients in a few large collectives, in name order."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from pyro_amp._internal.finite import all_finite
from pyro_amp.distributed.layout import Layout
from pyro_amp.train.group import Group

_BUCKET_BYTES = 2**26


def _buckets(tensors: list[Tensor]) -> Iterator[list[int]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[int] = []
        size = 0
        for index, tensor in enumerate(tensors):
            if tensor.dtype is dtype:
                if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                    yield bucket
                    bucket, size = [], 0
                bucket.append(index)
                size += tensor.nbytes
        yield bucket


def sum_all(group: Group, tensors: list[Tensor]) -> list[Tensor]:
    sums = list(tensors)
    for bucket in _buckets(tensors):
        device = tensors[bucket[0]].device
        flat = group.sum(torch.cat([tensors[i].reshape(-1).to(device) for i in bucket]))
        for index, part in zip(bucket, flat.split([tensors[i].numel() for i in bucket])):
            sums[index] = part.view(tensors[index].shape).to(tensors[index].device)
    return sums


@torch.no_grad()
def reduce_gradients(
    group: Group,
    layout: Layout,
    used: dict[str, Tensor],
    factor: float,
    norms: list[nn.Module],
    has_momentum: Callable[[Tensor], bool],
) -> dict[str, Tensor]:
    """Sum global gradients times `factor`, and average the running statistics of `norms`.

    Returns the parameters that any rank used. Each has a gradient on all ranks or on none.
    """
    trained = {name: param for name, param in layout.params.items() if param.requires_grad}
    shared = {name: param for name, param in trained.items() if name not in layout.local_axes}
    flags = [
        [name in used, False, False, has_momentum(p)]
        if p.grad is None
        else [name in used, True, p.grad.is_sparse, False]
        for name, p in trained.items()
    ]
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in shared.values()]
    statistics = [b for norm in norms for b in norm.buffers() if b.is_floating_point()]
    payload = [*grads, *statistics]
    like = payload[0] if payload else torch.empty(0)
    *sums, counts = sum_all(group, [*payload, like.new_tensor(flags)])
    for buffer, total in zip(statistics, sums[len(grads) :]):
        buffer.copy_(total / group.size)
    totals = dict(zip(shared, sums))
    result = {}
    for (name, param), count in zip(trained.items(), counts.tolist()):
        is_used, has_grad, is_sparse, coasts = count
        if has_grad and name in totals:
            total = totals[name] if factor == 1 else totals[name].mul_(factor)
            param.grad = total.to_sparse(1) if is_sparse else total
        elif (has_grad or (is_used and coasts)) and param.grad is None and not is_sparse:
            param.grad = torch.zeros_like(param)
        if is_used:
            result[name] = param
    return result


def non_finite_locals(layout: Layout) -> list[str]:
    grads = {name: layout.params[name].grad for name in layout.local_axes if name in layout.params}
    present = {name: grad for name, grad in grads.items() if grad is not None}
    if all_finite(list(present.values())):
        return []
    return [name for name, grad in present.items() if not all_finite([grad])]


def spread_non_finite(group: Group, layout: Layout) -> None:
    """Local gradients are never sent, so mirror their NaN, for all optimizers to skip alike."""
    for name in set().union(*group.exchange(non_finite_locals(layout))):
        layout.params[name].grad = torch.full_like(layout.params[name], math.nan)


def whole_norms(group: Group, layout: Layout, params: list[Tensor], norms: Tensor) -> Tensor:
    local = {id(layout.params.get(name)) for name in layout.local_axes}
    is_local = [id(param) in local for param in params]
    if not any(is_local):
        return norms
    return group.sum(norms.square()).sqrt().where(norms.new_tensor(is_local).bool(), norms)
