"""Moving what a graph computes on the host to its device."""

from dataclasses import replace
from itertools import count

import torch

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.accelerator import has_float64
from pyro_amp._internal.nested import map_leaves
from pyro_amp.jit.graph import Graph, Operation, Value


def can_leave_the_host(graph: Graph) -> bool:
    """Whether the host has only single numbers in it, and neither draws nor keeps them."""
    device = graph.device
    kept = [*graph.outputs, *(graph.inputs[i] for i in graph.written_inputs)]
    kept += [v for op in graph.operations if op.is_random for v in (*op.operands, *op.results)]
    values = [value for op in graph.operations for value in (*op.operands, *op.results)]
    elsewhere = [v for v in values if v.device != device and v.index == v.memory]
    return all(value.device == device for value in kept) and all(
        v.device.type == "cpu" and v.size == 1 and has_float64(device) for v in elsewhere
    )


def can_update_on_device(graph: Graph) -> bool:
    """Whether all gradients are on one accelerator, which can hold an update's rates."""
    device = graph.device
    is_whole = (v.device == device for v in graph.outputs if v.dtype.is_floating_point)
    return device.type != "cpu" and has_float64(device) and all(is_whole)


def placed(graph: Graph) -> Graph:
    """The graph with all of it on its device if that can be, and otherwise at least its effects."""
    device = graph.device
    if device.type == "cpu":
        return graph
    staying = [] if can_leave_the_host(graph) else graph.operations
    fixed = {value.memory for op in staying for value in (*op.operands, *op.results)}

    def move(value: Value) -> Value:
        return value if value.memory in fixed else replace(value, device=device)

    def moved(op: Operation) -> Operation:
        args, result = map_leaves(Value, move, (op.args, op.result))
        kwargs = {
            key: device if isinstance(item, torch.device) else map_leaves(Value, move, item)
            for key, item in op.kwargs.items()
        }
        return op._replace(args=args, kwargs=kwargs, result=result)

    return Graph(
        list(map(move, graph.inputs)),
        staying or list(map(moved, graph.operations)),
        [check._replace(value=move(check.value)) for check in graph.checks],
        list(map(moved, graph.effects)),
        graph.outputs,
        set(map(move, graph.seen_negative)),
    )


def with_explicit_transfers(graph: Graph) -> tuple[list[Operation], list[Value]]:
    """The operations, with a copy of its own for each index from the host; and all such copies."""
    device, to_copy = graph.device, upstream.to_copy
    unused = count(-1, -1)  # Recorded values count upwards.
    operations: list[Operation] = []

    def send(index: Value) -> Value:
        if index.device == device:
            return index
        number, stride = next(unused), torch.empty(index.shape, device="meta").stride()
        copy = Value(number, number, 0, index.shape, stride, index.dtype, device)
        options = {"device": device, "memory_format": torch.contiguous_format}
        operations.append(Operation(to_copy, (index,), options, copy))
        return copy

    for op in graph.operations:
        name = op.func.overloadpacket.__name__.removesuffix("_")
        if name in upstream.INDEXING_BY_LIST and op.args[0].device == device:
            op = op._replace(args=(op.args[0], map_leaves(Value, send, op.args[1]), *op.args[2:]))
        operations.append(op)
    copies = (op for op in operations if op.func is to_copy and op.args[0].device != device)
    return operations, [op.result for op in copies if op.result.device == device]
