"""Noticing a low-precision output that is too coarse for the likelihood it feeds."""

import torch
from pyro.poutine import Trace
from torch import Tensor


@torch.no_grad()
def coarse_site(model_trace: Trace, dtype: torch.dtype) -> str | None:
    """The first observed site whose location lies on a grid about as wide as its scale."""
    for name in model_trace.observation_nodes:
        fn = model_trace.nodes[name]["fn"]
        while isinstance(fn, torch.distributions.Independent):
            fn = fn.base_dist
        loc, scale = vars(fn).get("loc"), vars(fn).get("scale")
        if not (isinstance(loc, Tensor) and isinstance(scale, Tensor) and loc.requires_grad):
            continue
        came_from_a_low_layer = loc.numel() >= 32 and loc.to(dtype).to(loc.dtype).equal(loc)
        if came_from_a_low_layer and (loc.abs() * torch.finfo(dtype).eps / scale).mean() > 1:
            return name
    return None
