"""Putting the summaries of a loader's batches together, with each row in its place."""

import math
from collections.abc import Callable, Collection

import torch
from pyro.poutine import Trace
from torch import Tensor

from pyro_amp._internal.warnings import some_of
from pyro_amp.jit.refusal import summary
from pyro_amp.posterior.batches import PlacedBatch, Places, merge, row_count, take
from pyro_amp.posterior.dependence import BatchPart, Experiment, RowDims
from pyro_amp.posterior.draw import Draw
from pyro_amp.posterior.sites import (
    IS_GIVEN,
    Site,
    plate_sites,
    plate_size,
    plates_by_dim,
    sample_sites,
)
from pyro_amp.posterior.statistics import SiteSummary

_WAYS_OUT = "Leave it out of `sites`, or pass all the data in `args`."


def random_plates(trace: Trace, names: list[str]) -> dict[str, str]:
    """The plates of these sites that draw their own rows, each with one of its sites."""
    plates = {name for name, site in plate_sites(trace).items() if _is_random(site)}
    frames = ((f, name) for name in names for f in trace.nodes[name]["cond_indep_stack"])
    return {frame.name: name for frame, name in frames if frame.name in plates}


def refuse_random(plates: dict[str, str], but: Collection[str] = ()) -> None:
    for plate in sorted(plates.keys() - set(but)):
        raise ValueError(
            f"The plate {plate!r} takes other rows in each draw, so {plates[plate]!r} has no "
            "summary. Pass it `subsample=` in place of `subsample_size`, from `args` "
            "or a `loader`; or leave the site out of `sites`."
        )


def _is_random(plate: Site) -> bool:
    return IS_GIVEN not in plate["infer"] and len(plate["value"]) < plate_size(plate)


