"""Nested arguments and results as leaves, each known by the Python expression that reads it."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

Visitor = Callable[[str, Any], object]
MOST_ITEMS = 1000  # A longer container among the arguments counts as one object.
_DEEPEST = 12  # So does one that is nested deeper, as in a cycle.


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not callable(value) and hasattr(value, "__dict__")


def parts(value: Any, most: float = math.inf) -> dict | None:
    """What a dict, list, tuple or dataclass holds. None for anything else, which is a leaf."""
    if isinstance(value, dict | list | tuple) and len(value) > most:
        return None
    if isinstance(value, dict):
        return value if all(type(key) in (str, int) for key in value) else None
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return dict(enumerate(value))
    return vars(value) if _is_record(value) else None


def _like(model: Any, items: dict) -> Any:
    if isinstance(model, list | tuple):
        return getattr(model, "_make", type(model))(items.values())
    if type(model) is dict:
        return items
    result = copy.copy(model)
    for key, item in items.items():
        (result if isinstance(model, dict) else vars(result))[key] = item
    return result


def _paths(path: str, value: object, items: dict) -> list[str]:
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # Python has checked these names.
        return [f"{path}.{name}" for name in value._fields]
    return [f"{path}{'.__dict__' if _is_record(value) else ''}[{key!r}]" for key in items]


def _parts_at(path: str, value: object) -> dict | None:
    if path.count("[") > _DEEPEST:
        return None
    return parts(value, MOST_ITEMS if path.startswith("args") else math.inf)


def rebuild(path: str, value: object, leaf: Visitor) -> Any:
    """A copy of `value` with each leaf replaced by `leaf(path, it)`."""
    if (items := _parts_at(path, value)) is None:
        return leaf(path, value)
    paths = _paths(path, value, items)
    return _like(value, {k: rebuild(p, v, leaf) for p, (k, v) in zip(paths, items.items())})


def leaves(path: str, value: object, branch: Visitor | None = None) -> dict[str, Any]:
    """The leaves of `value` by their paths, which begin with `path`. `branch` sees the rest."""
    if (items := _parts_at(path, value)) is None:
        return {path: value}
    if branch:
        branch(path, value)
    found = {}
    for inner, item in zip(_paths(path, value, items), items.values()):
        found.update(leaves(inner, item, branch))
    return found


def first_leaves(value: object, depth: int = 5) -> Iterator[object]:
    """A few leaves from the start of each container, in a time that its size does not affect."""
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:
        for item in islice(value.values() if isinstance(value, dict) else value, 8):
            yield from first_leaves(item, depth - 1)


class Slot(int):
    """Stands in a template for the tensor at this position."""


class NumberSlot(Slot):
    """Stands for its one value."""


def filler(template: object) -> Callable[[list], object] | None:
    """A function that makes `template` with its slots filled from a list; None if it has none."""
    if isinstance(template, NumberSlot):
        return lambda values: values[template].item()
    if isinstance(template, Slot):
        return itemgetter(template)
    items = parts(template) or {}
    fillers = [(key, fill) for key, item in items.items() if (fill := filler(item))]
    if not fillers:
        return None
    return lambda values: _like(template, items | {key: fill(values) for key, fill in fillers})
