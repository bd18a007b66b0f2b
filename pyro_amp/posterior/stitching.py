"""Putting the summaries of a loader's batches together, with each row in its place."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from pyro.poutine import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_amp._internal._upstream import is_deterministic, tree_leaves
from pyro_amp.posterior.draw import ROWS_GIVEN
from pyro_amp.posterior.statistics import SiteSummary


def batches(loader: Iterable) -> Iterator[tuple]:
    """Each batch as arguments. Loaders give None for a batch that they dropped."""
    is_empty = True
    for batch in loader:
        if batch is not None:
            is_empty = False
            yield tuple(batch) if isinstance(batch, list | tuple) else (batch,)
    if is_empty:
        raise ValueError("The loader gave no batches, so there is nothing to summarise.")


class _Rows(NamedTuple):
    """A batch's part of a plate. Without `indices`, it comes after the batches before it."""

    plate: str
    length: int
    indices: Tensor | None
    full_size: int


def _batch_rows(plates: dict[str, Any], batch: tuple) -> _Rows:
    """The plate with `subsample=`; or else the one that is as long as the batch."""
    lengths = {len(x) for x in tree_leaves(batch) if getattr(x, "ndim", 0)}
    fitting = [name for name, site in plates.items() if len(site["value"]) in lengths]
    given = [name for name, site in plates.items() if site["infer"].get(ROWS_GIVEN)]
    drawn = [name for name in fitting if _is_random(plates[name])]
    found = [name for name in given if name in fitting] or given or drawn or fitting
    if len(found) != 1:
        raise ValueError(
            f"Cannot tell which plate holds the batch's rows, of {found or list(plates)}. Have "
            "the loader give the rows' indices, and pass them to one plate as `subsample=`."
        )
    rows, size = plates[found[0]]["value"], plates[found[0]]["fn"].size
    return _Rows(found[0], len(rows), torch.as_tensor(rows) if given else None, size)


def _is_random(plate: Any) -> bool:
    return not plate["infer"].get(ROWS_GIVEN) and len(plate["value"]) < plate["fn"].size


def _row_dim(site: Any, rows: _Rows) -> int | None:
    """Counted from the right. A deterministic site's shape need not follow its plates."""
    shape, batch_dims = site["value"].shape, len(site["fn"].batch_shape)
    own = [batch_dims + frame.dim for frame in site["cond_indep_stack"] if frame.name == rows.plate]
    if is_deterministic(site):
        own += range(len(shape)) if own else [0]
    return next((dim - len(shape) for dim in own if shape[dim : dim + 1] == (rows.length,)), None)


class Whole:
    """The summaries of all batches. Sites outside the batches' plate are taken from the first."""

    def __init__(self) -> None:
        self._dims: dict[str, int | None] = {}
        self._parts: dict[str, list[SiteSummary]] = {}
        self._rows: list[_Rows] = []

    def begin_batch(self, trace: Trace, names: list[str], batch: tuple | None) -> list[str]:
        """Returns those of `names` that this batch must summarise."""
        plates = {k: site for k, site in trace.nodes.items() if site_is_subsample(site)}
        if self._rows:
            plates_now = {self._rows[0].plate: plates[self._rows[0].plate]}
            self._rows.append(_batch_rows(plates_now, batch or ()))
            return [name for name, dim in self._dims.items() if dim is not None]
        rows = None if batch is None else _batch_rows(plates, batch)
        for name in names:
            site = trace.nodes[name]
            self._dims[name] = rows and _row_dim(site, rows)
            for plate in {frame.name for frame in site["cond_indep_stack"]} & plates.keys():
                if _is_random(plates[plate]) and (rows is None or plate != rows.plate):
                    raise ValueError(
                        f"The plate {plate!r} takes other rows in each draw, so {name!r} has no "
                        "summary. Pass it `subsample=` in place of `subsample_size`, from `args` "
                        "or a `loader`; or leave the site out of `sites`."
                    )
        self._rows += [rows] if rows else []
        return names

    def add(self, summaries: dict[str, SiteSummary]) -> None:
        for name, summary in summaries.items():
            self._parts.setdefault(name, []).append(summary)

    def result(self) -> dict[str, SiteSummary]:
        return {
            name: SiteSummary(*(self._joined(each, self._dims[name]) for each in zip(*parts)))
            for name, parts in self._parts.items()
        }

    def _joined(self, parts: tuple[Tensor, ...], dim: int | None) -> Tensor:
        if dim is None:
            return parts[0]
        if self._rows[0].indices is None:
            return torch.cat(parts, dim)
        shape = list(parts[0].shape)
        shape[dim] = self._rows[0].full_size
        whole = parts[0].new_full(shape, math.nan)
        for part, rows in zip(parts, self._rows):
            whole.movedim(dim, 0)[rows.indices] = part.movedim(dim, 0)
        return whole
