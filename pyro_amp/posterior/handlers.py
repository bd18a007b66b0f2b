"""Handlers that put a guide's draws into a model."""

from collections.abc import Mapping

import torch
from pyro.ops.provenance import track_provenance
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_amp.posterior.sites import (
    IS_GIVEN,
    Site,
    is_evidence,
    is_left_out,
    is_plate,
    plate_size,
    varies_with_enumeration,
)


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


class SetValues(Messenger):
    """Sets the values of sites, and the rows of the plates in which they were drawn.

    As with `poutine.condition`, a value replaces an observed one, unless `keeps_observed`.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        plates: Mapping[str, Site],
        keeps_observed: bool = False,
    ) -> None:
        self._values, self._plates, self._keeps_observed = values, plates, keeps_observed

    def _pyro_sample(self, msg: Site) -> None:
        if is_plate(msg):
            plate = self._plates.get(msg["name"])
            if msg["value"] is None and plate and plate_size(plate) == plate_size(msg):
                msg["value"], msg["infer"] = plate["value"], plate["infer"]
                return
        elif msg["name"] in self._values and not (msg["is_observed"] and self._keeps_observed):
            msg["value"] = self._unpadded(self._values[msg["name"]], msg)
        if msg["value"] is not None:
            msg["infer"][IS_GIVEN] = True

    def _unpadded(self, value: Tensor, msg: Site) -> Tensor:
        """`value` without the dimensions that `Predictive` pads with, which break `x @ weight`."""
        shape = msg["value"].shape if msg["is_observed"] else self._shape(msg)
        is_padded = value.shape != shape and _squeezed(value.shape) == _squeezed(shape)
        return value.reshape(shape) if is_padded else value

    def _shape(self, msg: Site) -> torch.Size:
        return msg["fn"].batch_shape + msg["fn"].event_shape


class SetValuesToEnumerate(SetValues):
    """Also readies sites for `poutine.enum`, which is to list the support of those left out.

    With `tracks_gaps`, it marks what is drawn given an enumerated value, so that evidence which
    depends on such a draw can be refused.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        plates: Mapping[str, Site],
        nesting: int,
        tracks_gaps: bool,
    ) -> None:
        super().__init__(values, plates, keeps_observed=True)
        self._nesting, self._tracks_gaps = nesting, tracks_gaps

    def _shape(self, msg: Site) -> torch.Size:
        shape = super()._shape(msg)
        return shape[max(len(msg["fn"].batch_shape) - self._nesting, 0) :]

    def _pyro_sample(self, msg: Site) -> None:
        super()._pyro_sample(msg)
        if msg["value"] is not None:
            # `poutine.enum` must keep the value, but still note the site's dimensions.
            msg["infer"]["enumerate"], msg["done"] = None, False
        elif msg["infer"].get("enumerate") and msg["fn"].has_enumerate_support:
            msg["infer"].update(num_samples=None, expand=False)

    def _pyro_post_sample(self, msg: Site) -> None:
        if self._tracks_gaps and not is_plate(msg):
            is_drawn = not (is_evidence(msg) or is_left_out(msg))
            if is_drawn and varies_with_enumeration(msg, self._nesting):
                msg["value"] = track_provenance(msg["value"], frozenset([msg["name"]]))
