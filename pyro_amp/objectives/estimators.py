"""One particle's loss, and a surrogate whose gradient estimates the loss's gradient.

These are Pyro's estimators without its `.item()` calls, so that they need no host sync and can be
captured. Both results are plain numbers when there is nothing to score.
"""

from typing import Any

from pyro.distributions.util import is_identically_zero, scale_and_mask
from pyro.infer.util import check_fully_reparametrized, is_validation_enabled
from pyro.poutine import Trace
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import kl_divergence

from pyro_amp._internal._upstream import compute_dice_elbo, compute_log_r

Terms = tuple[Tensor | float, Tensor | float]  # The loss, and its surrogate.


def _samples(trace: Trace) -> dict[str, Message]:
    return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}


def trace_terms(model_trace: Trace, guide_trace: Trace) -> Terms:
    """The terms of `Trace_ELBO`."""
    loss = surrogate = -sum(site["log_prob_sum"] for site in _samples(model_trace).values())
    costs = None
    for site in _samples(guide_trace).values():
        parts = site["score_parts"]
        is_shared = surrogate is loss
        loss = loss + site["log_prob_sum"]
        has_score = not is_identically_zero(parts.score_function)
        if is_shared and not has_score and parts.entropy_term is parts.log_prob:
            surrogate = loss
            continue
        if not is_identically_zero(parts.entropy_term):
            surrogate = surrogate + parts.entropy_term.sum()
        if has_score:
            costs = compute_log_r(model_trace, guide_trace) if costs is None else costs
            cost = costs.sum_to(site["cond_indep_stack"])
            surrogate = surrogate - (cost * parts.score_function).sum()
    return loss, surrogate


def mean_field_terms(model_trace: Trace, guide_trace: Trace) -> Terms:
    """The terms of `TraceMeanField_ELBO`."""
    priors, posteriors = _samples(model_trace), _samples(guide_trace)
    loss: Tensor | float = 0.0
    for name, prior in priors.items():
        if prior["is_observed"]:
            loss = loss - prior["log_prob_sum"]
        elif name in posteriors:
            loss = loss + _divergence(posteriors[name], prior)
        else:
            raise ValueError(f"The mean-field ELBO needs the guide to sample {name!r} too.")
    for name, posterior in posteriors.items():
        if name not in model_trace:
            if not (posterior["infer"] or {}).get("is_auxiliary"):
                raise ValueError(
                    f"The guide samples {name!r} and the model does not. "
                    "Remove it, or mark it with infer={'is_auxiliary': True}."
                )
            _check_reparametrized(posterior)
            loss = loss + posterior["score_parts"].entropy_term.sum()
    return loss, loss


def _check_reparametrized(site: Message) -> None:
    if is_validation_enabled():
        check_fully_reparametrized(site)


def _divergence(posterior: Any, prior: Any) -> Tensor | float:
    """A site's KL divergence: exact where torch knows it, and otherwise from the draw."""
    _check_reparametrized(posterior)
    try:
        exact = kl_divergence(posterior["fn"], prior["fn"])
    except NotImplementedError:
        return posterior["score_parts"].entropy_term.sum() - prior["log_prob_sum"]
    exact = scale_and_mask(exact, posterior["scale"], posterior["mask"])
    if isinstance(exact, float | int):
        return exact * posterior["fn"].batch_shape.numel()
    return exact.sum()


def enumerated_terms(model_trace: Trace, guide_trace: Trace) -> Terms:
    """The terms of `TraceEnum_ELBO`."""
    loss = -compute_dice_elbo(model_trace, guide_trace)
    return loss, loss
