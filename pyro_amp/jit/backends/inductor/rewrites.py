"""Writing operations as an fx graph, some of them put differently to be faster or fail safely."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from pyro_amp._internal._upstream import INDEXING_BY_LIST
from pyro_amp._internal.nested import map_leaves
from pyro_amp.jit.backends.inductor import special
from pyro_amp.jit.graph import Check, Operation, Value

aten = torch.ops.aten
# Below this size, a polynomial saves less in running than it costs in compiling.
_WORTH_EXPANDING = 4096
_SPECIAL = {
    aten.lgamma.default: (special.lgamma_positive, special.lgamma),
    aten.digamma.default: (special.digamma_positive, special.digamma),
}
_COSTLY = {*_SPECIAL, aten.log.default, aten.exp.default, aten.log1p.default}
_BY_DIM = {"gather", "index_add", "index_copy", "index_fill", "index_select"}
_BY_DIM |= {"scatter", "scatter_add", "scatter_reduce"}


def _costly(builder: "Builder", op: Operation, may_be_negative: bool) -> Any:
    """Distributions broadcast their parameters first; compute on the distinct elements only."""
    (value,) = op.args
    is_contiguous = torch.empty_strided(
        value.shape, op.result.stride, device="meta"
    ).is_contiguous()
    if 0 in value.stride and not is_contiguous:  # Later views rely on the result's strides.
        return None
    x, shape = builder.proxy(value), list(value.shape)
    for dim, stride in enumerate(value.stride):
        if stride == 0 and shape[dim] > 1:
            x, shape[dim] = x.narrow(dim, 0, 1), 1
    function: Callable = op.func
    vectorises = value.dtype is torch.float32 and value.device.type == "cpu"
    if op.func in _SPECIAL and vectorises and math.prod(shape) >= _WORTH_EXPANDING:
        # Should an argument turn negative later, the NaN has the step captured afresh.
        function = _SPECIAL[op.func][may_be_negative]
    result = function(x)
    if tuple(shape) != value.shape:
        # Given `expand`, Inductor would move the work back into the large loop.
        strides = torch.empty(shape, device="meta").expand(value.shape).stride()
        result = result.contiguous().as_strided(value.shape, strides)
        result = result.clone(memory_format=torch.contiguous_format)
    return result


def _in_range(builder: "Builder", index: Any, low: int, size: int) -> Any:
    """A kernel that meets a bad index ends the process. Clamp it, and disown the result."""
    if index is None or size == 0:
        return index
    if (index, low, size) not in builder.clamped:
        clamped = builder.proxy(index).clamp(low, size - 1)
        builder.indices_in_range.append(clamped == builder.proxy(index))
        builder.clamped[index, low, size] = clamped.node
    return builder.clamped[index, low, size]


def _with_safe_indices(builder: "Builder", op: Operation) -> Operation:
    name, args = op.func.overloadpacket.__name__.removesuffix("_"), list(op.args)
    if name in INDEXING_BY_LIST and all(i is None or i.dtype.is_signed for i in args[1]):
        args[1] = [_in_range(builder, i, -n, n) for i, n in zip(args[1], args[0].shape)]
    elif name in _BY_DIM and args[0].shape:
        size = args[0].shape[args[1]]
        args[2] = _in_range(builder, args[2], -size if name == "index_fill" else 0, size)
    elif name == "embedding":
        args[1] = _in_range(builder, args[1], 0, args[0].shape[0])
    elif name == "embedding_dense_backward":
        args[1] = _in_range(builder, args[1], 0, args[2])
    return op._replace(args=tuple(args))


def _is_large_matrix(value: Any) -> bool:
    if not isinstance(value, Value) or len(value.shape) != 2 or min(value.shape) < 64:
        return False
    is_large = math.prod(value.shape) >= 2**16
    return is_large and value.device.type == "cpu" and value.dtype is torch.float32


def _sum_of_a_matrix(builder: "Builder", op: Operation) -> Any:
    """Inductor fuses row sums with what feeds them, but walks columns against the cache."""
    x = builder.proxy(op.args[0])
    if op.func is aten.sum.default:
        return x.sum(-1).sum()
    if list(op.args[1] or ()) in ([0], [-2]) and torch.get_float32_matmul_precision() == "highest":
        return x.new_ones((1, op.args[0].shape[0])).mm(x).view(op.result.shape)
    return None


def _thin_product(builder: "Builder", op: Operation) -> Any:
    """As in `one_hot(batch) @ effects`. Written out, it fuses and is never stored."""
    inner = op.args[0].shape[1]
    if not 0 < inner <= 4:
        return None
    left, right = map(builder.proxy, op.args)
    terms = [left.narrow(1, k, 1) * right.narrow(0, k, 1) for k in range(inner)]
    return sum(terms[1:], terms[0]).contiguous()


def _rewritten(builder: "Builder", op: Operation, seen_negative: set[Value]) -> Any:
    """A proxy for the result, or None to keep the operation as it is."""
    if op.func in _COSTLY:
        return _costly(builder, op, op.args[0] in seen_negative)
    if op.func is aten.remainder.Scalar and op.args[1] == 1 and op.result.dtype.is_floating_point:
        x = builder.proxy(op.args[0])  # How count data is checked; fmod is slow.
        return x - x.floor()
    if op.func in (aten.sum.default, aten.sum.dim_IntList) and not op.kwargs:
        return _sum_of_a_matrix(builder, op) if _is_large_matrix(op.args[0]) else None
    if op.func is aten.mm.default and _is_large_matrix(op.result):
        return _thin_product(builder, op)
    return None


class Builder:
    def __init__(self, inputs: list[Value], seen_negative: set[Value]) -> None:
        self._seen_negative = seen_negative
        self.indices_in_range: list[Any] = []  # Proxies that must be true everywhere.
        self.clamped: dict[tuple[Value, int, int], fx.Node] = {}
        self.graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.nodes = {value: self.graph.placeholder(f"x{i}") for i, value in enumerate(inputs)}

    def proxy(self, value: Value) -> Any:
        return fx.Proxy(self.nodes[value], self._tracer)

    def add(self, op: Operation) -> None:
        if (result := _rewritten(self, op, self._seen_negative)) is not None:
            self.nodes[op.result] = result.node
            return
        op = _with_safe_indices(self, op)
        args = map_leaves(Value, self.nodes.__getitem__, op.args)
        kwargs = {k: map_leaves(Value, self.nodes.__getitem__, v) for k, v in op.kwargs.items()}
        node = self.graph.call_function(op.func, args, kwargs)
        if isinstance(op.result, Value):
            self.nodes[op.result] = node
            return
        for index, value in enumerate(op.result or ()):
            if isinstance(value, Value):
                self.nodes[value] = self.graph.call_function(operator.getitem, (node, index))

    def holds(self, check: Check) -> Any:
        """A proxy for whether it does."""
        value = self.proxy(check.value)
        if check.expected is None:
            return value.sum().isfinite()  # A sum is finite only if all its terms are.
        return (value if check.expected is True else value == check.expected).all()

    def finish(self, outputs: Any) -> fx.GraphModule:
        self.graph.output(outputs)
        return fx.GraphModule(torch.nn.Module(), self.graph)
