"""Following torch's random state through a run that saves and restores it.

Activation checkpointing and `fork_rng` do. No mode sees that, but it shows as a jump between one
draw and the next, and goes into the graph as a pair of operators of our own.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import OpOverload
from pyro_amp.jit.graph import Operation, Value


@cache
def _operators() -> tuple[torch.library.Library, OpOverload, OpOverload]:
    """Register the operators that get and set a generator's state."""
    library = torch.library.Library("pyro_amp", "FRAGMENT")
    library.define("get_random_state(str kind) -> Tensor")
    library.define("set_random_state(Tensor state, str kind) -> ()")
    for name, function in (
        ("get_random_state", lambda kind: random_state.torch_state()[kind]),
        ("set_random_state", lambda state, kind: _set(kind, state)),
    ):
        library.impl(name, function, "CompositeExplicitAutograd")
    ours = torch.ops.pyro_amp  # The operators live as long as their library.
    return library, ours.get_random_state.default, ours.set_random_state.default


def _set(kind: str, state: Tensor) -> None:
    # torch reads the state from the start of the storage, wherever the tensor starts.
    random_state.set_torch_state({**random_state.torch_state(), kind: state.clone()})


class RandomHistory:
    """Adds operations to a recording wherever the random state was saved and restored.

    Call `catch_up` before each draw and at the end, and `note` after each draw.
    """

    def __init__(self, operations: list[Operation], new_value: Callable[[Tensor], Value]) -> None:
        self._operations, self._new_value = operations, new_value
        self._current: dict[str, tuple] = {}
        self._reached: dict[tuple, Operation | None] = {}  # After which operation.
        self.note(None)

    def note(self, draw: Operation | None) -> None:
        for kind, state in random_state.torch_state().items():
            self._current[kind] = key = kind, state.numpy().tobytes()
            self._reached.setdefault(key, draw)

    def catch_up(self) -> bool:
        """Record any jump back to an earlier state. False after another jump, as by a new seed."""
        for kind, state in random_state.torch_state().items():
            key = kind, state.numpy().tobytes()
            if self._current.get(kind, key) == key:
                continue
            if key not in self._reached:
                return False
            after, saved = self._reached[key], self._new_value(state)
            _, getter, setter = _operators()
            positions = (i + 1 for i, op in enumerate(self._operations) if op is after)
            get = Operation(getter, (kind,), {}, saved, is_random=True)
            self._operations.insert(next(positions, 0), get)
            self._operations.append(get._replace(func=setter, args=(saved, kind), result=None))
            self._current[kind] = key
        return True
