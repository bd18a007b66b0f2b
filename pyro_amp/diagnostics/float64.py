"""Running a model in float64, whatever its data, parameters and constants are in."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class InFloat64(TorchFunctionMode):
    """Inside it, torch computes in float64 wherever it would in float32. It changes no tensor.

    Each float32 tensor from outside has one copy, so a write to it is seen by later reads.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # The original keeps its id taken.

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func is Tensor.float:
            func = Tensor.double
        kwargs = {key: self._wide(value) for key, value in kwargs.items()} if kwargs else {}
        return self._wide(func(*map(self._wide, args), **kwargs))

    def _wide(self, value: object) -> object:
        if isinstance(value, Tensor):
            if value.dtype is not torch.float32:
                return value
            if id(value) not in self._copies:
                self._copies[id(value)] = value, value.double()
            return self._copies[id(value)][1]
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self._wide, value))
        return torch.float64 if value is torch.float32 else value
