"""Opting a module or a region out of low precision."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar, overload

from torch import nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)
MARK = "_pyro_amp_keep_float32"


class _Regions(threading.local):
    depth = 0


regions = _Regions()


@contextmanager
def _region() -> Iterator[None]:
    regions.depth += 1
    try:
        yield
    finally:
        regions.depth -= 1


@overload
def keep_float32(module: AnyModule) -> AnyModule: ...
@overload
def keep_float32() -> AbstractContextManager[None]: ...
def keep_float32(module: nn.Module | None = None) -> nn.Module | AbstractContextManager[None]:
    """Keep float32 in a module, which is marked and returned, or in a `with` block."""
    if module is None:
        return _region()
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"keep_float32 takes an nn.Module, not a {type(module).__name__}. "
            "For other code, write `with keep_float32():`."
        )
    for part in module.modules():  # A container's parts may be called without it.
        vars(part)[MARK] = True
    return module


def is_kept(module: nn.Module) -> bool:
    return MARK in vars(module)
