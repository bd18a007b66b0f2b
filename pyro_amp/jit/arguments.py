"""A step's arguments as leaves, each known by the Python expression that reads it."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

Visitor = Callable[[str, Any], Any]


def is_number(value: Any) -> bool:
    return isinstance(value, float | int | np.floating | np.integer) and not isinstance(value, bool)


def is_float(value: Any) -> bool:
    return isinstance(value, float | np.floating)


def rebuild(path: str, value: Any, leaf: Visitor, branch: Visitor | None = None) -> Any:
    """A copy of `value` with each leaf replaced by `leaf(path, it)`. `branch` sees the rest."""
    result: Any
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        if branch:
            branch(path, value)
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = rebuild(f"{path}[{key!r}]", item, leaf, branch)
    elif type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        if branch:
            branch(path, value)
        items = [rebuild(f"{path}[{i}]", item, leaf, branch) for i, item in enumerate(value)]
        result = getattr(value, "_make", type(value))(items)
    elif dataclasses.is_dataclass(value) and not callable(value) and hasattr(value, "__dict__"):
        if branch:
            branch(path, value)
        result = copy.copy(value)
        vars(result).update(rebuild(f"{path}.__dict__", vars(value), leaf, branch))
    else:
        result = leaf(path, value)
    return result


def leaves(args: tuple, kwargs: dict[str, Any], branch: Visitor | None = None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    rebuild("args", args, found.setdefault, branch)
    rebuild("kwargs", kwargs, found.setdefault, branch)
    return found
