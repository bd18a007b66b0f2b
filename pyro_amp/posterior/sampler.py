"""Many draws, in blocks, by the fastest way that is right for the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal import random_state
from pyro_amp.jit import Jit, Mode, Refusal, check_mode, is_switched_off
from pyro_amp.jit.graph import Value
from pyro_amp.jit.program import Program
from pyro_amp.objectives.compiling import PYRO
from pyro_amp.posterior.batched import Batched, block_size
from pyro_amp.posterior.draw import Draw, Values
from pyro_amp.posterior.noise import replaying
from pyro_amp.posterior.validation import is_caught, values_and_verdicts

T = TypeVar("T")
# Recording takes about as long as the first of these many eager draws. It may prove useless, so
# for fewer than the second it is risked only on a draw that makes few calls of torch.
FEWEST_DRAWS, PLENTY_OF_DRAWS, FEW_CALLS = 40, 250, 1000
_BRANCHES = (
    "a draw failed a check, or Python code depends on a value that differs from draw to draw",
    "For the latter, use torch.where in place of `if`.",
)


class _CallCounter(TorchFunctionMode):
    """Measures a draw without a clock, so that a seed always gives the same draws."""

    calls = 0

    def __torch_function__(
        self, func: Callable[..., T], types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> T:
        self.calls += 1
        return func(*args, **(kwargs or {}))


class Sampler:
    """Batches the recorded draw; or replays it draw by draw; or runs the Python each time."""

    def __init__(self, compile: Mode = "auto") -> None:
        check_mode(compile)
        self.compile = compile
        self._jit = Jit(values_and_verdicts, PYRO, mode=compile)
        self._is_caught: dict[tuple[str, str], bool] = {}

    def __reduce__(self) -> tuple:
        return Sampler, (self.compile,)

    def blocks(
        self, draw: Draw, examples: Mapping[str, Tensor], count: int, given: Mapping[str, Tensor]
    ) -> Iterator[Values]:
        """`count` draws in all, one to a row, of the sites and extras that `examples` has one of.

        `given` has a row for each draw. Blocks may differ in dtype, as a model's draws may.
        """
        job = _Job(draw, {name: example.shape for name, example in examples.items()}, given, count)
        may_record = self.compile and not is_switched_off(self.compile) and count >= FEWEST_DRAWS
        if may_record and count < PLENTY_OF_DRAWS and self.compile != "strict":
            with _CallCounter() as counter:
                draw.values(job.row())
            may_record = counter.calls <= FEW_CALLS
        if may_record or self.compile == "strict":
            yield from self._from_graph(job)
        yield from job.stacked(draw.values(job.row()) for _ in range(job.remaining))

    def _from_graph(self, job: "_Job") -> Iterator[Values]:
        """As many of the draws as a graph can give."""
        first = job.row()
        if (recorded := self._record(job.draw, first)) is None:
            return
        program, inputs = recorded
        values, verdicts = program.result(program.graph.outputs)
        feeds = {i: job.given[k] for i, x in enumerate(inputs) for k in first if x is first[k]}
        wanted = job.pick(values)
        blocks_of = {verdict: blocks for blocks, verdict in verdicts}

        def catches(verdict: Value) -> bool:
            return program.can_repeat and self._catches(program, job, blocks_of[verdict])

        batched = Batched(program.graph, [*wanted.values()], [*blocks_of], catches, feeds)
        if program.can_repeat and batched.is_possible(inputs, feeds):
            yield from self._batched(job, batched, inputs, feeds, wanted)
        elif not batched.may_branch or self.compile == "strict":
            yield from job.stacked(self._replayed(job))
        if job.remaining:
            self._jit.reporter.refuse(Refusal(*_BRANCHES))

    def _batched(
        self,
        job: "_Job",
        batched: Batched,
        inputs: list[Tensor],
        feeds: Mapping[int, Tensor],
        wanted: Mapping[str, Value],
    ) -> Iterator[Values]:
        """The draws up to and including the first in which Python would go another way."""
        while job.remaining:
            # A branch may cost its whole block, so blocks grow with what they have gained.
            most = 16 + 4 * job.done if batched.may_branch else job.remaining
            count = min(batched.block_size, job.remaining, most)
            rows = {position: feed[job.done : job.done + count] for position, feed in feeds.items()}
            start = random_state.torch_state()
            results, good = batched.run(inputs, rows, count) or ({}, 0)
            if good:
                job.done += good
                yield {name: results[value][:good] for name, value in wanted.items()}
            if good < count:
                # On new noise, the rare way that this block took would be missing from the draws.
                random_state.set_torch_state(start)
                noise = batched.noise(inputs, rows, count)
                yield from job.stacked(map(job.redo, noise[good : good + 1] if results else noise))
                return
            del results  # Before the next block is made.

    def _replayed(self, job: "_Job") -> Iterator[Values]:
        """Draws one at a time, until one is invalid or the model keeps needing new graphs."""
        self._jit.tiers.expect(job.remaining)
        most_graphs = self._jit.reporter.status.compilations + 1
        for _ in range(job.remaining):
            start = random_state.torch_state()
            with torch.inference_mode(False):
                values, verdicts = self._jit(job.draw, job.row())
            if self._jit.reporter.status.compiled and not all(holds for _, holds in verdicts):
                random_state.set_torch_state(start)
                yield job.draw.values(job.row())
                return
            yield values
            if self._jit.reporter.status.compilations > most_graphs and self.compile != "strict":
                return

    @torch.inference_mode(False)
    def _record(self, draw: Draw, given: Values) -> tuple[Program, list[Tensor]] | None:
        # Blocks leave out the validations that are the same in all draws.
        if (found := self._jit.program_for(draw, given)) is None:
            return None
        return found if all(holds for _, holds in self._jit(draw, given)[1]) else None

    def _catches(self, program: Program, job: "_Job", blocks: str) -> bool:
        if blocks and (key := (program.graph.digest, blocks)) not in self._is_caught:
            self._is_caught[key] = is_caught(blocks, job.draw, job.row())
        return bool(blocks) and self._is_caught[key]


def joined(blocks: Iterable[Values], count: int) -> Values:
    """All `count` draws of each name in one tensor, with room for only one block beside them."""
    draws: Values = {}
    start = 0
    for block in blocks:
        for name, part in block.items():
            if name not in draws:
                draws[name] = part.new_empty(count, *part.shape[1:])
            draws[name] = draws[name].to(torch.promote_types(draws[name].dtype, part.dtype))
            draws[name][start : start + len(part)] = part
        start += len(part)
    return draws


class _Job:
    """The draws that one call asks for, and how many of them are done."""

    def __init__(
        self, draw: Draw, shapes: Mapping[str, torch.Size], given: Mapping[str, Tensor], count: int
    ) -> None:
        self.draw, self.given, self.done = draw, given, 0
        self._shapes, self._count = shapes, count

    @property
    def remaining(self) -> int:
        return self._count - self.done

    def row(self) -> Values:
        """What the next draw is given."""
        return {name: draws[self.done] for name, draws in self.given.items()}

    def redo(self, noise: Sequence[Tensor | None]) -> Values:
        """Make the next draw in Python, on this noise."""
        with replaying(noise):
            return self.draw.values(self.row())

    def pick(self, values: Mapping) -> dict:
        """The wanted ones of a draw's tensors, or of a graph's values."""
        for name, shape in self._shapes.items():
            if name not in values or values[name].shape != shape:
                problem = "has another shape in" if name in values else "occurs in only"
                raise ValueError(
                    f"The site {name!r} {problem} some draws. Ask for those that all have alike."
                )
        return {name: values[name] for name in self._shapes}

    def stacked(self, draws: Iterable[Values]) -> Iterator[Values]:
        """Single draws as blocks. Each counts as done before the next is asked for."""
        size = block_size(sum(shape.numel() for shape in self._shapes.values()))
        rows: list[Values] = []
        for values in draws:
            # A copy, since a model may write to the same tensor again in its next draw.
            rows.append({name: value.clone() for name, value in self.pick(values).items()})
            self.done += 1
            if len(rows) == size:
                yield self._stack(rows)
                rows = []
        if rows:
            yield self._stack(rows)

    def _stack(self, rows: list[Values]) -> Values:
        return {name: torch.stack([row[name] for row in rows]) for name in self._shapes}
