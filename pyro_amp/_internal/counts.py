"""Checking an argument that counts something."""

from numbers import Integral


def check_count(name: str, value: object, least: int) -> int:
    """`value` as an int. Raises unless it is a whole number, `least` or more."""
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
