"""Summing out enumerated sites by variable elimination, and drawing them from their posterior.

Pyro's `infer_discrete` does much the same, but it takes an unobserved site downstream for data,
as in a prediction with `obs=None`, and it cannot draw a site that has an event shape.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from pyro.distributions.util import scale_and_mask
from pyro.ops.provenance import get_provenance
from pyro.poutine.runtime import effectful
from torch import Tensor

from pyro_amp._internal._upstream import enumerated_dims, own_enumerated_dim
from pyro_amp.posterior.sites import Site, plates_by_dim, points_shape, sum_in_float64

Plates = frozenset[tuple[str, int]]  # The name and dimension of each.
_IMPOSSIBLE = -1e8  # In place of -inf, a log-density that float64 can take out of a sum again.


class _Factor(NamedTuple):
    """A log-density with a dimension for each of `variables`, by rising id, then for plates."""

    log_prob: Tensor
    variables: tuple[int, ...]
    plates: Plates


class _EnumeratedSite(NamedTuple):
    name: str
    support: Tensor  # A row for each value.
    plates: Plates


@effectful(type="choice")
def choose(logits: Tensor, noise_shape: Sequence[int] | None = None) -> Tensor:
    """Draw indices along the first dimension, where it is much faster than `Categorical`.

    Along a dimension that is 1 in `noise_shape`, equal logits give equal indices.
    """
    cumulative = (logits - logits.amax(0)).exp().cumsum(0)
    if not (cumulative[-1] > 0).all():
        raise ValueError(
            "The data are impossible, or their density is NaN, for every value of an enumerated "
            "site, so it has no posterior. Check the data, and mask missing ones."
        )
    threshold = torch.rand(
        noise_shape or logits.shape[1:], dtype=logits.dtype, device=logits.device
    )
    return (cumulative[:-1] <= threshold * cumulative[-1]).sum(0)


class Elimination:
    """The enumerated ones among `sites`, summed out given the values of all the others.

    `nesting` is the number of dimensions to the right of the enumerated ones.

    Attributes:
        factors: By name, the densities of the enumerated sites and of those that depend on them.
    """

    def __init__(self, sites: Iterable[Site], nesting: int) -> None:
        self._variables: dict[int, _EnumeratedSite] = {}
        self.factors: dict[str, _Factor] = {}
        self._sites: dict[str, Site] = {}
        for site in sites:
            if (dim := _own_dim(site)) is not None:
                self._variables[enumerated_dims(site)[dim]] = _variable(site, nesting)
            if (factor := _factor(site, nesting)).variables:
                self.factors[site["name"]], self._sites[site["name"]] = factor, site
        self._joints, self._remainders = _eliminate(self._variables, self.factors.values())
        self._choices: list[tuple[Tensor, Tensor]] = []  # The last draw's logits and indices.

    def draw(self) -> dict[str, Tensor]:
        """A draw of the enumerated sites from their posterior."""
        chosen: dict[int, Tensor] = {}
        self._choices = []
        for key, joint in reversed(self._joints.items()):
            logits = joint.log_prob.movedim(joint.variables.index(key), len(joint.variables) - 1)
            for other in joint.variables:
                if other != key:
                    index = chosen[other].expand(1, *logits.shape[1:])
                    logits = logits.gather(0, index).squeeze(0)
            chosen[key] = choose(logits)
            self._choices.append((logits, chosen[key]))
        return {v.name: _look_up(v.support, chosen[key]) for key, v in self._variables.items()}

    def log_chance_of_draw(self) -> Tensor:
        """The log of the posterior probability of what `draw` last gave."""
        return sum_in_float64(
            logits.log_softmax(0).gather(0, at[None]) for logits, at in self._choices
        )

    def log_total(self) -> Tensor:
        """The joint log-density of `factors`, with the enumerated sites summed out."""
        return sum_in_float64(self._remainders)

    def left_out_weights(self, names: Iterable[str]) -> dict[str, Tensor]:
        """For these observed sites, log p(z | all points) - log p(point | z), at each point.

        Over the enumerated z that is their posterior without the point, and its sum is one over
        the point's density given all the others.
        """
        factors = {
            name: f._replace(log_prob=f.log_prob.double().nan_to_num(math.nan, neginf=_IMPOSSIBLE))
            for name, f in self.factors.items()
        }
        joints = _eliminate(self._variables, factors.values())[0]
        posteriors: dict[int, _Factor] = {}  # Of the variables of each joint.

        def posterior_of(keys: tuple[int, ...]) -> Tensor:
            first_gone = next(key for key in joints if key in keys)
            log_prob, variables, _ = posteriors[first_gone]
            others = [dim for dim, key in enumerate(variables) if key not in keys]
            return log_prob.logsumexp(others) if others else log_prob

        for key, (joint, keys, plates) in reversed(joints.items()):
            log_prob = joint.log_softmax(keys.index(key))
            if others := tuple(other for other in keys if other != key):
                log_prob = log_prob + posterior_of(others).unsqueeze(keys.index(key))
            posteriors[key] = _Factor(log_prob, keys, plates)
        return {n: posterior_of(factors[n].variables) - factors[n].log_prob for n in names}

    def log_likelihood(self, name: str, weights: Tensor) -> Tensor:
        """Each point's log-density given all the others, from the site's `left_out_weights`."""
        log_prob, keys, _ = self.factors[name]
        result = -weights.logsumexp(list(range(len(keys)))).to(log_prob.dtype)
        return result.masked_fill(result < _IMPOSSIBLE / 2, -math.inf)

    def predict(self, name: str, weights: Tensor) -> Tensor:
        """Draw each point anew, given all the others, from the site's `left_out_weights`."""
        site, keys = self._sites[name], self.factors[name].variables
        fn, points = site["fn"], weights.shape[len(keys) :]
        dim_of = {key: dim for dim, key in enumerated_dims(site).items()}
        dims = [dim_of[key] for key in keys]
        shape = [1] * (-min(dims) - len(points)) + [*points]
        for dim, size in zip(dims, weights.shape):
            shape[dim] = size
        draws = fn.expand(torch.broadcast_shapes(shape, points_shape(site))).sample()
        draws = draws.movedim([dim - len(fn.event_shape) for dim in dims], [*range(len(keys))])
        # Points that share an enumerated site should agree on it, as far as their weights allow.
        own = {dim for key in keys for _, dim in self._variables[key].plates}
        noise_shape = [points[dim] if dim in own else 1 for dim in range(-len(points), 0)]
        index = choose(weights.flatten(0, len(keys) - 1), noise_shape)
        index = index[None, ..., *[None] * len(fn.event_shape)].expand(1, *points, *fn.event_shape)
        return draws.reshape(-1, *index.shape[1:]).gather(0, index)[0]


