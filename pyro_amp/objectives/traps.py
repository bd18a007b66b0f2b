"""Two ways in which Pyro itself trains something other than what a program says."""

from collections.abc import Callable, Iterable, Iterator
from weakref import WeakSet

import torch
from pyro.infer import ELBO
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_amp._internal._upstream import particle_traces
from pyro_amp._internal.modules import find_modules
from pyro_amp._internal.warnings import some_of, warn

_watched: WeakSet = WeakSet()


def watched_traces(
    elbo: ELBO, model: Callable, guide: Callable, args: tuple, kwargs: dict
) -> Iterable:
    """The ELBO's traces, with a warning of either trap. Only its first run pays for that."""
    if elbo in _watched:
        return particle_traces(elbo, model, guide, args, kwargs)
    _watched.add(elbo)
    return _watch(elbo, model, guide, args, kwargs)


def _watch(elbo: ELBO, model: Callable, guide: Callable, args: tuple, kwargs: dict) -> Iterator:
    # A handler would miss the thaw: an autoguide first runs the model with all handlers blocked.
    frozen = {
        f"{path}.{name}": param
        for path, module in find_modules({"model": model, "guide": guide}).items()
        for name, param in module.named_parameters(recurse=False)
        if not param.requires_grad
    }
    subsamples = _Subsamples()
    yield from particle_traces(elbo, subsamples(model), guide, args, kwargs)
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
    """Notes the plates whose `subsample=` the guide overrides.

    It goes right around the model, where a plate's message still holds the rows that it was given.
    """

    def __init__(self) -> None:
        self.overridden: set[str] = set()
        self._given: Tensor | None = None

    def _process_message(self, msg: Message) -> None:
        self._given = msg["value"]

    def _postprocess_message(self, msg: Message) -> None:
        given, used = self._given, msg["value"]
        if site_is_subsample(msg) and given is not None and given is not used:
            used = torch.as_tensor(used)
            if not used.equal(torch.as_tensor(given).to(used)):
                self.overridden.add(str(msg["name"]))
