"""Checks on optimizer arguments, made before anything moves."""

import difflib
import inspect
from collections.abc import Callable, Iterable

from pyro.params.param_store import (
    module_from_param_with_module_name,
    normalize_param_name,
    user_param_name,
)

from pyro_amp.optim.rules import ParamGroup


def check_keys(given: Iterable[str], known: Iterable[str], owner: str) -> None:
    known = list(known)
    for key in given:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
            raise ValueError(f"{owner} has no option {key!r}. {hint}It takes: {', '.join(known)}.")


def check_constructor_keys(constructor: Callable, given: Iterable[str]) -> None:
    """Refuse keys that an optimizer or scheduler does not take. We supply its first argument."""
    try:
        accepted = list(inspect.signature(constructor).parameters.values())
    except ValueError:  # A builtin without a signature.
        return
    if all(p.kind is not p.VAR_KEYWORD for p in accepted):
        owner = getattr(constructor, "__name__", "The optimizer")
        check_keys(given, [p.name for p in accepted[1:]], owner)


def check_dict_or_callable(value: dict | Callable, name: str, example: str) -> None:
    if not (isinstance(value, dict) or callable(value)):
        raise TypeError(
            f"{name} must be a dict such as {example}, or a function of a parameter's name that "
            f"returns one; got a {type(value).__name__}."
        )


def per_parameter(source: dict | Callable, name: str, label: str) -> ParamGroup:
    """The options for one parameter. Functions take its name whole, or split at the module."""
    if isinstance(source, dict):
        return source
    if len(inspect.signature(source).parameters) == 1:
        options = source(normalize_param_name(name))
    else:
        options = source(module_from_param_with_module_name(name), user_param_name(name))
    if not isinstance(options, dict):
        raise TypeError(f"{label} must return a dict, but gave {options!r} for {name!r}.")
    return options
