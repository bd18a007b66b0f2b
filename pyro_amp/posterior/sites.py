"""The sample sites of a trace, and what kind each is."""

from collections.abc import Iterable
from functools import reduce
from typing import TypedDict, cast

import torch
from pyro.distributions import Delta, MaskedDistribution, TorchDistribution, Unit
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine import Trace
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Independent

from pyro_amp._internal._upstream import is_deterministic

# A key in a site's `infer` dict: its value, or a plate's rows, did not come by chance.
IS_GIVEN = "pyro_amp_is_given"


class Site(TypedDict):
    """The fields of Pyro's `Message` that we use, with their types at a sample site."""

    type: str
    name: str
    fn: TorchDistribution
    value: Tensor
    is_observed: bool
    infer: dict
    mask: Tensor | bool | None
    scale: Tensor | float
    cond_indep_stack: tuple[CondIndepStackFrame, ...]
    done: bool


def is_plate(site: Site) -> bool:
    """Whether its value is the rows of a plate."""
    return site_is_subsample(site)  # type: ignore[arg-type]


def plate_size(plate: Site) -> int:
    """The number of rows before any subsampling."""
    return plate["fn"].size


def plates_by_dim(site: Site) -> dict[int, CondIndepStackFrame]:
    """The vectorized plates around a site, by their batch dimension."""
    return {frame.dim: frame for frame in site["cond_indep_stack"] if frame.dim is not None}


def points_shape(site: Site) -> torch.Size:
    """The shape of its log-density. Data may have more batch dimensions than their distribution."""
    value = torch.as_tensor(site["value"])
    own = value.shape[: max(value.dim() - len(site["fn"].event_shape), 0)]
    return torch.broadcast_shapes(site["fn"].batch_shape, own)


def nesting_of(trace: Trace) -> int:
    """How many batch dimensions its random sites take, in plates or not."""
    sites = [site for site in sample_sites(trace).values() if not is_deterministic(site)]
    return max((len(points_shape(site)) for site in sites), default=0)


def sum_in_float64(log_probs: Iterable[Tensor]) -> Tensor:
    """The sum of all elements, in float64, since float32 rounds a million to sixteenths."""
    sums = [log_prob.double().sum() for log_prob in log_probs]
    return reduce(torch.add, sums) if sums else torch.zeros((), dtype=torch.float64)


def _nodes(trace: Trace) -> dict[str, Site]:
    return cast(dict[str, Site], trace.nodes)


def sample_sites(trace: Trace) -> dict[str, Site]:
    """The sites of `pyro.sample` and `pyro.deterministic`, by name."""
    sites = _nodes(trace).items()
    return {k: s for k, s in sites if s["type"] == "sample" and not is_plate(s)}


def plate_sites(trace: Trace) -> dict[str, Site]:
    """The sites whose values are the rows of plates, by name."""
    return {name: site for name, site in _nodes(trace).items() if is_plate(site)}


def _core(fn: Distribution) -> Distribution:
    while isinstance(fn, Independent | MaskedDistribution | ExpandedDistribution):
        fn = fn.base_dist
    return fn


def is_point_mass(site: Site) -> bool:
    """Whether its value is computed, as that of a deterministic or reparameterized site is."""
    return isinstance(_core(site["fn"]), Delta)


def is_factor(site: Site) -> bool:
    return isinstance(_core(site["fn"]), Unit)


def is_data(site: Site) -> bool:
    return site["is_observed"] and not is_point_mass(site)


def is_evidence(site: Site) -> bool:
    """Whether its value was there before the model ran: data, or a draw of the guide's."""
    return site["is_observed"] or IS_GIVEN in site["infer"]


def is_left_out(site: Site) -> bool:
    """Whether it is marked for enumeration, and nothing has given it a value."""
    return bool(site["infer"].get("enumerate")) and not is_evidence(site)


def up_to_last_evidence(trace: Trace) -> list[Site]:
    """The random sites that evidence may bear on. For later ones the prior is the posterior."""
    sites = [site for site in sample_sites(trace).values() if not is_deterministic(site)]
    while sites and not is_evidence(sites[-1]):
        sites.pop()
    return sites


def varies_with_enumeration(site: Site, nesting: int) -> bool:
    """Whether its distribution has dimensions to the left of the `nesting` that plates take."""
    shape = site["fn"].batch_shape
    return any(size > 1 for size in shape[: max(len(shape) - nesting, 0)])
