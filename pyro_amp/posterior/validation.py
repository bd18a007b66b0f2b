"""What distributions ask of their arguments in a draw, and whether the model would catch a no."""

import dis
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import CodeType, FrameType

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal._upstream import validate_all
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import is_library
from pyro_amp.jit import is_recording
from pyro_amp.posterior.draw import Draw, Values

# The user's `try` and `with` blocks around a validation, or "" for none; and whether it passed.
Verdict = tuple[str, Tensor]


def values_and_verdicts(draw: Draw, given: Mapping[str, Tensor]) -> tuple[Values, list[Verdict]]:
    """Make one draw. The verdicts are results and not checks, so a graph can go without them."""
    with _Validations() as validations:
        return draw.values(given), validations.verdicts


def is_caught(blocks: str, draw: Draw, given: Mapping[str, Tensor]) -> bool:
    """Whether the draw goes on after a validation fails within `blocks`. A trial shows it."""
    try:
        with Sandbox(buffers=None), _Validations(failing=blocks):
            draw.values(given)
    except Exception:
        return False
    return True


@lru_cache(maxsize=4096)
def _handler(code: CodeType, offset: int) -> int | None:
    """Where `code` goes on after an exception at `offset`, if it does."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)


def _enclosing_blocks() -> str:
    blocks = ""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (code := frame.f_code) is not Draw.values.__code__:
        is_users = not is_library(frame.f_globals.get("__name__"))
        if is_users and (handler := _handler(code, frame.f_lasti)) is not None:
            blocks += f"{code.co_filename}:{code.co_firstlineno}:{handler};"
        frame = frame.f_back
    return blocks


class _Validations(TorchFunctionMode):
    """Collects the verdicts. The first validation within the blocks `failing` is made to fail."""

    def __init__(self, failing: str | None = None) -> None:
        super().__init__()
        self.verdicts: list[Verdict] = []
        self._failing = failing

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: tuple,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        if func is not validate_all:
            return func(*args, **(kwargs or {}))
        self.verdicts.append((blocks := _enclosing_blocks(), holds := args[0].all()))
        if blocks == self._failing:
            self._failing = None
            return False
        return is_recording() or holds
