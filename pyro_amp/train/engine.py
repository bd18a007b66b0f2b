"""The machinery behind `SVI`, `DistributedSVI` and `SVIModule`: steps, saving and loading."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.infer.util import torch_item
from torch import Tensor, nn

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.files import StrPath, plain, save_atomically
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.params import ParamCollector, run_pair
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import warn
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.objectives.faults import first_fault
from pyro_amp.objectives.objective import Update
from pyro_amp.objectives.picks import RowPicks
from pyro_amp.objectives.result import Outcome, StepResult
from pyro_amp.optim.amp_optim import ALONE, AmpOptim, Peers
from pyro_amp.optim.state import coasts
from pyro_amp.train.checkpoint import format as file_format
from pyro_amp.train.chunks import ChunkSum
from pyro_amp.train.group import Group
from pyro_amp.train.state import RunState

_NOTHING = nullcontext()
_MATRIX_REFUSAL = re.compile(
    r"Expected parameter (\w+) .* constraint (Positive(?:Semid|D)efinite|\w+Cholesky)", re.DOTALL
)
Screen = Callable[[float], bool]


class Block(NamedTuple):
    """Steps on the same arguments, between which nothing needs Python."""

    most: int
    step: Callable[..., float]  # The public method, which a subclass may have wrapped.
    args: tuple
    kwargs: Mapping[str, Any]
    schedules: Mapping[str, list] = {}  # More keywords, with at least `most` values of each.
    screen: Screen | None = None  # Is shown the loss before the update, and may forbid it.
    wants_meeting: Callable[[], bool] = bool  # Whether this rank has news for all, afterwards.


class Engine:
    def __init__(self, state: RunState, group: Group | None = None) -> None:
        self.state, self.parts, self.group = state, state.parts, group or Group()
        self.replicas = self.group  # The ranks that may divide a loader's batches among them.
        is_ours = getattr(type(state.elbo), "loss_and_grads", None) is AmpELBO.loss_and_grads
        self._our_loss_and_grads = self.parts.loss_and_grads if is_ours else None
        self._block: Block | None = None  # While `fit` takes it.
        self._earlier_losses: Sequence[float] = ()
        self._screen: Screen | None = None
        self._last_attempt: tuple[tuple, dict, dict] | None = None  # Its arguments and noise.
        self._bad_matrix: str | None = None  # What its error said, if it was of that kind.
        self._faults_named: set[str] = set()
        self.failed_before_update = False  # Whether the last block raised, and moved nothing.
        self.must_meet = True  # False once the last block has shown that no rank wants a meeting.

    def step(self, args: tuple, kwargs: dict) -> StepResult:
        """Gradients, then the update unless the objective has made it already."""
        return self.finish(self.attempt(self._gradients_or_update, args, kwargs))

    def _gradients_or_update(self, args: tuple, kwargs: dict) -> StepResult:
        optim, block = self.parts.optim, self._block
        if self._screen is not None or not isinstance(optim, AmpOptim):
            return self.gradients(args, kwargs)
        span = () if block is None else (block.most, block.schedules)
        return self.gradients(args, kwargs, None, Update(optim.graph_update, *span))

    def expect(self, steps: int) -> None:
        """Announce the steps to come, which decide how much compiling is worth."""
        if isinstance(self.state.elbo, AmpELBO):
            self.state.elbo.objective.expect(steps)

    def check(self, args: tuple, kwargs: dict) -> None:
        """Compare a compiled step with an eager one, and change nothing."""
        if isinstance(elbo := self.state.elbo, AmpELBO):
            call = elbo.call_type(elbo, *self.functions(), args, kwargs, self.picks_rows())
            elbo.objective.check(call)

    def picks_rows(self) -> bool:
        """A `loss_and_grads` of the user's own may look into `.grad`, so it gets none."""
        if not getattr(self.parts.optim, "row_wise", False):
            return False
        method = (getattr(self.state.elbo, "twin", None) or self.parts).loss_and_grads
        return getattr(method, "__module__", "").startswith(("pyro.", "pyro_amp."))

    def take_steps(self, block: Block) -> list[float]:
        """Take from one to `block.most` steps for `fit`, and return their losses."""
        self._block, self._screen = block, block.screen
        self.failed_before_update, self.must_meet = False, True
        try:
            scheduled = {name: values[0] for name, values in block.schedules.items()}
            loss = block.step(*block.args, **block.kwargs, **scheduled)
            if self.state.skips.last_was_skipped or not math.isfinite(loss):
                self._name_fault()
            return [*self._earlier_losses, loss]
        except FloatingPointError as error:
            if fault := self._find_fault():
                error.add_note(f"In the last step, {fault}.")
            raise
        finally:
            self._block = self._screen = self._last_attempt = None

    def attempt(self, work: Callable[..., StepResult], args: tuple, kwargs: dict) -> StepResult:
        """In `fit`, a NaN or a bad matrix that raises is skipped, like a NaN in a gradient."""
        if self._block is None:
            return work(args, kwargs)
        self.settle(args, kwargs)
        self._last_attempt, self._bad_matrix = (args, kwargs, random_state.torch_state()), None
        try:
            return work(args, kwargs)
        except (ValueError, RuntimeError) as error:
            self._bad_matrix = _bad_matrix(error)
            params = self.state.params or dict(stored_params())
            if not params or self._find_fault() is None:
                self.failed_before_update = True
                raise
        except Exception:
            self.failed_before_update = True
            raise
        return StepResult(math.nan, params, Outcome.SKIPPED)

    def gradients(
        self, args: tuple, kwargs: dict, plate: str | None = None, update: Update | None = None
    ) -> StepResult:
        """Add to `.grad`. The result has the rows of `plate`, if one is named."""
        self.settle(args, kwargs)
        (model, guide), by_rows = self.functions(), self.picks_rows()
        with self.state.restoration or _NOTHING:
            if self.parts.loss_and_grads is self._our_loss_and_grads:
                step = self.state.elbo.gradient_step
                return step(model, guide, args, kwargs, plate, update, by_rows)
            picks = RowPicks()
            with ParamCollector() as seen, picks if by_rows else _NOTHING:
                loss = self.parts.loss_and_grads(model, guide, *args, **kwargs)
            picks.deliver()
        return StepResult(_number(loss), seen.params, Outcome.UNCHECKED, seen.plates)

    def finish(self, result: StepResult, peers: Peers = ALONE) -> StepResult:
        """Take a step from where `result` left it to its end: updated or skipped, and counted."""
        state, outcome = self.state, result.outcome
        params = state.params = result.params
        if outcome is Outcome.UPDATED:
            state.skips.accept()
        else:
            try:
                if self._screen is not None and not self._screen(result.loss):
                    outcome = Outcome.SKIPPED
                self._update(params, outcome, peers)
            finally:
                for param in params.values():
                    param.grad = None
            outcome = Outcome.SKIPPED if state.skips.last_was_skipped else Outcome.UPDATED
            result = StepResult(result.loss, params, outcome)
        self._earlier_losses = result.earlier_losses
        state.steps_taken += 1 + len(result.earlier_losses)
        return result

    def _update(self, params: dict[str, Tensor], outcome: Outcome, peers: Peers) -> None:
        optim, listed = self.parts.optim, list(params.values())
        if outcome is Outcome.SKIPPED:
            return self.state.skips.reject(params)
        # Pyro's SVI leaves zeros behind, so a parameter unused this time coasts on its momentum.
        for param in listed:
            if param.grad is None and param.requires_grad and self.has_momentum(param):
                param.grad = torch.zeros_like(param)
        if isinstance(optim, AmpOptim):
            optim.apply_gradients(listed, outcome is Outcome.FINITE, peers)
        elif all_finite([param.grad for param in listed if param.grad is not None]):
            optim(listed)
            self.state.skips.accept()
        else:
            self.state.skips.reject(params)

    def has_momentum(self, param: Tensor) -> bool:
        return coasts(param, self.parts.optim.optim_objs.get(param))

    def step_chunked(self, chunks: Iterable, plate: str) -> StepResult:
        total = ChunkSum(plate)
        with self.tentative(self.state.modules().values()) as sandbox:
            result = total.add_all(chunks, self.gradients, sandbox)
            total.check_covered()
            sandbox.keep()
        return self.finish(result)

    @contextmanager
    def tentative(self, modules: Iterable[nn.Module]) -> Iterator[Sandbox]:
        """Gradients and the running statistics of `modules` stand only after `keep`."""
        with Sandbox(random=False, buffers=None, modules=modules) as sandbox:
            sandbox.gradients.hold([*self.state.params.values(), *stored_params().values()])
            try:
                yield sandbox
            finally:
                sandbox.gradients.include(stored_params().values())

    def evaluate_loss(self, args: tuple, kwargs: dict) -> float:
        self.settle(args, kwargs)
        with self.state.restoration or _NOTHING, torch.no_grad():
            return _number(self.parts.loss(*self.functions(), *args, **kwargs))

    def functions(self) -> tuple[Callable, Callable]:
        """The model and guide as the loss should see them."""
        return self.parts.model, self.parts.guide

    def settle(self, args: tuple, kwargs: dict) -> None:
        """Do what had to wait for the model's arguments."""
        if not self.state.params or self.state.undo_load is not None:
            self.state.settle(args, kwargs, self.dry_run)

    def prepare(self, args: tuple, kwargs: dict) -> None:
        """`settle`, for a caller outside a step: every rank must make this call."""
        self.settle(args, kwargs)

    def dry_run(self, args: tuple, kwargs: dict) -> None:
        """Run the loss once so that lazy state appears, drawing and updating nothing."""
        with Sandbox(), pyro.validation_enabled(False):
            # A new autoguide runs the model out of our handlers' sight, so a loaded value would
            # still be on the file's device.
            guide = poutine.unwrap(self.parts.guide)
            if isinstance(guide, AutoGuide) and guide.prototype_trace is None:
                guide.model(*args, **kwargs)
            # The ELBO would guess this out of their sight too, creating parameters there.
            if getattr(self.state.elbo, "max_plate_nesting", 0) == math.inf:
                run_pair(*self.functions(), args, kwargs)
            self.parts.loss(*self.functions(), *args, **kwargs)

    def _find_fault(self) -> str | None:
        if self._last_attempt is None:
            return None
        args, kwargs, noise = self._last_attempt
        fault = first_fault(lambda: self.parts.loss(*self.functions(), *args, **kwargs), noise)
        return fault or self._bad_matrix

    def _name_fault(self) -> None:
        if (fault := self._find_fault()) is not None and fault not in self._faults_named:
            self._faults_named.add(fault)
            warn(f"Step {self.state.steps_taken} was not finite: {fault}.")

    def save(self, path: StrPath, fit: dict[str, Any] | None = None) -> None:
        """`fit` is what the training loop adds to the file."""
        save_atomically({**self.state.state_dict(), "fit": plain(fit)}, path)

    def read(self, path: StrPath) -> dict[str, Any]:
        return self.group.together("load", lambda: file_format.read(path))

    def load(self, saved: dict[str, Any], path: StrPath) -> dict[str, Any] | None:
        """Take what `read` gave, and return what the training loop had added."""
        self.state.load_state_dict(saved, path)
        return saved.get("fit")


def _bad_matrix(error: Exception) -> str | None:
    """A description, if a factorisation failed or validation refused a matrix."""
    if isinstance(error, torch.linalg.LinAlgError):
        return f"a matrix could not be factorised ({str(error).partition(':')[0]})"
    if refusal := _MATRIX_REFUSAL.search(str(error)):
        return f"the matrix {refusal[1]} was refused as not {refusal[2]}"
    return None


def _number(loss: Any) -> Any:
    """Some of Pyro's losses are pairs."""
    return tuple(map(torch_item, loss)) if isinstance(loss, tuple) else torch_item(loss)
