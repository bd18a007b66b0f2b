"""The first three workloads in NumPyro."""

import time

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoNormal

from benchmarks import workloads
from benchmarks.measure import Contender


def eight_schools(effect, error):
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = numpyro.sample("spread", dist.HalfCauchy(5.0))
    with numpyro.plate("schools", 8):
        offset = numpyro.sample("offset", dist.Normal(0.0, 1.0))
        numpyro.sample("effect", dist.Normal(mean + spread * offset, error), obs=effect)


def hierarchical(x, group, y):
    weight = numpyro.sample("weight", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("groups", 100):
        intercept = numpyro.sample("intercept", dist.Normal(mean, spread))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weight + intercept[group]), obs=y)


def spatial_counts(counts, signatures):
    gene_plate = numpyro.plate("genes", counts.shape[1], dim=-1)
    with gene_plate:
        gain = numpyro.sample("gain", dist.Gamma(3.0, 3.0))
        noise = numpyro.sample("noise", dist.Exponential(3.0))
        background = numpyro.sample("background", dist.Gamma(1.0, 10.0))
    with numpyro.plate("spots", len(counts), dim=-2):
        depth = numpyro.sample("depth", dist.Gamma(20.0, 20.0))
        with numpyro.plate("types", len(signatures), dim=-1):
            abundance = numpyro.sample("abundance", dist.Gamma(1.0, 2.0))
        mean = ((abundance @ signatures) * gain + background) * depth
        with gene_plate:
            numpyro.sample("counts", dist.GammaPoisson(noise**-2, noise**-2 / mean), obs=counts)


def _start(name: str, rate: float) -> tuple:
    model = globals()[name]
    args = [jnp.asarray(tensor.cpu().numpy()) for tensor in getattr(workloads, name)()[2]]
    guide = AutoNormal(model, init_loc_fn=init_to_feasible)
    return SVI(model, guide, numpyro.optim.Adam(rate), Trace_ELBO()), args


def run(name: str, steps: int, rate: float) -> dict:
    """The whole of `SVI.run` without a bar, which is one scan."""
    svi, args = _start(name, rate)
    start = time.perf_counter()
    result = svi.run(jax.random.PRNGKey(0), steps, *args, progress_bar=False)
    result.losses.block_until_ready()
    return {"total": time.perf_counter() - start}


def contender(name: str) -> Contender:
    def build():
        svi, args = _start(name, 1e-3)
        state, update = svi.init(jax.random.PRNGKey(0), *args), jax.jit(svi.update)

        def step():
            nonlocal state
            state, loss = update(state, *args)
            return float(loss)  # As Pyro's step does.

        return step

    return Contender(build)
