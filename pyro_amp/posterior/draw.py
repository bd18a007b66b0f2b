"""One draw from a guide, and from the model given that. The same code runs and is recorded."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from pyro import poutine
from pyro.ops.provenance import track_provenance
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_amp._internal._upstream import is_deterministic
from pyro_amp.posterior.enumeration import posterior_values

# Keys in a site's `infer` dict. A plate's rows, or a site's value, did not come by chance.
IS_GIVEN = "pyro_amp_is_given"
Values = dict[str, Tensor]


class Traces(NamedTuple):
    """Those of one draw."""

    model: Trace
    guide: Trace | None


class Draw(NamedTuple):
    """A model and a guide, if there is one, with their arguments.

    Attributes:
        extras: Computes more tensors from each draw, which can be asked for by name as sites are.
            It is recorded with the draw, so it should be the same function in each call.
        needs_densities: Whether `extras` scores sites. Otherwise they are all masked, which lets
            a program skip its densities.
        plate_nesting: Set by `first` if there are enumerated sites to draw from their posterior.
    """

    model: Callable
    guide: Callable | None
    args: tuple
    kwargs: dict[str, Any]
    extras: Callable[[Traces], Values] | None = None
    needs_densities: bool = False
    plate_nesting: int | None = None

    @torch.no_grad()
    def first(self, given: Mapping[str, Tensor]) -> tuple[Self, Traces]:
        """Make one draw. Also gives a `Draw` that need not find out again what to enumerate."""
        guide_trace, plates = None, {}
        if self.guide is not None:
            guide_trace = self._run(self.guide, _Given({}, {}))
            drawn = sample_sites(guide_trace)
            given = {name: site["value"] for name, site in drawn.items()}
            names = {frame.name for site in drawn.values() for frame in site["cond_indep_stack"]}
            plates = {name: site for name, site in plate_sites(guide_trace).items() if name in names}
        if (nesting := self.plate_nesting) is None:
            trace = self._run(self.model, _Given(given, plates))
            is_prior = self.guide is None and not given
            if is_prior or not any(map(_is_left_out, _up_to_last_evidence(trace))):
                return self, Traces(trace, guide_trace)
            sites = [site for site in sample_sites(trace).values() if not is_deterministic(site)]
            nesting = max(len(site["fn"].batch_shape) for site in sites)
        trace = self._run(self.model, self._with_enumerated(given, plates, nesting))
        return self._replace(plate_nesting=nesting), Traces(trace, guide_trace)

    def values(self, given: Mapping[str, Tensor]) -> Values:
        """Make one draw, with `given` in place of a guide's draws if there is no guide."""
        return self.values_of(self.first(given)[1])

    @torch.no_grad()
    def values_of(self, traces: Traces) -> Values:
        """Those of the model's sample sites, and the extras."""
        sites = sample_sites(traces.model).items()
        values = {k: s["value"].detach() for k, s in sites if isinstance(s["value"], Tensor)}
        return values if self.extras is None else values | self.extras(traces)

    def _run(self, function: Callable, handler: Messenger) -> Trace:
        if not self.needs_densities:
            function = poutine.mask(function, mask=False)
        return poutine.trace(handler(function)).get_trace(*self.args, **self.kwargs)

    def _with_enumerated(
        self, given: Mapping[str, Tensor], plates: Mapping[str, Message], nesting: int
    ) -> Messenger:
        """Draw the enumerated sites, and give a handler that sets them and what they came from."""
        handler = _Enumerable(given, plates, nesting, tracks_gaps=self.plate_nesting is None)
        enumerated = poutine.enum(handler(self.model), first_available_dim=-1 - nesting)
        trace = poutine.trace(enumerated).get_trace(*self.args, **self.kwargs)
        values, scored = dict(given), []
        for site in _up_to_last_evidence(trace):
            if _is_evidence(site) or _is_left_out(site):
                _require_enumerable(site)
                scored.append(site)
            elif not _varies_with_enumeration(site, nesting):
                values[site["name"]] = site["value"]
        values |= posterior_values(scored, nesting)
        return _Given(values, plate_sites(trace), keeps_observed=True)


def sample_sites(trace: Trace) -> dict[str, Message]:
    """The sites of `pyro.sample` and `pyro.deterministic`, by name."""
    sites = trace.nodes.items()
    return {k: s for k, s in sites if s["type"] == "sample" and not site_is_subsample(s)}


