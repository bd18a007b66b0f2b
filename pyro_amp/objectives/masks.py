"""Keeping masked observations out of the gradient.

Pyro masks a log-probability after computing it, and in backward, zero times NaN is NaN.
"""

from typing import Any

import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.ops import packed
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import Independent, transform_to

from pyro_amp._internal._upstream import DIM_TO_SYMBOL, mask_of


def _masks(site: Any) -> list[Tensor]:
    """The site's masks, each with a dimension for every one of the value."""
    fn, found = site["fn"], [(site["mask"], site["fn"])]
    while isinstance(fn, Independent | MaskedDistribution):
        found += [(mask_of(fn), fn)] if isinstance(fn, MaskedDistribution) else []
        fn = fn.base_dist
    return [m[(..., *[None] * len(fn.event_shape))] for m, fn in found if isinstance(m, Tensor)]


def _harmless_value(fn: Any, value: Tensor) -> Tensor:
    zeros, support = torch.zeros_like(value), fn.support
    if not support.is_discrete:
        transform = transform_to(support)
        return transform(value.new_zeros(transform.inverse_shape(value.shape))).detach()
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return zeros + getattr(support, "lower_bound", 0)


def _rescore(site: Any) -> None:
    """Score a site again with harmless values under its masks, if it has bad ones."""
    value, fn = site["value"], site["fn"]
    if not (isinstance(value, Tensor) and value.is_floating_point() and (masks := _masks(site))):
        return
    if (unscaled := site.get("unscaled_log_prob")) is None:
        unscaled = fn.log_prob(value, *site["args"], **site["kwargs"])
    is_clean = value.isfinite().all() & unscaled.isfinite().all()
    try:  # A masked distribution has hidden its log-probabilities already.
        if is_clean & fn.support.check(value).all():
            return
        harmless = _harmless_value(fn, value)
    except (NotImplementedError, AttributeError, ValueError):  # It declares no usable support.
        if is_clean:
            return
        harmless = torch.zeros_like(value)
    for mask in masks:
        value = value.where(mask, harmless)
    unscaled = site["unscaled_log_prob"] = fn.log_prob(value, *site["args"], **site["kwargs"])
    site["log_prob"] = scale_and_mask(unscaled, site["scale"], site["mask"])
    site["log_prob_sum"] = site["log_prob"].sum()
    for key in ("log_prob", "unscaled_log_prob") if "packed" in site else ():
        site["packed"][key] = packed.pack(site[key], site["infer"][DIM_TO_SYMBOL])


def drop_masked_values(trace: Trace) -> None:
    """Keep the masked values of a trace's observed sites out of the gradient."""
    for name in trace.observation_nodes:
        _rescore(trace.nodes[name])


class MaskedValues(Messenger):
    """Does `drop_masked_values` for the traces that a function makes inside it."""

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["is_observed"]:
            _rescore(msg)
