"""The one warning category, and a way to point a warning at the user's line."""

import sys
import warnings
from types import FrameType

_LIBRARIES = frozenset({"pyro_amp", "pyro", "torch", "numpy", "opt_einsum", "lightning"})


class PyroAmpWarning(UserWarning):
    """Something ran more slowly than asked, was skipped, or needs a look."""


def is_library(module_name: str | None) -> bool:
    """Whether code of this module belongs to us, to what we build on, or to Python."""
    package = (module_name or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def user_frame(frame: FrameType | None) -> tuple[FrameType | None, int]:
    """The nearest frame of user code at or above `frame`, and how far above it is."""
    distance = 0
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame, distance = frame.f_back, distance + 1
    return frame, distance


def warn(message: str) -> None:
    warnings.warn(message, PyroAmpWarning, stacklevel=1 + user_frame(sys._getframe())[1])


def some_of(names: list[str], limit: int = 8) -> str:
    """Names for a message, cut short where there are many."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more
