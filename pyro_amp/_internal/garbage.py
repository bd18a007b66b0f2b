"""Holding off Python's collector of reference cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """For work that makes many small objects and soon drops them.

    Collections during it would count those as long-lived, and so bring on a full collection. With
    torch loaded, that takes as long as a hundred eager steps of a small model.
    """
    if was_enabled := gc.isenabled():  # If not, another thread may be about to enable it again.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
