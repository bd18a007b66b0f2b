"""Walking an operator's arguments, which nest only in lists and tuples.

torch's general tree functions take many times as long.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

_NESTS = list, tuple


def find(kind: type, items: Iterable) -> list:
    """All instances of `kind` among `items`, at any depth."""
    found = []
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _NESTS):
            found += find(kind, item)
    return found


def map_leaves(kind: type, function: Callable, item: Any) -> Any:
    """A copy of `item` with `function` applied to each instance of `kind`, at any depth."""
    if isinstance(item, kind):
        return function(item)
    if type(item) in _NESTS:
        return type(item)([map_leaves(kind, function, part) for part in item])
    return item


map_tensors = partial(map_leaves, Tensor)
