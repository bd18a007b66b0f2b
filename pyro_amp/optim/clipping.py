"""Gradient clipping by global norm, by each tensor's norm, and by value, in that order."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.accelerator import has_float64
from pyro_amp.optim.arguments import check_keys

# Given parameters and the norms of their gradients here, gives the norms over all processes.
WholeNorms = Callable[[list[Tensor], Tensor], Tensor]
_KEYS = ("clip_global_norm", "clip_norm", "clip_value")


def checked_limits(clip_args: Mapping[str, float | None]) -> dict[str, float]:
    check_keys(clip_args, _KEYS, "clip_args")
    limits = {key: limit for key, limit in clip_args.items() if limit is not None}
    for key, limit in limits.items():
        if isinstance(limit, str) or not limit >= 0:
            raise ValueError(f"{key} must be a number of at least 0, or None; got {limit!r}.")
    return {key: float(limit) for key, limit in limits.items()}


def _values(param: Tensor) -> Tensor:
    assert param.grad is not None
    if param.grad.is_sparse:
        param.grad = param.grad.coalesce()
        return param.grad.values()
    return param.grad


def _norms(grads: list[Tensor]) -> Tensor:
    # In float32, the square of an exploding but finite gradient overflows.
    can_widen = has_float64(grads[0].device) and not any(map(Tensor.is_complex, grads))
    wide = torch.float64 if can_widen else None
    norms = upstream.foreach_norm(grads, 2, dtype=wide)
    return torch.stack([norm.to(grads[0].device) for norm in norms])


def clipped(grads: list[Tensor], limits: list[dict[str, float]]) -> list[Tensor]:
    """The reference definition, which a compiled step records. `limits` has one entry for each."""
    grads = list(grads)
    for key in ("clip_global_norm", "clip_norm"):
        sharing: dict[tuple, list[int]] = {}
        for index, own in enumerate(limits):
            if key in own:
                sharing.setdefault((own[key], key == "clip_norm" and index), []).append(index)
        for (limit, _), members in sharing.items():
            norm = torch.stack([grads[i].double().square().sum() for i in members]).sum().sqrt()
            factor = (limit / (norm + 1e-6)).clamp(max=1.0)
            for index in members:
                grads[index] = grads[index] * factor.to(grads[index].dtype)
    bounds = [own.get("clip_value") for own in limits]
    return [grad if top is None else grad.clamp(-top, top) for grad, top in zip(grads, bounds)]


@torch.no_grad()
def clip(
    params: list[Tensor], limits: list[dict[str, float]], whole_norms: WholeNorms | None
) -> None:
    """Do what `clipped` does to each `.grad`, in place and with batched kernels."""
    for key in _KEYS:
        sharing: dict[float, list[Tensor]] = defaultdict(list)
        for param, own in zip(params, limits):
            if key in own and param.grad is not None:
                sharing[own[key]].append(param)
        for limit, members in sharing.items():
            grads = [_values(param) for param in members]
            if key == "clip_value":
                upstream.foreach_clamp_min(grads, -limit)
                upstream.foreach_clamp_max(grads, limit)
                continue
            norms = _norms(grads)
            if whole_norms is not None:
                norms = whole_norms(members, norms)
            if key == "clip_global_norm":
                norms = norms.norm().expand_as(norms)
            factors = (limit / (norms + 1e-6)).clamp(max=1.0)
            upstream.foreach_mul(grads, [f.to(g.device) for f, g in zip(factors.unbind(), grads)])
