"""`DistributedSVI`."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor, nn

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import NormBase
from pyro_amp._internal.buffers import BufferLog
from pyro_amp._internal.files import StrPath, save_atomically
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.reach import find_modules
from pyro_amp.distributed import joining, reduction
from pyro_amp.distributed.layout import GlobalShare, Layout, Probe, refuse_joint_guides
from pyro_amp.distributed.owners import Owners
from pyro_amp.distributed.ranks import Ranks
from pyro_amp.optim import AmpOptim
from pyro_amp.optim.amp_optim import Peers
from pyro_amp.train.checkpoint import format as file_format
from pyro_amp.train.chunks import check_covered
from pyro_amp.train.svi import SVI, clear_gradients


class DistributedSVI(SVI):
    """`pyro_amp.SVI` over the ranks of a process group. Every rank must make every call.

    Args:
        shard_plate: None for data-parallel training, in which each rank passes a minibatch of the
            whole data. Otherwise the plate of which each rank holds only its own rows, and their
            parameters.
        local_params: Names of parameters with an entry for each row of that plate, where Pyro
            cannot tell from `event_dim`.
        group: The process group, by default the whole world.
    """

    def __init__(
        self,
        model: Callable,
        guide: Callable,
        optim: PyroOptim,
        loss: Any,
        *,
        shard_plate: str | None = None,
        local_params: Collection[str] = (),
        group: Any = None,
    ) -> None:
        super().__init__(model, guide, optim, loss)
        local_params = (local_params,) if isinstance(local_params, str) else tuple(local_params)
        if local_params and shard_plate is None:
            raise ValueError("local_params needs shard_plate: name the plate that they run along.")
        if shard_plate is not None and not isinstance(optim, AmpOptim) and optim.pt_clip_args:
            raise ValueError("Pyro's optimizers would clip each shard apart. Use pyro_amp.optim.")
        self._ranks = Ranks(group)
        self._plate = shard_plate
        self._layout = Layout(self._ranks, shard_plate, local_params)
        self._owners = Owners(self._ranks, self._layout, always=shard_plate is not None)
        self._norms: list[nn.Module] = []
        self._held: tuple[dict[str, Any], StrPath] | None = None  # Until shard sizes are known.
        self._scaled: Any = None
        if shard_plate is not None and self._ranks.size > 1:
            self._scaled = tuple(
                GlobalShare(shard_plate, self._ranks.size)(f) for f in (model, guide)
            )

    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one step on all ranks, and return the loss of the whole data."""
        self._prepare(args, kwargs)
        seed = self._next_seed()

        def work() -> tuple[float, dict[str, Tensor]]:
            with self._own_noise(seed):
                loss, usage = self._local_step(args, kwargs)
            return loss, usage.params

        for _ in range(8):
            statistics = BufferLog(self._norms, statistics_only=True)
            loss, used, is_known = self._share("step", work, statistics)
            if is_known:
                return self._finish(loss, used, self._weight)
            # These gradients came from values that differ between the ranks.
            self._negotiate(args, kwargs, used, seed)
        raise RuntimeError(
            "The model makes new parameters every time it runs. Give them fixed names."
        )

    def step_chunked(self, chunks: Iterable, plate: str) -> float:
        """As in `SVI`. With `shard_plate`, each rank's chunks cover its own rows.

        Without, the ranks may divide the chunks among them, or each go through all.
        """
        remaining = iter(chunks)
        first, _ = self._ranks.together("step_chunked", lambda: _first_chunk(remaining))
        self._prepare(first[0], {})
        seed, totals = self._next_seed(), []
        # Popped, so that the first chunk is freed like the others.
        everything = itertools.chain((first.pop() for _ in range(1)), remaining)

        def work() -> tuple[float, dict[str, Tensor]]:
            with self._own_noise(seed):
                totals.append(total := self._sum_chunks(everything, plate))
            return total.loss, total.params

        statistics = BufferLog(self._norms, statistics_only=True)
        loss, used, is_known = self._share("step_chunked", work, statistics)
        if not is_known:
            self._layout.is_agreed = False
            raise RuntimeError(
                "New parameters appeared during a chunked step, which cannot be redone from a "
                "stream. Nothing has moved: call step_chunked again, with them in the first chunk."
            )
        try:
            weight = self._coverage_weight(plate, totals[0].counts)
        except BaseException:
            clear_gradients(used)
            statistics.restore()
            raise
        return self._finish(loss, used, weight)

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """The loss of the whole data, without taking a step."""
        self._prepare(args, kwargs)
        with self._own_noise(self._next_seed()):
            evaluate = functools.partial(super().evaluate_loss, *args, **kwargs)
            _, (loss,) = self._ranks.together("evaluate_loss", evaluate, lambda loss: [loss])
        return loss * self._weight

    @property
    def _weight(self) -> float:
        """Shards add up to the whole, while minibatches each estimate it."""
        return 1.0 if self._plate is not None else 1 / self._ranks.size

    def _functions(self) -> tuple[Callable, Callable]:
        return self._scaled or super()._functions()

    def _next_seed(self) -> int | None:
        """Drawn from the user's generator, so that their seed and checkpoints govern it."""
        if self._ranks.size == 1:
            return None
        draw = int(torch.randint(2**32, (), device="cpu"))
        return (draw + self._ranks.rank * 0x9E3779B1) % 2**32

    @contextmanager
    def _own_noise(self, seed: int | None) -> Iterator[None]:
        if seed is None:
            yield
            return
        with random_state.preserved():
            random_state.seed(seed)
            yield

    def _share(
        self, action: str, work: Callable[[], tuple[float, dict]], statistics: BufferLog
    ) -> tuple[float, dict[str, Tensor], bool]:
        """The summed loss, this rank's parameters, and whether all ranks' are agreed already."""
        layout = self._layout
        frozen = [name for name, param in layout.params.items() if not param.requires_grad]

        def numbers(result: tuple[float, dict]) -> list[float]:
            return [
                result[0],
                not layout.knows(result[1]),
                bool(reduction.non_finite_locals(layout)),
            ]

        is_known = False
        used: dict[str, Tensor] = {}
        try:
            label = f"{action} with {frozen} frozen" if frozen else action
            (_, used), (loss, unknown, non_finite) = self._ranks.together(label, work, numbers)
            is_known = not unknown
        finally:
            if not is_known:
                clear_gradients({**layout.params, **used})
                statistics.restore()
        if is_known and non_finite:
            reduction.spread_non_finite(self._ranks, layout)
        return loss, used, is_known

    def _finish(self, loss: float, used: dict[str, Tensor], weight: float) -> float:
        ranks, layout = self._ranks, self._layout
        if ranks.size > 1:
            used = reduction.reduce_gradients(
                ranks, layout, used, weight, self._norms, self._has_momentum
            )
        if isinstance(self.optim, AmpOptim):
            whole_norms = functools.partial(reduction.whole_norms, ranks, layout)
            self.optim._peers = Peers(whole_norms, self._owners.elsewhere)
        try:
            self._update(used)
        finally:
            if isinstance(self.optim, AmpOptim):
                self.optim._peers = Peers()
            self._owners.share_values(used)
        return loss * weight

    def _coverage_weight(self, plate: str, counts: Any) -> float:
        if self._plate is not None:
            self._ranks.together("step_chunked", lambda: check_covered(plate, counts))
            return 1.0
        self._ranks.together(f"step_chunked over {len(counts)} rows", lambda: None)
        counts = self._ranks.sum(counts)
        check_covered(plate, counts)
        if counts.min() != counts.max():
            raise ValueError(
                f"The ranks' chunks overlap on some rows of plate {plate!r} only. Divide the rows "
                "among the ranks without padding, or give every rank all of them."
            )
        return 1 / int(counts[0])

    def _prepare(self, args: tuple, kwargs: dict) -> None:
        if not self._layout.is_agreed:
            with random_state.preserved():
                seed = self._next_seed()
            self._negotiate(args, kwargs, {}, seed)
        if self._held is not None:
            held, self._held = self._held, None
            with random_state.preserved():  # It was set on loading, and may have moved on since.
                self._apply(*held)

    def _negotiate(
        self, args: tuple, kwargs: dict, used: dict[str, Tensor], seed: int | None
    ) -> None:
        def look() -> Probe:
            self._before_step(args, kwargs)
            with self._own_noise(seed), Probe(self._plate) as probe:
                self._dry_run(args, kwargs)
            self._layout.check_plate(probe)
            modules = find_modules(self._checkpoints.roots()).values()
            if self._plate is not None and self._ranks.size > 1:
                refuse_joint_guides(modules, self._plate)
            self._norms = [module for module in modules if isinstance(module, NormBase)]
            return probe

        probe, _ = self._ranks.together("meeting new parameters", look)
        self._layout.extend(probe, used)
        self._owners.assign(self.optim)
        shapes = [tuple(buffer.shape) for norm in self._norms for buffer in norm.buffers()]
        self._ranks.together(f"normalising with statistics of shapes {shapes}", lambda: None)

    def _fault(self, args: tuple, kwargs: dict, draws: dict[str, Tensor]) -> str | None:
        with random_state.preserved():
            random_state.set_torch_state(draws)
            with self._own_noise(self._next_seed()):
                return super()._fault(args, kwargs, random_state.torch_state())

    def _agree(self, wish: bool) -> bool:
        return bool(self._ranks.together("fit", lambda: wish, lambda wish: [wish])[1][0])

    def _is_first_process(self) -> bool:
        return self._ranks.rank == 0

    def _save(self, path: StrPath, fit_progress: dict[str, Any] | None) -> None:
        def own_state() -> dict[str, Any]:
            state = self._checkpoints.state(fit_progress)
            if self._scaled and state["params"] and not (self._layout.is_agreed or self._held):
                raise RuntimeError(
                    "It is not yet known which parameters are sharded, so they cannot be joined. "
                    "Call step or evaluate_loss before save."
                )
            return state

        state, _ = self._ranks.together("save", own_state)
        parts = self._ranks.collect(joining.own_part(state, self._layout, self._owners.own_names()))

        def write() -> None:
            if parts is not None:
                whole = self._held[0] if self._held else joining.join(state, parts, self._layout)
                save_atomically(whole, path)

        self._ranks.together("save", write)

    def _load(self, path: StrPath) -> dict[str, Any] | None:
        ranks = self._ranks
        state, _ = ranks.together("load", lambda: file_format.read(path))
        ranks.together(f"loading a file saved at step {state['steps']}", lambda: None)
        own = joining.for_rank(state, ranks.rank, ranks.size)
        if self._plate is None or ranks.size == 1 or self._layout.is_agreed:
            self._apply(state, path)
        else:
            self._held = state, path
            self.steps_taken = state["steps"]
            random_state.set_state(own["random"])
        return own.get("fit")

    def _apply(self, state: dict[str, Any], source: StrPath) -> None:
        """Load on every rank or on none."""
        ranks, checkpoints = self._ranks, self._checkpoints
        earlier = checkpoints.take_back

        def load() -> None:
            own = joining.for_rank(state, ranks.rank, ranks.size)
            if self._plate is not None and ranks.size > 1:
                own = joining.cut(own, source, self._layout, ranks.rank)
            checkpoints.load(own, source)

        try:
            ranks.together("load", load)
        except BaseException:
            if checkpoints.take_back is not None and checkpoints.take_back is not earlier:
                checkpoints.take_back()
            raise


def _first_chunk(chunks: Iterator) -> list[tuple]:
    for chunk in chunks:
        return [as_arguments(chunk)]
    raise ValueError("There were no chunks. Every rank needs at least one.")
