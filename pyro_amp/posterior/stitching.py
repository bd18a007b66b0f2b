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
    """The plate that is as long as the batch. One with `subsample=` goes first."""
    lengths = {len(x) for x in tree_leaves(batch) if getattr(x, "ndim", 0)}
    fitting = [name for name, site in plates.items() if len(site["value"]) in lengths]
    given = [name for name, site in plates.items() if site["infer"].get(ROWS_GIVEN)]
    drawn = [name for name in fitting if _is_random(plates[name])]
    found = [name for name in given if name in fitting] or drawn or fitting or given
    if len(found) != 1:
        raise ValueError(
            f"Cannot tell which plate holds the batch's rows, of {found or list(plates)}. Have "
            "the loader give the rows' indices, and pass them to one plate as `subsample=`."
        )
    rows, size = plates[found[0]]["value"], plates[found[0]]["fn"].size
    indices = torch.as_tensor(rows) if found[0] in given else None
    if indices is not None and indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"The plate {found[0]!r} got {indices.dtype} values as `subsample=`. Have the loader "
            "give the rows' indices too, as torch.long, and pass those."
        )
    return _Rows(found[0], len(rows), indices, size)


def _is_random(plate: Any) -> bool:
    return not plate["infer"].get(ROWS_GIVEN) and len(plate["value"]) < plate["fn"].size


def _row_dims(site: Any, rows: _Rows) -> list[int]:
    """Those that may hold the rows, from the right. A deterministic site need not fit plates."""
    shape, batch_dims = site["value"].shape, len(site["fn"].batch_shape)
    frames = [frame for frame in site["cond_indep_stack"] if frame.name == rows.plate]
    if not all(frame.vectorized for frame in frames):
        raise ValueError(
            f"The batch's plate {rows.plate!r} is a `for` loop, whose sites cannot be joined "
            "across batches. Write `with pyro.plate(...)`, or pass all the data in `args`."
        )
    own = [batch_dims + frame.dim for frame in frames]
    if is_deterministic(site):
        own += range(len(shape)) if own else [0]
    return [dim - len(shape) for dim in own if shape[dim : dim + 1] == (rows.length,)]


class Whole:
    """The summaries of all batches. Sites outside the batches' plate are taken from the first."""

    def __init__(self) -> None:
        self._dims: dict[str, list[int]] = {}  # Those that every batch so far bears out.
        self._parts: dict[str, list[SiteSummary]] = {}
        self._rows: list[_Rows] = []
        self._taken: set[int] = set()
        self._other_plates: dict[str, Tensor] = {}  # The indices of those with `subsample=`.

    def begin_batch(self, trace: Trace, names: list[str], batch: tuple | None) -> list[str]:
        """Returns those of `names` that this batch must summarise."""
        plates: dict[str, Any] = {k: s for k, s in trace.nodes.items() if site_is_subsample(s)}
        if self._rows:
            return self._later_batch(trace, plates, batch or ())
        rows = None if batch is None else _batch_rows(plates, batch)
        for name in names:
            site = trace.nodes[name]
            self._dims[name] = _row_dims(site, rows) if rows else []
            for plate in {frame.name for frame in site["cond_indep_stack"]} & plates.keys():
                if rows and plate == rows.plate:
                    continue
                if plates[plate]["infer"].get(ROWS_GIVEN):
                    self._other_plates[plate] = torch.as_tensor(plates[plate]["value"])
                elif _is_random(plates[plate]):
                    raise ValueError(
                        f"The plate {plate!r} takes other rows in each draw, so {name!r} has no "
                        "summary. Pass it `subsample=` in place of `subsample_size`, from `args` "
                        "or a `loader`; or leave the site out of `sites`."
                    )
        if rows:
            self._add_rows(rows)
        return names

    def _later_batch(self, trace: Trace, plates: dict[str, Any], batch: tuple) -> list[str]:
        plate = self._rows[0].plate
        for other, indices in self._other_plates.items():
            if other in plates and not indices.equal(torch.as_tensor(plates[other]["value"])):
                raise ValueError(
                    f"Both {plate!r} and {other!r} change from batch to batch, and only one plate "
                    f"can be put together. Leave the sites of {other!r} out of `sites`."
                )
        self._add_rows(rows := _batch_rows({plate: plates[plate]}, batch))
        for name, dims in self._dims.items():
            dims[:] = [dim for dim in dims if dim in _row_dims(trace.nodes[name], rows)]
        return [name for name, dims in self._dims.items() if dims]

    def _add_rows(self, rows: _Rows) -> None:
        self._rows.append(rows)
        if rows.indices is None or not any(self._dims.values()):
            return
        if repeated := self._taken.intersection(indices := rows.indices.tolist()):
            raise ValueError(
                f"Two batches give row {min(repeated)} of the plate {rows.plate!r}. Pass "
                "`subsample=` the rows' indices in the whole data, from a loader that gives each "
                "row once."
            )
        self._taken.update(indices)

    def add(self, summaries: dict[str, SiteSummary]) -> None:
        for name, summary in summaries.items():
            self._parts.setdefault(name, []).append(summary)

    def result(self) -> dict[str, SiteSummary]:
        return {
            name: SiteSummary(*(self._joined(each, self._dims[name]) for each in zip(*parts)))
            for name, parts in self._parts.items()
        }

    def _joined(self, parts: tuple[Tensor, ...], dims: list[int]) -> Tensor:
        if not dims:
            return parts[0]
        dim = dims[0]
        if self._rows[0].indices is None:
            return torch.cat(parts, dim)
        shape = list(parts[0].shape)
        shape[dim] = self._rows[0].full_size
        whole = parts[0].new_full(shape, math.nan)
        for part, rows in zip(parts, self._rows):
            assert rows.indices is not None
            whole.movedim(dim, 0)[rows.indices.to(whole.device)] = part.movedim(dim, 0)
        return whole
