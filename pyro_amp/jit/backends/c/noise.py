"""Making a program's first draws ahead for many runs, in the order that single runs would."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from pyro_amp.jit.backends.c import calls
from pyro_amp.jit.backends.c.program import CProgram
from pyro_amp.jit.backends.c.statements import Call
from pyro_amp.jit.backends.c.views import View

_MOST_RUNS, _MOST_BYTES = 64, 2**18
_FEWEST_JOINED = 2


@cache
def small_draws_can_be_joined() -> bool:
    """torch fills under 16 elements, or any strided tensor, with one normal after another."""
    one, other = (torch.Generator().manual_seed(0) for _ in range(2))
    blank = partial(torch.empty, dtype=torch.float32, device="cpu")
    apart = torch.cat([blank(size).normal_(generator=one) for size in (1, 15, 2, 15)])
    joined = blank(66)[::2].normal_(generator=other)
    return apart.equal(joined) and one.get_state().equal(other.get_state())


def _is_small_normal(call: Call) -> bool:
    if call.op.func is not torch.ops.aten.normal_.default or call.op.args[1:] or call.op.kwargs:
        return False
    (view,) = call.reads
    is_whole = view.end == 4 * view.size and not view.offset
    return view.dtype is torch.float32 and view.size < 16 and is_whole


class Noise:
    """`buffer` has the program's noise for each of up to `most_runs` runs, one after another."""

    def __init__(self, program: CProgram) -> None:
        self._program, size = program, program.noise_bytes
        self.most_runs = max(1, min(_MOST_RUNS, _MOST_BYTES // size)) if size else 2**62
        self.buffer = calls.new_bytes(size * self.most_runs)
        self._bound: list[list[Callable]] = []  # For each run, as far as needed yet.
        self._joined: dict[int, list[Callable]] = {}  # By the number of runs.
        views = [call.reads[0] for call in program.draws if _is_small_normal(call)]
        is_joinable = len({view.memory for view in views}) == len(program.draws)
        self._small = views if is_joinable and views and small_draws_can_be_joined() else []

    def draw(self, runs: int) -> None:
        if runs * len(self._small) >= _FEWEST_JOINED:
            if runs not in self._joined:
                self._joined[runs] = self._join(runs)
            for call in self._joined[runs]:
                call()
            return
        while len(self._bound) < runs and self._program.draws:
            place = partial(self._place, len(self._bound))
            self._bound.append([calls.bind_fixed(call, place) for call in self._program.draws])
        for draws in self._bound[:runs]:
            for draw in draws:
                draw()

    def _place(self, run: int, view: View) -> Tensor:
        start = run * self._program.noise_bytes + self._program.places[view.memory][1]
        return calls.tensor_in(self.buffer, start, self._program.sizes[view.memory], view)

    @torch.inference_mode(False)
    def _join(self, runs: int) -> list[Callable]:
        """One draw for all, whose numbers are then dealt out."""
        starts = [self._program.places[view.memory][1] // 4 for view in self._small]
        columns = [start + i for start, view in zip(starts, self._small) for i in range(view.size)]
        places = np.add.outer(np.arange(runs) * self._program.noise_bytes // 4, columns).ravel()
        floats = self.buffer.view(torch.float32)
        stream = floats.new_empty(len(places), 2)[:, 0]
        deal = partial(floats.numpy().put, places, stream.numpy())
        return [stream.normal_, deal]