def _look_up(support: Tensor, index: Tensor) -> Tensor:
    return support.index_select(0, index.flatten()).reshape(index.shape + support.shape[1:])


def _own_dim(site: Site) -> int | None:
    return None if site["is_observed"] else own_enumerated_dim(site)


def _plates(site: Site) -> Plates:
    return frozenset((frame.name, dim) for dim, frame in plates_by_dim(site).items())


def _variable(site: Site, nesting: int) -> _EnumeratedSite:
    shape, plates = site["fn"].batch_shape, _plates(site)
    undeclared = set(range(-min(nesting, len(shape)), 0)) - {dim for _, dim in plates}
    if any(shape[dim] > 1 for dim in undeclared):
        raise ValueError(
            f"The enumerated site {site['name']!r} has a batch dimension that no plate declares, "
            "so its posterior cannot be drawn. Put it in a `pyro.plate`."
        )
    return _EnumeratedSite(site["name"], site["value"].reshape(-1, *site["fn"].event_shape), plates)


def _factor(site: Site, nesting: int) -> _Factor:
    """A site's log-density. As in `TraceEnum_ELBO`, it has no scale, and a prior has no mask."""
    log_prob, own_dim = site["fn"].log_prob(site["value"]), _own_dim(site)
    if own_dim is None:
        log_prob = scale_and_mask(log_prob, mask=site["mask"])
    if between := get_provenance(log_prob):
        raise ValueError(
            f"The site {min(between)!r} lies between an enumerated site and {site['name']!r}, and "
            "has no value, so the enumerated site's posterior is unknown. Observe it, enumerate "
            "it, or give it to the guide."
        )
    if own_dim is not None:
        log_prob = torch.broadcast_tensors(log_prob, log_prob.new_empty(site["fn"].batch_shape))[0]
    log_prob = log_prob[(None,) * (nesting - log_prob.dim())]
    outer = range(-log_prob.dim(), -nesting)
    dims = [dim for dim in outer if log_prob.shape[dim] > 1 or dim == own_dim]
    dims.sort(key=enumerated_dims(site).__getitem__)
    log_prob = log_prob.movedim(dims, list(range(len(dims))))
    shape = log_prob.shape[: len(dims)] + log_prob.shape[log_prob.dim() - nesting :]
    keys = tuple(enumerated_dims(site)[dim] for dim in dims)
    return _Factor(log_prob.reshape(shape), keys, _plates(site))


def _eliminate(
    variables: dict[int, _EnumeratedSite], factors: Iterable[_Factor]
) -> tuple[dict[int, _Factor], list[Tensor]]:
    """Sum out each variable in turn.

    Gives the joint density of each with those that were still left, and the terms of the total.
    """
    # Inner plates go first, and then later sites, so that a chain or a tree stays small.
    order = sorted(variables, key=lambda key: (len(variables[key].plates), key), reverse=True)
    rank = {key: position for position, key in enumerate(order)}
    waiting: dict[int, list[_Factor]] = defaultdict(list)

    def file(factor: _Factor) -> None:
        waiting[min(factor.variables, key=rank.__getitem__)].append(factor)

    for factor in factors:
        file(factor)
    joints, remainders = {}, []
    for key in order:
        parts, (name, _, plates) = waiting.pop(key), variables[key]
        keys = tuple(sorted({other for part in parts for other in part.variables}))
        is_tree = all(variables[other].plates <= plates for other in keys)
        if not (is_tree and all(plates <= part.plates for part in parts)):
            raise ValueError(
                f"The enumerated site {name!r} affects a site outside its plates, or together with "
                "a site of other plates, so its posterior cannot be drawn. Give it to the guide."
            )
        joint = reduce(torch.add, (_aligned(part, keys, plates) for part in parts))
        joints[key] = _Factor(joint, keys, plates)
        message = joint.logsumexp(keys.index(key))
        if others := tuple(other for other in keys if other != key):
            # Only differences matter, and along a chain a growing total would round them away.
            peak = message.detach().amax(list(range(len(others))), keepdim=True)
            file(_Factor(message - peak, others, plates))
        remainders.append(peak if others else message)
    return joints, remainders


def _aligned(factor: _Factor, keys: tuple[int, ...], plates: Plates) -> Tensor:
    """Its log-density with a dimension for each of `keys`, and summed over any other plates."""
    log_prob, kept = factor.log_prob, {dim for _, dim in plates}
    inner = range(len(factor.variables) - log_prob.dim(), 0)
    if summed := [dim for dim in inner if dim not in kept and log_prob.shape[dim] != 1]:
        log_prob = log_prob.sum(summed, keepdim=True)
    return log_prob[tuple(slice(None) if key in factor.variables else None for key in keys)]
