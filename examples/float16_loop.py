"""A hand-written float16 loop with a GradScaler, whose guide gains a parameter in mid-run."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import nn

from pyro_amp import AmpTraceELBO
from pyro_amp.optim import Adam

device = "cuda" if torch.cuda.is_available() else "cpu"
pyro.set_rng_seed(0)
data = torch.randn(128, 64, device=device)
encoder = nn.Linear(64, 64).to(device)


def model(x, learn_scale):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(x.new_zeros(64), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(z, 1.0).to_event(1), obs=x)


def guide(x, learn_scale):
    pyro.module("encoder", encoder)
    scale = pyro.param("log_scale", x.new_zeros(())).exp() if learn_scale else 1.0
    with pyro.plate("rows", len(x)):
        pyro.sample("z", dist.Normal(encoder(x), scale).to_event(1))


elbo = AmpTraceELBO(dtype=torch.float16)
optim = Adam({"lr": 0.01}, {"clip_global_norm": 1e4})
optim.register_param_hook(lambda name, param: print(f"step {step}: met {name}"))
scaler = torch.amp.GradScaler(device)

for step in range(300):
    with poutine.trace(param_only=True) as capture:
        loss = elbo.differentiable_loss(model, guide, data, step >= 100)
    params = [site["value"].unconstrained() for site in capture.trace.nodes.values()]
    scaler.scale(loss).backward()
    optim(params, grad_scaler=scaler)
    scaler.update()
    for param in params:
        param.grad = None

scale = pyro.param("log_scale").exp().item()
print(f"The late parameter gives a scale of {scale:.3f}; the exact one is {0.5**0.5:.3f}.")
print(f"The scaler skipped {optim.skipped_steps} steps on its way to {scaler.get_scale():g}.")
assert abs(scale - 0.5**0.5) < 0.03
