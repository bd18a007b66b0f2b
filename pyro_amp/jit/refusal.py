"""Why a step is not compiled."""

import sys
from types import FrameType

from pyro_amp._internal.warnings import user_frame


class CompileError(RuntimeError):
    """With `compile="strict"`: the step would have run uncompiled."""


class Refusal(Exception):
    """Says why something cannot be compiled, what to do about it, and on which line.

    It is no RuntimeError, which Pyro's handlers would catch and reword. A transient one, such as
    an interrupted compiler, is worth another try.
    """

    def __init__(
        self, cause: str, fix: str, where: str | None = None, *, is_transient: bool = False
    ) -> None:
        super().__init__(cause, fix, where)
        self.is_transient = is_transient

    def __str__(self) -> str:
        cause, fix, where = self.args
        return f"{cause} ({where}). {fix}" if where else f"{cause}. {fix}"


def user_line(frame: FrameType | None = None) -> str | None:
    frame = user_frame(frame or sys._getframe())[0]
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
