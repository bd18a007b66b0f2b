"""A model's log-density and its gradient, as a function of one unconstrained vector."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine import Trace
from torch import Tensor

from pyro_amp._internal._upstream import is_deterministic
from pyro_amp._internal.warnings import some_of
from pyro_amp.diagnostics import scoring
from pyro_amp.diagnostics.coordinates import FromVector, SitePlace, varies
from pyro_amp.diagnostics.scoring import Unsuitable
from pyro_amp.posterior.draw import Draw
from pyro_amp.posterior.enumeration import Elimination
from pyro_amp.posterior.sites import Site, sample_sites, sum_in_float64

FLAT = "pyro_amp/flat"
# What a model raises at a point outside its support.
IMPOSSIBLE = (ValueError, torch.linalg.LinAlgError)
_ENUMERATION_TRIALS = 8


class Density(NamedTuple):
    """A model with its arguments, and what must be known of it beforehand.

    Attributes:
        places: Where each continuous latent site lies in the vector.
        float32_size: How many float32 numbers its sites have, data included.
        nesting: The number of batch dimensions, if there are discrete sites to sum out.
        unused: By site, the masked latent points that nothing depends on. They get their prior
            back, since they would otherwise drift for ever.
        context: Makes a context for the model to run in.
    """

    model: Callable
    args: tuple
    kwargs: dict
    places: Mapping[str, SitePlace]
    float32_size: int = 0
    nesting: int | None = None
    unused: Mapping[str, Tensor] = {}
    context: Callable[[], AbstractContextManager] = nullcontext

    def with_gradient(self, flat: Tensor) -> Tensor:
        """The gradient, and the log-density as one more element."""
        flat = flat.detach().requires_grad_()
        with self.context():
            sites, elimination, log_jacobian = self._run(flat)
            value = scoring.log_joint(sites.values(), elimination) + log_jacobian
        if not value.requires_grad:
            return torch.cat([torch.zeros_like(flat), value[None]])
        return torch.cat([*torch.autograd.grad(value, flat), value.detach()[None]])

    def as_draw(self) -> Draw:
        """A `Draw` that takes the vector as the site `FLAT`, and draws the discrete sites."""
        model = _FromSite(self.model, self.places)
        return Draw(model, None, self.args, self.kwargs, needs_densities=True, context=self.context)

    def _run(self, flat: Tensor) -> tuple[dict[str, Site], Elimination | None, Tensor]:
        handler = FromVector(flat, self.places)
        if self.nesting is None:
            trace = self._trace(handler(self.model))
        else:
            trace = self._trace(poutine.enum(handler(self.model), -1 - self.nesting))
        if missing := self.places.keys() - handler.log_jacobians.keys():
            raise varies(min(missing))
        if self.nesting is None and handler.discrete:
            raise varies(handler.discrete[0])
        sites = self._scored(trace)
        elimination = None if self.nesting is None else Elimination(sites.values(), self.nesting)
        return sites, elimination, sum_in_float64(handler.log_jacobians.values())

    def _trace(self, model: Callable) -> Trace:
        return poutine.trace(model).get_trace(*self.args, **self.kwargs)

    def _scored(self, trace: Trace) -> dict[str, Site]:
        sites = {k: s for k, s in sample_sites(trace).items() if not is_deterministic(s)}
        for name, unused in self.unused.items():
            sites[name]["mask"] = unused | torch.as_tensor(sites[name]["mask"])
        return sites

    def find_unused(self, flat: Tensor) -> dict[str, Tensor]:
        """The masked latent points on which the density has no slope."""
        with self.context():
            sites, elimination, _ = self._run(flat.detach().requires_grad_())
            masked = [sites[name] for name in self.places if sites[name]["mask"] is not None]
            if not masked:
                return {}
            value = scoring.log_joint(sites.values(), elimination) + 0 * sum_in_float64(
                site["value"] for site in masked
            )
        unused = {}
        for site, slope in zip(masked, torch.autograd.grad(value, [s["value"] for s in masked])):
            shape = slope.shape[: slope.dim() - len(site["fn"].event_shape)]
            is_flat = (slope == 0).reshape(*shape, -1).all(-1)
            unused[site["name"]] = is_flat & ~torch.as_tensor(site["mask"], device=slope.device)
        return unused

    @torch.no_grad()
    def check(self, flat: Tensor) -> None:
        """Refuse a model whose density at this possible point cannot be what its author means."""
        with self.context():
            sites, elimination, _ = self._run(flat)
            latents = (site for site in sites.values() if not site["is_observed"])
            if names := scoring.scaled(latents):
                raise Unsuitable(
                    f"The latent site {names[0]!r} is scaled. In SVI the guide's scale cancels "
                    "that, but NUTS would sample another posterior. Remove the `poutine.scale`."
                )
            scoring.refuse_scaled_sums(sites, elimination)
            value = scoring.log_joint(sites.values(), elimination)
            again, again_elimination, _ = self._run(flat)
            if not math.isclose(value, scoring.log_joint(again.values(), again_elimination)):
                raise Unsuitable(
                    "The model's density differs between two runs at the same point, as it does "
                    "with dropout or `torch.randn`. Draw all noise with `pyro.sample`, and put "
                    "modules in `eval()` mode."
                )
            if elimination:
                for _ in range(_ENUMERATION_TRIALS):
                    self._check_enumeration(flat, elimination, value)

    def _check_enumeration(self, flat: Tensor, elimination: Elimination, value: Tensor) -> None:
        """p(data, z) from a plain run must be p(data) p(z | data) from the enumerated one."""
        drawn = elimination.draw()
        model = FromVector(flat, self.places)(poutine.condition(self.model, drawn))
        sites = self._scored(self._trace(model))
        for name in drawn.keys() & sites.keys():
            sites[name]["mask"] = None  # As in the elimination.
        plain = scoring.log_joint(sites.values(), None)
        summed = value + elimination.log_chance_of_draw()
        tolerance = 1e-5 if self.context is nullcontext else 1e-9
        if not math.isclose(plain, summed, rel_tol=tolerance, abs_tol=1e-4):
            raise Unsuitable(
                f"The model computes something else when {some_of(list(drawn))} is enumerated, so "
                "it cannot be summed out. Write it to broadcast over dimensions on the left."
            )


@dataclass(frozen=True)
class _FromSite:
    """The model, with its continuous latent sites set from one more site."""

    model: Callable
    places: Mapping[str, SitePlace]

    def __call__(self, *args: object, **kwargs: object) -> object:
        size = max(place.end for place in self.places.values())
        flat = pyro.sample(FLAT, dist.ImproperUniform(dist.constraints.real, (), (size,)))
        with FromVector(flat, self.places):
            return self.model(*args, **kwargs)
