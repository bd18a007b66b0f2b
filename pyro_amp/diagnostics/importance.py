"""`diagnose`: how far a guide is from the posterior, by the tail of its importance ratios.

See Yao, Vehtari, Simpson and Gelman (2018), "Yes, but did it work?".
"""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor
from torch.distributions import biject_to

from pyro_amp._internal._upstream import is_deterministic
from pyro_amp._internal.counts import check_count
from pyro_amp._internal.params import as_arguments, runs_the_model
from pyro_amp._internal.warnings import some_of
from pyro_amp.diagnostics import scoring
from pyro_amp.diagnostics.float64 import InFloat64
from pyro_amp.posterior.draw import Draw, Traces, Values, keeping_the_fit
from pyro_amp.posterior.sampler import Sampler, joined
from pyro_amp.posterior.sites import Site, is_point_mass, sample_sites

GOOD, USABLE, MANY_LATENTS = 0.5, 0.7, 100
# k-hat is noisy: alone, it passes a guide that is ten times too narrow in about one call of three.
LEAST_EFFECTIVE_SHARE = 0.3
_RATIO = "pyro_amp/log_ratio"
_EQUAL_WITHIN = 0.01  # Log ratios as close as this differ by rounding, or by too little to matter.
_FEWEST_IN_TAIL = 5


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. It prints as a verdict, with what to try next.

    Attributes:
        k_hat: The shape of the ratios' tail. Under 0.5 is good, and over 0.7 is not.
        effective_samples: How many exact draws the guide's are worth, once they are weighted.
        num_samples: How many were made.
        num_latents: How many numbers the guide draws.
    """

    k_hat: float
    effective_samples: float
    num_samples: int
    num_latents: int

    @property
    def limit(self) -> float:
        """The highest `k_hat` that passes: 0.7, or less with under 2,200 draws."""
        return min(USABLE, 1 - 1 / math.log10(self.num_samples))

    @property
    def ok(self) -> bool:
        """Whether `k_hat` is under the limit, and the draws are worth 30% as many exact ones."""
        share = self.effective_samples / self.num_samples
        return self.k_hat < self.limit and share >= LEAST_EFFECTIVE_SHARE

    def __repr__(self) -> str:
        lines = [
            f"k-hat is {self.k_hat:.2f} (the limit is {self.limit:.2f}), and {self.num_samples:,} "
            f"draws are worth {self.effective_samples:,.0f} exact ones (the least is "
            f"{LEAST_EFFECTIVE_SHARE * self.num_samples:,.0f})."
        ]
        if not self.ok:
            lines += [
                "Do not trust this guide: its intervals probably have the wrong width or place.",
                "Try fitting for longer with a falling learning rate; then a guide with "
                "correlations, such as AutoMultivariateNormal; then pyro_amp.nuts.",
            ]
        elif self.k_hat >= GOOD or self.effective_samples < self.num_samples / 2:
            lines += [
                "The guide is usable, but its sds and tails may be off.",
                "If intervals matter, try a richer guide, or compare with pyro_amp.nuts.",
            ]
        else:
            lines.append("The guide covers the posterior near it. A distant mode would not show.")
        if not self.ok and self.num_latents > MANY_LATENTS:
            lines.append(
                f"But with {self.num_latents:,} latent values, this tells little: small errors in "
                "each add up, so it fails even if each marginal is good. Check predictions on "
                "held-out data, or compare with pyro_amp.nuts on part of the data."
            )
        return "\n".join(textwrap.fill(line, 88) for line in lines)


def diagnose(
    model: Callable,
    guide: Callable,
    args: Sequence = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    num_samples: int = 4000,
) -> Diagnosis:
    """Say whether a fitted guide is close to the posterior, by Pareto k-hat. Print the result.

    Args:
        args: Passed to the model and the guide. They must hold all the data, not a minibatch.
        kwargs: Passed to both too.
        num_samples: How many draws to judge by. Only one number is kept of each.
    """
    count = check_count("num_samples", num_samples, 100)
    draw = Draw(model, guide, as_arguments(args), dict(kwargs or {}), needs_densities=True)
    with scoring.noting_arrays(args, kwargs), keeping_the_fit(model, guide):
        draw, traces = draw.run({})
        scoring.refuse_subsampling(traces.model, traces.guide)
        log_ratio = _LogRatio(runs_the_model(guide))
        sites, guide_sites = sample_sites(traces.model), log_ratio.guide_sites(traces)
        latents = _latents(sites, guide_sites)
        _refuse_missing_data(sites, guide_sites)
        unit = scoring.common_scale([*latents, *(guide_sites[s["name"]] for s in latents)])
        scoring.refuse_scaled_sums(sites, traces.elimination, unit)
        draw = draw._replace(extras=replace(log_ratio, unit=unit).precise_enough(traces))
        example = {_RATIO: draw.values_of(traces)[_RATIO]}
        ratios = joined(Sampler().blocks(draw, example, count, {}), count)[_RATIO].cpu()
    if not (ratios < math.inf).all():
        raise ValueError(
            "The density of the model or the guide is NaN or infinite at some of the guide's "
            "draws, so they cannot be weighed. Check the data for NaN, and the fit's losses."
        )
    effective = float(1 / ratios.softmax(0).square().sum()) if ratios.max() > -math.inf else 0.0
    size = sum(site["value"].numel() for site in latents)
    return Diagnosis(pareto_shape(ratios), effective, count, size)


def pareto_shape(log_ratios: Tensor) -> float:
    """k-hat, from the largest ratios, as many as Vehtari and others (2024) advise."""
    count, (ordered, _) = len(log_ratios), (log_ratios - log_ratios.max()).sort()
    cutoff = ordered[-1 - math.ceil(min(count / 5, 3 * math.sqrt(count)))]
    if cutoff > -_EQUAL_WITHIN:
        return 0.0  # The largest ratios are all alike: there is no tail.
    cutoff = cutoff.clamp(min=math.log(torch.finfo(torch.float64).tiny))
    excess = ordered[ordered > cutoff].exp() - cutoff.exp()
    shape = fit_generalized_pareto(excess)[0] if len(excess) >= _FEWEST_IN_TAIL else math.inf
    return math.inf if math.isnan(shape) else shape


@dataclass(frozen=True)
class _LogRatio:
    """Computes log p(data, z) - log q(z) for a draw.

    A latent that the guide leaves out is summed out or drawn from its prior, and so has no term.
    """

    guide_runs_model: bool
    unit: float = 1.0
    in_float64: bool = False

    def guide_sites(self, traces: Traces) -> dict[str, Site]:
        sites = sample_sites(traces.guide).items() if traces.guide else ()
        return {k: s for k, s in sites if not (self.guide_runs_model and s["is_observed"])}

    def precise_enough(self, traces: Traces) -> "_LogRatio":
        """This, or the same in float64 if that differs, as with counts in the millions."""
        own, wide = self(traces)[_RATIO], replace(self, in_float64=True)
        with suppress(RuntimeError, TypeError, ValueError):  # Not every density runs in it.
            if (wide(traces)[_RATIO] - own).abs() > _EQUAL_WITHIN:
                return wide
        return self

    def __call__(self, traces: Traces) -> Values:
        guide_sites = self.guide_sites(traces)
        scored = [
            site
            for name, site in sample_sites(traces.model).items()
            if (site["is_observed"] or name in guide_sites) and not is_deterministic(site)
        ]
        with InFloat64() if self.in_float64 else nullcontext():
            log_p = scoring.log_joint(scored, traces.elimination, self.unit)
            return {_RATIO: log_p - scoring.log_joint(guide_sites.values(), None, self.unit)}


def _latents(sites: Mapping[str, Site], guide_sites: Mapping[str, Site]) -> list[Site]:
    """The model's sites that the guide draws. Refuses a guide that has no density over them.

    Autoguides draw auxiliary sites, and map them one to one to point masses at the model's.
    """
    latents = {k: s for k, s in sites.items() if k in guide_sites and not s["is_observed"]}
    if not latents:
        raise ValueError("The guide draws none of the model's latent sites. Is it this model's?")
    drawn = {k: s for k, s in guide_sites.items() if not s["is_observed"]}
    auxiliary = [k for k, s in drawn.items() if k not in sites and not is_point_mass(s)]
    mapped = [
        name
        for name, site in latents.items()
        if is_point_mass(guide_sites[name]) and not is_point_mass(site)
    ]
    spare = sum(_freedom(drawn[k]) for k in auxiliary) - sum(_freedom(sites[k]) for k in mapped)
    if spare < 0:
        raise ValueError(
            f"The guide gives a point estimate, as AutoDelta does, for all or part of "
            f"{some_of(mapped)}, so it has no density to compare with the posterior's. Fit a guide "
            "such as AutoNormal; or of an AutoLaplaceApproximation, pass `laplace_approximation()`."
        )
    if spare > 0:
        raise ValueError(
            f"The guide's auxiliary sites, {some_of(auxiliary)}, are more than a change of "
            "variables, so its density over the model's sites is unknown. Compare it with "
            "`pyro_amp.nuts`."
        )
    return list(latents.values())


def _refuse_missing_data(sites: Mapping[str, Site], guide_sites: Mapping[str, Site]) -> None:
    scored = {name: site for name, site in sites.items() if not is_deterministic(site)}
    left_out = [name for name in scored if name not in guide_sites]
    if left_out and not any(site["is_observed"] for site in scored.values()):
        raise ValueError(
            f"The model observes nothing in this call, and the guide does not draw "
            f"{some_of(left_out)}. Pass the observations that it was trained on."
        )


def _freedom(site: Site) -> int:
    """How many numbers it takes to fix its value: one fewer than a simplex has, for example."""
    try:
        return math.prod(biject_to(site["fn"].support).inverse_shape(site["value"].shape))
    except NotImplementedError:
        return site["value"].numel()
