"""Matching keys in one pass, for the common tree of plain modules with no tied weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from pyro_amp._upstream import BUFFERS, MODULES, PARAMETERS, RNN_NAMES, NormBase


class PlainMatch(NamedTuple):
    by_module: list[tuple[nn.Module, dict[str, Tensor]]]
    keys: list[str]
    originals: list[Tensor]  # What each of `keys` replaces.


def match_plain(root: nn.Module, params: Mapping[str, Tensor]) -> PlainMatch | None:
    """None unless each key is a parameter that simply takes its value, with nothing else to do."""
    by_module, keys, originals = match = PlainMatch([], [], [])
    untouched: list[Tensor] = []
    pending: list[tuple[str, Any]] = [("", root)]
    for prefix, module in pending:
        fields = module.__dict__
        if "_pyro_params" in fields or RNN_NAMES in fields:
            return None
        if fields[BUFFERS]:
            if module.training and isinstance(module, NormBase):
                return None
            untouched.extend(buffer for buffer in fields[BUFFERS].values() if buffer is not None)
        values = {}
        for name, original in fields[PARAMETERS].items():
            if (value := params.get(key := prefix + name)) is None:
                untouched.append(original)
                continue
            fits = isinstance(value, Tensor) and type(original) is nn.Parameter
            if not fits or value.shape != original.shape:
                return None
            values[name] = value
            keys.append(key)
            originals.append(original)
        if values:
            by_module.append((module, values))
        if children := fields[MODULES]:
            pending += [(f"{prefix}{n}.", m) for n, m in children.items() if m is not None]
    distinct = set(map(id, originals))
    is_whole = len(distinct) == len(keys) == len(params)
    return match if is_whole and distinct.isdisjoint(map(id, untouched)) else None
