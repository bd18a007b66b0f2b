"""Guides such as `AutoNormalMessenger`, which take any site without an observation for a latent."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

from pyro import poutine
from pyro.distributions import Distribution
from pyro.poutine.guide import GuideMessenger
from torch import Tensor, nn


def observed_sites(guide: Callable) -> set[str]:
    """The sites that were observed in the last call of a Messenger guide."""
    guide = poutine.unwrap(guide)
    if not isinstance(guide, GuideMessenger) or "trace" not in vars(guide):
        return set()
    return {name for name, site in guide.trace.nodes.items() if site.get("is_observed")}


def without_parameters(sites: Collection[str], param_names: Collection[str]) -> set[str]:
    """Leave out the sites that were observed in some steps only, and so were trained too."""
    return {site for site in sites if not any(name.endswith(f".{site}") for name in param_names)}


@contextmanager
def as_trained(guide: Callable | None) -> Iterator[None]:
    """Have a Messenger guide leave to the model the sites that were observed in training."""
    guide = None if guide is None else poutine.unwrap(guide)
    if not isinstance(guide, GuideMessenger) or not (observed := observed_sites(guide)):
        yield
        return
    fields, trace = vars(guide), guide.trace
    params = guide.named_parameters() if isinstance(guide, nn.Module) else ()
    observed = without_parameters(observed, [n.removesuffix("_unconstrained") for n, _ in params])
    stand_in = _stand_in(weakref.ref(guide), frozenset(observed))
    fields.setdefault("get_posterior", stand_in)  # A loaded guide has its own.
    try:
        yield
    finally:
        fields["trace"] = trace  # The next call must learn the same from it.
        if fields["get_posterior"] is stand_in:
            del fields["get_posterior"]


@lru_cache(maxsize=16)  # The same object each time, so that a recorded draw stays valid.
def _stand_in(guide: weakref.ref, observed: frozenset[str]) -> Callable:
    return partial(_get_posterior, guide, observed)


def _get_posterior(
    guide: Callable, observed: frozenset[str], name: str, prior: Distribution
) -> Distribution | Tensor:
    return prior if name in observed else type(guide()).get_posterior(guide(), name, prior)
