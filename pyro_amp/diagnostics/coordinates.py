"""Handlers that give a model's continuous latent sites their values from unconstrained numbers.

Pyro's `initialize_model` fixes each site's transform at the first draw, which is wrong for a
support that depends on another site, as that of `Uniform(0, z)` does. These look at it each time.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Transform, biject_to

from pyro_amp.diagnostics.scoring import Unsuitable
from pyro_amp.posterior.sites import Site, is_plate, is_point_mass


class SitePlace(NamedTuple):
    """Where a site's unconstrained numbers lie in the flat vector of all of them."""

    start: int
    shape: torch.Size
    value_shape: torch.Size
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.start + self.shape.numel()


def varies(name: str) -> Unsuitable:
    return Unsuitable(
        f"Whether the site {name!r} occurs, or its shape, or its support, depends on a discrete "
        "choice in the model. NUTS needs the same continuous sites in every run."
    )


class _Constraining(Messenger, ABC):
    """Sets each continuous latent site, and marks each discrete one for enumeration.

    Attributes:
        log_jacobians: By site, of the map from its unconstrained numbers to its value.
        discrete: The names of the discrete sites.
    """

    def __init__(self) -> None:
        self.log_jacobians: dict[str, Tensor] = {}
        self.discrete: list[str] = []

    @abstractmethod
    def _numbers(self, msg: Site, transform: Transform) -> Tensor: ...

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is not None or is_plate(msg) or is_point_mass(msg):
            return
        name, fn = msg["name"], msg["fn"]
        if fn.has_enumerate_support:
            msg["infer"] = {**msg["infer"], "enumerate": "parallel", "expand": False}
            msg["infer"].pop("num_samples", None)
            self.discrete.append(name)
            return
        try:
            transform = biject_to(fn.support)
        except NotImplementedError:
            raise Unsuitable(
                f"NUTS cannot sample {name!r}, a {type(fn).__name__}. A latent site must be "
                "continuous, with a support that `biject_to` knows; or else have finitely many "
                "values, and be in plates rather than `to_event`, so that it can be summed out."
            ) from None
        numbers = self._numbers(msg, transform)
        msg["value"] = transform(numbers)
        self.log_jacobians[name] = transform.log_abs_det_jacobian(numbers, msg["value"])


class FromVector(_Constraining):
    """Takes the numbers from `flat`."""

    def __init__(self, flat: Tensor, places: Mapping[str, SitePlace]) -> None:
        super().__init__()
        self._flat, self._places = flat, places

    def _numbers(self, msg: Site, transform: Transform) -> Tensor:
        if (place := self._places.get(msg["name"])) is None:
            raise varies(msg["name"])
        shape = msg["fn"].batch_shape + msg["fn"].event_shape
        # Enumeration adds dimensions on the left.
        if shape[max(len(shape) - len(place.value_shape), 0) :] != place.value_shape:
            raise varies(msg["name"])
        return self._flat[place.start : place.end].view(place.shape).to(place.dtype)

    def _pyro_post_sample(self, msg: Site) -> None:
        name = msg["name"]
        if name in self.log_jacobians and msg["value"].shape != self._places[name].value_shape:
            raise varies(name)


class Starting(_Constraining):
    """Takes the numbers from `values`, or else evenly from within `radius` of zero.

    Attributes:
        places: The places of the sites that it has seen.
        numbers: Their numbers, in that order.
    """

    def __init__(self, values: Mapping[str, Tensor], radius: float) -> None:
        super().__init__()
        self._values, self._radius = values, radius
        self.places: dict[str, SitePlace] = {}
        self.numbers: dict[str, Tensor] = {}

    def _numbers(self, msg: Site, transform: Transform) -> Tensor:
        name, shape = msg["name"], msg["fn"].batch_shape + msg["fn"].event_shape
        like = _example(msg)
        if name not in self._values:
            numbers = like.new_empty(transform.inverse_shape(shape))
            numbers.uniform_(-self._radius, self._radius)
        elif self._values[name].numel() == shape.numel():
            numbers = transform.inv(self._values[name].reshape(shape).to(like))
        else:
            raise Unsuitable(
                f"The guide gives {name!r} the shape {tuple(self._values[name].shape)}, and the "
                f"model {tuple(shape)}. Pass a guide for this model and data, or none."
            )
        start = max((place.end for place in self.places.values()), default=0)
        self.places[name] = SitePlace(start, numbers.shape, shape, numbers.dtype)
        self.numbers[name] = numbers
        return numbers


def _example(site: Site) -> Tensor:
    """A tensor with the dtype and the device that the site's value should have."""
    try:
        return site["fn"].sample()
    except NotImplementedError:  # An improper prior.
        return torch.empty(())
