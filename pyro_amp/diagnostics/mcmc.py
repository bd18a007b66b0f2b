"""`nuts`: the model's compiled log-density, under nutpie's sampler."""

import ctypes
import math
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro
import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import HANDLER_STACK
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.diagnostics import scoring
from pyro_amp.diagnostics.coordinates import Unsuitable
from pyro_amp.diagnostics.density import FLAT, IMPOSSIBLE, Density
from pyro_amp.diagnostics.export import Export
from pyro_amp.diagnostics.start import find_density, find_start
from pyro_amp.jit import Jit
from pyro_amp.jit.frozen import freeze
from pyro_amp.objectives.compiling import PYRO_WITH_GRADIENTS
from pyro_amp.posterior.datasets import require

if TYPE_CHECKING:
    from arviz import InferenceData

WARMUP_STEPS, HIGHEST_R_HAT, MOST_POINTWISE_BYTES = 400, 1.01, 10**8
_GRADIENTS_A_DRAW = 10  # A low guess, by which the back end is chosen.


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

    It warns of divergences and of chains that disagree. This needs `pip install "pyro_amp[nuts]"`.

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
    draws = scoring.check_count("num_samples", num_samples, 1)
    chains = scoring.check_count("num_chains", num_chains, 1)
    warmup_steps = WARMUP_STEPS if warmup_steps is None else warmup_steps
    warmup = scoring.check_count("warmup_steps", warmup_steps, 1)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
    args, kwargs = as_arguments(args), dict(kwargs or {})
    seed = int(torch.randint(2**62, ())) if seed is None else scoring.check_count("seed", seed, 0)
    seed %= 2**63

    with _isolated():
        random_state.seed(seed)
        with scoring.noting_arrays(args, kwargs):
            density, start = find_density(model, args, kwargs, guide)
            # What cannot be exported should be refused before the wait.
            Export(density.as_draw(), {FLAT: start[None]}, 1)
        target = _Target(density, guide, start, chains * (warmup + draws) * _GRADIENTS_A_DRAW)
        if progress and target.reason:
            print(f"pyro_amp: NUTS runs uncompiled: {target.reason}", file=sys.stderr)
        run = target.sample(
            draws=draws,
            tune=warmup,
            chains=chains,
            seed=seed,
            progress_bar=progress,
            target_accept=target_accept,
        )
        random_state.seed(seed)
        flat = torch.from_numpy(run["posterior"]["flat"].values).flatten(0, 1).to(start.device)
        export = Export(density.as_draw(), {FLAT: flat}, len(flat))
        is_small = export.pointwise_bytes <= MOST_POINTWISE_BYTES
        groups = export.groups(chains, is_small and not scoring.scaled(export.data.values()))
    statistics = run["sample_stats"].rename({"logp": "lp", "depth": "tree_depth"})
    statistics.attrs["backend"] = target.backend
    if target.reason:
        statistics.attrs["uncompiled_because"] = target.reason
    result = arviz.InferenceData(**groups, sample_stats=statistics)
    _warn_of_trouble(result, list(density.slots))
    return result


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


class _Target:
    """The density as nutpie calls it, from a thread of its own.

    Attributes:
        backend: What computes it: a back end's name, or "eager".
        reason: Why it is not compiled, if it is not.
    """

    def __init__(self, density: Density, guide: Callable | None, start: Tensor, runs: int) -> None:
        self._density, self._guide, self._device = density, guide, start.device
        self._point = start.cpu().clone()
        self._numbers = self._point.numpy()
        self._lock = threading.Lock()  # There is one point, and Pyro has one stack of handlers.
        self._error: Exception | None = None  # nutpie would keep only its text.
        jit = Jit(Density.with_gradient, PYRO_WITH_GRADIENTS, mode="auto")
        self._compiled = None
        if start.is_cpu:
            self._compiled = freeze(jit, (density, self._point), self._point, runs)
        self.backend = self._compiled.backend if self._compiled else "eager"
        self.reason = None if self._compiled else jit.reporter.reason if start.is_cpu else "it is on a GPU"

    def sample(self, **settings: float) -> "InferenceData":
        """Run the chains. The result has their points as the variable "flat"."""
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

        size = len(self._numbers)
        model = from_pyfunc(
            size,
            lambda: self._log_density,
            lambda *seeds: lambda point: {"flat": np.array(point)},
            [np.dtype(np.float64)],
            [(size,)],
            ["flat"],
            make_initial_point_fn=self._start,
        )
        # Without blocking, an interrupt reaches us, in place of chains padded with NaN.
        sampler = nutpie.sample(model, cores=1, save_warmup=False, blocking=False, **settings)  # type: ignore[call-overload]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "More chains")  # Its guess at a slip of axes.
                return sampler.wait()
        except BaseException as error:
            cause, self._error = self._error, RuntimeError("The run has ended.")
            with self._lock:  # After this, no chain enters the model again.
                raise cause or error from None

    def _start(self, seed: int) -> np.ndarray:
        # Python makes and frees its state for a foreign thread around each call, which takes as
        # long as a small gradient. A reference that is never given back keeps that state alive.
        ctypes.pythonapi.PyGILState_Ensure()
        with self._lock:
            return self._in_python(self._find_start, seed)

    def _find_start(self, seed: int) -> Tensor:
        random_state.seed_torch(seed)
        return find_start(self._density, self._guide)

    def _log_density(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        with self._lock:
            self._numbers[:] = point
            if self._compiled and not self._error and (found := self._compiled()) is not None:
                result = found.numpy()
            else:
                result = self._in_python(self._eager)
        return result[-1], result[:-1]

    def _eager(self) -> Tensor:
        """The gradient and the log-density. An impossible point has the density zero."""
        try:
            if self._point.isfinite().all():
                return self._density.with_gradient(self._point.to(self._device))
        except Unsuitable:
            raise
        except IMPOSSIBLE:
            pass
        return self._point.new_full((len(self._point) + 1,), -math.inf)

    def _in_python(self, function: Callable[..., Tensor], *args: int) -> np.ndarray:
        if self._error:
            raise self._error
        try:
            return function(*args).numpy(force=True)
        except Exception as error:
            self._error = error
            raise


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
