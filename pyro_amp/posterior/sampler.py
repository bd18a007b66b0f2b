"""Many draws, in blocks, by the fastest way that is right for the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from pyro_amp._internal._upstream import HANDLER_STACK
from pyro_amp.jit import Jit, Refusal
from pyro_amp.objectives.compiling import PYRO
from pyro_amp.posterior.batched import Batched, block_size
from pyro_amp.posterior.draw import Draw

# Recording takes about as long as this many eager draws.
FEWEST_DRAWS = 40
Block = dict[str, Tensor]
_BRANCHES = (
    "Python code depends on a value that differs from draw to draw",
    "Use torch.where in place of `if`.",
)


def _require_valid(tests: Iterable[tuple[str | None, Tensor]]) -> None:
    for line, holds in tests:
        if not holds.all():
            which = f"the distribution at {line}" if line else "a distribution"
            raise ValueError(
                f"In some draws, {which} gets an argument outside its "
                "support. Constrain what it is given; compile=False shows Pyro's own message."
            )


def _pick(values: dict, names: Sequence[str]) -> dict:
    if missing := [name for name in names if name not in values]:
        raise ValueError(
            f"The site {missing[0]!r} occurs in only some draws. Ask for those that all have."
        )
    return {name: values[name] for name in names}


def _row(given: Mapping[str, Tensor], index: int) -> Block:
    return {name: draws[index] for name, draws in given.items()}


class Sampler:
    """Batches the recorded draw; or replays it draw by draw; or runs the Python each time."""

    def __init__(self, compile: bool | Literal["strict"] = True) -> None:
        if compile not in (False, True, "strict"):
            raise ValueError(f"compile must be False, True or 'strict', not {compile!r}.")
        self.compile = compile
        self._jit = Jit(Draw.values_and_validity, PYRO, mode=compile)

    def __reduce__(self) -> tuple:
        return Sampler, (self.compile,)

    def blocks(
        self, draw: Draw, names: Sequence[str], count: int, given: Mapping[str, Tensor]
    ) -> Iterator[Block]:
        """The sites in `names`, `count` draws in all. `given` has a row for each draw."""
        first = _row(given, 0)
        if (recorded := self._record(draw, first, count)) is None:
            yield from _one_by_one(draw.values, names, range(count), given)
            return
        program, inputs = recorded
        values, tests = program.result(program.graph.outputs)
        feeds = {i: given[k] for i, x in enumerate(inputs) for k in first if x is first[k]}
        wanted = _pick(values, names)
        batched = Batched(program.graph, [*wanted.values()], [test for _, test in tests], feeds)
        if not (program.can_repeat and batched.is_possible(inputs, feeds)):
            self._jit.tiers.expect(count)
            yield from _one_by_one(partial(self._replay, draw), names, range(count), given)
            return
        for start in range(0, count, batched.block_size):
            end = min(start + batched.block_size, count)
            rows = {position: feed[start:end] for position, feed in feeds.items()}
            if (results := batched.run(inputs, rows, end - start)) is None:
                self._jit.report(Refusal(*_BRANCHES))
                yield from _one_by_one(draw.values, names, range(start, count), given)
                return
            _require_valid((line, results[test]) for line, test in tests if test in results)
            yield {name: results[value] for name, value in wanted.items()}
            del results  # Before the next block is made.

    @torch.inference_mode(False)
    def _record(self, draw: Draw, given: Block, count: int) -> tuple | None:
        if not self.compile or (count < FEWEST_DRAWS and self.compile != "strict"):
            return None
        if HANDLER_STACK:
            cause = "the draws are made inside a Pyro handler"
            self._jit.report(Refusal(cause, "Wrap the model or guide in it instead."))
            return None
        return self._jit.program_for(draw, given)

    @torch.inference_mode(False)
    def _replay(self, draw: Draw, given: Block) -> Block:
        values, tests = self._jit(draw, given)
        _require_valid(tests)
        return values


def _one_by_one(
    values: Callable[[Block], Block],
    names: Sequence[str],
    indices: range,
    given: Mapping[str, Tensor],
) -> Iterator[Block]:
    rows: list[Block] = []
    for index in indices:
        rows.append(_pick(values(_row(given, index)), names))
        size = block_size(sum(map(Tensor.numel, rows[0].values())))
        if len(rows) == size or index == indices[-1]:
            yield {name: torch.stack([row[name] for row in rows]) for name in names}
            rows = []
