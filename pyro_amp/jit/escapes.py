"""Calls that reach a tensor's values or memory without passing through the recorder."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from pyro_amp._internal._upstream import READS_INTEGERS_DIRECTLY
from pyro_amp._internal.nested import find
from pyro_amp.jit.graph import Value
from pyro_amp.jit.numbers import Arithmetic, Number, as_tensor, is_float, is_number, pinned
from pyro_amp.jit.recorder import Recorder

_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, torch.scalar_tensor}
_FILLED = {torch.full: 1, torch.full_like: 1, Tensor.new_full: 2}  # The position of the value.
# These do the same for a tensor without dimensions as for a number.
_ARITHMETIC = {
    *(prefix + name for name in ("add", "sub", "mul", "div", "truediv", "pow") for prefix in "ri"),
    *"add sub mul div truediv true_divide pow lt le gt ge eq ne lerp".split(),
    *"clamp clamp_min clamp_max clip where fill masked_fill broadcast_tensors".split(),
}
_DATA = Tensor.data


class Escapes(TorchFunctionMode):
    """Puts such calls in a form that can be recorded, or refuses them."""

    def __init__(self, recorder: Recorder, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._recorder, self._arithmetic = recorder, arithmetic
        # For each `tensor.data = ...`: the tensor, its old data, and its new.
        self.assignments: dict[int, tuple[Tensor, Tensor, Value]] = {}

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs, recorder = kwargs or {}, self._recorder
        if recorder.is_paused:
            return func(*args, **kwargs)
        if func in _CONSTRUCTORS or func is Tensor.new_tensor:
            return self._construct(func, args, kwargs)
        if find(Number, (args, *kwargs.values())):
            return self._with_numbers(func, args, kwargs)
        if func in _EXPORTS:
            raise recorder.refuse(
                "a tensor's values are read into Python or NumPy",
                "Use torch operations there, or do it outside the model.",
            )
        if func is Tensor.item and args[0].is_floating_point() and not recorder.is_literal(args[0]):
            origin = args[0].detach().reshape(()).to("cpu", copy=True).double()
            with recorder.paused():
                return Number(origin.item(), self._arithmetic, origin)
        if func is Tensor.tolist or func in READS_INTEGERS_DIRECTLY:
            for tensor in find(Tensor, args):
                if func is Tensor.tolist or not tensor.is_floating_point():
                    recorder.pin(tensor)
        if func is Tensor.__bool__ and args[0].is_floating_point():
            return bool(args[0] != 0)  # Or the value itself would be read.
        if func is Tensor.__getitem__:
            return self._index(*args)
        if func is F.one_hot and args:
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if classes > 0:  # It would read the least and the greatest index.
                recorder.check((args[0] >= 0) & (args[0] < classes), True)
                return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()
        if func in (Tensor.backward, torch.autograd.backward) and not kwargs.get("inputs"):
            self._backward(args[0], **kwargs)
            return None
        if getattr(func, "__self__", None) is _DATA:
            return self._data(func, *args)
        return func(*args, **kwargs)

    def _index(self, tensor: Tensor, index: Any) -> Tensor:
        """Index by single numbers in tensors, which torch would read into Python."""
        items = list(index) if type(index) is tuple else [index]
        kinds = {item.dtype for item in items if isinstance(item, Tensor)}
        is_simple = all(
            isinstance(i, Tensor | slice | None | EllipsisType) or type(i) is int for i in items
        )
        if kinds != {torch.int64} or not is_simple:
            return tensor[index]
        for position, item in enumerate(items):
            if isinstance(item, Tensor) and not item.dim() and not self._recorder.is_literal(item):
                if any(earlier is ... for earlier in items[:position]):
                    dim = -sum(later is not None for later in items[position:])
                else:
                    dim = sum(earlier is not None for earlier in items[:position])
                row = item.where(item >= 0, item + tensor.shape[dim])
                tensor, items[position] = tensor.index_select(dim, row[None].to(tensor.device)), 0
        return tensor[tuple(items)]

    def _backward(self, outputs: Tensor | tuple[Tensor, ...], **options: Any) -> None:
        """Run backward from edges, for which torch leaves this mode on in custom backward code."""
        edges = list(map(get_gradient_edge, find(Tensor, [outputs])))
        if "gradient" in options:
            options["grad_tensors"] = [options.pop("gradient")]
        with self:
            torch.autograd.backward(edges, **options)

    def _data(self, func: Callable, tensor: Tensor, new: Tensor | None = None) -> Tensor | None:
        recorder, value = self._recorder, self._recorder.value(tensor)
        if new is None:
            recorder.alias(data := func(tensor), value)
            return data
        if (new.shape, new.dtype, new.device) != (tensor.shape, tensor.dtype, tensor.device):
            raise recorder.refuse("`.data` is given another kind of tensor", "Do it between steps.")
        if any(tensor is given for given in recorder.tensors):
            old = self.assignments.get(id(tensor), (tensor, tensor.data))[1]
            self.assignments[id(tensor)] = tensor, old, recorder.value(new)
        func(tensor, new)
        recorder.alias(tensor, recorder.value(new))
        return None

    def _construct(self, func: Callable, args: tuple, kwargs: dict) -> Tensor:
        """`torch.tensor([a, b])` of tensors or changing numbers, as a stack."""
        data = args[-1] if args else None
        if isinstance(data, Tensor) or not (find(Number, [data]) or find(Tensor, [data])):
            return func(*args, **{key: pinned(item) for key, item in kwargs.items()})

        def plain(item: object) -> object:
            if isinstance(item, list | tuple):
                return [plain(part) for part in item]
            return item.value if type(item) is Number else item

        def stacked(item: object) -> Tensor:
            if isinstance(item, list | tuple):
                return torch.stack([stacked(part) for part in item])
            item = as_tensor(item) if type(item) is Number else item
            return torch.as_tensor(item, dtype=like.dtype, device=like.device).detach().reshape(())

        with self._recorder.paused():
            like = func(*args[:-1], plain(data), **kwargs)
        return stacked(data).clone().requires_grad_(like.requires_grad)

    def _with_numbers(self, func: Callable, args: tuple, kwargs: dict) -> object:
        position = _FILLED.get(func, len(args))
        if position < len(args) and not find(Number, (args[:position], *kwargs.values())):
            blank = func(*args[:position], args[position].value * 0, **kwargs)
            blank.detach().copy_(as_tensor(args[position]))
            return blank
        name = getattr(func, "__name__", "").strip("_")
        tensors = find(Tensor, (args[name == "where" and func is torch.where :], *kwargs.values()))
        tensors = [t for t in tensors if t.dtype is not torch.bool] or tensors
        if name in _ARITHMETIC and kwargs.keys() <= {"min", "max"}:
            like = tensors[0] if tensors else torch.empty(())

            def converted(item: object) -> object:
                if not is_number(item):
                    return item
                is_number_type = name != "broadcast_tensors"
                sample = 0.5 if is_float(item) else 1
                dtype = torch.result_type(like, sample) if is_number_type else like.dtype
                source = as_tensor(item) if type(item) is Number else item
                return torch.as_tensor(source, dtype=dtype, device=like.device)

            # In a narrower type, torch would keep more of the number than a tensor holds.
            if like.dtype in (torch.float32, torch.float64, torch.int64, torch.bool):
                return func(*map(converted, args), **{k: converted(v) for k, v in kwargs.items()})
        return func(*pinned(args), **{key: pinned(item) for key, item in kwargs.items()})
