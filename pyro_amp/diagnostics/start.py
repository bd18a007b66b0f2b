"""Finding a point at which a chain can start, and from the first one, the model's `Density`."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from pyro import poutine
from pyro.poutine import Trace
from torch import Tensor

from pyro_amp._internal.warnings import warn
from pyro_amp.diagnostics import scoring
from pyro_amp.diagnostics.coordinates import SitePlace, Starting, varies
from pyro_amp.diagnostics.density import IMPOSSIBLE, Density
from pyro_amp.diagnostics.float64 import InFloat64
from pyro_amp.diagnostics.scoring import Unsuitable
from pyro_amp.posterior.sites import nesting_of, sample_sites

T = TypeVar("T")
TRIES = 100


def find_density(
    model: Callable, args: tuple, kwargs: dict, guide: Callable | None
) -> tuple[Density, Tensor]:
    """The model's density, checked, and a point at which it is finite."""
    bare = Density(model, args, kwargs, places={})

    def attempt(radius: float) -> tuple[Density, Tensor]:
        own, flat = _lay_out(bare, guide, radius)
        density = own._replace(context=InFloat64)
        try:
            density.with_gradient(flat)
        except (RuntimeError, TypeError) as error:
            density = own
            density.with_gradient(flat)
            warn(f"NUTS keeps the model's own precision, since in float64 it fails: {error}")
        density = density._replace(unused=density.find_unused(flat))
        _require_slope(density, flat)
        return density, flat

    density, flat = _retry(attempt)
    density.check(flat)
    return density, flat


def _lay_out(bare: Density, guide: Callable | None, radius: float) -> tuple[Density, Tensor]:
    """Run the model once, to give each of its sites a place in the vector."""
    try:
        handler, trace = _start(bare, guide, radius)
        values = [torch.as_tensor(site["value"]) for site in sample_sites(trace).values()]
        bare = bare._replace(
            float32_size=sum(v.numel() for v in values if v.dtype == torch.float32)
        )
    except RuntimeError:  # As when float64 data meet float32 priors in a product.
        bare = bare._replace(context=InFloat64)
        handler, trace = _start(bare, guide, radius)
    scoring.refuse_subsampling(trace)
    if not any(place.shape.numel() for place in handler.places.values()):
        raise Unsuitable("The model has no continuous latent site, so NUTS has nothing to move.")
    nesting = nesting_of(trace) if handler.discrete else None
    return bare._replace(places=handler.places, nesting=nesting), _flat(
        handler.numbers, handler.places
    )


def find_start(density: Density, guide: Callable | None) -> Tensor:
    """A draw from the guide, or else a random point near zero, with a finite density."""

    def attempt(radius: float) -> Tensor:
        flat = _flat(_start(density, guide, radius)[0].numbers, density.places)
        _require_slope(density, flat)
        return flat

    return _retry(attempt)


def _retry(attempt: Callable[[float], T]) -> T:
    """Try points within 2 of zero, as Stan does, and then ever further out."""
    errors = []
    for index in range(TRIES):
        try:
            return attempt(2 * 2 ** (index / 25))
        except Unsuitable:
            raise
        except IMPOSSIBLE as error:
            errors.append(error)
    raise ValueError(
        f"NUTS found no point to start from in {TRIES} tries. If the model is right, pass a fitted "
        f"`guide`. The first try ended with: {errors[0]}"
    ) from errors[0]


@torch.no_grad()
def _start(density: Density, guide: Callable | None, radius: float) -> tuple[Starting, Trace]:
    values = {}
    if guide is not None:
        trace = poutine.trace(guide).get_trace(*density.args, **density.kwargs)
        values = {name: site["value"] for name, site in sample_sites(trace).items()}
    handler = Starting(values, radius)
    with density.context():
        trace = poutine.trace(handler(density.model)).get_trace(*density.args, **density.kwargs)
    return handler, trace


def _flat(numbers: Mapping[str, Tensor], places: Mapping[str, SitePlace]) -> Tensor:
    for name in [*places, *numbers]:
        if name not in numbers or name not in places or numbers[name].shape != places[name].shape:
            raise varies(name)
    return torch.cat([numbers[name].double().flatten() for name in places])


def _require_slope(density: Density, flat: Tensor) -> None:
    """The sampler takes its first step sizes from the gradient."""
    result = density.with_gradient(flat)
    if not result[-1].isfinite():
        raise ValueError(f"the log-density is {float(result[-1])}. Check the data for NaN.")
    for name, place in density.places.items():
        slope = result[place.start : place.end]
        if not slope.isfinite().all():
            raise ValueError(
                f"the gradient for {name!r} is not finite. Replace NaN in the data, even if masked."
            )
        if not slope.all():
            raise ValueError(f"the density does not depend on some of {name!r}. Give it a prior.")
