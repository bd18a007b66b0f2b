"""Calling the recorded operators one after another. It needs no compiler."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, fx

from pyro_amp._internal._upstream import operator_kernel, without_autograd
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.nested import map_leaves, map_tensors
from pyro_amp.jit.backends.base import Backend, Executable, needed_by_effects
from pyro_amp.jit.backends.builder import FxBuilder
from pyro_amp.jit.backends.costs import LARGE
from pyro_amp.jit.backends.placement import can_update_on_device, placed
from pyro_amp.jit.backends.queued import AsyncRun, Queued, launcher
from pyro_amp.jit.graph import Flags, Graph, Operation, Value

LSTM = torch.ops.aten.mkldnn_rnn_layer.default
_ARITHMETIC = {"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"}
# Methods that take an operator's arguments as they are, up to so many positional ones.
_METHODS = dict.fromkeys([*_ARITHMETIC, "pow", "mm", "mv", "bmm", "maximum", "minimum", "copy"], 2)
_METHODS |= dict.fromkeys(["neg", "exp", "log", "log1p", "sqrt", "abs", "sigmoid", "tanh"], 1)
_METHODS |= dict.fromkeys(["reciprocal", "isnan", "lgamma", "digamma", "clone", "t", "normal"], 1)
_METHODS |= dict.fromkeys(["sum", "lerp", "addcmul", "addcdiv", "clamp", "select", "transpose"], 3)
_METHODS |= dict.fromkeys(["expand", "view", "unsqueeze", "squeeze", "permute"], 2)
_JOINS: dict[int | Value, Callable] = {0: torch.stack, 1: torch.cat}
_KEYWORDS = {"alpha", "value"}
_NEED_ONLY_A_LAYOUT = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


def lstm_for_backward(*args: object) -> tuple[Tensor, ...]:
    """Run the CPU's LSTM in grad mode, since only then it keeps what its backward needs."""
    with torch.enable_grad():
        return LSTM(*map_tensors(Tensor.detach, args))


def kernel_of(op: Operation) -> Callable:
    """The quickest function that does `op`. A method of Tensor takes half an operator's time."""
    if op.func is LSTM:
        return lstm_for_backward
    name = op.func.overloadpacket.__name__
    most = _METHODS.get(name.removesuffix("_"), 0) if op.func.namespace == "aten" else 0
    if 0 < len(op.args) <= most and isinstance(op.args[0], Value) and op.kwargs.keys() <= _KEYWORDS:
        return getattr(Tensor, name, None) or operator_kernel(op.func)
    return operator_kernel(op.func)


def _with_tensor_operand(op: Operation) -> Operation:
    """`op` with its number as a tensor, which torch would otherwise make in every call."""
    if (
        len(op.args) != 2
        or type(op.args[1]) not in (int, float)
        or not isinstance(op.args[0], Value)
    ):
        return op
    first, number = op.args
    is_arithmetic = op.func.overloadpacket.__name__.removesuffix("_") in _ARITHMETIC
    is_plain = first.device.type == "cpu" and first.dtype in (torch.float32, torch.float64)
    if is_arithmetic and is_plain and op.kwargs.keys() <= _KEYWORDS:
        wide = torch.tensor(number, dtype=torch.float64, device="cpu")
        return op._replace(args=(first, wide.to(first.dtype)))
    return op


def _blank(value: Value) -> Tensor:
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=value.device)


def _literal_part(graph: Graph) -> tuple[list[Operation], dict[Value, Tensor]]:
    """The operations that differ between runs, and the small results of the others."""
    changed = {memory for op in (*graph.operations, *graph.effects) for memory in op.writes}
    changed |= {value.memory for value in graph.outputs}
    known: dict[Value, Tensor] = {}
    varying = []
    for op in graph.operations:
        is_like = op.func.overloadpacket.__name__ in _NEED_ONLY_A_LAYOUT
        is_literal = not op.is_random and (is_like or all(v in known for v in op.operands))
        result = op.result
        is_kept = isinstance(result, Value) and result.memory not in changed and not op.writes
        if is_literal and is_kept and (op.is_view or result.size < LARGE):
            given = partial(map_leaves, Value, _blank if is_like else known.__getitem__)
            known[result] = op.func(*given(op.args), **{k: given(v) for k, v in op.kwargs.items()})
        else:
            varying.append(op)
    return varying, known


