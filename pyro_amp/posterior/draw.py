"""One draw from a guide, and from the model given that. The same code runs and is recorded."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Self

import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_amp._internal.messenger_guides import as_trained
from pyro_amp._internal.modules import find_modules
from pyro_amp._internal.params import runs_the_model
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.posterior.enumeration import Elimination
from pyro_amp.posterior.handlers import SetValues, SetValuesToEnumerate
from pyro_amp.posterior.sites import (
    Site,
    is_evidence,
    is_left_out,
    nesting_of,
    plate_sites,
    sample_sites,
    up_to_last_evidence,
    varies_with_enumeration,
)

Values = dict[str, Tensor]


@contextmanager
def keeping_the_fit(model: Callable, guide: Callable) -> Iterator[None]:
    """Draws made inside add no parameters to the guide, and move no layer's running statistics."""
    modules = find_modules({"model": model, "guide": guide}).values()
    with Sandbox(random=False, buffers=None, modules=modules), as_trained(guide):
        yield


class Traces(NamedTuple):
    """Those of one draw, and how its enumerated sites were summed out, if it has any."""

    model: Trace
    guide: Trace | None
    elimination: Elimination | None = None


class Draw(NamedTuple):
    """A model and a guide, if there is one, with their arguments.

    Attributes:
        extras: Computes more tensors from each draw, which can be asked for by name as sites are.
            It is recorded with the draw, so it should be the same function in each call.
        needs_densities: Whether `extras` scores sites. Otherwise they are all masked, which lets
            a program skip its densities.
        plate_nesting: Set by `run` if there are enumerated sites to draw from their posterior.
        context: Makes a context for all of that to run in.
    """

    model: Callable
    guide: Callable | None
    args: tuple
    kwargs: dict
    extras: Callable[[Traces], Values] | None = None
    needs_densities: bool = False
    plate_nesting: int | None = None
    context: Callable[[], AbstractContextManager] = nullcontext

    @torch.no_grad()
    def run(self, given: Mapping[str, Tensor]) -> tuple[Self, Traces]:
        """Make one draw. Also gives a `Draw` that need not find out again what to enumerate."""
        with self.context():
            return self._run_both(given)

    def _run_both(self, given: Mapping[str, Tensor]) -> tuple[Self, Traces]:
        guide_trace, plates = None, {}
        if self.guide is not None:
            guide_trace = self._trace(self.guide, SetValues({}, {}))
            drawn = sample_sites(guide_trace)
            # A Messenger guide runs the model, whose deterministic sites must be computed anew.
            is_mixed = runs_the_model(self.guide)
            given = {k: s["value"] for k, s in drawn.items() if not (is_mixed and s["is_observed"])}
            names = {frame.name for site in drawn.values() for frame in site["cond_indep_stack"]}
            plates = {
                name: site for name, site in plate_sites(guide_trace).items() if name in names
            }
        if (nesting := self.plate_nesting) is None:
            trace = self._trace(self.model, SetValues(given, plates))
            is_prior = self.guide is None and not given
            if is_prior or not any(map(is_left_out, up_to_last_evidence(trace))):
                return self, Traces(trace, guide_trace)
            nesting = nesting_of(trace)
        handler, elimination = self._with_enumerated(given, plates, nesting)
        trace = self._trace(self.model, handler)
        return self._replace(plate_nesting=nesting), Traces(trace, guide_trace, elimination)

    def values(self, given: Mapping[str, Tensor]) -> Values:
        """Make one draw, with `given` in place of a guide's draws if there is no guide."""
        return self.values_of(self.run(given)[1])

    @torch.no_grad()
    def values_of(self, traces: Traces) -> Values:
        """Those of the model's sample sites, and the extras."""
        sites = sample_sites(traces.model).items()
        values = {k: s["value"].detach() for k, s in sites if isinstance(s["value"], Tensor)}
        with self.context():
            return values if self.extras is None else values | self.extras(traces)

    def _trace(self, function: Callable, handler: Messenger) -> Trace:
        if not self.needs_densities:
            function = poutine.mask(function, mask=False)
        return poutine.trace(handler(function)).get_trace(*self.args, **self.kwargs)

    def _with_enumerated(
        self, given: Mapping[str, Tensor], plates: Mapping[str, Site], nesting: int
    ) -> tuple[Messenger, Elimination]:
        """Draw the enumerated sites, and give a handler that sets them and what they came from."""
        handler = SetValuesToEnumerate(
            given, plates, nesting, tracks_gaps=self.plate_nesting is None
        )
        enumerated = poutine.enum(handler(self.model), first_available_dim=-1 - nesting)
        trace = poutine.trace(enumerated).get_trace(*self.args, **self.kwargs)
        values, scored = dict(given), []
        for site in up_to_last_evidence(trace):
            if is_evidence(site) or is_left_out(site):
                _require_enumerable(site)
                scored.append(site)
            elif not varies_with_enumeration(site, nesting):
                values[site["name"]] = site["value"]
        elimination = Elimination(scored, nesting)
        values |= elimination.draw()
        return SetValues(values, plate_sites(trace), keeps_observed=True), elimination


def _require_enumerable(site: Site) -> None:
    is_possible = site["infer"].get("enumerate") == "parallel" and site["fn"].has_enumerate_support
    if is_left_out(site) and not is_possible:
        raise ValueError(
            f"The guide leaves out {site['name']!r}, and its posterior can be drawn only if it has "
            'a finite support and infer={"enumerate": "parallel"}. Mark it so, or add it to '
            "the guide."
        )
