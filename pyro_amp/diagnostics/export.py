"""`to_arviz`: a fit's draws, predictions and pointwise log-likelihood, as ArviZ data."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_amp._internal.counts import check_count
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.diagnostics import scoring
from pyro_amp.posterior.datasets import DatasetVariable, check_names, dataset, of_site, require
from pyro_amp.posterior.draw import Draw, Traces, Values, keeping_the_fit
from pyro_amp.posterior.sampler import Sampler, joined
from pyro_amp.posterior.sites import (
    Site,
    is_data,
    is_factor,
    is_point_mass,
    points_shape,
    sample_sites,
)

if TYPE_CHECKING:
    from arviz import InferenceData
    from xarray import Dataset  # type: ignore[import-not-found, unused-ignore]

BYTES_WORTH_A_WARNING = 10**9
# What is computed for an observed site, besides its value. Each is a prefix to the site's name.
_LIKELIHOOD, _PREDICTION, _MASK = "log_likelihood/", "posterior_predictive/", "mask/"


def to_arviz(
    model: Callable,
    guide: Callable,
    args: Sequence = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    num_samples: int = 1000,
) -> "InferenceData":
    """Draw from a fitted guide, and return all that `arviz.loo`, `compare` and `plot_ppc` need.

    The groups are `posterior`, `posterior_predictive`, `log_likelihood` and `observed_data`, with
    one chain, and with plates as named dimensions. This needs `pip install "pyro_amp[arviz]"`.

    Args:
        args: Passed to the model and the guide. They must hold all the data, not a minibatch.
        kwargs: Passed to both too.
        num_samples: How many draws to make. All are kept.
    """
    arviz = require("arviz", extra="arviz")
    count = check_count("num_samples", num_samples, 1)
    draw = Draw(model, guide, as_arguments(args), dict(kwargs or {}), needs_densities=True)
    with scoring.noting_arrays(args, kwargs), keeping_the_fit(model, guide):
        export = Export(draw, {}, count)
    sites = export.sites.values()
    latents = [s for s in sites if not (s["is_observed"] or is_point_mass(s))]
    if weighted := scoring.scaled(export.data.values(), scoring.common_scale(latents)):
        raise ValueError(
            f"The observed site {weighted[0]!r} is scaled unlike the latent ones, and ArviZ's "
            "cross-validation would be wrong with or without that scale. Use "
            "`Predictive.to_arviz` for the draws alone."
        )
    with keeping_the_fit(model, guide):
        groups = export.groups(chains=1)
    if terms := [site["name"] for site in sites if is_factor(site)] + export.not_data:
        warn(
            f"The log-likelihood leaves out {some_of(terms)}: a `pyro.factor`, or a site whose "
            "observed value or mask depends on a draw, counts as part of the prior. If it stands "
            "for data, write it as `pyro.sample(..., obs=data)`."
        )
    if silent := sorted(export.data.keys() - export.predicted):
        warn(f"There are no predictions of {some_of(silent)}, whose distribution cannot be drawn.")
    return arviz.InferenceData(**groups)


@dataclass(frozen=True)
class _Pointwise:
    """Computes, for each observed site, the extras of a draw."""

    names: tuple[str, ...]
    predicted: tuple[str, ...]

    def __call__(self, traces: Traces) -> Values:
        sites, elimination = sample_sites(traces.model), traces.elimination
        weights = {}
        if elimination:
            weights = elimination.left_out_weights(filter(elimination.factors.get, self.names))
        extras = {}
        for name in filter(sites.__contains__, self.names):
            site, is_predicted = sites[name], name in self.predicted
            if elimination and name in weights:
                # The enumerated values that were drawn have seen the point, and would flatter it.
                log_prob = elimination.log_likelihood(name, weights[name])
                prediction = elimination.predict(name, weights[name]) if is_predicted else None
            else:
                log_prob = scoring.log_prob(site)
                prediction = _prediction(site) if is_predicted else None
            shape = points_shape(site)
            padding = (0,) * (log_prob.dim() - len(shape))
            extras[_LIKELIHOOD + name] = log_prob[padding].expand(shape)
            if (mask := scoring.unmasked(site)) is not None:
                extras[_MASK + name] = mask
            if prediction is not None:
                extras[_PREDICTION + name] = prediction[padding]
        return extras


def _prediction(site: Site) -> Tensor:
    fn, shape = site["fn"], points_shape(site)
    return (fn if fn.batch_shape == shape else fn.expand(shape)).sample()


def _can_predict(site: Site) -> bool:
    try:
        _prediction(site)
    except NotImplementedError:
        return False
    return True


class Export:
    """Turns `count` draws into ArviZ's groups. `given` has a row for each, and is left out.

    Attributes:
        sites: The model's, in one draw.
        data: Those of them that have data.
        predicted: The names of those that can be drawn too.
        not_data: After `groups`, the observed sites whose values or masks proved to vary.
    """

    def __init__(self, draw: Draw, given: Mapping[str, Tensor], count: int) -> None:
        draw, traces = draw.run({name: rows[0] for name, rows in given.items()})
        scoring.refuse_subsampling(traces.model, traces.guide)
        self.sites = {k: s for k, s in sample_sites(traces.model).items() if k not in given}
        check_names(list(self.sites))
        tensors = {k: s for k, s in self.sites.items() if not is_factor(s)}
        self.data = {name: site for name, site in tensors.items() if is_data(site)}
        with draw.context():
            self.predicted = tuple(name for name, site in self.data.items() if _can_predict(site))
        self.not_data: list[str] = []
        self._draw = draw._replace(extras=_Pointwise(tuple(self.data), self.predicted))
        self._examples = self._draw.values_of(traces)
        self._posterior = [k for k in tensors if k in self._examples and k not in self.data]
        self._pointwise = [_LIKELIHOOD + name for name in self.data]
        self._pointwise += [_PREDICTION + name for name in self.predicted]
        self._given, self._count = given, count

    @property
    def pointwise_bytes(self) -> int:
        """The size of the log-likelihood and the predictions."""
        return self._count * sum(self._examples[name].nbytes for name in self._pointwise)

    def groups(self, chains: int, pointwise: bool = True) -> dict[str, "Dataset"]:
        """Make the draws. Without `pointwise`, there are no predictions and no log-likelihood."""
        kept = [*self._posterior, *(self._pointwise if pointwise else ())]
        _announce(self._count * sum(self._examples[name].nbytes for name in kept))
        fixed = [n for name in self.data for n in (name, _MASK + name) if n in self._examples]
        wanted = {name: self._examples[name] for name in (*kept, *fixed)}
        blocks = Sampler().blocks(self._draw, wanted, self._count, self._given)
        draws = joined(self._without(fixed, blocks), self._count) if kept else {}
        data = [name for name in self.data if name not in self.not_data]
        observed = {name: self._points(name, self._observed(name)[None]) for name in data}
        posterior = {name: of_site(self.sites[name], draws[name]) for name in self._posterior}
        groups = {"posterior": dataset(posterior, chains), "observed_data": dataset(observed, None)}
        for prefix in (_PREDICTION, _LIKELIHOOD):
            variables = {
                name: self._points(name, draws.pop(prefix + name), prefix == _PREDICTION)
                for name in data
                if prefix + name in draws
            }
            groups[prefix.removesuffix("/")] = dataset(variables, chains)
        return {name: group for name, group in groups.items() if group}

    def _without(self, fixed: list[str], blocks: Iterable[Values]) -> Iterator[Values]:
        """The blocks less what should be the same in each draw. Notes where it is not."""
        for block in blocks:
            for key in fixed:
                name = key if key in self.data else key.removeprefix(_MASK)
                found, first = block.pop(key), self._examples[key]
                found = found[:1] if found.stride(0) == 0 else found
                is_same = torch.isclose(found, first, rtol=0, atol=0, equal_nan=True).all()
                if not is_same and name not in self.not_data:
                    self.not_data.append(name)
            yield block

    def _observed(self, name: str) -> Tensor:
        site = self.data[name]
        return self._examples[name].expand(points_shape(site) + site["fn"].event_shape)

    def _points(self, name: str, draws: Tensor, has_events: bool = True) -> DatasetVariable:
        """Draws for an observed site, less its masked points, which ArviZ would take for data."""
        whole, mask = of_site(self.data[name], draws, has_events), self._examples.get(_MASK + name)
        while mask is not None and mask.dim() >= draws.dim():  # A point counts if any of it does.
            mask = mask.any(-1)
        if mask is None or mask.all():
            return whole
        dim = f"{name}_unmasked"
        labels = {dim: mask.flatten().nonzero()[:, 0]}
        return DatasetVariable(draws[:, mask], [dim, *whole.dims[mask.dim() :]], labels)


def _announce(size: int) -> None:
    """Say how many bytes are about to be filled, if that is a lot."""
    message = (
        f"The draws will take {size / 1e9:,.1f} GB. Lower `num_samples`, or use `summarize`, "
        "which keeps none."
    )
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise MemoryError(f"{message} This machine has less memory than that.")
    if size > BYTES_WORTH_A_WARNING:
        warn(message)