class Whole:
    """The summaries of all batches. Global sites are taken from the first.

    Args:
        draw_on: Gives the draw for a batch's arguments.
    """

    def __init__(self, draw_on: Callable[[tuple], Draw]) -> None:
        self._draw_on = draw_on
        self._names: list[str] = []
        self._dims: RowDims = {}
        self._batch_plates: set[str] = set()  # Those whose length follows the batch's.
        self._batches: list[tuple[Places | None, dict[str, Places]]] = []  # Loader's, plates'.
        self._plates_of: dict[str, dict[int, str]] = {}  # A site's, by dimension of its value.
        self._parts: dict[str, list[SiteSummary]] = {}
        self._random_plates: dict[str, str] = {}
        self._previous: tuple | None = None
        self._is_reordered = False  # Whether the loader has, within any batch.
        self._obstacle = ""  # Why the rows of a batch could not be told apart.

    def begin_batch(self, batch: PlacedBatch, trace: Trace, names: list[str]) -> list[str]:
        """Test that the sites `names` can be joined. Gives those that this batch must summarise."""
        is_first = self._previous is None
        if is_first:
            self._names, sites = names, sample_sites(trace)
            self._plates_of = {name: _plate_names(sites[name]) for name in names}
        elif changed := sorted(set(names) ^ set(self._names)):
            raise ValueError(f"The site {changed[0]!r} occurs in only some batches. {_WAYS_OUT}")
        plates = plate_sites(trace)
        given = {k: _places(site) for k, site in plates.items() if IS_GIVEN in site["infer"]}
        self._batches.append((batch.places, given))
        self._is_reordered |= batch.is_reordered
        self._experiment(batch.args, trace)
        self._previous = batch.args
        self._random_plates |= random_plates(trace, names)
        if self._dims:
            refuse_random(self._random_plates, but=self._batch_plates)
        return [name for name in names if is_first or self._dims[name] is not None]

    def _experiment(self, args: tuple, trace: Trace) -> None:
        """Compare this batch, and the one before it, with their union; or else with a part."""
        count, previous = row_count(args), self._previous
        if previous is not None and count and (before := row_count(previous)):
            # One row is left out: Pyro ignores the order of a subsample that has all rows.
            kept = list(range(before > 1, before))
            if (union := merge(previous := take(previous, kept), args)) is not None:
                rows = list(range(len(kept) + count))
                if self._compare(union, [rows[: len(kept)], rows[len(kept) :]], trace):
                    return
        if count > 1:  # Backwards, so that no row keeps its neighbours, and the first one moves.
            self._compare(args, [list(range(count - 1, 0, -1))], trace)
        elif not count:
            self._obstacle = "a batch holds no tensor or array"
        if self._previous is not None:
            earlier = Experiment(self._draw_on(self._previous)), BatchPart([], 0)
            names = [name for name in self._names if self._dims.get(name) is None]
            self._learn(Experiment(self._draw_on(args), earlier).row_dims(names), names, trace)

    def _compare(self, args: tuple, parts: list[list[int]], trace: Trace) -> bool:
        """Learn from draws on `args` and on `parts` of its rows. False if they cannot be made."""
        try:
            whole, count = Experiment(self._draw_on(args)), row_count(args)
            results = [
                Experiment(self._draw_on(take(args, rows)), (whole, BatchPart(rows, count)))
                for rows in parts
            ]
        except Exception as error:  # The model need not work on a batch that no loader gave.
            self._obstacle = f"a batch of another size fails with {summary(error)}"
            return False
        for result in results:
            lengths = result.plate_lengths.items()
            self._batch_plates |= {k for k, n in lengths if n != whole.plate_lengths.get(k)}
            self._learn(result.row_dims(self._names), self._names, trace)
        return True

    def _learn(self, dims: RowDims, names: list[str], trace: Trace) -> None:
        refused = [
            k for k in names if k not in dims or self._dims.setdefault(k, dims[k]) != dims[k]
        ]
        if not refused:
            return
        name, frames = refused[0], trace.nodes[refused[0]]["cond_indep_stack"]
        refuse_random(random_plates(trace, [name]))
        if loops := [f.name for f in frames if not f.vectorized and f.name in self._batch_plates]:
            cause = f"the batch's plate {loops[0]!r} is a `for` loop, and not a `with` block"
        elif self._obstacle:
            cause = f"it depends on the batch, and its rows cannot be found: {self._obstacle}"
        else:
            cause = (
                "it changes with the other rows in a batch, or with their number or order, as "
                "after a sum over rows or batch norm in training mode"
            )
        others = f" Nor can {some_of(refused[1:])}." if refused[1:] else ""
        raise ValueError(
            f"The site {name!r} cannot be joined across batches: {cause}. {_WAYS_OUT}{others}"
        )

    def add(self, summaries: dict[str, SiteSummary]) -> None:
        for name, part in summaries.items():
            self._parts.setdefault(name, []).append(part)

    def result(self) -> dict[str, SiteSummary]:
        refuse_random(self._random_plates, but=self._batch_plates)
        if self._obstacle and self._names and not self._dims and any(self._batches[0]):
            raise ValueError(
                f"The rows of the only batch cannot be put in order: {self._obstacle}. Pass all "
                "the data in `args`."
            )
        return {name: self._joined(name, parts) for name, parts in self._parts.items()}

    def _joined(self, name: str, parts: list[SiteSummary]) -> SiteSummary:
        if (dim := self._dims.get(name)) is None:
            return parts[0]
        if len({part.mean.movedim(dim, 0).shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"The rows of {name!r} have another shape in some batches. {_WAYS_OUT}"
            )
        joined = SiteSummary(*(torch.cat(each, dim) for each in zip(*parts)))
        if (places := self._places_of(name, dim)) is None:
            return joined
        if [len(p.indices) for p in places] != [part.mean.shape[dim] for part in parts]:
            raise ValueError(
                f"The loader shuffles, and {name!r} has not one row for each of its items, so "
                "their order is unknown. Pass a loader that does not shuffle."
            )
        indices = _checked_indices(places, name)
        size = self._size(indices, places[0].size)
        return SiteSummary(*(_scattered(t, dim, indices, size) for t in joined))

    def _size(self, indices: Tensor, declared: int) -> int:
        """The loader's rows if `indices` count those: a plate may declare the training data's."""
        given = next((places.size for places, _ in self._batches if places), len(indices))
        needed = int(indices.max()) + 1 if len(indices) else 0
        return given if needed <= given else max(declared, needed)

    def _places_of(self, name: str, dim: int) -> list[Places] | None:
        """Where a site's rows go: as its own plate says, or else the loader, or another plate."""
        by_plate = {
            plate: [given[plate] for _, given in self._batches]
            for plate in sorted(self._batch_plates)
            if all(plate in given for _, given in self._batches)
        }
        if (own := self._plates_of[name].get(dim)) in by_plate:
            return by_plate[own]
        by_loader = [places for places, _ in self._batches if places is not None]
        if by_loader and not self._is_reordered:
            return by_loader
        if self._is_reordered and not by_plate:
            raise ValueError(
                f"The loader's collate_fn sorts a batch's rows or draws noise for them, so the "
                f"order of {name!r} is unknown. Give its plate the rows' indices as `subsample=`; "
                "or for rows in the order in which they come, pass `iter(loader)`."
            )
        orders = {tuple(i for p in each for i in p.indices.tolist()) for each in by_plate.values()}
        if len(orders) > 1:
            raise ValueError(
                f"The rows of {name!r} may be those of any of the plates {some_of([*by_plate])}. "
                "Put the site in one of them."
            )
        return next(iter(by_plate.values()), None)


def _places(plate: Site) -> Places:
    return Places(torch.as_tensor(plate["value"]), plate_size(plate))


def _plate_names(site: Site) -> dict[int, str]:
    """The names of a site's plates, by the dimension of its value."""
    return {dim - site["fn"].event_dim: frame.name for dim, frame in plates_by_dim(site).items()}


def _checked_indices(places: list[Places], name: str) -> Tensor:
    indices = torch.cat([part.indices.cpu() for part in places])
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"The plate of {name!r} got {indices.dtype} values as `subsample=`. Have the loader "
            "give the rows' indices too, as torch.long, and pass those."
        )
    rows, counts = indices.unique(return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"Two batches give row {int(rows[counts > 1][0])} of {name!r}, or one gives it twice. "
            "Use a loader that gives each row once, and as `subsample=` their indices in the data."
        )
    return indices


def _scattered(rows: Tensor, dim: int, indices: Tensor, size: int) -> Tensor:
    """A tensor with `size` rows along `dim`, which has `rows` at `indices` and else NaN."""
    shape = list(rows.shape)
    shape[dim] = size
    whole = rows.new_full(shape, math.nan)
    whole.movedim(dim, 0)[indices.to(whole.device)] = rows.movedim(dim, 0)
    return whole
