"""Opening objects that earlier releases pickled, which name the modules of their time."""

import sys
from collections.abc import Mapping
from types import ModuleType


class Retired:
    """Takes the fields of an object whose class is gone."""


_RETIRED = {
    "ordinary": ["OrdinaryStep"],
    "compiler": [],
    "compiler.step": ["CompiledStep"],
    "compiler.capture": ["Capturer"],
    "compiler.scratch": ["Scratch"],
    "train.engine": ["Engine"],
}


def register_old_modules(elbos: Mapping[str, type]) -> None:
    """Make the old modules importable, with `elbos` in the one that held the losses."""
    members = {name: dict.fromkeys(classes, Retired) for name, classes in _RETIRED.items()}
    for name, classes in {**members, "elbo": elbos}.items():
        module = sys.modules[f"pyro_amp.{name}"] = ModuleType(f"pyro_amp.{name}")
        vars(module).update(classes)
