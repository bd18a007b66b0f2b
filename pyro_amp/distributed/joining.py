"""Joining the ranks' states into one checkpoint, and cutting one up again."""

from collections.abc import Callable
from os import PathLike

import torch
from torch import Tensor

from pyro_amp._internal._upstream import tree_map_only
from pyro_amp.distributed.layout import Layout
from pyro_amp.optim.row_wise import AGES
from pyro_amp.optim.state import moments_of
from pyro_amp.train.group import Group

_OWN_FIELDS = ("random", "loss", "tiers", "fit", "attributes", "extra_state")


def _with_moments(optimizer_state: dict, change: Callable[[str, Tensor], Tensor]) -> dict:
    """Make a copy in which `change` has been applied to all state but step counts and the like."""
    if "optimizer" in optimizer_state:
        return {**optimizer_state, "optimizer": _with_moments(optimizer_state["optimizer"], change)}
    moments = {
        key: change(key, value) if isinstance(value, Tensor) and value.dim() else value
        for key, value in moments_of(optimizer_state).items()
    }
    return {**optimizer_state, "state": {0: moments} if moments else {}}


def own_part(state: dict, layout: Layout, owned: set[str]) -> dict:
    """Take the part of `state` that only this rank has, on the CPU."""
    part = {field: state[field] for field in (*_OWN_FIELDS, "module_tensors")}
    for field in ("params", "optimizer"):
        part[field] = {n: value for n, value in state[field].items() if n in layout.local_axes}
    part["owned"] = {name: value for name, value in state["optimizer"].items() if name in owned}
    return tree_map_only(Tensor, Tensor.cpu, part)


def join(state: dict, parts: list[dict], layout: Layout) -> dict:
    """Join the ranks' parts into a checkpoint that plain `SVI` can load.

    An extra section lets the same ranks resume exactly.
    """
    params, optimizer = dict(state["params"]), dict(state["optimizer"])
    for part in parts:
        optimizer.update(part["owned"])
    for name in parts[0]["params"]:
        axis = layout.local_axes[name]
        params[name] = torch.cat([part["params"][name] for part in parts], axis)

        def joined(key: str, value: Tensor, name: str = name, axis: int = axis) -> Tensor:
            pieces = [moments_of(part["optimizer"][name])[key] for part in parts]
            if key == AGES:  # Its dimensions are the parameter's first few, and must reach `axis`.
                dims = max(axis + 1, *(piece.dim() for piece in pieces))
                shapes = [part["params"][name].shape[:dims] for part in parts]
                pieces = [p[(..., *[None] * (dims - p.dim()))] for p in pieces]
                pieces = list(map(Tensor.expand, pieces, shapes))
            elif value.shape != state["params"][name].shape:
                raise ValueError(
                    f"Cannot join the optimizer state {key!r} of the sharded {name!r}, which has "
                    "not one entry for each value. Use an element-wise optimizer, such as Adam."
                )
            return torch.cat(pieces, axis)

        if name in optimizer:
            optimizer[name] = _with_moments(optimizer[name], joined)
    # Buffers that differ, such as a shard's own data, mean nothing to another set of ranks.
    shared = {
        path: tensor
        for path, tensor in parts[0]["module_tensors"].items()
        if all(_same(tensor, part["module_tensors"].get(path)) for part in parts)
    }
    ranks = [
        {
            **{field: part[field] for field in _OWN_FIELDS},
            "module_tensors": {p: t for p, t in part["module_tensors"].items() if p not in shared},
        }
        for part in parts
    ]
    # An outline has the sizes of one shard, so a guide for the whole must see arguments first.
    guides = state["guides"]
    if layout.local_axes:
        guides = {k: [own and {"latent": own["latent"]} for own in v] for k, v in guides.items()}
    extra = {"guides": guides, "ranks": ranks, "shard_axes": dict(layout.local_axes)}
    return {**state, "params": params, "optimizer": optimizer, "module_tensors": shared, **extra}


def _same(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and first.to_dense().equal(second.to_dense())


def for_rank(state: dict, group: Group) -> dict:
    """Lay this rank's own section over `state`, if equally many ranks saved it."""
    if len(state.get("ranks", ())) != group.size:
        return state
    own = state["ranks"][group.rank]
    return {**state, **own, "module_tensors": {**state["module_tensors"], **own["module_tensors"]}}


def cut(state: dict, source: str | PathLike, layout: Layout, rank: int) -> dict:
    """Keep this rank's rows of each local parameter and of its optimizer state."""
    params, optimizer = dict(state["params"]), dict(state["optimizer"])
    for name, axis in {**state.get("shard_axes", {}), **layout.local_axes}.items():
        if name not in params:
            continue
        whole = params[name]
        if whole.dim() <= axis or whole.shape[axis] != sum(layout.rows):
            raise ValueError(
                f"Cannot load {source}: {name!r} has shape {tuple(whole.shape)} there, but the "
                f"ranks hold {sum(layout.rows)} rows in all. Shard the data that it was trained on."
            )

        def rows(key: str, value: Tensor, axis: int = axis) -> Tensor:
            if key == AGES and value.dim() <= axis:
                return value
            return value.split(layout.rows, axis)[rank].clone(memory_format=torch.contiguous_format)

        params[name] = rows(name, whole)
        if name in optimizer:
            optimizer[name] = _with_moments(optimizer[name], rows)
    return {**state, "params": params, "optimizer": optimizer}
