"""The file format, described in docs/long-runs.md. Files of every version must keep opening."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from pyro_amp._internal.files import StrPath, load_safely, plain

FORMAT, VERSION = "pyro_amp.SVI", 1
_FIELDS = {
    "params": dict,
    "constraints": dict,
    "devices": dict,
    "module_tensors": dict,
    "module_params": dict,
    "optimizer": dict,
    "loss": dict,
    "random": dict,
    "steps": int,
    "skipped_steps": int,
}


def check(state: object, source: StrPath) -> dict:
    """Return `state` if it is a checkpoint that this release reads, and raise otherwise."""
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(
            f"Cannot load {source}: it was not written by pyro_amp.SVI.save. For a module's "
            "state_dict, call materialize and then load_state_dict."
        )
    if not isinstance(state.get("version"), int) or state["version"] > VERSION:
        raise ValueError(
            f"Cannot load {source}: it has format version {state.get('version')}, newer than the "
            f"{VERSION} that this release reads. Upgrade pyro_amp."
        )
    for name, kind in _FIELDS.items():
        if not isinstance(state.get(name), kind):
            raise ValueError(f"Cannot load {source}: it is damaged, and lacks {name!r}.")
    return state


def read(path: StrPath) -> dict:
    return check(load_safely(path, map_location="cpu"), path)


def usable_device(saved: str) -> torch.device:
    """The device on which a value waits until the model shows where it belongs."""
    kind = torch.device(saved).type
    return torch.device(kind if kind != "cpu" and getattr(torch, kind).is_available() else "cpu")


def encode_constraint(value: object) -> object:
    """Give a constraint's class and fields as plain data, since a safe load refuses objects."""
    if isinstance(value, Constraint):
        fields = {key: encode_constraint(item) for key, item in vars(value).items()}
        return {"class": f"{type(value).__module__}:{type(value).__qualname__}", "fields": fields}
    if isinstance(value, list | tuple):
        return [encode_constraint(item) for item in value]
    return plain(value, "a constraint")


def decode_constraint(value: object, device: torch.device) -> Any:
    """Rebuild a constraint. Its class must be imported already, and none of its code is run."""
    if isinstance(value, list):
        return [decode_constraint(item, device) for item in value]
    if isinstance(value, Tensor):
        return value.to(device)
    if not isinstance(value, dict):
        return value
    module_name, _, class_name = value["class"].partition(":")
    kind = _constraint_classes().get((module_name, class_name))
    if kind is None:
        raise ValueError(f"its constraint {value['class']} is not defined here. Import it first.")
    if not value["fields"]:  # Pyro and torch compare these by identity.
        for existing in vars(sys.modules[module_name]).values():
            if type(existing) is kind:
                return existing
    constraint = object.__new__(kind)
    vars(constraint).update({k: decode_constraint(v, device) for k, v in value["fields"].items()})
    return constraint


def _constraint_classes() -> dict[tuple[str, str], type[Constraint]]:
    found, pending = {}, [Constraint]
    while pending:
        kind = pending.pop()
        found[kind.__module__, kind.__qualname__] = kind
        pending.extend(kind.__subclasses__())
    return found
