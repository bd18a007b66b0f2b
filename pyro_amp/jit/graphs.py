"""From a tape to two graphs: the random draws, and everything else.

The draws, with whatever they depend on, run through torch's ordinary kernels in the ordinary
order. So a seed gives the same noise compiled or not, and what is compiled is deterministic.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from pyro_amp._internal._upstream import tree_map_only
from pyro_amp.jit.builder import Builder
from pyro_amp.jit.rewrites import add_rewritten
from pyro_amp.jit.scratch import SMALLEST_BYTES
from pyro_amp.jit.tape import Operation, Tape, Value

aten = torch.ops.aten


class Graphs(NamedTuple):
    """`draws(*inputs)` gives the arguments of `main`, whose first output is the loss or NaN."""

    draws: fx.GraphModule
    main: fx.GraphModule
    main_inputs: list[Value]
    has_large_buffers: bool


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
        is_early = op.is_random or op.func is aten.mkldnn_rnn_layer.default
        needed = is_early or wanted.intersection(op.results) or op.writes & touched
        if needed or (keep_order and read & overwritten):
            chosen.add(position)
            wanted.update(op.operands)
            touched |= read
            overwritten |= op.writes
    return chosen


def _layout(value: Value) -> tuple:
    return value.shape, value.stride, value.dtype, value.device


def _add_draws(builder: Builder, operations: list[Operation]) -> None:
    """Each call and argument costs here, so `empty().normal_()` becomes the cheapest one call."""
    alike = {_layout(value): node for value, node in builder.nodes.items()}
    for op, following in zip(operations, [*operations[1:], None]):
        if isinstance(op.result, Value) and op.result in builder.nodes:
            continue
        is_noise = following is not None and following[:3] == (
            aten.normal_.default,
            (op.result,),
            {},
        )
        if op.func is aten.empty.memory_format and following is not None and is_noise:
            if (template := alike.get(_layout(op.result))) is not None:
                node = builder.graph.call_function(torch.randn_like, (template,))
            else:
                options = {"dtype": op.result.dtype, "device": op.result.device}
                node = builder.graph.call_function(torch.randn, (op.result.shape,), options)
            builder.nodes[op.result] = builder.nodes[following.result] = node
        elif op.func is aten.mkldnn_rnn_layer.default:
            builder.add(op._replace(func=_lstm_for_backward))
        else:
            builder.add(op)


def _lstm_for_backward(*args: Any) -> Any:
    """The CPU's LSTM keeps what its backward needs only in grad mode, which Inductor turns off."""
    with torch.enable_grad():
        return aten.mkldnn_rnn_layer.default(
            *tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        )


def _is_large(value: Value) -> bool:
    size = math.prod(value.shape) * value.dtype.itemsize
    return value.device.type == "cpu" and size >= SMALLEST_BYTES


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

    draws = Builder(tape.inputs)
    _add_draws(draws, [operations[position] for position in sorted(early)])
    used = dict.fromkeys([*(value for op in late for value in op.operands), *outputs])
    handed_over = [value for value in used if value in draws.nodes]

    main = Builder(handed_over)
    for op in late:
        add_rewritten(main, op, tape)
    total = main.proxy(loss).reshape(())
    for grad in grads:  # A sum is finite only if all its terms are.
        total = total + main.proxy(grad).sum().to(loss.device)
    holds = total.isfinite()
    for value, expected in assumptions:
        holds = holds & (main.proxy(value) == expected).all().to(loss.device)
    for condition in main.conditions:
        holds = holds & condition.all().to(loss.device)
    status = main.proxy(loss).reshape(()).where(holds, math.nan)
    return Graphs(
        draws.finish([draws.nodes[value] for value in handed_over]),
        main.finish([status.node, *(main.nodes[value] for value in (*grads, *extras))]),
        handed_over,
        any(_is_large(value) for op in late for value in op.results),
    )
