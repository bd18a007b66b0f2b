"""NUTS in effective samples per CPU second, with warm-up and compiling counted.

Run `python -m benchmarks nuts`. It needs the extras `nuts` and `numpyro`.
"""

import os
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from unittest import mock

import numpy as np
import pyro
import torch
from pyro.infer import MCMC, NUTS

import pyro_amp
from benchmarks import workloads
from benchmarks.measure import table, threads
from pyro_amp.jit.backends import c

Draws = dict[str, np.ndarray]  # By chain and draw.
CHAINS, DRAWS, WARMUP = 4, 1000, 400
SEEDS = range(3)  # One run's effective samples can be half another's.
WORKLOADS = "eight_schools", "hierarchical"


def _cpu_seconds() -> float:
    """Of all threads, and of the C compiler."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _with_pyro(name: str, model: Callable, args: tuple) -> Draws:
    """One chain, to save minutes. Pyro compiles nothing, so more chains have the same rate."""
    mcmc = MCMC(NUTS(model), DRAWS, WARMUP, disable_progbar=True)
    mcmc.run(*args)
    return {site: value.numpy() for site, value in mcmc.get_samples(group_by_chain=True).items()}


def _with_numpyro(name: str, model: Callable, args: tuple) -> Draws:
    import jax
    import numpyro.infer

    from benchmarks import numpyro_workloads

    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(getattr(numpyro_workloads, name)),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method="vectorized" if name == "eight_schools" else "sequential",
        progress_bar=False,
    )
    mcmc.run(
        jax.random.PRNGKey(torch.initial_seed()), *(jax.numpy.asarray(arg.numpy()) for arg in args)
    )
    return {
        site: np.asarray(value) for site, value in mcmc.get_samples(group_by_chain=True).items()
    }


def _with_pyro_amp(name: str, model: Callable, args: tuple) -> Draws:
    c._linked.cache_clear()
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, PYRO_AMP_CACHE_DIR=empty),
        mock.patch.dict(c.library._loaded, clear=True),  # Each seed pays for compiling.
    ):
        result = pyro_amp.nuts(
            model, args, num_samples=DRAWS, warmup_steps=WARMUP, num_chains=CHAINS, progress=False
        )
    assert result["sample_stats"].attrs["backend"] != "eager"
    return {site: value.values for site, value in result["posterior"].items()}


SAMPLERS = {"Pyro": _with_pyro, "NumPyro": _with_numpyro, "pyro_amp": _with_pyro_amp}


def _effective_samples(draws: Draws) -> np.ndarray:
    """For each latent value. Each chain is judged alone, as Pyro's one has to be."""
    import arviz

    flat = np.concatenate([value.reshape(*value.shape[:2], -1) for value in draws.values()], -1)
    return sum(arviz.ess({"x": chain[None]})["x"].values for chain in flat)


def _run(name: str, sample: Callable, seed: int) -> tuple[float, float, float]:
    """The seconds, and the median and the worst latent's effective samples in each."""
    pyro.set_rng_seed(0)
    model, _, args = getattr(workloads, name)()
    pyro.set_rng_seed(seed)
    start = _cpu_seconds()
    with threads(1), warnings.catch_warnings(action="ignore"):
        draws = sample(name, model, args)
    seconds = _cpu_seconds() - start
    sizes = _effective_samples(draws)
    return seconds, np.median(sizes) / seconds, sizes.min() / seconds


def speed() -> None:
    """Bulk effective samples of the median latent value and of the worst, from an empty cache."""
    import numpyro  # noqa: F401  # No import is counted.
    import nutpie  # noqa: F401
    import torch._dynamo  # noqa: F401

    rows = []
    for name in WORKLOADS:
        rates = {}
        for label, sample in SAMPLERS.items():
            runs = [_run(name, sample, seed) for seed in SEEDS]
            seconds, *medians = np.median(runs, axis=0)
            rates[label] = np.array(medians)
            gains = rates[label] / rates["Pyro"]
            cells = [f"{rate:,.1f} ({gain:,.0f}x)" for rate, gain in zip(rates[label], gains)]
            rows.append([name, label, f"{seconds:.1f}", *cells])
    header = ["Workload", "NUTS of", "CPU seconds", "Median latent", "Worst latent"]
    table("Effective samples per CPU second", header, rows)
