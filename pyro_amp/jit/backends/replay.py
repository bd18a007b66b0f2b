"""Calling the recorded operators one after another. It needs no compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyro_amp._internal._upstream import operator_kernel
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.nested import map_tensors
from pyro_amp.jit.backends.base import Backend, Executable
from pyro_amp.jit.graph import Flags, Graph, Operation, Value

LSTM = torch.ops.aten.mkldnn_rnn_layer.default


def lstm_for_backward(*args: Any) -> Any:
    """The CPU's LSTM keeps what its backward needs only in grad mode."""
    with torch.enable_grad():
        return LSTM(*map_tensors(Tensor.detach, args))


def as_function(inputs: list[Value], operations: list[Operation], outputs: list[Value]) -> Callable:
    """A function from the tensors of `inputs` to a list of those of `outputs`.

    Its source holds only numbered names; all else reaches it through its globals.
    """
    constants: dict[str, Any] = {}

    def text(item: Any) -> str:
        if isinstance(item, Value):
            return repr(item)
        if isinstance(item, list | tuple) and any(isinstance(part, Value) for part in item):
            return f"[{', '.join(map(text, item))}]"
        constants[name := f"c{len(constants)}"] = item
        return name

    lines, needed_later = [], set(outputs)
    for op in reversed(operations):
        if finished := {*op.operands, *op.results} - needed_later:
            lines.append(f"del {', '.join(map(repr, finished))}")
        needed_later.update(op.operands)
        kernel = text(lstm_for_backward if op.func is LSTM else operator_kernel(op.func))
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


class Effects:
    """A graph's effects through torch, given the tensors of `needs` and then of the inputs."""

    def __init__(self, graph: Graph) -> None:
        known = {*graph.inputs, *(value for op in graph.effects for value in op.results)}
        used = dict.fromkeys(value for op in graph.effects for value in op.operands)
        self.needs = [value for value in used if value not in known]
        self.run = as_function([*self.needs, *graph.inputs], graph.effects, [])


class _Replay(Executable):
    def __init__(self, graph: Graph) -> None:
        self._effects = Effects(graph)
        finite = [check.value for check in graph.checks if check.expected is None]
        equal = [check for check in graph.checks if check.expected is not None]
        self._expected = [check.expected for check in equal]
        groups = graph.outputs, finite, [check.value for check in equal], self._effects.needs
        ends = [sum(map(len, groups[:count])) for count in range(len(groups) + 1)]
        self._parts = [slice(start, end) for start, end in zip(ends, ends[1:])]
        self._main = as_function(graph.inputs, graph.operations, sum(groups, []))

    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        try:
            results = self._main(*inputs)
        except (RuntimeError, IndexError):
            return Flags.TORCH_ERROR, []
        outputs, finite, compared, needed = map(results.__getitem__, self._parts)
        if not all_finite(finite):
            return Flags.NOT_FINITE, []
        holds = list(map(_equals, compared, self._expected))
        for device in {tensor.device for tensor in holds}:  # One wait for each device.
            if not torch.stack([tensor for tensor in holds if tensor.device == device]).all():
                return Flags.ASSUMPTION_MISSED, []
        self._effects.run(*needed, *inputs)
        return 0, outputs


def _equals(tensor: Tensor, expected: Any) -> Tensor:
    return (tensor if expected is True else tensor == expected).all()


REPLAY = Backend("replay", _Replay, lambda graph: 0)
