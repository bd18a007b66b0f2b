"""Inputs on which a kernel asserts, which on a GPU ends the process's use of it."""

import math
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor

from pyro_amp._internal._upstream import INDEXING_BY_LIST, OpOverload, schema
from pyro_amp.jit.graph import Flags, Value

_BY_DIM = {"gather", "index_add", "index_copy", "index_fill", "index_reduce", "index_select"}
_BY_DIM |= {"scatter", "scatter_add", "scatter_reduce"}
# The positions of the arguments that must lie between zero and a limit.
_RANGES = {"bernoulli": ([1], 1), "poisson": ([0], math.inf), "binary_cross_entropy": ([0, 1], 1)}


class ArgumentSanitizer:
    """Makes arguments harmless, and collects `conditions` that hold where they already were.

    Arguments are tensors, or values of a graph, for which `operand` gives proxies.
    """

    def __init__(self, operand: Callable[..., Tensor] = lambda tensor: tensor) -> None:
        self.conditions: list[tuple[Flags, Tensor]] = []
        self._operand = operand
        self._clamped: dict[tuple, Tensor] = {}

    def __call__(self, func: OpOverload, given: tuple) -> tuple:
        if func.namespace != "aten":
            return given
        name, args = func.overloadpacket.__name__.removesuffix("_"), list(given)
        if name in INDEXING_BY_LIST:
            args[1] = list(self._indices(args[1], args[0].shape))
        elif name in _BY_DIM and args[0].shape:
            size = args[0].shape[args[1]]
            args[2] = self._index(args[2], -size if name == "index_fill" else 0, size)
        elif name in ("take", "put"):
            args[1] = self._index(args[1], -(size := math.prod(args[0].shape)), size)
        elif name.startswith(("embedding", "_embedding")):
            named = dict(zip((argument.name for argument in schema(func).arguments), args))
            size = named.get("num_weights") or named.get("weight", args[0]).shape[0]
            args[list(named).index("indices")] = self._index(named["indices"], 0, size)
        elif name.startswith("nll_loss") and name.endswith("ward"):
            at = 1 + name.endswith("backward")
            target, classes = self._operand(args[at]), args[at - 1].shape[:2][-1]
            is_known = ((target >= 0) & (target < classes)) | (target == args[at + 3])
            args[at] = self._where(is_known, target, 0, Flags.BAD_INDEX)
        elif name == "multinomial":
            weights = self._operand(args[0])
            are_valid = ((weights >= 0) & (weights < math.inf)).all(-1, keepdim=True)
            args[0] = self._where(are_valid & (weights.sum(-1, keepdim=True) > 0), weights, 1)
        elif name in _RANGES:
            positions, top = _RANGES[name]
            for at in [0] if func is torch.ops.aten.bernoulli.default else positions:
                if at < len(args) and hasattr(args[at], "shape"):
                    x = self._operand(args[at])
                    args[at] = self._where((x >= 0) & (x <= top), x, 0)
        return tuple(args)

    def forget(self, written: Container[int]) -> None:
        """Drop the clamped copies of indices that lie in these memories, which have changed."""
        self._clamped = {k: v for k, v in self._clamped.items() if k[0].memory not in written}

    def _indices(self, indices: list, shape: tuple) -> Iterator[Tensor | Value | None]:
        dim = 0
        for index in indices:
            is_mask = index is not None and not index.dtype.is_signed
            yield index if is_mask else self._index(index, -shape[dim], shape[dim])
            dim += len(index.shape) if is_mask else 1

    def _where(
        self, is_fine: Tensor, x: Tensor, instead: int, flag: Flags = Flags.TORCH_ERROR
    ) -> Tensor:
        self.conditions.append((flag, is_fine))
        return x.where(is_fine, instead)

    def _index(self, index: Tensor | Value | None, low: int, size: int) -> Tensor | Value | None:
        if index is None or size == 0:
            return index
        if (key := (index, low, size)) not in self._clamped:
            self._clamped[key] = clamped = self._operand(index).clamp(low, size - 1)
            self.conditions.append((Flags.BAD_INDEX, clamped == self._operand(index)))
        return self._clamped[key]


def require(func: OpOverload, flag: Flags, holds: Tensor) -> None:
    """Raise as the CPU would, unless one of an `ArgumentSanitizer`'s conditions holds."""
    if holds.all():
        return
    if flag is Flags.BAD_INDEX:
        raise IndexError(f"{func} was given an index out of range.")
    raise RuntimeError(f"{func} was given NaN, or a probability or rate out of range.")
