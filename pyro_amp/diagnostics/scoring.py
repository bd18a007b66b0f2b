"""The densities of a trace's sites, and the checks without which they would mislead."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import Independent

from pyro_amp._internal._upstream import own_mask, tree_leaves
from pyro_amp.posterior.enumeration import Elimination
from pyro_amp.posterior.sites import Site, plate_sites, plate_size, points_shape, sum_in_float64


class Unsuitable(ValueError):
    """The model is refused. To NUTS, other `ValueError`s only mean that a point is impossible."""


def unmasked(site: Site) -> Tensor | None:
    """Which values count, or None if it has no mask.

    That has the shape of its points, and then of as much of an event as its masks tell apart.
    """
    masks, fn, depth = [(site["mask"], 0)], site["fn"], 0
    while isinstance(fn, MaskedDistribution | Independent | ExpandedDistribution):
        if isinstance(fn, MaskedDistribution):
            masks.append((own_mask(fn), depth))
        elif isinstance(fn, Independent):
            depth += fn.reinterpreted_batch_ndims
        fn = fn.base_dist
    if not (masks := [(mask, depth) for mask, depth in masks if mask is not None]):
        return None
    deepest = masks[-1][1]
    shape = points_shape(site) + site["fn"].event_shape[:deepest]
    counts = site["value"].new_ones(shape, dtype=torch.bool)
    for mask, depth in masks:
        padding = (None,) * (deepest - depth)
        counts = counts & (mask[..., *padding] if isinstance(mask, Tensor) else mask)
    return counts


def log_prob(site: Site) -> Tensor:
    """Its log-density at each point: zero where it is masked, and not scaled."""
    return scale_and_mask(site["fn"].log_prob(site["value"]), mask=site["mask"])


def log_joint(sites: Iterable[Site], elimination: Elimination | None, unit: float = 1) -> Tensor:
    """The log-density of these sites, with enumerated ones summed out and scales over `unit`."""
    summed = elimination.factors if elimination else {}
    parts = [
        scale_and_mask(log_prob(site), scale=site["scale"] / unit)
        for site in sites
        if site["name"] not in summed
    ]
    return sum_in_float64([*parts, elimination.log_total()] if elimination else parts)


def scaled(sites: Iterable[Site], unit: float = 1) -> list[str]:
    """The names of those whose scale is not `unit`."""
    ratios = {site["name"]: torch.as_tensor(site["scale"] / unit) for site in sites}
    return [name for name, ratio in ratios.items() if ((ratio - 1).abs() > 1e-6).any()]


def common_scale(latents: Collection[Site]) -> float:
    """The scale of these sites. One that a whole model and its guide share changes no posterior."""
    scales = (torch.as_tensor(site["scale"], dtype=torch.float64) for site in latents)
    unit = next((float(scale.max()) for scale in scales), 1.0)
    if others := scaled(latents, unit):
        raise ValueError(
            f"The latent site {others[0]!r} is scaled unlike others in the model or the guide, so "
            "the fit is not of a posterior. Make this call without that `poutine.scale`, or with "
            "the annealing factor at 1."
        )
    return unit


def refuse_scaled_sums(
    sites: Mapping[str, Site], elimination: Elimination | None, unit: float = 1
) -> None:
    if elimination and (names := scaled((sites[name] for name in elimination.factors), unit)):
        raise ValueError(
            f"The site {names[0]!r} is scaled and depends on an enumerated site, which Pyro's SVI "
            "and its NUTS take to mean different things. Remove the `poutine.scale`."
        )


def refuse_subsampling(*traces: Trace | None) -> None:
    for trace in traces:
        for name, plate in plate_sites(trace).items() if trace else ():
            rows, size = plate["value"], plate_size(plate)
            if len(rows) != size:
                raise Unsuitable(
                    f"The plate {name!r} subsamples {len(rows):,} of its {size:,} rows, and this "
                    "needs the density of all the data. Call it with all rows, and with no "
                    "`subsample_size`."
                )
            if rows.tolist() != list(range(size)):
                raise Unsuitable(
                    f"The plate {name!r} subsamples its rows out of order, so results would be "
                    "labelled with the wrong rows. Pass `subsample=torch.arange(size)`, or none."
                )


@contextmanager
def noting_arrays(*arguments: object) -> Iterator[None]:
    """Add a hint to any error, if NumPy arrays went to the model: torch's own does not say."""
    try:
        yield
    except Exception as error:
        if any(isinstance(leaf, np.ndarray) for leaf in tree_leaves(arguments)):
            error.add_note(
                "The model was given NumPy arrays. Pyro needs tensors: see `torch.as_tensor`."
            )
        raise
