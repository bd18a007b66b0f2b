"""One draw from a guide, and from the model given that. The same code runs and is recorded."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal._upstream import is_deterministic, validate_all
from pyro_amp.jit.refusal import user_line

# In the `infer` dict of a plate's site: its rows came from the program, and not by chance.
ROWS_GIVEN = "pyro_amp_rows_given"


class Draw(NamedTuple):
    """A model and a guide, if there is one, with their arguments."""

    model: Callable
    guide: Callable | None
    args: tuple
    kwargs: dict[str, Any]

    @torch.no_grad()
    def trace(self, given: Mapping[str, Tensor]) -> Trace:
        """The model's trace, with the guide's draws, or else `given`, at their sites."""
        plates = {}
        if self.guide is not None:
            guide_trace = self._run(self.guide, _Given({}, {}))
            drawn = sample_sites(guide_trace)
            given = {name: site["value"] for name, site in drawn.items()}
            names = {frame.name for site in drawn.values() for frame in site["cond_indep_stack"]}
            plates = {name: site for name, site in guide_trace.nodes.items() if name in names}
        return self._run(self.model, _Given(given, plates))

    def _run(self, function: Callable, handler: Messenger) -> Trace:
        masked = poutine.mask(function, mask=False)  # Lets a program skip its densities.
        return poutine.trace(handler(masked)).get_trace(*self.args, **self.kwargs)

    def values(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return values_of(self.trace(given))

    def values_and_validity(self, given: Mapping[str, Tensor]) -> tuple[dict, list]:
        """Validation gives results here in place of raising, so that a graph can go without it."""
        with _Validations() as validations:
            return self.values(given), validations.results


def sample_sites(trace: Trace) -> dict[str, Any]:
    sites = trace.nodes.items()
    return {
        k: site for k, site in sites if site["type"] == "sample" and not site_is_subsample(site)
    }


def values_of(trace: Trace) -> dict[str, Tensor]:
    """Those of the sample sites, and under "_RETURN" the model's result if it is a tensor."""
    sites = {**sample_sites(trace), "_RETURN": trace.nodes["_RETURN"]}
    return {k: s["value"].detach() for k, s in sites.items() if isinstance(s["value"], Tensor)}


def is_data(site: Any) -> bool:
    return site["is_observed"] and not is_deterministic(site)


class _Given(Messenger):
    """Sets the values of sites, and the rows of the plates in which a guide drew them."""

    def __init__(self, values: Mapping[str, Tensor], plates: Mapping[str, Any]) -> None:
        self._values, self._plates = values, plates

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            if msg["value"] is not None:
                msg["infer"][ROWS_GIVEN] = True
            elif (plate := self._plates.get(msg["name"])) and plate["fn"].size == msg["fn"].size:
                msg["value"], msg["infer"] = plate["value"], plate["infer"]
        elif (value := self._values.get(msg["name"])) is not None:
            fn = msg["fn"]
            shape = msg["value"].shape if msg["is_observed"] else fn.batch_shape + fn.event_shape
            # Earlier results of `Predictive` are padded with ones, which `x @ weight` cannot take.
            is_padded = value.shape != shape and _squeezed(value.shape) == _squeezed(shape)
            msg["value"] = value.reshape(shape) if is_padded else value


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


class _Validations(TorchFunctionMode):
    """Collects what distributions ask of their arguments, each with the user's line."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[str | None, Tensor]] = []
        self._caller = user_line()  # No part of the draw: a result must not depend on it.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is validate_all:
            line = user_line()
            self.results.append((None if line == self._caller else line, args[0].all()))
            return True
        return func(*args, **(kwargs or {}))
