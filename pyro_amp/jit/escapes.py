"""Calls that read a tensor's values without passing through the recorder."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from pyro.infer.util import Dice
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal._upstream import tree_leaves
from pyro_amp.jit.recorder import Recorder

_EXPORTS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Escapes(TorchFunctionMode):
    """Refuses them, or rewrites those that only look at values to check or to save work."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EXPORTS:
            raise self._recorder.refuse(
                "a tensor's values are read into Python or NumPy",
                "Use torch operations there, or do it outside the model.",
            )
        if func in _CONSTRUCTORS:
            lists = [data for data in (*args, *kwargs.values()) if isinstance(data, list | tuple)]
            if any(isinstance(item, Tensor) for item in tree_leaves(lists)):
                raise self._recorder.refuse(
                    "a tensor is built from a list of tensors", "Use torch.stack."
                )
        if func is F.one_hot:
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if isinstance(classes, int) and classes > 0 and args:
                return self._one_hot(args[0], classes)
        if func in (Tensor.all, Tensor.masked_select) and _called_by_dice():
            # Dice drops terms of probability zero before a dot product. Zeroing them is the same.
            return False if func is Tensor.all else args[0].where(args[1], 0.0).reshape(-1)
        return func(*args, **kwargs)

    def _one_hot(self, index: Tensor, classes: int) -> Tensor:
        in_range = (index >= 0) & (index < classes)
        self._recorder.tape.assumptions.append((self._recorder.value(in_range), True))
        return (index.unsqueeze(-1) == torch.arange(classes, device=index.device)).long()


def _called_by_dice() -> bool:
    return sys._getframe(2).f_code is Dice.compute_expectation.__code__
