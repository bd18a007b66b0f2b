"""Running on a device, which the host queues work for and waits for once.

A run is given the flags of those before it, and its effects hold only while they are zero. So the
host can queue a block of runs, and learn afterwards how many stood.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp.jit.backends.base import Executable, needed_by_effects
from pyro_amp.jit.backends.builder import FxBuilder
from pyro_amp.jit.graph import Flags, Graph, Value

aten = torch.ops.aten
AsyncRun = Callable[..., list[Tensor]]  # From flags and inputs to flags and outputs; no wait.


class _NotLaunched(Exception):
    """An operator raised on the host, before any effect."""


def _gated_effects(graph: Graph, builder: FxBuilder) -> Callable:
    """Build the effects so that they change nothing once a flag is set.

    Each write then puts back what was there. A write of rows reads only those rows.
    """
    stands = builder.flags == 0
    originals: dict[int, Tensor] = {}
    inputs = {
        value.memory: builder.proxy(value) for value in graph.inputs if value in builder.nodes
    }
    for op in map(builder.prepared, graph.effects):
        args = list(map(builder.proxy, op.args))
        if op.func is aten.index_put_.default and not any(args[3:]):
            rows = aten.index.Tensor(args[0], list(map(builder.proxy, args[1])))
            args[2] = args[2].where(stands, rows)
        else:
            for memory in sorted(op.writes & inputs.keys() - originals.keys()):
                originals[memory] = inputs[memory].clone()
        builder.write(op._replace(args=tuple(args)))
    for memory, original in originals.items():
        inputs[memory].copy_(inputs[memory].where(stands, original))
    return builder.finish([])


def launcher(
    graph: Graph,
    operations: Callable[[list[Value]], AsyncRun],
    new_builder: Callable[[list[Value], torch.device], FxBuilder],
) -> AsyncRun:
    """A function that queues a run of `graph`: its operations and checks, and then its effects.

    `operations` builds the first part, given the values that are wanted of it.
    """
    needs, count = needed_by_effects(graph), len(graph.outputs)
    wanted = list(dict.fromkeys([*graph.outputs, *needs]))
    compute, used = operations(wanted), {value for op in graph.effects for value in op.operands}
    available = [*graph.inputs, *wanted]
    positions = [i for i, value in enumerate(available) if value in used]
    builder = new_builder([available[i] for i in positions], graph.device)
    effects = _gated_effects(graph, builder) if graph.effects else None

    def launch(flags: Tensor, *inputs: Tensor) -> list[Tensor]:
        try:
            flags, *results = compute(flags, *inputs)
        except (RuntimeError, IndexError) as error:
            raise _NotLaunched(error) from error
        if effects is not None:
            effects(flags, *map([*inputs, *results].__getitem__, positions))
        return [flags, *results[:count]]

    return launch


class Queued(Executable):
    """Runs a graph by queueing work on its device, and waits once for a run or a block.

    `graph` has been `placed`; inputs may still come from the host.
    """

    def __init__(self, graph: Graph, launch: AsyncRun, release: Callable = lambda: None) -> None:
        self.graph, self.launch, self._release = graph, launch, release
        self._no_flags = torch.zeros((), dtype=torch.int32, device=graph.device)
        self._stopped_short = False

    def _sent(self, position: int, tensor: Tensor) -> Tensor:
        device = self.graph.inputs[position].device
        return tensor if tensor.device == device else tensor.to(device, non_blocking=True)

    def run(self, inputs: list[Tensor]) -> tuple[int, list[Tensor]]:
        try:
            flags, *outputs = self.launch(
                self._no_flags, *map(self._sent, range(len(inputs)), inputs)
            )
        except _NotLaunched:
            return Flags.TORCH_ERROR, []
        if self.graph.effects:  # The caller reads the first output next: fetch it in this wait.
            flags, outputs[0] = torch.stack([flags, outputs[0].reshape(())]).cpu()
        return (found, []) if (found := int(flags)) else (0, outputs)

    @torch.no_grad()
    def repeat(self, inputs: list[Tensor], count: int, feeds: Mapping[int, Tensor]) -> list[float]:
        if self._stopped_short:  # The next run is flagged, and would waste all those behind it.
            self._stopped_short, count = False, 1
        inputs = [t if i in feeds else self._sent(i, t) for i, t in enumerate(inputs)]
        rows = {position: self._sent(position, feed).unbind() for position, feed in feeds.items()}
        flags, starts = self._no_flags, []
        reports: list[Tensor] = []
        for index in range(count):
            for position, feed in rows.items():
                inputs[position] = feed[index]
            starts.append(random_state.torch_state())
            try:
                flags, number, *_ = self.launch(flags, *inputs)
            except _NotLaunched:
                break
            reports += flags, number.reshape(())
        read = torch.stack(reports).tolist() if reports else []
        done = read[::2].count(0)
        if done < count:
            random_state.set_torch_state(starts[done])
            self._stopped_short = done > 0
        return read[1 : 2 * done : 2]

    def release_memory(self) -> None:
        self._release()
