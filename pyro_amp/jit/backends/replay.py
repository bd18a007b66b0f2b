"""Calling the recorded operators one after another. It needs no compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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
        kernel = text(lstm_for_backward if op.func is LSTM else op.func)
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
    def __init__(self, graph: Graph) -> None:
        self._checks = graph.checks
        wanted = [*(check.value for check in graph.checks), *graph.outputs]
        self._main = as_function(graph.inputs, graph.operations, wanted)

    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        try:
            results = self._main(*inputs)
        except (RuntimeError, IndexError):
            return Flags.TORCH_ERROR, []
        for check, tensor in zip(self._checks, results):
            if not (
                tensor.isfinite() if check.expected is None else tensor == check.expected
            ).all():
                return check.flag, []
        return 0, results[len(self._checks) :]


REPLAY = Backend("replay", _Replay)
