"""Two ways in which Pyro itself trains something other than what a program says."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_amp._internal._upstream import particle_traces
from pyro_amp._internal.modules import find_modules
from pyro_amp._internal.warnings import some_of, warn

_watched: WeakSet = WeakSet()


def watched_traces(elbo: Any, model: Callable, guide: Callable, *arguments: Any) -> Iterable:
    """The ELBO's traces. Only its first run is watched, so later steps pay nothing."""
    if elbo in _watched:
        return particle_traces(elbo, model, guide, *arguments)
    _watched.add(elbo)
    return _watch(elbo, model, guide, *arguments)


def _watch(elbo: Any, model: Callable, guide: Callable, *arguments: Any) -> Iterator:
    # A handler would miss the thaw: an autoguide first runs the model with all handlers blocked.
    frozen = {
        f"{path}.{name}": param
        for path, module in find_modules({"model": model, "guide": guide}).items()
        for name, param in module.named_parameters(recurse=False)
        if not param.requires_grad
    }
    subsamples = _Subsamples()
    yield from particle_traces(elbo, subsamples(model), guide, *arguments)
    if thawed := [name for name, param in frozen.items() if param.requires_grad]:
        warn(
            f"Pyro will train the frozen {some_of(thawed)}: a PyroModule thaws its weights on "
            "first use. Keep them in a plain nn.Module or in buffers; or, with an optimizer of "
            "pyro_amp.optim, freeze them after pyro_amp.materialize(model, guide, args)."
        )
    if subsamples.overridden:
        warn(
            f"The guide's plate {some_of(sorted(subsamples.overridden))} has other rows than the "
            "model's `subsample=`, and Pyro uses the guide's, so data meet the wrong latents. Pass "
            "the same `subsample=` in the guide; for an autoguide, do so in `create_plates`."
        )


class _Subsamples(Messenger):
    """Goes right around a model, where a plate's message still holds the rows that it was given."""

    def __init__(self) -> None:
        self.overridden: set[str] = set()
        self._given: Any = None

    def _process_message(self, msg: Any) -> None:
        self._given = msg["value"]

    def _postprocess_message(self, msg: Any) -> None:
        given, used = self._given, msg["value"]
        if site_is_subsample(msg) and given is not None and given is not used:
            used = torch.as_tensor(used)
            if not used.equal(torch.as_tensor(given).to(used)):
                self.overridden.add(msg["name"])
