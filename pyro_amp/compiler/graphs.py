"""From a tape to two graphs: the random draws, and everything else.

The draws, with whatever they depend on, run through torch's ordinary kernels in the ordinary
order. So a seed gives the same noise compiled or not, and what is compiled is deterministic.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from pyro_amp._upstream import tree_map_only
from pyro_amp.compiler import special
from pyro_amp.compiler.tape import Operation, Tape, Value

aten = torch.ops.aten
# Below this size, a polynomial saves less in running than it costs in compiling.
_WORTH_EXPANDING = 4096
_SPECIAL = {
    aten.lgamma.default: (special.lgamma_positive, special.lgamma),
    aten.digamma.default: (special.digamma_positive, special.digamma),
}
_COSTLY = {*_SPECIAL, aten.log.default, aten.exp.default, aten.log1p.default}


class Graphs(NamedTuple):
    """`draws(*inputs)` gives the arguments of `main`, whose first output is the loss or NaN."""

    draws: fx.GraphModule
    main: fx.GraphModule
    main_inputs: list[Value]


def _ancestry(
    operations: list[Operation], wanted: set[Value], touched: set[int], keep_order: bool
) -> set[int]:
    """Positions of the random operations, and of all that they, `wanted` and `touched` need.

    With `keep_order`, also of earlier readers of what those overwrite, which cannot be left to
    run later.
    """
    wanted, touched = set(wanted), touched | {value.memory for value in wanted}
    overwritten: set[int] = set()
    chosen = set()
    for position in reversed(range(len(operations))):
        op = operations[position]
        read = {value.memory for value in op.operands}
        needed = op.is_random or wanted.intersection(op.results) or op.writes & touched
        if needed or (keep_order and read & overwritten):
            chosen.add(position)
            wanted.update(op.operands)
            touched |= read
            overwritten |= op.writes
    return chosen


class _Builder:
    def __init__(self, inputs: list[Value]) -> None:
        self.graph = fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.nodes = {value: self.graph.placeholder(f"x{i}") for i, value in enumerate(inputs)}

    def proxy(self, value: Value) -> Any:
        return fx.Proxy(self.nodes[value], self.tracer)

    def add(self, op: Operation) -> None:
        args, kwargs = tree_map_only(Value, self.nodes.__getitem__, (op.args, op.kwargs))
        node = self.graph.call_function(op.func, args, kwargs)
        if isinstance(op.result, Value):
            self.nodes[op.result] = node
            return
        for index, value in enumerate(op.result or ()):
            if isinstance(value, Value):
                self.nodes[value] = self.graph.call_function(operator.getitem, (node, index))

    def finish(self, outputs: list[fx.Node]) -> fx.GraphModule:
        self.graph.output(outputs)
        return fx.GraphModule(torch.nn.Module(), self.graph)


def _add_costly(builder: _Builder, op: Operation, may_be_negative: bool) -> None:
    """Distributions broadcast their parameters first; compute on the distinct elements only."""
    (value,) = op.args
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
    builder.nodes[op.result] = result.node


def _add_optimised(builder: _Builder, op: Operation, tape: Tape) -> None:
    if op.func in _COSTLY and _is_contiguous_or_compact(op):
        _add_costly(builder, op, op.args[0] in tape.negative)
    elif op.func is aten.remainder.Scalar and op.args[1] == 1 and op.result.dtype.is_floating_point:
        x = builder.proxy(op.args[0])  # How count data is checked; fmod is slow.
        builder.nodes[op.result] = (x - x.floor()).node
    else:
        builder.add(op)


def _is_contiguous_or_compact(op: Operation) -> bool:
    """Later views rely on the result's strides, which `_add_costly` must therefore reproduce."""
    result = torch.empty_strided(op.result.shape, op.result.stride, device="meta")
    return result.is_contiguous() or 0 not in op.args[0].stride


def _add_draws(builder: _Builder, operations: list[Operation]) -> None:
    """Each call costs microseconds here, so `empty().normal_()` becomes one."""
    for op, following in zip(operations, [*operations[1:], None]):
        if isinstance(op.result, Value) and op.result in builder.nodes:
            continue
        is_noise = following is not None and following[:3] == (
            aten.normal_.default,
            (op.result,),
            {},
        )
        if op.func is aten.empty.memory_format and following is not None and is_noise:
            options = {"dtype": op.result.dtype, "device": op.result.device}
            node = builder.graph.call_function(torch.randn, (op.result.shape,), options)
            builder.nodes[op.result] = builder.nodes[following.result] = node
        else:
            builder.add(op)


def build(
    tape: Tape, loss: Value, grads: list[Value], extras: list[Value], conditions: list[Value]
) -> Graphs:
    """The outputs are the loss, `grads` and `extras`. `conditions` must hold everywhere."""
    assumptions = [*tape.assumptions, *((value, True) for value in conditions)]
    outputs = [loss, *grads, *extras, *(value for value, _ in assumptions)]
    outside = {value.memory for value in tape.inputs}
    alive = sorted(_ancestry(tape.operations, set(outputs), outside, keep_order=False))
    operations = [tape.operations[position] for position in alive]
    early = _ancestry(operations, set(), set(), keep_order=True)
    late = [op for position, op in enumerate(operations) if position not in early]

    draws = _Builder(tape.inputs)
    _add_draws(draws, [operations[position] for position in sorted(early)])
    used = dict.fromkeys([*(value for op in late for value in op.operands), *outputs])
    handed_over = [value for value in used if value in draws.nodes]

    main = _Builder(handed_over)
    for op in late:
        _add_optimised(main, op, tape)
    total = main.proxy(loss).reshape(())
    for grad in grads:  # A sum is finite only if all its terms are.
        total = total + main.proxy(grad).sum().to(loss.device)
    holds = total.isfinite()
    for value, expected in assumptions:
        holds = holds & (main.proxy(value) == expected).all().to(loss.device)
    status = main.proxy(loss).reshape(()).where(holds, math.nan)
    return Graphs(
        draws.finish([draws.nodes[value] for value in handed_over]),
        main.finish([status.node, *(main.nodes[value] for value in (*grads, *extras))]),
        handed_over,
    )