def plate_sites(trace: Trace) -> dict[str, Message]:
    """The sites whose values are the rows of plates, by name."""
    return {name: site for name, site in trace.nodes.items() if site_is_subsample(site)}


def is_data(site: Message) -> bool:
    return site["is_observed"] and not is_deterministic(site)


def _is_evidence(site: Message) -> bool:
    """Whether its value was there before the model ran: data, or a draw of the guide's."""
    return site["is_observed"] or IS_GIVEN in site["infer"]


def _is_left_out(site: Message) -> bool:
    """Whether it is marked for enumeration, and nothing has given it a value."""
    return bool(site["infer"].get("enumerate")) and not _is_evidence(site)


def _up_to_last_evidence(trace: Trace) -> list[Message]:
    """The random sites that evidence may bear on. For later ones the prior is the posterior."""
    sites = [site for site in sample_sites(trace).values() if not is_deterministic(site)]
    while sites and not _is_evidence(sites[-1]):
        sites.pop()
    return sites


def _require_enumerable(site: Message) -> None:
    is_possible = site["infer"].get("enumerate") == "parallel" and site["fn"].has_enumerate_support
    if _is_left_out(site) and not is_possible:
        raise ValueError(
            f"The guide leaves out {site['name']!r}, and its posterior can be drawn only if it has "
            'a finite support and infer={"enumerate": "parallel"}. Mark it so, or add it to the guide.'
        )


def _varies_with_enumeration(site: Message, nesting: int) -> bool:
    shape = site["fn"].batch_shape
    return any(size > 1 for size in shape[: max(len(shape) - nesting, 0)])


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


class _Given(Messenger):
    """Sets the values of sites, and the rows of the plates in which they were drawn."""

    def __init__(
        self,
        values: Mapping[str, Tensor],
        plates: Mapping[str, Message],
        keeps_observed: bool = False,
    ) -> None:
        self._values, self._plates, self._keeps_observed = values, plates, keeps_observed

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            plate = self._plates.get(msg["name"])
            if msg["value"] is None and plate and plate["fn"].size == msg["fn"].size:
                msg["value"], msg["infer"] = plate["value"], plate["infer"]
                return
        elif (value := self._values.get(msg["name"])) is not None:
            if not (msg["is_observed"] and self._keeps_observed):
                msg["value"] = self._unpadded(value, msg)
        if msg["value"] is not None:
            msg["infer"][IS_GIVEN] = True

    def _unpadded(self, value: Tensor, msg: Message) -> Tensor:
        """Earlier results of `Predictive` are padded with ones, which `x @ weight` cannot take."""
        shape = msg["value"].shape if msg["is_observed"] else self._shape(msg)
        is_padded = value.shape != shape and _squeezed(value.shape) == _squeezed(shape)
        return value.reshape(shape) if is_padded else value

    def _shape(self, msg: Message) -> torch.Size:
        return msg["fn"].batch_shape + msg["fn"].event_shape


class _Enumerable(_Given):
    """Also readies sites for `poutine.enum`, which is to list the support of those left out.

    With `tracks_gaps`, it marks what is drawn given an enumerated value, so that evidence which
    depends on such a draw can be refused.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        plates: Mapping[str, Message],
        nesting: int,
        tracks_gaps: bool,
    ) -> None:
        super().__init__(values, plates, keeps_observed=True)
        self._nesting, self._tracks_gaps = nesting, tracks_gaps

    def _shape(self, msg: Message) -> torch.Size:
        shape = super()._shape(msg)
        return shape[max(len(msg["fn"].batch_shape) - self._nesting, 0) :]

    def _pyro_sample(self, msg: Message) -> None:
        super()._pyro_sample(msg)
        if msg["value"] is not None:
            msg["infer"]["enumerate"], msg["done"] = None, False  # It passes over finished sites.
        elif msg["infer"].get("enumerate") and msg["fn"].has_enumerate_support:
            msg["infer"].update(num_samples=None, expand=False)

    def _pyro_post_sample(self, msg: Message) -> None:
        if self._tracks_gaps and not site_is_subsample(msg):
            is_drawn = not (_is_evidence(msg) or _is_left_out(msg))
            if is_drawn and _varies_with_enumeration(msg, self._nesting):
                msg["value"] = track_provenance(msg["value"], frozenset([msg["name"]]))
