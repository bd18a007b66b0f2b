"""Steps, saving and loading, taken by all ranks together."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import NormBase
from pyro_amp._internal.files import StrPath, plain, save_atomically
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.distributed import joining, reduction
from pyro_amp.distributed.layout import GlobalShare, Layout, Probe, refuse_joint_guides
from pyro_amp.distributed.owners import Owners
from pyro_amp.objectives.result import Outcome, StepResult
from pyro_amp.optim.amp_optim import AmpOptim, Peers
from pyro_amp.train.chunks import ChunkSum, explaining_empty_data
from pyro_amp.train.feeds import arguments_at
from pyro_amp.train.group import Group
from pyro_amp.train.messages import Message
from pyro_amp.train.state import RunState
from pyro_amp.train.stepper import Stepper, Steps


class DistributedStepper(Stepper):
    """Sums the ranks' gradients between the two halves of each step."""

    def __init__(
        self, state: RunState, group: Group, plate: str | None = None, local_params: tuple = ()
    ) -> None:
        super().__init__(state, group)
        optim = self.parts.optim
        if local_params and plate is None:
            raise ValueError("local_params needs shard_plate: name the plate that they run along.")
        if plate is not None and not isinstance(optim, AmpOptim) and optim.pt_clip_args:
            raise ValueError("Pyro's optimizers would clip each shard apart. Use pyro_amp.optim.")
        self._plate = plate
        self.replicas = group if plate is None else Group()
        # Shards add up to the whole, while minibatches each estimate it.
        self._weight = 1.0 if plate is not None else 1 / group.size
        self._layout = Layout(group, plate, local_params)
        self._owners = Owners(group, self._layout, may_divide=plate is not None)
        self._reduction = reduction.Reduction(group, self._layout, lambda: self.parts.optim)
        self._was_compiled = False  # Then the model draws from torch's generators alone.
        self._uncut: tuple[dict, StrPath] | None = None  # Until shard sizes are known.
        # The model and guide, if each rank holds only some rows.
        self._sharded: tuple[Callable, Callable] | None = None
        if plate is not None and group.size > 1:
            model, guide = (GlobalShare(plate, group.size)(f) for f in super().functions())
            self._sharded = model, guide

    def functions(self) -> tuple[Callable, Callable]:
        return self._sharded or super().functions()

    def run(self, args: tuple, kwargs: Mapping, most: int = 1, has_news: bool = True) -> Steps:
        """Take one step. An error on any rank is raised on all."""
        args, kwargs = arguments_at(0, args, kwargs)
        self.prepare(args, kwargs)
        seed, work = self._next_seed(), partial(self.gradients, args, kwargs)
        if self.safeguards is not None:
            work = partial(self.safeguards.attempt, self.gradients, args, kwargs)
        for _ in range(8):
            with self.tentative(self._reduction.norms) as sandbox:
                result, sums, is_known = self._on_all_ranks("step", work, seed, sandbox, has_news)
                any_news = bool(sums.numbers[-1])
                if result.outcome is Outcome.INVALID:
                    self.apply(result)
                    return Steps(result.losses, has_news=any_news)
                if is_known:
                    sandbox.keep()
                    return Steps([self._apply_sum(result, sums, self._weight)], has_news=any_news)
            # These gradients came from values that differ between the ranks.
            self._agree_on_params(args, kwargs, result.params, seed)
        raise RuntimeError(
            "The model makes new parameters every time it runs. Give them fixed names."
        )

    def step_chunked(self, chunks: Iterable, plate: str) -> float:
        remaining, total = iter(chunks), ChunkSum(plate)
        first = self.group.together("step_chunked", lambda: _first_chunk(remaining))
        self.prepare(first[0], {})
        # Popped, so that the first chunk is freed like the others.
        everything = itertools.chain((first.pop() for _ in range(1)), remaining)
        with self.tentative(self._reduction.norms) as sandbox:
            work = partial(total.add_all, everything, self.gradients, sandbox)
            seed = self._next_seed()
            result, sums, is_known = self._on_all_ranks("step_chunked", work, seed, sandbox)
            if not is_known:
                self._layout.is_agreed = False
                raise RuntimeError(
                    "New parameters appeared during a chunked step, which cannot be redone from a "
                    "stream. Nothing has moved: call step_chunked again, with them in the first "
                    "chunk."
                )
            # The next collective reuses the memory of these.
            sums = sums._replace(tensors=[tensor.clone() for tensor in sums.tensors])
            weight = self._coverage_weight(total)
            sandbox.keep()
        return self._apply_sum(result, sums, weight)

    def evaluate_loss(self, args: tuple, kwargs: Mapping) -> float:
        self.prepare(args, kwargs)
        with _seeded(self._next_seed()):
            evaluate = partial(super().evaluate_loss, args, kwargs)
            _, (loss,) = self.group.tally("evaluate_loss", evaluate, lambda loss: [loss])
        return loss * self._weight

    def _next_seed(self) -> int | None:
        """This rank's seed, from the user's generator, so that seeds and checkpoints govern it."""
        if self.group.size == 1:
            return None
        draw = int(torch.randint(2**32, (), device="cpu"))
        return (draw + self.group.rank * 0x9E3779B1) % 2**32

    def _on_all_ranks(
        self,
        action: str,
        work: Callable[[], StepResult],
        seed: int | None,
        sandbox: Sandbox,
        has_news: bool = False,
    ) -> tuple[StepResult, Message, bool]:
        """The result with the summed loss, the summed gradients, and whether all are agreed on.

        This is the step's one collective. Nothing may move before its end, which brings the news
        of any rank's failure or NaN.
        """
        layout = self._layout
        if frozen := [name for name, param in layout.params.items() if not param.requires_grad]:
            action += f" with {frozen} frozen"

        def write(own: StepResult) -> Message:
            sandbox.gradients.include(own.params.values())
            flags = not layout.knows(own.params), own.outcome is Outcome.INVALID
            numbers = float(own.loss), *flags, has_news
            if self.group.size == 1:
                return Message(numbers)
            return self._reduction.write(own.params, own.outcome is Outcome.FINITE, numbers)

        with _seeded(seed, torch_only=self._was_compiled):
            own, sums = self.group.pool(action, work, write)
        self._was_compiled = own.outcome is Outcome.FINITE
        loss, unknown, skipped, _ = sums.numbers
        if skipped:
            return StepResult([math.nan], own.params, Outcome.INVALID), sums, not unknown
        return StepResult([loss], own.params), sums, not unknown

    def _apply_sum(self, result: StepResult, sums: Message, weight: float) -> float:
        """Update from the summed gradients times `weight`, and give the loss."""
        group, layout, used, is_finite = self.group, self._layout, result.params, False
        if group.size > 1:
            used, is_finite = self._reduction.deliver(sums, used, weight)
        outcome = Outcome.FINITE if is_finite else Outcome.UNCHECKED
        peers = Peers(partial(reduction.whole_norms, group, layout), self._owners.elsewhere)
        try:
            self.apply(StepResult([result.loss * weight], used, outcome), peers)
            return result.loss * weight
        finally:
            self._owners.share_values(used)

    def _coverage_weight(self, total: ChunkSum) -> float:
        if self._plate is not None:
            self.group.together("step_chunked", total.check_covered)
            return 1.0
        self.group.together(f"step_chunked over {len(total.counts)} rows")
        counts = total.counts = self.group.sum(total.counts)
        total.check_covered()
        if counts.min() != counts.max():
            raise ValueError(
                f"The ranks' chunks overlap on some rows of plate {total.plate!r} only. Divide the "
                "rows among the ranks without padding, or give every rank all of them."
            )
        return 1 / int(counts[0])

    def prepare(self, args: tuple, kwargs: Mapping) -> None:
        if not self._layout.is_agreed:
            with Sandbox(buffers=None):
                self._agree_on_params(args, kwargs, {}, self._next_seed())
        if self._uncut is not None:
            uncut, self._uncut = self._uncut, None
            with Sandbox(buffers=None):  # Random state was set on loading, and may have moved on.
                self._load_own_part(*uncut)
        if self.state.undo_load is not None:
            self.group.together("load", partial(self.settle, args, kwargs))

    def _agree_on_params(
        self, args: tuple, kwargs: Mapping, used: dict[str, Tensor], seed: int | None
    ) -> None:
        def look() -> Probe:
            self.settle(args, kwargs)
            with _seeded(seed), explaining_empty_data("A shard"), Probe(self._plate) as probe:
                self.dry_run(args, kwargs)
            self._layout.check_plate(probe)
            modules = self.state.modules().values()
            if self._sharded:
                refuse_joint_guides(modules, str(self._plate))
            self._reduction.norms = [module for module in modules if isinstance(module, NormBase)]
            return probe

        self._layout.extend(self.group.together("meeting new parameters", look), used)
        self._owners.assign(self.parts.optim)
        shapes = [tuple(b.shape) for norm in self._reduction.norms for b in norm.buffers()]
        self.group.together(f"normalising with statistics of shapes {shapes}")

    @contextmanager
    def undone_on_error(self, more_roots: Mapping[str, object]) -> Iterator[None]:
        was_agreed, uncut = self._layout.is_agreed, self._uncut
        try:
            with super().undone_on_error(more_roots):
                yield
        except BaseException:
            self._uncut = uncut
            if not was_agreed:  # The parameters that it was told of are gone.
                self._layout.params.clear()
                self._layout.local_axes.clear()
                self._layout.is_agreed = False
            raise

    def save(self, path: StrPath, fit: dict | None = None, report: dict | None = None) -> None:
        def own_state() -> dict:
            state = {**self.state.state_dict(), **plain({"fit": fit, "report": report})}
            if self._sharded and state["params"] and not (self._layout.is_agreed or self._uncut):
                raise RuntimeError(
                    "It is not yet known which parameters are sharded, so they cannot be joined. "
                    "Call step or evaluate_loss before save."
                )
            return state

        state = self.group.together("save", own_state)
        parts = self.group.collect(joining.own_part(state, self._layout, self._owners.own_names()))

        def write() -> None:
            if parts is not None:
                whole = self._uncut[0] if self._uncut else joining.join(state, parts, self._layout)
                save_atomically(whole, path)

        self.group.together("save", write)

    def load(self, saved: dict, path: StrPath) -> dict | None:
        self.group.together(f"loading a file saved at step {saved['steps']}")
        own = joining.for_rank(saved, self.group)
        if self._sharded and not self._layout.is_agreed:
            self._uncut = saved, path
            self.state.steps_taken, self.state.skips.total = saved["steps"], saved["skipped_steps"]
            random_state.set_state(own["random"])
        else:
            self._load_own_part(saved, path)
        return own.get("fit")

    def _load_own_part(self, saved: dict, source: StrPath) -> None:
        """Load on every rank or on none."""
        state, earlier = self.state, self.state.undo_load

        def load() -> None:
            own = joining.for_rank(saved, self.group)
            if self._sharded:
                own = joining.cut(own, source, self._layout, self.group.rank)
            state.load_state_dict(own, source)

        try:
            self.group.together("load", load)
        except BaseException:
            if state.undo_load is not None and state.undo_load is not earlier:
                state.undo_load()
            raise


@contextmanager
def _seeded(seed: int | None, torch_only: bool = False) -> Iterator[None]:
    """A rank's own noise, which leaves the generators that all ranks share as they were."""
    if seed is None:
        yield
        return
    with Sandbox(random="torch" if torch_only else True, buffers=None):
        (random_state.seed_torch if torch_only else random_state.seed)(seed)
        yield


def _first_chunk(chunks: Iterator) -> list[tuple]:
    for chunk in chunks:
        return [as_arguments(chunk)]
    raise ValueError("There were no chunks. Every rank needs at least one.")
