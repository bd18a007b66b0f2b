"""Finding the first site at which a step stopped being finite."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pyro
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import as_on_the_cpu


class _SiteCollector(ParamCollector):
    """Collects the parameters and sample sites used inside it, also up to an error."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: list[Message] = []

    def _process_message(self, msg: Message) -> None:
        # Noted before sampling, which may itself fail.
        if msg["type"] == "sample" and not site_is_subsample(msg):
            self.sites.append(msg)


def _log_probs(site: Any) -> Iterator[Tensor]:
    # A Messenger guide has swapped the prior for the posterior.
    for fn in (site["fn"], site["infer"].get("prior")):
        if fn is not None:
            log_prob = fn.log_prob(site["value"], *site["args"], **site["kwargs"])
            yield scale_and_mask(log_prob, site["scale"], site["mask"]).sum()


def _arguments(fn: Callable | torch.distributions.Distribution) -> Iterator[Tensor]:
    for value in getattr(fn, "__dict__", {}).values():
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, torch.distributions.Distribution):
            yield from _arguments(value)


def _describe(log: _SiteCollector) -> str | None:
    for name, param in log.params.items():
        if not all_finite([param.detach().clone()]):
            return f"the parameter {name!r} is not finite"
    for site in log.sites:
        name, value = str(site["name"]), site["value"]
        if value is None:
            is_at_fault = not all(tensor.isfinite().all() for tensor in _arguments(site["fn"]))
            return (
                f"site {name!r} has a distribution with non-finite arguments"
                if is_at_fault
                else None
            )
        is_finite = all(log_prob.isfinite() for log_prob in _log_probs(site))
        if not is_finite:
            if isinstance(value, Tensor) and not value.isfinite().all():
                kind = "observed" if site["is_observed"] else "sampled"
                return f"site {name!r} has a non-finite {kind} value"
            return f"site {name!r} has a non-finite log-probability"
    params = {name: param for name, param in log.params.items() if param.requires_grad}
    for site in log.sites:
        for log_prob in _log_probs(site):
            if params and log_prob.requires_grad:
                grads = torch.autograd.grad(
                    log_prob, list(params.values()), retain_graph=True, allow_unused=True
                )
                for name, grad in zip(params, grads):
                    if grad is not None and not all_finite([grad]):
                        return f"site {site['name']!r} gives {name!r} a non-finite gradient"
    return None


def first_fault(evaluate: Callable[[], object], torch_state: dict[str, Tensor]) -> str | None:
    """Describe the first parameter or site that is not finite, if there is one.

    It runs `evaluate` again on the draws that it had from `torch_state`, and changes nothing.
    """
    with (
        Sandbox(),
        as_on_the_cpu(),
        pyro.validation_enabled(False),  # So that the run gets as far as the site.
        warnings.catch_warnings(action="ignore"),
    ):
        random_state.set_torch_state(torch_state)
        log = _SiteCollector()
        try:
            try:
                with log:
                    evaluate()
            except (ValueError, RuntimeError):
                pass  # The sites up to the failure tell the story.
            return _describe(log)
        except (ValueError, RuntimeError, IndexError):  # The trouble is of another kind.
            return None