def as_function(
    inputs: list[Value],
    operations: list[Operation],
    outputs: list[Value],
    known: dict[Value, Tensor] | None = None,
) -> Callable:
    """A function from the tensors of `inputs` to a list of those of `outputs`.

    Its source holds only numbered names; all else reaches it through its globals.
    """
    constants: dict[str, Any] = {repr(value): tensor for value, tensor in (known or {}).items()}

    def text(item: object) -> str:
        if isinstance(item, Value):
            return repr(item)
        if isinstance(item, list | tuple) and any(isinstance(part, Value) for part in item):
            return f"[{', '.join(map(text, item))}]"
        constants[name := f"c{len(constants)}"] = item
        return name

    lines, needed_later = [], {*outputs, *(known or ())}
    for op in map(_with_tensor_operand, reversed(operations)):
        if finished := {*op.operands, *op.results} - needed_later:
            lines.append(f"del {', '.join(map(repr, finished))}")
        needed_later.update(op.operands)
        kernel = text(kernel_of(op))
        given = [*map(text, op.args), *(f"{key}={text(v)}" for key, v in op.kwargs.items())]
        if isinstance(op.result, list | tuple):
            target = f"[{', '.join(repr(v) if isinstance(v, Value) else '_' for v in op.result)}]"
        else:
            target = repr(op.result) if isinstance(op.result, Value) else "_"
        lines.append(f"{target} = {kernel}({', '.join(given)})")
    body = "\n    ".join([*reversed(lines), f"return {outputs!r}"])
    source = f"def replay({', '.join(map(repr, inputs))}):\n    {body}"
    exec(compile(source, "<pyro_amp replay>", "exec"), constants)
    return constants.pop("replay")


class _Replay(Executable):
    """Replays a graph on the CPU, where a bad input raises and reading a check costs no wait."""

    def __init__(self, graph: Graph) -> None:
        needs = needed_by_effects(graph)
        self._effects = as_function([*needs, *graph.inputs], graph.effects, [])
        finite = [check.value for check in graph.checks if check.expected is None]
        # Values that can be joined, and then compared at once.
        alike: dict[tuple, list[Value]] = {}
        for value, expected in graph.checks:
            if expected is not None:
                rank = len(value.shape) if len(value.shape) < 2 and value.size < LARGE else value
                alike.setdefault((expected, value.dtype, rank), []).append(value)
        self._comparisons = [
            (expected, _JOINS.get(rank, itemgetter(0))) for expected, *_, rank in alike
        ]
        groups = graph.outputs, finite, needs, *alike.values()
        ends = [0, *accumulate(map(len, groups))]
        self._parts = [slice(start, end) for start, end in pairwise(ends)]
        with torch.inference_mode(False), torch.no_grad():
            operations, known = _literal_part(graph)
            self._main = as_function(graph.inputs, operations, [*chain(*groups)], known)

    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        try:
            with without_autograd():
                results = self._main(*inputs)
        except (RuntimeError, IndexError):
            return Flags.TORCH_ERROR, []
        outputs, finite, needed, *compared = map(results.__getitem__, self._parts)
        flags = 0 if all_finite(finite) else Flags.NOT_FINITE
        holds = []
        for (expected, join), tensors in zip(self._comparisons, compared):
            joined = join(tensors)
            is_mask = expected is True and joined.dtype is torch.bool
            holds.append((joined if is_mask else joined == expected).all())
        if holds and not torch.stack(holds).all():
            flags |= Flags.ASSUMPTION_MISSED
        if flags:
            return flags, []
        self._effects(*needed, *inputs)
        return 0, outputs


class UncompiledBuilder(FxBuilder):
    """Builds a graph that runs as Python, and so calls the quickest form of each operator."""

    def call(self, op: Operation, args: tuple, kwargs: dict) -> fx.Node:
        name = op.func.overloadpacket.__name__
        if (kernel := kernel_of(op)) is getattr(Tensor, name, None):
            return self.graph.call_method(name, args, kwargs)
        return self.graph.call_function(kernel if op.func is LSTM else op.func, args, kwargs)


def _on_a_device(graph: Graph) -> Executable:
    def operations(wanted: list[Value]) -> AsyncRun:
        varying, known = _literal_part(graph)
        builder = UncompiledBuilder([*graph.inputs, *known], graph.device)
        for op in varying:
            builder.add(op)
        builder.check(graph.checks)
        function = builder.finish(wanted)

        def compute(*tensors: Tensor) -> list[Tensor]:
            with without_autograd():
                return function(*tensors, *known.values())

        return compute

    with torch.inference_mode(False), torch.no_grad():
        return Queued(graph, launcher(graph, operations, UncompiledBuilder))


_on_the_cpu = lru_cache(maxsize=16)(_Replay)  # It has no state, so equal graphs can share one.


def _compile(graph: Graph) -> Executable:
    return _on_the_cpu(graph) if graph.device.type == "cpu" else _on_a_device(placed(graph))


REPLAY = Backend("replay", _compile, lambda graph: 0, can_update_on_device)
