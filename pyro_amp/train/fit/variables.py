"""Carrying across a resume the Python variables that change during a run.

A model may count its calls, or a callback may anneal a keyword or an attribute. A rerun of the
script sets them as they were at the start.
"""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from pyro_amp._internal._upstream import tree_map_only
from pyro_amp._internal.python_state import GENERATORS, PythonState, is_small_array, refill_array

_MOST_ELEMENTS = 1024
_PLAIN = frozenset({bool, int, float, str})


class RunVariables:
    """The numbers, strings, lists of them, small arrays and generators that `roots` reach."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        python = PythonState(roots)
        self._generators = python.generators
        self._variables = {k: v for k, v in python.variables.items() if _simple(v[1]) is not None}
        self._began = {path: _simple(value) for path, (_, value) in self._variables.items()}

    def state_dict(self) -> dict:
        changed = {}
        for path, (variable, first) in self._variables.items():
            now = _simple(value := variable.read())
            if now is not None and now != self._began[path]:
                kept = now if isinstance(value, list | np.ndarray) else value
                changed[path] = self._began[path], kept, value is first
        states = [(type(g).__name__, GENERATORS[type(g)][0](g)) for g in self._generators]
        states = tree_map_only(np.ndarray, np.ndarray.tolist, states)
        return {"changed": changed, "generators": states}

    def resume(self, saved: dict, is_same_objects: bool) -> None:
        """Give back their saved values, except to those that the script now starts elsewhere."""
        for path, (began, value, is_in_place) in saved["changed"].items():
            if path in self._began and (
                is_same_objects or self._began[path] in (began, _simple(value))
            ):
                (variable, first), self._began[path] = self._variables[path], began
                if isinstance(first, np.ndarray) and isinstance(value, list):
                    value = np.array(value, first.dtype)
                if is_in_place and isinstance(first, Tensor):
                    refill_array(first, value.to(first))
                elif is_in_place and isinstance(first, np.ndarray):
                    refill_array(first, value)
                elif is_in_place and isinstance(first, list):
                    first[:] = value
                elif isinstance(value, Tensor) and isinstance(first, Tensor):
                    variable.write(value.to(first.device))
                else:
                    variable.write(value)
        if [type(g).__name__ for g in self._generators] == [k for k, _ in saved["generators"]]:
            for generator, (_, state) in zip(self._generators, saved["generators"]):
                GENERATORS[type(generator)][1](generator, state)


def _simple(value: object) -> object:
    """The value as a Python number, string or list, or None if it is no such thing."""
    if is_small_array(value, _MOST_ELEMENTS):
        return value.tolist()
    if type(value) is list:
        items = [item.item() if isinstance(item, np.generic) else item for item in value]
        return items if _PLAIN.issuperset(map(type, items)) else None
    if isinstance(value, np.number | np.bool_):
        return value.item()
    return value if type(value) in _PLAIN else None
