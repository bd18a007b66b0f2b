"""Operations that are left to torch, bound to tensors that view the planned memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.nested import find, map_leaves
from pyro_amp.jit.backends.c.statements import Call
from pyro_amp.jit.backends.c.views import View
from pyro_amp.jit.backends.replay import kernel_of
from pyro_amp.jit.graph import Value

aten = torch.ops.aten
Results = Value | Tensor | Sequence["Results"] | None
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.mv.default}


@cache
def _writing_form(func: upstream.OpOverload) -> tuple[Callable, str] | None:
    """A form that writes to a given tensor, which saves a copy; and that argument's name."""
    if str(func) == "aten._to_copy.default":
        return lambda x, out, **_: out.copy_(x), "out"
    if func in _PRODUCTS or "pointwise" in upstream.tags(func):
        wanted = [(a.name, a.type) for a in upstream.schema(func).arguments]
        for form in map(partial(getattr, func.overloadpacket), func.overloadpacket.overloads()):
            given = upstream.schema(form).arguments
            if given and given[-1].is_out and [(a.name, a.type) for a in given[:-1]] == wanted:
                return upstream.operator_kernel(form), given[-1].name
    return None


@dataclass
class Outside:
    """One of a run's inputs and outputs, or a view of it."""

    position: int
    view: View | None

    def among(self, tensors: list[Tensor]) -> Tensor:
        tensor = tensors[self.position]
        return tensor if self.view is None else view_of(tensor, self.view)


Placer = Callable[[View], Tensor | Outside]


def view_of(tensor: Tensor, view: View) -> Tensor:
    return tensor.as_strided(view.shape, view.stride, tensor.storage_offset() + view.offset)


@torch.inference_mode(False)
def new_bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


@torch.inference_mode(False)
def tensor_in(buffer: Tensor, start: int, size: int, view: View) -> Tensor:
    """With a storage of its own, since some operators copy the whole of an operand's."""
    storage = buffer.untyped_storage()[start : start + size]
    return buffer.new_empty(0, dtype=view.dtype).set_(storage, view.offset, view.shape, view.stride)


def _parts(call: Call, tensor_of: Placer) -> tuple[Callable, tuple, dict]:
    """A function that leaves the results in their places, and its arguments."""
    op = call.op
    placed = partial(map_leaves, Value, lambda value: tensor_of(call.places[value]))
    args, kwargs = placed(op.args), {key: placed(item) for key, item in op.kwargs.items()}
    if _is_new(op.result) and (form := _writing_form(op.func)):
        return form[0], args, {**kwargs, form[1]: placed(op.result)}
    kernel = kernel_of(op)
    new = {i: value for i, value in enumerate(_flat(op.result)) if _is_new(value)}
    if not new:
        return kernel, args, kwargs

    def copying(places: list[Tensor], /, *args: Any, **kwargs: Any) -> None:
        results = _flat(kernel(*args, **kwargs))
        for position, place in zip(new, places):
            if results[position].shape != place.shape:  # Copying would broadcast it.
                raise RuntimeError(f"The shape of the result of {op.func} has changed.")
            place.copy_(results[position])

    return copying, (placed(list(new.values())), *args), kwargs


def _is_new(item: Results) -> bool:
    return isinstance(item, Value) and item.memory == item.index


def _flat(item: Results) -> list:
    return (
        [leaf for part in item for leaf in _flat(part)]
        if isinstance(item, list | tuple)
        else [item]
    )


def bind_fixed(call: Call, tensor_of: Placer) -> Callable[[], Results]:
    """For a call that uses no input or output."""
    function, args, kwargs = _parts(call, tensor_of)
    return partial(function, *args, **kwargs)


def bind(call: Call, tensor_of: Placer) -> Callable[[list[Tensor]], int]:
    """A function of a run's inputs and outputs. It gives no flags, but may raise."""
    function, args, kwargs = _parts(call, tensor_of)
    is_fixed = not find(Outside, (args, *kwargs.values()))

    def run(tensors: list[Tensor]) -> int:
        if is_fixed:
            function(*args, **kwargs)
        else:
            given = partial(map_leaves, Outside, lambda outside: outside.among(tensors))
            function(*given(args), **{key: given(item) for key, item in kwargs.items()})
        return 0

    return run
