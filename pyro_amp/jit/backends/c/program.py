"""A graph as tables of kernel launches, calls of torch between them, and a plan for memory."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, groupby, takewhile

from pyro_amp.jit.backends.c.kernels import Kernel, Launch, launch
from pyro_amp.jit.backends.c.lowering import Lowering
from pyro_amp.jit.backends.c.schedule import schedule
from pyro_amp.jit.backends.c.statements import CONSTANTS, REDUCTIONS, Builder, Call, Statement
from pyro_amp.jit.backends.c.views import View
from pyro_amp.jit.graph import Graph

# Addresses are relative to these bases, and to one more for each input and each output.
ARENA, POOL, NOISE, FIRST_INPUT = range(4)
_ALIGNMENT = 64
_LEAST_FOR_A_THREAD = 2**16  # Elements times statements.
FusedStatements = list[Statement]
Stage = Call | array


class CProgram:
    """Run `draws`, then `operations`, and if no flag is raised, `effects`.

    `draws` are the first calls that need no input. They use only the memory at `NOISE`, so they
    can be made ahead for many runs.
    """

    def __init__(self, graph: Graph, lanes: int, threads: int) -> None:
        lowering = Lowering(graph, lanes)
        builder = lowering.builder
        self.outside = [lowering.roots[value.memory] for value in (*graph.inputs, *graph.outputs)]
        self.places = {
            view.memory: (base, 0) for base, view in enumerate(self.outside, FIRST_INPUT)
        }
        operations, effects = (
            list(_tasks(schedule(steps), builder, lanes, threads))
            for steps in (lowering.operations, lowering.effects)
        )
        self.draws: list = list(takewhile(self._needs_no_input, operations))
        self.places[CONSTANTS] = POOL, 0
        self.sizes = {**builder.sizes, CONSTANTS: len(builder.constants)}
        self.constants = builder.constants
        self.noise_bytes = 0
        for memory in dict.fromkeys(m for call in self.draws for m in _memories(call)):
            self.places[memory] = NOISE, self.noise_bytes
            self.noise_bytes += _aligned(self.sizes[memory])

        tasks = [*operations[len(self.draws) :], *effects]
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for position, task in enumerate(tasks):
            for memory in _memories(task):
                first.setdefault(memory, position)
                last[memory] = position
        local = {m for m in first if first[m] == last[m] and m not in self.places}.__contains__
        launches = [
            task if isinstance(task, Call) else [launch(part, lanes, local) for part in task]
            for task in tasks
        ]
        self.arena_bytes = self._plan(launches, last)
        self.elements_by_kernel = Counter[Kernel]()  # In one run.
        self._kernel_cells: list[tuple[array, int, Kernel]] = []  # Where their addresses belong.
        count = len(operations) - len(self.draws)
        self.operations, self.effects = (
            self._stages(launches[:count]),
            self._stages(launches[count:]),
        )

    def link(self, addresses: Mapping[Kernel, int]) -> None:
        """Have the tables call these kernels at these addresses."""
        for table, position, kernel in self._kernel_cells:
            table[position] = addresses.get(kernel, table[position])

    def _needs_no_input(self, task: Call | list[FusedStatements]) -> bool:
        return isinstance(task, Call) and all(
            memory != CONSTANTS and memory not in self.places for memory in _memories(task)
        )

    def _plan(self, tasks: list[Call | list[Launch]], last: dict[int, int]) -> int:
        """Give each memory a block of the arena, one that another of about its size has left."""
        blocks: list[int] = []  # Their sizes.
        block_of: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        leaving: dict[int, list[int]] = defaultdict(list)  # Blocks, by their last task.
        for position, task in enumerate(tasks):
            if isinstance(task, Call):
                used = _memories(task)
            else:
                used = [view.memory for part in task for view, _ in part.views]
            for memory in used:
                if memory not in block_of and memory not in self.places:
                    size = _aligned(self.sizes[memory])
                    if spare := free[size.bit_length()]:
                        block = spare.pop()
                        blocks[block] = max(blocks[block], size)
                    else:
                        block = len(blocks)
                        blocks.append(size)
                    block_of[memory] = block
                    leaving[last[memory]].append(block)
            for block in leaving.pop(position, ()):
                free[blocks[block].bit_length()].append(block)
        starts = [0, *accumulate(blocks)]
        self.places.update({memory: (ARENA, starts[block]) for memory, block in block_of.items()})
        return starts[-1]

    def _stages(self, tasks: list[Call | list[Launch]]) -> list[Stage]:
        stages: list = []
        for is_call, run in groupby(tasks, lambda task: isinstance(task, Call)):
            alike = list(run)
            stages += alike if is_call else [self._table(alike)]
        return stages

    def _table(self, tasks: Iterable) -> array:
        table = array("q")
        for parts in tasks:
            for kernel, lengths, views in parts:
                self.elements_by_kernel[kernel] += math.prod(lengths)
                self._kernel_cells.append((table, len(table) + 2, kernel))
                row = [len(parts), 0, *lengths]
                for view, steps in views:
                    base, start = self.places[view.memory]
                    row += (base << 40) + start + view.offset * view.dtype.itemsize, *steps
                table.extend([len(row) + 1, *row])
        table.append(0)
        return table


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _memories(task: Call | list[FusedStatements]) -> list[int]:
    steps = [task] if isinstance(task, Call) else task[0]
    return [view.memory for step in steps for view in (*step.reads, *step.writes)]


def _tasks(
    order: Iterable[Call | FusedStatements], b: Builder, lanes: int, threads: int
) -> Iterator[Call | list[FusedStatements]]:
    """Each group as parts that may run side by side, after what its reductions start from."""
    for item in order:
        if isinstance(item, Call):
            yield item
            continue
        parts = _split(item, b, lanes, threads) if threads > 1 else [item]
        if not any(statement.start for statement in item):
            yield parts
            continue
        combining = b.take_steps()
        for part in parts:
            for statement in part:
                if statement.start and statement.target:
                    b.fill(statement.target, statement.start)
        yield from ([[step]] for step in b.take_steps())
        yield parts
        yield from _tasks(([step] for step in combining), b, lanes, 1)


def _split(group: FusedStatements, b: Builder, lanes: int, threads: int) -> list[FusedStatements]:
    """Cut along one dimension. A reduction over it gets a total for each part, to be combined."""
    shape = group[0].shape
    count = min(threads, math.prod(shape) * len(group) // _LEAST_FOR_A_THREAD)
    dims = [dim for dim, length in enumerate(shape) if length >= count * lanes]
    if group[0].action == "routine":  # Its first two dimensions are batches, or a product's rows.
        dims = [dim for dim in dims if dim < 2]
    if count < 2 or not dims or any(s.action in ("put", "add") for s in group):
        return [group]
    dim = dims[0]
    ends = [shape[dim] * part // count for part in range(count + 1)]
    parts: list[FusedStatements] = [[] for _ in range(count)]
    for s in group:
        target, shift = s.target, 0
        if target and s.action in REDUCTIONS and not target.stride[dim]:
            target, shift = b.partial_totals(s, count)
        for number, (part, start, end) in enumerate(zip(parts, ends, ends[1:])):
            operands = tuple(view.narrow(dim, start, end - start) for view in s.operands)
            cut: View | None = target and target.narrow(dim, start, end - start)
            cut = cut and cut._replace(offset=cut.offset + number * shift)
            part.append(s._replace(operands=operands, target=cut))
    return parts
