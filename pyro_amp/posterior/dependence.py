"""Seeing by experiment how each site depends on a batch's rows.

A draw is made on some rows, and again on a part of them, where each row gets the noise that it had
before. A site is global if it keeps its value. It has rows along a dimension if the second value is
that part of the first. Any other site depends on which rows share a batch.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple, cast

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import Distribution, Independent

from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.posterior.draw import Draw, Values
from pyro_amp.posterior.noise import NoiseHook, OperatorNoise
from pyro_amp.posterior.sites import Site, plate_sites

# For each site that can be joined: the dimension of its rows, from the right, or None if global.
RowDims = dict[str, int | None]
_Key = tuple[str, int]  # A place in the program, and how much noise has been drawn there.
_TOLERANCE = 1e-4


class BatchPart(NamedTuple):
    """Which of a batch's `total` rows another batch has."""

    rows: list[int]
    total: int

    def dim(self, whole: Tensor, part: Tensor) -> int | None:
        """The dimension in which these two differ as the batches do, if it is the only one."""
        pairs = list(zip(whole.shape, part.shape))
        dims = [dim for dim in range(-len(pairs), 0) if pairs[dim][0] != pairs[dim][1]]
        is_single = whole.dim() == part.dim() and len(dims) == 1
        return dims[0] if is_single and pairs[dims[0]] == (self.total, len(self.rows)) else None

    def of(self, whole: Tensor, like: Tensor) -> Tensor | None:
        """What of `whole` stands for the same rows as `like`, if their shapes allow it."""
        if whole.shape == like.shape:
            return whole
        if (dim := self.dim(whole, like)) is None:
            return None
        return whole.index_select(dim, torch.tensor(self.rows, device=whole.device))

    def agrees(self, whole: Tensor, part: Tensor) -> bool:
        """Whether `part` is its share of `whole`, up to rounding, which changes with a shape."""
        if (expected := self.of(whole, part)) is None:
            return False
        if not (expected.is_floating_point() and expected.dtype is part.dtype):
            return bool((expected == part).all())
        tolerance = max(_TOLERANCE, 8 * torch.finfo(part.dtype).eps)
        sizes = expected[expected.isfinite() & (expected != 0)].abs()
        atol = tolerance * float(sizes.median()) if len(sizes) else 0.0
        return part.allclose(expected, rtol=tolerance, atol=atol, equal_nan=True)


def _densities(fn: Distribution, value: Tensor) -> Tensor:
    """The log-density of each element, as far as they are independent."""
    while isinstance(fn, Independent):
        fn = fn.base_dist
    return fn.log_prob(value)


class Experiment(Messenger):
    """One draw on the side. With `earlier`, its rows get the noise that they had there.

    Attributes:
        values: Those of the model's sites.
        plate_lengths: How many rows each of its plates has.
    """

    def __init__(self, draw: Draw, earlier: "tuple[Experiment, BatchPart] | None" = None) -> None:
        self._earlier = earlier
        # Noise is filed under the site before it, so a loop that runs longer upsets no other site.
        self.noise: dict[_Key, OperatorNoise] = {}
        self.samples: dict[_Key, tuple[Distribution, Tensor]] = {}
        self._counts: dict[str, int] = {}
        self._place, self._count_before, self._batch_shape = "", 0, torch.Size()
        with Sandbox(buffers="statistics"), self, NoiseHook(self._on_noise):
            traces = draw.run({})[1]
        self.values: Values = draw.values_of(traces)
        self.plate_lengths = {k: len(s["value"]) for k, s in plate_sites(traces.model).items()}

    def row_dims(self, names: Collection[str]) -> RowDims:
        """Compare with the earlier experiment. Sites that cannot be joined are left out."""
        assert self._earlier is not None
        earlier, part = self._earlier
        pairs = {k: (earlier.values.get(k), self.values.get(k)) for k in names}
        return {
            name: part.dim(whole, value)
            for name, (whole, value) in pairs.items()
            if whole is not None and value is not None and part.agrees(whole, value)
        }

    def _pyro_sample(self, msg: Site) -> None:
        self._place = f"at {msg['name']}"
        self._count_before = self._counts.get(self._place, 0)
        self._batch_shape = getattr(msg["fn"], "batch_shape", torch.Size())

    def _pyro_post_sample(self, msg: Site) -> None:
        has_drawn, fn = self._counts.get(self._place, 0) > self._count_before, msg["fn"]
        key = self._place, self._count_before
        self._place, self._batch_shape = f"after {msg['name']}", torch.Size()
        if has_drawn and isinstance(fn, Distribution) and not fn.has_enumerate_support:
            self.samples[key] = fn, msg["value"]
            msg["value"] = self._as_before(key, fn, msg["value"])

    def _as_before(self, key: _Key, fn: Distribution, value: Tensor) -> Tensor:
        """The earlier value if its density is unchanged: a rejection sampler shares out noise."""
        if self._earlier is None or key not in self._earlier[0].samples:
            return value
        (old_fn, old), part = self._earlier[0].samples[key], self._earlier[1]
        if part.agrees(old, value) or (expected := part.of(old, value)) is None:
            return value
        with suppress(NotImplementedError, ValueError):  # No density, or another support.
            if part.agrees(_densities(old_fn, old), _densities(fn, expected)):
                return expected
        return value

    def _pyro_post_choice(self, msg: Message) -> None:
        """Give an enumerated site another value if its posterior changed, however sure that is."""
        logits, value = msg["args"][0], cast(Tensor, msg["value"])
        expected, is_same = self._file(OperatorNoise(value, [logits]), "choice")
        if expected is not None:
            msg["value"] = expected if is_same else (expected + 1) % len(logits)

    def _on_noise(self, noise: OperatorNoise) -> None:
        value, shape = noise.value, self._batch_shape
        if len(shape) > 1 and value.dim() == 2 and len(value) == shape.numel() != shape[0]:
            # `Categorical` flattens its batch dimensions.
            value, *parameters = (t.unflatten(0, shape) for t in (value, *noise.parameters))
            noise = OperatorNoise(value, parameters)
        expected, is_same = self._file(noise, self._place)
        if expected is not None and is_same:
            value.copy_(expected)
        elif expected is not None and value.equal(expected):
            # A discrete draw came out the same by chance, which would hide the change.
            is_choice = not value.is_floating_point() and noise.parameters
            value.copy_((value + 1) % noise.parameters[0].shape[-1] if is_choice else value == 0)

    def _file(self, noise: OperatorNoise, place: str) -> tuple[Tensor | None, bool]:
        """Note a draw. Gives what these rows drew earlier, and if from the same distribution."""
        self._counts[place] = count = self._counts.get(place, 0) + 1
        if self._earlier is None:
            copies = [tensor.clone() for tensor in noise.parameters]
            self.noise[place, count] = OperatorNoise(noise.value.clone(), copies)
            return None, False
        earlier, part = self._earlier
        if (old := earlier.noise.get((place, count))) is None:
            return None, False
        is_same = all(map(part.agrees, old.parameters, noise.parameters))
        return part.of(old.value, noise.value), is_same
