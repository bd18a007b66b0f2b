"""Looking at the sites of one run of the guide and the model, on fixed noise."""

import math
import warnings
from contextlib import suppress

import pyro
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from pyro_amp._internal.params import run_pair
from pyro_amp.train.fit.monitor import on_fixed_noise
from pyro_amp.train.stepper import Stepper


class _SiteLog(Messenger):
    def __init__(self) -> None:
        self.sites: list[dict] = []

    def _pyro_post_sample(self, msg: Message) -> None:
        if not site_is_subsample(msg):
            self.sites.append(dict(msg))


def _sites(stepper: Stepper, args: tuple, kwargs: dict) -> list[dict]:
    """Collect as many sites as the run reaches: parameters under trial may make it fail."""
    with (
        _SiteLog() as log,
        torch.enable_grad(),
        pyro.validation_enabled(False),
        warnings.catch_warnings(action="ignore"),
        suppress(ValueError, RuntimeError),
    ):
        on_fixed_noise(stepper, lambda: run_pair(*stepper.functions(), args, kwargs))
    return log.sites


def costliest_site(stepper: Stepper, args: tuple, kwargs: dict) -> str:
    """Names the site with the largest term of the loss."""
    costs: dict[str, float] = {}
    for site in _sites(stepper, args, kwargs):
        with suppress(ValueError, RuntimeError), pyro.validation_enabled(False):
            term = scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])
            size = term.sum().abs().nan_to_num(math.inf, math.inf).item()
            costs[site["name"]] = max(size, costs.get(site["name"], 0))
    return f"site {max(costs, key=costs.__getitem__)!r}" if costs else "the code before any site"


def guide_moments(stepper: Stepper, args: tuple, kwargs: dict) -> dict[str, tuple[Tensor, Tensor]]:
    """The mean and sd of each latent site whose distribution in the guide knows them."""
    first: dict[str, Distribution] = {}  # The guide runs before the model.
    for site in _sites(stepper, args, kwargs):
        if not site["is_observed"]:
            first.setdefault(site["name"], site["fn"])
    moments = {}
    for name, fn in first.items():
        while hasattr(fn, "base_dist"):  # Before any transform, as an autoguide holds it.
            fn = fn.base_dist
        with suppress(NotImplementedError, AttributeError, RuntimeError):
            if fn.has_rsample and fn.stddev.any():
                moments[name] = fn.mean.clone(), fn.stddev.clone()
    return moments
