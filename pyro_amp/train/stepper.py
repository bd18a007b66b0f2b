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
from pyro_amp.jit import Effect
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.objectives.passes import LossCall, as_floats
from pyro_amp.objectives.picks import RowPicks
from pyro_amp.objectives.result import Outcome, StepResult
from pyro_amp.objectives.separate import Pass
from pyro_amp.optim.amp_optim import ALONE, AmpOptim, Peers
from pyro_amp.optim.state import has_momentum
from pyro_amp.train.checkpoint import format as file_format
from pyro_amp.train.checkpoint.values import has_extra_state
from pyro_amp.train.chunks import ChunkSum
from pyro_amp.train.feeds import first_arguments
from pyro_amp.train.group import Group
from pyro_amp.train.safeguards import Safeguards
from pyro_amp.train.state import RunState

_NOTHING = nullcontext()


class BlockPlan(NamedTuple):
    """What `Stepper.run` is asked to do."""

    most: int = 1  # Steps.
    # Gives the update for a recorded step, in place of the optimizer's `graph_update`.
    update_for: Callable[[Pass], Effect | None] | None = None
    has_news: bool = True  # Whether this rank may have a callback's result or a signal to share.


ONE_STEP = BlockPlan()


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

    def run(self, args: tuple, kwargs: Mapping, plan: BlockPlan = ONE_STEP) -> Steps:
        """Take from one to `plan.most` steps. More than one are taken only in a compiled graph.

        `args` and `kwargs` are the model's. For more than one step, any of them may be a `Feed`.
        """
        state, safeguards, most = self.state, self.safeguards, plan.most
        first = first_arguments(args, kwargs) if most > 1 else (args, kwargs)
        if safeguards is not None:
            safeguards.begin(*first)
        try:
            call, optim = self._loss_call(*first), self.parts.optim
            must_see_loss = safeguards is not None and safeguards.loss_filter is not None
            if call is None or must_see_loss or not isinstance(optim, AmpOptim):
                result = self.gradients(*first)
            else:
                update_for = plan.update_for or optim.graph_update
                upcoming = call._replace(args=args, kwargs=dict(kwargs)) if most > 1 else None
                with state.restoration or _NOTHING:
                    result = call.elbo.objective.step(call, None, update_for, most, upcoming)
        except Exception as error:
            if safeguards is None or (invalid := safeguards.as_invalid_step(error)) is None:
                return Steps([], error)
            result = invalid
        if result.outcome is Outcome.UPDATED:
            state.params = result.params
            state.steps_taken += len(result.losses)
            optim.skips.accept()
        else:
            self.apply(result)
        return Steps(result.losses)

    def gradients(self, args: tuple, kwargs: Mapping, plate: str | None = None) -> StepResult:
        """Add the gradients of one step to `.grad`. The result is to have the rows of `plate`."""
        call = self._loss_call(args, kwargs)
        with self.state.restoration or _NOTHING:
            if call is None:
                return self._foreign_gradients(args, kwargs)
            return call.elbo.objective.step(call, plate)

    def _loss_call(self, args: tuple, kwargs: Mapping) -> LossCall | None:
        """Finish any load, and describe the step to our loss. None if the loss is another's."""
        state, parts = self.state, self.parts
        if state.needs_settling:
            self.settle(args, kwargs)
        if parts.loss_and_grads is not self._our_loss_and_grads:
            return None
        elbo: AmpELBO = state.elbo  # type: ignore[assignment]
        by_rows = getattr(parts.optim, "row_wise", False) and self._can_pick_rows()
        return elbo.call_type(elbo, *self.functions(), args, dict(kwargs), by_rows)

    def _foreign_gradients(self, args: tuple, kwargs: Mapping) -> StepResult:
        """Those of a loss that is not ours."""
        by_rows = getattr(self.parts.optim, "row_wise", False) and self._can_pick_rows()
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
        if (call := self._loss_call(args, kwargs)) is not None:
            call.elbo.objective.check(call)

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
