"""Putting steps in order, and large statements of one shape into one loop.

Small statements are not fused. Each is then a call of one of a few dozen kernels, which costs
nanoseconds to run, and nothing more to compile however long the graph is.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from pyro_amp.jit.backends.c.expressions import FLOATS, has_vector_form
from pyro_amp.jit.backends.c.statements import CONSTANTS, REDUCTIONS, Call, Statement, Step
from pyro_amp.jit.backends.c.views import View

SMALLEST_FUSED = 4096
_MOST_IN_A_LOOP = 200
_ALONE, _TORCH = (0,), (1,)  # Queues, which go before those of large statements.


def vector_type(group: Sequence[Statement]) -> torch.dtype | None:
    """What the vectors of these statements' loop hold, or None if it cannot have vectors.

    That is one kind of float, or bool if they use no float.
    """
    for s in group:
        if s.action in ("gather", "put", "add") or not has_vector_form(s.code, s.dtype):
            return None
        if s.action in REDUCTIONS:
            return s.dtype if s.dtype in FLOATS else None
        types = {s.dtype, *(view.dtype for view in s.writes)} - {torch.bool}
        if types:
            return types.pop() if len(types) == 1 and types.issubset(FLOATS) else None
    return torch.bool


def _queues(steps: list[Step]) -> Iterator[tuple]:
    """The queue of each step. Larger statements wait longer, so that more are ready together."""
    latest = torch.float32  # Booleans join the loop of the comparison that made them.
    for step in steps:
        if isinstance(step, Call):
            yield _TORCH
        elif (size := math.prod(step.shape)) < SMALLEST_FUSED or step.action == "routine":
            yield _ALONE
        elif real := vector_type([step]):
            latest = real if real in FLOATS else latest
            yield size, latest.itemsize, step.shape
        else:
            yield size, 0, step.shape


def _accesses(step: Step) -> Iterator[tuple[int, View | None, bool]]:
    """Each memory, the view of it if that is touched element by element, and if it is written."""
    action = step.action if isinstance(step, Statement) else None
    for position, view in enumerate(step.reads):
        if view.memory != CONSTANTS:
            yield view.memory, None if action == "gather" and position == 0 else view, False
    for view in step.writes:
        yield view.memory, view if action in ("store", "gather") else None, True
    if isinstance(step, Call) and step.op.is_random:
        yield CONSTANTS, None, True  # Stands for the generator, so that draws keep their order.


def _followers(steps: list[Step]) -> list[dict[int, bool]]:
    """For each step, those that must come after it, and whether they may share its loop."""
    followers: list[dict[int, bool]] = [{} for _ in steps]
    writer: dict[int, list[tuple[int, View | None]]] = defaultdict(list)
    readers: dict[int, list[tuple[int, View | None]]] = defaultdict(list)
    for position, step in enumerate(steps):
        for memory, view, is_write in _accesses(step):
            earlier = writer[memory]
            if is_write:
                earlier = earlier + readers.pop(memory, [])
                writer[memory] = [(position, view)]
            else:
                readers[memory].append((position, view))
            for other, its_view in earlier:
                if other != position:
                    is_alike = view is not None and view == its_view
                    followers[other][position] = is_alike and followers[other].get(position, True)
    return followers


def _connected(group: list[Statement]) -> list[list[Statement]]:
    """Statements that share no memory gain nothing from one loop; apart, they often look alike."""
    owners: dict[int, list[int]] = {}
    parts: list[list[int]] = []
    for position, statement in enumerate(group):
        views = (*statement.reads, *statement.writes)
        memories = [view.memory for view in views if all(view.stride)]
        parts.append(part := [position])
        for other in parts[:-1]:
            if any(owners.get(memory) is other for memory in memories):
                part += other
                owners.update({memory: part for memory, old in owners.items() if old is other})
                parts.remove(other)
        owners.update(dict.fromkeys(memories, part))
    return [[group[position] for position in sorted(part)] for part in parts]


def schedule(steps: list[Step]) -> Iterator[Call | list[Statement]]:
    followers, keys = _followers(steps), list(_queues(steps))
    waiting = [0] * len(steps)
    for later in followers:
        for position in later:
            waiting[position] += 1
    ready: dict[tuple, list[int]] = defaultdict(list)

    def release(position: int) -> None:
        waiting[position] -= 1
        if waiting[position] <= 0:
            heapq.heappush(ready[keys[position]], position)

    for position in [position for position, count in enumerate(waiting) if not count]:
        release(position)
    key: tuple = _TORCH
    while ready:
        # Calls of torch stay together, and come first if they can.
        key = key if key == _TORCH and key in ready else min(ready)
        group: list[int] = []
        afterwards = []
        while ready[key] and len(group) < (_MOST_IN_A_LOOP if len(key) > 1 else 1):
            group.append(position := heapq.heappop(ready[key]))
            for follower, may_share in followers[position].items():
                if may_share:
                    release(follower)
                else:
                    afterwards.append(follower)
        for follower in afterwards:
            release(follower)
        if not ready[key]:
            del ready[key]
        chosen: list = [steps[position] for position in group]
        if key == _TORCH:
            yield chosen[0]
        else:
            yield from _connected(chosen) if len(chosen) > 1 else [chosen]
