"""`nuts`: the model's compiled log-density, under nutpie's sampler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro
import torch

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import HANDLER_STACK
from pyro_amp._internal.counts import check_count
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.diagnostics import scoring
from pyro_amp.diagnostics.chains import Settings, run_chains
from pyro_amp.diagnostics.density import FLAT
from pyro_amp.diagnostics.export import Export
from pyro_amp.diagnostics.start import find_density
from pyro_amp.posterior.datasets import require

if TYPE_CHECKING:
    from arviz import InferenceData

WARMUP_STEPS, HIGHEST_R_HAT, MOST_POINTWISE_BYTES = 400, 1.01, 10**8


def nuts(
    model: Callable,
    args: Sequence = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    num_samples: int = 1000,
    warmup_steps: int | None = None,
    num_chains: int = 4,
    guide: Callable | None = None,
    seed: int | None = None,
    progress: bool = True,
    target_accept: float = 0.8,
) -> "InferenceData":
    """Sample the exact posterior with NUTS, and return ArviZ data with the sampler's statistics.

    The groups are those of `to_arviz`, less the predictions and the log-likelihood if data are
    scaled or those two would take over 100 MB. It warns of divergences and of chains that disagree.
    This needs `pip install "pyro_amp[nuts]"`.

    Args:
        args: Passed to the model. They must hold all the data, not a minibatch.
        kwargs: Passed to it too.
        num_samples: The draws that are kept of each chain.
        warmup_steps: The draws before those. By default 400.
        num_chains: How many chains to run, one after another.
        guide: A fitted guide, for each chain to start from a draw of.
        seed: Gives the same draws each time. By default it is drawn from torch's generator.
        progress: Whether to show a progress bar.
        target_accept: Closer to 1, steps are smaller, and fewer of them diverge.
    """
    require("nutpie", extra="nuts")
    arviz = require("arviz", extra="nuts")
    draws = check_count("num_samples", num_samples, 1)
    chains = check_count("num_chains", num_chains, 1)
    warmup_steps = WARMUP_STEPS if warmup_steps is None else warmup_steps
    warmup = check_count("warmup_steps", warmup_steps, 1)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
    args, kwargs = as_arguments(args), dict(kwargs or {})
    seed = int(torch.randint(2**62, ())) if seed is None else check_count("seed", seed, 0)
    seed %= 2**63

    with _isolated():
        random_state.seed(seed)
        with scoring.noting_arrays(args, kwargs):
            density, start = find_density(model, args, kwargs, guide)
            # What cannot be exported should be refused before the wait.
            Export(density.as_draw(), {FLAT: start[None]}, 1)
        settings = Settings(draws, warmup, chains, seed, progress, target_accept)
        density, run = run_chains(density, guide, start, settings)
        random_state.seed(seed)
        flat = torch.from_numpy(run["posterior"]["flat"].values).flatten(0, 1).to(start.device)
        export = Export(density.as_draw(), {FLAT: flat}, len(flat))
        if obstacle := _obstacle_to_pointwise(export):
            settings.tell(f"there are no predictions and no log-likelihood, since {obstacle}")
        groups = export.groups(chains, pointwise=not obstacle)
    statistics = run["sample_stats"].rename({"logp": "lp", "depth": "tree_depth"})
    result = arviz.InferenceData(**groups, sample_stats=statistics)
    _warn_of_trouble(result, list(density.places))
    return result


def _obstacle_to_pointwise(export: Export) -> str | None:
    if names := scoring.scaled(export.data.values()):
        return f"the observed site {names[0]!r} is scaled"
    if export.pointwise_bytes > MOST_POINTWISE_BYTES:
        return f"they would take {export.pointwise_bytes / 1e6:,.0f} MB"
    return None


@contextmanager
def _isolated() -> Iterator[None]:
    """Keep the caller's random state, parameters and handlers apart from the model's runs.

    Validation is on, since without it a density can be finite outside its support.
    """
    store, handlers = pyro.get_param_store(), HANDLER_STACK[:]
    HANDLER_STACK.clear()  # Pyro's MCMC blocks them too.
    try:
        with (
            Sandbox(),
            store.scope(store.get_state()),
            pyro.validation_enabled(True),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        HANDLER_STACK[:] = handlers


def _warn_of_trouble(result: "InferenceData", latents: list[str]) -> None:
    import arviz

    statistics, posterior = result["sample_stats"], result["posterior"]
    if count := int(statistics["diverging"].sum()):
        warn(
            f"{count:,} of {statistics['diverging'].size:,} draws ended in a divergence or outside "
            "the support, so part of the posterior may be missing. Raise `target_accept`, say to "
            "0.95, or reparameterize the model, say with `LocScaleReparam`."
        )
    if (length := posterior.sizes["draw"]) < 8:
        return
    draws = posterior[latents]
    if posterior.sizes["chain"] == 1:  # ArviZ wants two, so it gets the halves.
        halves = {k: np.stack(np.split(draws[k].values[0, length % 2 :], 2)) for k in latents}
        draws = arviz.convert_to_dataset(halves)
    with np.errstate(all="ignore"):  # Some elements are constant, as in a Cholesky factor.
        r_hats = arviz.rhat(draws)
    highest = {name: np.fmax.reduce(r_hats[name].values, None, initial=1) for name in latents}
    if names := [name for name, r_hat in highest.items() if r_hat > HIGHEST_R_HAT]:
        warn(
            f"R-hat is up to {max(highest.values()):.3f} for {some_of(names)}, where it should be "
            f"under {HIGHEST_R_HAT}: the chains disagree. Raise `num_samples`; if it stays high, "
            "the posterior has several modes or needs reparameterizing."
        )
