"""Matching keys in one pass, for the common tree of plain modules with no tied weights."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import Parameter
from torch.nn.modules.lazy import LazyModuleMixin

from pyro_amp._internal._upstream import BUFFERS, MODULES, PARAMETERS, PYRO_PARAMS, RNN_NAMES

_LONGEST_PATH = 1000  # Beyond this, a module most likely contains its own ancestor.


class PlainMatch(NamedTuple):
    by_module: list[tuple[nn.Module, dict[str, Tensor]]]
    originals: dict[str, Tensor]  # What each key replaces.


def match_plain(root: nn.Module, params: Mapping[str, Tensor]) -> PlainMatch | None:
    """Match the keys if each is a parameter that simply takes its value, or else give None."""
    by_module, originals = match = PlainMatch([], {})
    untouched: list[Tensor] = []
    pending: list[tuple[str, nn.Module]] = [("", root)]
    for prefix, module in pending:
        fields = module.__dict__
        if PYRO_PARAMS in fields or RNN_NAMES in fields:
            return None
        if buffers := fields[BUFFERS]:
            if isinstance(module, LazyModuleMixin):
                return None
            untouched += buffers.values()
        values = {}
        for name, original in fields[PARAMETERS].items():
            if (value := params.get(key := prefix + name)) is None:
                untouched.append(original)
            elif type(original) is Parameter and isinstance(value, Tensor):
                if value.shape != original.shape:
                    return None
                values[name], originals[key] = value, original
        if values or buffers:
            by_module.append((module, values))
        if children := fields[MODULES]:
            if len(prefix) > _LONGEST_PATH:
                return None
            pending += [(f"{prefix}{n}.", m) for n, m in children.items() if m is not None]
    distinct = set(map(id, originals.values()))
    is_whole = len(distinct) == len(params)
    return match if is_whole and distinct.isdisjoint(map(id, untouched)) else None
