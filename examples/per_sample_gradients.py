"""Per-sample ELBO gradients, and ELBOs for a batch of guide parameters, through `vmap`."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from torch.func import grad, vmap

from pyro_amp import AmpTraceELBO, functional_call, materialize


def model(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


pyro.enable_validation(False)  # It branches on values, which vmap does not allow.
xs = torch.linspace(-1, 1, 5)
ys = 2 * xs
guide = AutoNormal(model)
materialize(model, guide, (xs[0], ys[0]))
elbo = AmpTraceELBO()(model, guide)
params = {name: param.detach() for name, param in elbo.named_parameters()}


def loss(params, x, y):
    torch.manual_seed(0)  # One draw for all, so that the results can be checked below.
    return functional_call(elbo, params, (x, y))


per_sample = vmap(grad(loss), (None, 0, 0), randomness="same")(params, xs, ys)
print("Gradient of the slope's mean, by sample:", per_sample["guide.locs.slope_unconstrained"])

candidates = {
    "guide.locs.slope": torch.linspace(0, 2, 5),
    "guide.scales.slope": torch.full((5,), 0.5),
}
losses = vmap(loss, (0, None, None), randomness="same")(candidates, xs[0], ys[0])
print("ELBO of five candidate guides:", -losses)

for index in range(5):
    alone = grad(loss)(params, xs[index], ys[index])
    torch.testing.assert_close({name: g[index] for name, g in per_sample.items()}, alone)
    candidate = {name: value[index] for name, value in candidates.items()}
    torch.testing.assert_close(losses[index], loss(candidate, xs[0], ys[0]))
print("Both agree with a loop.")
