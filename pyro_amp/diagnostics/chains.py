"""Running nutpie's chains on a `Density`, compiled, and in a precision that is fine enough."""

import ctypes
import itertools
import math
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp.diagnostics.density import IMPOSSIBLE, Density
from pyro_amp.diagnostics.scoring import Unsuitable
from pyro_amp.diagnostics.start import find_start
from pyro_amp.jit import Jit
from pyro_amp.jit.frozen import freeze
from pyro_amp.objectives.compiling import PYRO_WITH_GRADIENTS

if TYPE_CHECKING:
    from arviz import InferenceData

# With fewer numbers than this in its sites, a model is as fast in float64.
FEWEST_FOR_FLOAT32 = 2000
# In the log-density. It changes the probability of a region by at most as large a share.
LARGEST_ERROR = 0.01
_FIRST_CHECK, _DRAWS_A_CHECK = 32, 128
_SECONDS_A_LOOK = 0.1  # For an error in the chains' thread.
_GRADIENTS_A_DRAW = 10  # A low guess, by which the back end is chosen.


class Settings(NamedTuple):
    """Arguments of `nutpie.sample`."""

    draws: int
    tune: int
    chains: int
    seed: int
    progress_bar: bool
    target_accept: float

    def tell(self, message: str) -> None:
        """Print a note where the progress bar goes, if there is one."""
        if self.progress_bar:
            print(f"pyro_amp: {message}", file=sys.stderr)


class _TooCoarse(Exception):
    """The model's own precision gives another density than float64 does."""


def run_chains(
    density: Density, guide: Callable | None, start: Tensor, settings: Settings
) -> tuple[Density, "InferenceData"]:
    """The density that was sampled, and nutpie's result, with the points as the variable "flat".

    A large model gets a try in its own precision, which is compared with `density` as it goes.
    """
    if density.context is not nullcontext and density.float32_size >= FEWEST_FOR_FLOAT32:
        own = density._replace(context=nullcontext)
        try:
            return own, _Chains(own, guide, start, settings, reference=density).run()
        except Unsuitable:
            raise
        except (_TooCoarse, *IMPOSSIBLE):  # Rounding can also leave no point to start from.
            settings.tell("float32 is too coarse, so NUTS restarts in float64")
    return density, _Chains(density, guide, start, settings).run()


class _Chains:
    """The functions that nutpie calls, from a thread of its own."""

    def __init__(
        self,
        density: Density,
        guide: Callable | None,
        start: Tensor,
        settings: Settings,
        reference: Density | None = None,
    ) -> None:
        self._density, self._guide, self._reference = density, guide, reference
        self._settings, self._device = settings, start.device
        self._point = start.cpu().clone()
        self._numbers = self._point.numpy()
        self._lock = threading.Lock()  # There is one point, and Pyro has one stack of handlers.
        self._error: BaseException | None = None
        jit = Jit(Density.with_gradient, PYRO_WITH_GRADIENTS, mode="auto")
        runs = settings.chains * (settings.tune + settings.draws) * _GRADIENTS_A_DRAW
        self._compiled = (
            freeze(jit, (density, self._point), self._point, runs) if start.is_cpu else None
        )
        if self._compiled:
            self._notes = {"backend": self._compiled.backend}
        else:
            reason = str(jit.reporter.reason) if start.is_cpu else "the model is not on the CPU"
            self._notes = {"backend": "eager", "uncompiled_because": reason}
            settings.tell(f"NUTS runs uncompiled: {reason}")

    def run(self) -> "InferenceData":
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

        size = len(self._numbers)
        model = from_pyfunc(
            size,
            lambda: self._log_density,
            self._keeper,
            [np.dtype(np.float64)],
            [(size,)],
            ["flat"],
            make_initial_point_fn=self._start,
        )
        # Without blocking, an interrupt reaches us, in place of chains padded with NaN.
        options: dict = {"cores": 1, "save_warmup": False, "blocking": False}
        sampler, result = nutpie.sample(model, **options, **self._settings._asdict()), None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "More chains")  # Its guess at a slip of axes.
                while result is None and not self._error:
                    with suppress(TimeoutError):
                        result = sampler.wait(timeout=_SECONDS_A_LOOK)
        except BaseException as error:
            self._error = self._error or error
        with self._lock:  # After this, no chain enters the model again.
            failure = self._error
        if failure:
            sampler.cancel()
            raise failure
        assert result is not None
        result["sample_stats"].attrs.update(self._notes)
        return result

    def _start(self, seed: int) -> np.ndarray:
        # Python makes and frees its state for a foreign thread around each call, which takes as
        # long as a small gradient. A reference that is never given back keeps that state alive.
        ctypes.pythonapi.PyGILState_Ensure()

        def find() -> Tensor:
            random_state.seed_torch(seed)
            return find_start(self._density, self._guide)

        with self._lock:
            found = self._in_python(find)
        return np.ones_like(self._numbers) if found is None else found

    def _log_density(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        with self._lock:
            self._numbers[:] = point
            result = self._in_python(self._compiled_or_eager)
        if result is None:  # Any harmless density will do until the chains are stopped.
            return -float(point @ point) / 2, -point
        return result.item(-1), result[:-1]

    def _compiled_or_eager(self) -> Tensor:
        found = self._compiled() if self._compiled else None
        return self._eager(self._density) if found is None else found

    def _keeper(self, *seeds: int) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """Makes the function that is given each draw of one chain, warm-up included."""
        indices, last = itertools.count(), self._settings.tune + self._settings.draws - 1

        def keep(point: np.ndarray) -> dict[str, np.ndarray]:
            index = next(indices)
            if self._reference and (index % _DRAWS_A_CHECK == _FIRST_CHECK or index == last):
                self._check_precision(point, self._reference)
            return {"flat": np.array(point)}

        return keep

    def _check_precision(self, point: np.ndarray, reference: Density) -> None:
        found = self._log_density(point)[0]
        with self._lock:
            self._numbers[:] = point
            expected = self._in_python(lambda: self._eager(reference))
            if expected is not None and not abs(found - expected[-1]) < LARGEST_ERROR:
                self._error = _TooCoarse()

    def _eager(self, density: Density) -> Tensor:
        """The gradient and the log-density. An impossible point has the density zero."""
        try:
            if self._point.isfinite().all():
                return density.with_gradient(self._point.to(self._device))
        except Unsuitable:
            raise
        except IMPOSSIBLE:
            pass
        return self._point.new_full((len(self._point) + 1,), -math.inf)

    def _in_python(self, function: Callable[[], Tensor]) -> np.ndarray | None:
        """The result, or None after an error. That is kept for `run`, as nutpie would panic."""
        try:
            return None if self._error else function().numpy(force=True)
        except Exception as error:
            self._error = error
            return None
