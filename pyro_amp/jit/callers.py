"""Whose code made a call that a function mode has been handed."""

import sys
from types import FrameType

from pyro_amp._internal._upstream import FORWARDERS


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def calling_frame() -> FrameType:
    """The frame that made it, past all modes. Call this from `__torch_function__`."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_name == "__torch_function__" or module_of(frame) in FORWARDERS
    ):
        frame = frame.f_back
    return frame
