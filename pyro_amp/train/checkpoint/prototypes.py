"""Building a lazy guide from an outline of its sites, without the model or the training data.

An autoguide runs its model once, and makes a parameter for each latent site of that prototype. The
outline has all that it takes from a site except the initial value, which loading replaces anyway.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeGuard

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import (
    AutoDiscreteParallel,
    AutoGaussian,
    AutoGuideList,
    AutoNormalizingFlow,
)
from pyro.nn import PyroModule
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor, nn
from torch.distributions import biject_to, constraints

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.files import plain
from pyro_amp.train.checkpoint.format import decode_constraint, encode_constraint, usable_device

_DISCRETE = {k.__name__: k for k in (dist.Bernoulli, dist.Categorical, dist.OneHotCategorical)}


def is_lazy_guide(module: nn.Module) -> TypeGuard[PyroModule]:
    """Whether it is built from a prototype, as an autoguide or an `EasyGuide` is."""
    return "prototype_trace" in vars(module) and hasattr(type(module), upstream.SETUP_PROTOTYPE)


def is_built(guide: nn.Module) -> bool:
    return guide.prototype_trace is not None


def outline(guide: nn.Module) -> dict:
    """Describe a built guide's sites in plain data. Their details are left out if they are not."""
    if not (sites := upstream.compressed_sites(guide)):
        nodes = guide.prototype_trace.iter_stochastic_nodes()  # type: ignore[union-attr, operator]
        sites = {name: (site, site["fn"].event_shape) for name, site in nodes}
    found: dict = {"latent": [name for name, (site, _) in sites.items() if not site["is_observed"]]}
    with suppress(TypeError, NotImplementedError):  # Such as a support that holds a function.
        like = next(guide.parameters(), torch.empty(0))
        found["sites"] = plain({k: _describe(guide, *pair, like) for k, pair in sites.items()})
    if isinstance(links := vars(guide).get("dependencies"), dict):
        found["dependencies"] = {
            name: {other: kind if isinstance(kind, str) else None for other, kind in own.items()}
            for name, own in links.items()
        }
    return found


def _describe(guide: nn.Module, site: dict, event_shape: torch.Size, like: Tensor) -> dict:
    fn, value = site["fn"], site.get("value", like)
    described = {
        "support": encode_constraint(constraints.real if site["is_observed"] else fn.support),
        "batch_shape": torch.Size(fn.batch_shape),
        "event_shape": torch.Size(event_shape),
        "dtype": value.dtype,
        "device": str(value.device),
        "plates": [tuple(frame) for frame in site["cond_indep_stack"]],
        "is_observed": site["is_observed"],
    }
    if isinstance(guide, AutoDiscreteParallel):
        described["family"] = type(fn).__name__, fn.probs.shape, fn.probs.dtype
    return described


def build(guide: nn.Module, saved: dict) -> None:
    """Have an unbuilt guide make its parameters for the sites of an outline."""
    fields, links = vars(guide), saved.get("dependencies", {})
    if isinstance(fields.get("dependencies"), str):  # An AutoStructured would ask the model.
        fields["dependencies"] = links
    model = partial(
        _stand_in_model, saved["sites"], links if isinstance(guide, AutoGaussian) else {}
    )
    set_up(guide, lambda _: model, (), {})
    if isinstance(guide, AutoGuideList):  # A part's `median` takes the plates of the last call.
        frames = [CondIndepStackFrame(*f) for s in saved["sites"].values() for f in s["plates"]]
        guide.plates = {
            frame.name: pyro.plate(frame.name, frame.full_size or frame.size, dim=frame.dim)
            for frame in frames
            if frame.vectorized
        }


def set_up(
    guide: nn.Module, replace: Callable[[Callable], Callable], args: tuple, kwargs: Mapping
) -> None:
    """Build a guide as its first call would, but on `replace(model)`."""
    fields = vars(guide)
    models = {key: fields[key] for key in upstream.MODEL_FIELDS if fields.get(key)}
    fields.update({key: (replace(model),) for key, (model,) in models.items()})
    try:
        with upstream.pyro_context(guide):
            getattr(type(guide), upstream.SETUP_PROTOTYPE)(guide, *args, **kwargs)
            if isinstance(guide, AutoNormalizingFlow):  # It makes its flow only here.
                guide.get_posterior(*args, **kwargs)
    finally:
        fields.update({key: model for key, model in models.items() if fields[key]})


class _StandIn(dist.TorchDistribution):
    """Has a site's shapes and support, and a density that only shows what it depends on."""

    arg_constraints: dict = {}

    def __init__(self, site: dict, device: torch.device, parents: list[Tensor]) -> None:
        super().__init__(site["batch_shape"], site["event_shape"], validate_args=False)
        self._support, self._parents = decode_constraint(site["support"], device), parents

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.stack([each.sum() * 0.0 for each in (value, *self._parents)]).sum()


class _Placed(Messenger):
    """Gives a site its value and its plates."""

    def __init__(self, value: Tensor, plates: list[tuple]) -> None:
        self._value, self._frames = value, tuple(CondIndepStackFrame(*plate) for plate in plates)

    def _pyro_sample(self, msg: Message) -> None:
        msg["value"], msg["cond_indep_stack"] = self._value, self._frames


def _stand_in_model(sites: dict[str, dict], parents: dict[str, dict]) -> None:
    values: dict[str, Tensor] = {}
    for name, site in sites.items():
        device = usable_device(site["device"])
        fn = _StandIn(site, device, [values[k] for k in parents.get(name, ()) if k in values])
        zero = torch.zeros((), dtype=site["dtype"], device=device)
        value = zero.expand(fn.shape())
        if not (site["is_observed"] or fn.support.is_discrete):
            with suppress(NotImplementedError):  # A guide that needs the transform will say so.
                transform = biject_to(fn.support)
                value = transform(zero.new_zeros(transform.inverse_shape(fn.shape())))
        if "family" in site:
            family, shape, dtype = site["family"]
            fn = _DISCRETE[family](torch.full(shape, 0.5, dtype=dtype, device=device))
        infer = {"enumerate": "parallel"} if "family" in site else {}
        with _Placed(value, site["plates"]):
            observed = value if site["is_observed"] else None
            values[name] = pyro.sample(name, fn, obs=observed, infer=infer)  # type: ignore[arg-type]
