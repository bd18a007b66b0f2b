"""Which attribute of which module each key stands for."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from pyro.infer.autoguide.effect import AutoMessenger
from pyro.nn import PyroParam, PyroSample
from torch import Tensor, nn
from torch.distributions import constraints, transform_to
from torch.distributions.constraints import Constraint

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal._upstream import BUFFERS, MODULES, PARAMETERS, PYRO_PARAMS, pyro_params

# Beside PARAMETERS and BUFFERS: attributes that are worked out on access.
CONSTRAINED, SAMPLED, PARAMETRIZED = "constrained", "sampled", "parametrized"
# The module, the kind of attribute, its name, and the tensor that it is or is made from.
Place = tuple[nn.Module, str, str, Any]


class Index:
    """Every key of some module trees, those of tied and shared tensors included."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.pyro_modules: list[nn.Module] = []
        self.with_buffers: list[nn.Module] = []

    def add(self, module: nn.Module, prefix: str = "") -> None:
        fields, places = module.__dict__, self.places
        if PYRO_PARAMS in fields:
            self._add_pyro(module, prefix)
        for name, tensor in fields[PARAMETERS].items():
            if tensor is not None:
                places[prefix + name] = module, PARAMETERS, name, tensor
        if fields[BUFFERS]:
            self.with_buffers.append(module)
            for name, tensor in fields[BUFFERS].items():
                if tensor is not None:
                    places[prefix + name] = module, BUFFERS, name, tensor
        for name, child in fields[MODULES].items():
            if child is not None:
                self.add(child, f"{prefix}{name}.")
                if name == "parametrizations":
                    for attribute in child:
                        places[prefix + attribute] = module, PARAMETRIZED, attribute, None

    def _add_pyro(self, module: nn.Module, prefix: str) -> None:
        self.pyro_modules.append(module)
        sampled = list(upstream.pyro_samples(module))
        for kind in type(module).__mro__:  # Those declared on the class appear on first use.
            if not kind.__module__.startswith(("torch.", "pyro.nn.module", "builtins")):
                for name, declared in list(vars(kind).items()):
                    if isinstance(declared, PyroSample):
                        sampled.append(name)
                    elif isinstance(declared, PyroParam) and name not in pyro_params(module):
                        getattr(module, name)
        for name in sampled:
            self.places[prefix + name] = module, SAMPLED, name, None
        for name in pyro_params(module):
            leaf = vars(module)[PARAMETERS][name + "_unconstrained"]
            self.places[prefix + name] = module, CONSTRAINED, name, leaf

    def places_of(self, tensor: Tensor) -> list[Place]:
        return [place for place in self.places.values() if place[3] is tensor]

    def lazy_guides(self) -> list[nn.Module]:
        return [module for module in self.pyro_modules if _is_lazy_guide(module)]


def _is_lazy_guide(module: nn.Module) -> bool:
    is_guide = isinstance(module, AutoGuide | AutoMessenger)
    is_new = is_guide and getattr(module, "prototype_trace", None) is None
    return is_new and next(module.parameters(), None) is None


def lazy_error(what: str) -> ValueError:
    return ValueError(
        f"{what} has no parameters yet, since they are made on first use. "
        "Call pyro_amp.materialize(model, guide, args) first."
    )


def unknown_key_error(key: object, known: Iterable[str]) -> KeyError:
    known = list(known)
    nearest = difflib.get_close_matches(str(key), known, n=3, cutoff=0.3)
    hint = f"The nearest names are {', '.join(map(repr, nearest))}." if nearest else ""
    return KeyError(
        f"There is no parameter or buffer {key!r}. {hint or f'There are: {known[:8]}.'}"
    )


def check_value(key: str, value: object, shape: Sequence[int] | None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"The value for {key!r} must be a tensor, not a {type(value).__name__}.")
    if shape is not None and value.shape != shape:
        raise ValueError(
            f"The value for {key!r} has shape {tuple(value.shape)}, but {tuple(shape)} is needed. "
            "For a batch of values, use torch.func.vmap."
        )


def check_constrained(key: str, value: Tensor, leaf: Tensor, constraint: Constraint) -> None:
    check_value(key, value, transform_to(constraint).forward_shape(leaf.shape))
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint is not constraints.real and _shares_memory(value, leaf):
        raise ValueError(
            f"{key!r} takes the constrained value, but was given the unconstrained one, as "
            f"materialize returns it. Pass that as {key + '_unconstrained'!r}."
        )


def _shares_memory(value: Tensor, leaf: Tensor) -> bool:
    value, leaf = torch.func.debug_unwrap(value), torch.func.debug_unwrap(leaf)
    return value.untyped_storage() is leaf.untyped_storage()
