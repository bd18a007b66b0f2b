"""Whose code made a call that a function mode has been handed."""

import sys
from collections.abc import Callable
from types import FrameType

from torch import Tensor

from pyro_amp._internal._upstream import FORWARDERS, MOVES_A_MODULE


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def calling_frame(frame: FrameType) -> FrameType:
    """The frame that made it, past all modes, given that of a `__torch_function__`."""
    while frame.f_back and (
        frame.f_code.co_name == "__torch_function__" or module_of(frame) in FORWARDERS
    ):
        frame = frame.f_back
    return frame


def accesses_grad(func: Callable) -> bool:
    """Whether the call reads, sets or deletes a `.grad`. Ask from `__torch_function__`.

    `net.to(device)` does not count: a step can repeat it only if it leaves all as it is.
    """
    is_access = getattr(func, "__self__", None) is Tensor.grad
    return is_access and calling_frame(sys._getframe(1)).f_code is not MOVES_A_MODULE
