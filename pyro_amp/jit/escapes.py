"""Calls that read a tensor's values without passing through the recorder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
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
        if func is Tensor.backward and not kwargs.get("inputs"):
            return self._backward(args[0], **kwargs)
        return func(*args, **kwargs)

    def _one_hot(self, index: Tensor, classes: int) -> Tensor:
        self._recorder.check((index >= 0) & (index < classes), True)
        return (index.unsqueeze(-1) == torch.arange(classes, device=index.device)).long()

    def _backward(self, output: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        """Given an edge and not a tensor, torch leaves this mode on for custom backward code."""
        seed = torch.ones_like(output) if gradient is None else gradient
        edge = get_gradient_edge(output)
        with self:
            torch.autograd.backward([edge], [seed], **options)
