"""The one object behind `SVI`, `DistributedSVI` and `SVIModule` that takes steps."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.files import StrPath, plain, save_atomically
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.params import ParamCollector, run_pair
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.objectives.passes import as_floats
from pyro_amp.objectives.picks import RowPicks
from pyro_amp.objectives.result import Outcome, StepResult
from pyro_amp.optim.amp_optim import ALONE, AmpOptim, Peers
from pyro_amp.optim.state import has_momentum
from pyro_amp.train.checkpoint import format as file_format
from pyro_amp.train.checkpoint.values import has_extra_state
from pyro_amp.train.chunks import ChunkSum
from pyro_amp.train.feeds import arguments_at
from pyro_amp.train.group import Group
from pyro_amp.train.safeguards import Safeguards
from pyro_amp.train.state import RunState

_NOTHING = nullcontext()


class Steps(NamedTuple):
    """What `Stepper.run` did."""

    losses: list[float]  # One for each step taken, updated or skipped.
    error: Exception | None = None  # What the model or guide raised, in which case nothing moved.
    has_news: bool = True  # False if it is known that no rank has any for the others.


class Stepper:
    """Owns a loss and an update. `run` takes whole steps; `gradients` and `apply` are the halves.

    Attributes:
        parts: Holds the model, guide, optimizer and loss, which a user may replace between steps.
        group: The ranks that take each step together.
        replicas: Those of them that may divide a loader's batches.
        safeguards: What `fit` adds to a step. Outside it there are none.
    """

    def __init__(self, state: RunState, group: Group | None = None) -> None:
        self.state, self.parts, self.group = state, state.parts, group or Group()
        self.replicas = self.group
        self.safeguards: Safeguards | None = None
        is_ours = getattr(type(state.elbo), "loss_and_grads", None) is AmpELBO.loss_and_grads
        self._our_loss_and_grads = self.parts.loss_and_grads if is_ours else None

    def run(self, args: tuple, kwargs: Mapping, most: int = 1, has_news: bool = True) -> Steps:
        """Take from one to `most` steps. More than one are taken only inside a compiled graph.

        Args:
            args, kwargs: The model's. If `most` is above 1, any of them may be a `Feed`.
            has_news: Whether this rank has something to tell the others after the step.
        """
        try:
            if self.safeguards is None:
                result = self.gradients(args, kwargs, whole_steps=most)
            else:
                result = self.safeguards.attempt(self.gradients, args, kwargs, whole_steps=most)
        except Exception as error:
            return Steps([], error)
        if result.outcome is not Outcome.UPDATED:
            self.apply(result)
            return Steps(result.losses)
        state = self.state
        state.params = result.params
        state.steps_taken += len(result.losses)
        self.parts.optim.skips.accept()
        return Steps(result.losses)

    def gradients(
        self, args: tuple, kwargs: Mapping, plate: str | None = None, whole_steps: int = 0
    ) -> StepResult:
        """Add the gradients of one step to `.grad`.

        Args:
            plate: One whose rows the result is to have.
            whole_steps: A compiled graph may instead take up to so many steps, with their updates.
        """
        state, parts, given = self.state, self.parts, (args, kwargs)
        if whole_steps > 1:
            args, kwargs = arguments_at(0, args, kwargs)
        if state.needs_settling:
            self.settle(args, kwargs)
        (model, guide), optim, elbo = self.functions(), parts.optim, state.elbo
        by_rows = getattr(optim, "row_wise", False) and self._can_pick_rows()
        with state.restoration or _NOTHING:
            is_ours = parts.loss_and_grads is self._our_loss_and_grads
            if not (is_ours and isinstance(elbo, AmpELBO)):
                return self._foreign_gradients(args, kwargs, by_rows)
            call = elbo.call_type(elbo, model, guide, args, dict(kwargs), by_rows)
            if not (whole_steps and isinstance(optim, AmpOptim)):
                return elbo.objective.step(call, plate)
            upcoming = None
            if whole_steps > 1:
                upcoming = call._replace(args=given[0], kwargs=dict(given[1]))
            return elbo.objective.step(call, plate, optim.graph_update, whole_steps, upcoming)

    def _foreign_gradients(self, args: tuple, kwargs: Mapping, by_rows: bool) -> StepResult:
        """Those of a loss that is not ours."""
        picks = RowPicks()
        with ParamCollector() as seen, picks if by_rows else _NOTHING:
            loss = self.parts.loss_and_grads(*self.functions(), *args, **kwargs)
        picks.deliver()
        return StepResult([as_floats(loss)], seen.params, Outcome.UNCHECKED, seen.plates)

    def _can_pick_rows(self) -> bool:
        """Not for a `loss_and_grads` of the user's own, which may look into `.grad`."""
        method = (getattr(self.state.elbo, "routed", None) or self.parts).loss_and_grads
        return getattr(method, "__module__", "").startswith(("pyro.", "pyro_amp."))

    def apply(self, result: StepResult, peers: Peers = ALONE) -> None:
        """Update from the gradients in `.grad`, or skip if they are bad; then count the step."""
        state, optim, safeguards = self.state, self.parts.optim, self.safeguards
        state.params, params = result.params, list(result.params.values())
        try:
            is_refused = safeguards is not None and not safeguards.accepts(result.loss)
            if is_refused or result.outcome is Outcome.INVALID:
                state.skips.reject(result.params)
            else:
                # Pyro's SVI leaves zeros behind, so an unused parameter moves on by its momentum.
                for param in params:
                    if param.grad is None and param.requires_grad and self.has_momentum(param):
                        param.grad = torch.zeros_like(param)
                if isinstance(optim, AmpOptim):
                    optim.apply_gradients(params, result.outcome is Outcome.FINITE, peers)
                elif all_finite([param.grad for param in params if param.grad is not None]):
                    optim(params)
                    state.skips.accept()
                else:
                    state.skips.reject(result.params)
        finally:
            for param in params:
                param.grad = None
        state.steps_taken += 1

    def has_momentum(self, param: Tensor) -> bool:
        return has_momentum(param, self.parts.optim.optim_objs.get(param))

    def step_chunked(self, chunks: Iterable, plate: str) -> float:
        """Take one step on the sum of the chunks' gradients, and give the loss."""
        total = ChunkSum(plate)
        with self.tentative(self.state.modules().values()) as sandbox:
            result = total.add_all(chunks, self.gradients, sandbox)
            total.check_covered()
            sandbox.keep()
        self.apply(result)
        return result.loss

    @contextmanager
    def tentative(self, modules: Iterable[nn.Module]) -> Iterator[Sandbox]:
        """A sandbox for gradients, and for the running statistics of `modules`."""
        with Sandbox(random=False, buffers=None, modules=modules) as sandbox:
            sandbox.gradients.hold([*self.state.params.values(), *stored_params().values()])
            try:
                yield sandbox
            finally:
                sandbox.gradients.include(stored_params().values())

    def evaluate_loss(self, args: tuple, kwargs: Mapping) -> float:
        self.settle(args, kwargs)
        with self.state.restoration or _NOTHING, torch.no_grad():
            return as_floats(self.parts.loss(*self.functions(), *args, **kwargs))

    def expect(self, steps: int) -> None:
        """Announce the steps to come, which decide how much compiling is worth."""
        if isinstance(self.state.elbo, AmpELBO):
            self.state.elbo.objective.expect(steps)

    def check(self, args: tuple, kwargs: Mapping) -> None:
        """Compare a compiled step with an eager one, and change nothing."""
        if isinstance(elbo := self.state.elbo, AmpELBO):
            by_rows = getattr(self.parts.optim, "row_wise", False) and self._can_pick_rows()
            call = elbo.call_type(elbo, *self.functions(), args, dict(kwargs), by_rows)
            elbo.objective.check(call)

    def functions(self) -> tuple[Callable, Callable]:
        """The model and guide as the loss should see them."""
        return self.parts.model, self.parts.guide

    def settle(self, args: tuple, kwargs: Mapping) -> None:
        """Finish a load, which had to wait for the model's arguments."""
        if self.state.needs_settling:
            self.state.settle(args, kwargs, self.dry_run)

    def prepare(self, args: tuple, kwargs: Mapping) -> None:
        """Do all that must come before a step. Every rank must make this call."""
        self.settle(args, kwargs)

    def dry_run(self, args: tuple, kwargs: Mapping) -> None:
        """Run the loss once so that lazy state appears, drawing and updating nothing."""
        with Sandbox() as sandbox, pyro.validation_enabled(False):
            for module in filter(has_extra_state, self.state.modules().values()):
                sandbox.on_roll_back(
                    module.set_extra_state, copy.deepcopy(module.get_extra_state())
                )
            # A new autoguide runs the model out of our handlers' sight, so a loaded value would
            # still be on the file's device.
            guide = poutine.unwrap(self.parts.guide)
            if isinstance(guide, AutoGuide) and guide.prototype_trace is None:
                with Sandbox(buffers=None):
                    guide.model(*args, **kwargs)
            # The ELBO would guess this out of their sight too, creating parameters there.
            if getattr(self.state.elbo, "max_plate_nesting", 0) == math.inf:
                run_pair(*self.functions(), args, kwargs)
            try:
                self.parts.loss(*self.functions(), *args, **kwargs)
            except NotImplementedError:  # Some losses have only gradients.
                run_pair(*self.functions(), args, kwargs)

    def undone_on_error(self, more_roots: Mapping[str, object]) -> AbstractContextManager:
        """A context that takes back, on an error, all that loading has done inside it."""
        return self.state.undone_on_error(more_roots)

    def save(self, path: StrPath, fit: dict | None = None, report: dict | None = None) -> None:
        """Write the run's state, with the training loop's in `fit`, or else just its `report`."""
        save_atomically({**self.state.state_dict(), **plain({"fit": fit, "report": report})}, path)

    def read(self, path: StrPath) -> dict:
        return self.group.together("load", lambda: file_format.read(path))

    def load(self, saved: dict, path: StrPath) -> dict | None:
        """Take what `read` gave, and return what the training loop had added."""
        self.state.load_state_dict(saved, path)
        return saved.get("fit")
