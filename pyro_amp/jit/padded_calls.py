"""The uses of a padded length that no operator shows: means, and Python's own look at it."""

import math
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal._upstream import STORED_SHAPES
from pyro_amp.jit.callers import calling_frame
from pyro_amp.jit.padding import Padding
from pyro_amp.jit.state.observer import Tracer

_MEANS = {torch.mean, Tensor.mean}
_SPREADS = {torch.var: False, Tensor.var: False, torch.std: True, Tensor.std: True}
_LAYOUT_READERS = {Tensor.is_contiguous, Tensor.untyped_storage, Tensor.storage}


class PaddedCalls(TorchFunctionMode):
    """Computes means and spreads over the real rows, and keeps the length from the user's code.

    That code could branch on it, and a branch leaves no trace in the graph. So a tracer looks at
    each value that a library returns or passes to it, and refuses any that holds the length.

    Args:
        user_code: The ids of the code objects that are not a trusted library's.
    """

    def __init__(self, padding: Padding, user_code: Collection[int]) -> None:
        super().__init__()
        self._padding, self._user_code = padding, user_code
        self._is_inside_torch = False

    def __enter__(self) -> Self:
        self._previous_tracer = sys.gettrace()
        sys.settrace(self._on_call)
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        sys.settrace(self._previous_tracer)
        super().__exit__(*exception)

    def _is_user_frame(self, frame: FrameType | None) -> bool:
        return frame is not None and id(frame.f_code) in self._user_code

    def _on_call(self, frame: FrameType, event: str, argument: None) -> Tracer | None:
        if not self._is_user_frame(frame):
            frame.f_trace_lines = False
            return self._on_return if self._is_user_frame(frame.f_back) else None
        # Inside torch, as in a hook under `autograd.grad`, this mode is off and shapes go unseen.
        if self._is_inside_torch and self._padding.selections:
            self._padding.refuse("a hook or a custom backward")
        elif not STORED_SHAPES.isdisjoint(frame.f_code.co_names + frame.f_code.co_consts):
            self._padding.refuse("a distribution's stored shape")
        elif not self._is_user_frame(frame.f_back):
            self._refuse_if_a_length(tuple(frame.f_locals.values()))
        return None

    def _on_return(self, frame: FrameType, event: str, value: object) -> Tracer:
        if event == "return":
            self._refuse_if_a_length(value)
        return self._on_return

    def _refuse_if_a_length(self, value: object, depth: int = 3) -> None:
        """Or a multiple of one. This does not raise: the recorder does, once the call is over."""
        if type(value) is int:
            if value and any(value % padded == 0 for padded in self._padding.selections):
                self._padding.refuse("the length")
        elif depth and isinstance(value, tuple):
            for item in value:
                self._refuse_if_a_length(item, depth - 1)

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.masked_select, Tensor.masked_select) and not kwargs:
            data, mask = torch.broadcast_tensors(*args)
            return data[mask]
        if args and isinstance(x := args[0], Tensor) and self._padding.padded_dims(x):
            if func in _LAYOUT_READERS and self._is_user_frame(calling_frame(sys._getframe())):
                raise self._padding.refuse(func.__name__)
            # torch sums narrower types in a wider one.
            if (kwargs.get("dtype") or x.dtype) in (torch.float32, torch.float64):
                if func in _MEANS:
                    return self._mean(*args, **kwargs)
                if func in _SPREADS and len(args) == 1 and not kwargs:
                    return self._variance(x).sqrt() if _SPREADS[func] else self._variance(x)
        self._is_inside_torch = True
        try:
            return func(*args, **kwargs)
        finally:
            self._is_inside_torch = False

    def _terms(self, x: Tensor, results: int) -> Tensor:
        """How many real elements go into each of so many results."""
        lengths = [x.shape[dim] for dim in self._padding.padded_dims(x)]
        counts = [self._padding.selections[length].real_rows for length in lengths]
        return math.prod(counts) * (x.numel() // math.prod(lengths) // results)  # type: ignore[return-value]

    def _mean(self, x: Tensor, *args: int, **kwargs: int) -> Tensor:
        total = x.sum(*args, **kwargs)  # type: ignore[call-overload]
        kept = len(self._padding.padded_dims(total))
        if kept == len(self._padding.padded_dims(x)):
            return total / (x.numel() // total.numel())
        if kept:
            raise self._padding.refuse("mean")
        return total / self._terms(x, total.numel())

    def _variance(self, x: Tensor) -> Tensor:
        return (x - self._mean(x)).square().sum() / (self._terms(x, 1) - 1).clamp(min=0)
