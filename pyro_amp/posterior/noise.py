"""Seeing and replacing the random numbers that Python code draws."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import DispatchMode
from pyro_amp._internal.nested import find

_DROPOUT = torch.ops.aten.native_dropout.default


class OperatorNoise(NamedTuple):
    """What one random operator drew, and the tensors that set its distribution."""

    value: Tensor
    parameters: list[Tensor]


class NoiseHook(DispatchMode):
    """Calls `hook` after each operator that draws. The hook may write to the value."""

    def __init__(self, hook: Callable[[OperatorNoise], None]) -> None:
        super().__init__()
        self._hook = hook

    def __torch_dispatch__(
        self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        before = random_state.torch_state()
        result = func(*args, **(kwargs or {}))
        if random_state.same_torch_state(before, random_state.torch_state()):
            return result
        value = find(Tensor, [result])[-1]
        takes_only_shape = func is _DROPOUT or func.overloadpacket.__name__.endswith("_like")
        parameters = [] if takes_only_shape else [t for t in find(Tensor, args) if t is not value]
        self._hook(OperatorNoise(value, parameters))
        return (args[0] * value / (1 - args[1]), value) if func is _DROPOUT else result


def replaying(values: Iterable[Tensor | None]) -> NoiseHook:
    """Within this, operators draw `values` in turn. For None, and past the end, they draw anew."""
    remaining = iter(values)

    def replace(noise: OperatorNoise) -> None:
        if (value := next(remaining, None)) is not None:
            noise.value.copy_(value)

    return NoiseHook(replace)
