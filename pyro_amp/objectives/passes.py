"""One forward and backward pass of a loss. The same code runs eagerly and is recorded."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pyro.infer import TraceEnum_ELBO
from pyro.infer.util import is_validation_enabled
from pyro.poutine import Trace
from pyro.util import warn_if_nan
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.gradients import GradientStash
from pyro_amp._internal.params import leaf_of
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import is_recording
from pyro_amp.objectives.masks import drop_masked_values
from pyro_amp.objectives.traps import watched_traces
from pyro_amp.precision.devices import LOW_DTYPES
from pyro_amp.precision.policy import Policy, half_parameter_error

if TYPE_CHECKING:
    from pyro_amp.objectives.elbo import AmpELBO

Loss = Tensor | float | tuple  # Some of Pyro's losses are pairs.
Inspector = Callable[[Policy, Trace, Trace], object]  # Is shown each particle.


class LossCall(NamedTuple):
    """An ELBO with the model, guide and arguments of one step."""

    elbo: "AmpELBO"
    model: Callable
    guide: Callable
    args: tuple
    kwargs: dict
    picks_rows: bool = False  # Whether parameters that are indexed get sparse gradients.

    def policy(self, **options: Any) -> Policy:
        return Policy(self.elbo.dtype, self.elbo.autocast == "all", **options)

    @contextmanager
    def surviving_float16(
        self, dtype: torch.dtype | None = None, is_allowed: bool = True
    ) -> Iterator[Policy]:
        """Give a policy, and swallow any error once that has used float16."""
        # Validation would complain of the NaN that follows an overflow, so the policy stops first.
        policy = Policy(dtype) if dtype else self.policy(check_overflow=is_validation_enabled())
        policy.may_pick_float16 &= is_allowed
        try:
            yield policy
        except Exception:
            if not policy.used_float16:
                raise

    def traces(
        self, policy: Policy, inspect: Inspector | None = None
    ) -> Iterator[tuple[Trace, Trace]]:
        """Each particle's traces. The policy is off in between, and so during backward."""
        pairs = iter(watched_traces(*self[:5]))
        while True:
            try:
                with policy:
                    pair = next(pairs, None)
            except RuntimeError:  # Perhaps a kernel that half precision lacks.
                _refuse_half(upstream.stored_params())
                raise
            if pair is None:
                return
            for trace in pair:
                sites = trace.nodes.items()
                _refuse_half({k: leaf_of(v["value"]) for k, v in sites if v["type"] == "param"})
            drop_masked_values(pair[0])
            if inspect is not None:
                inspect(policy, *pair)
            yield pair

    def terms(
        self, model_trace: Trace, guide_trace: Trace
    ) -> tuple[Tensor | float, Tensor | float]:
        """A particle's share of the loss, and of the surrogate."""
        loss, surrogate = upstream.particle_terms(self.elbo, model_trace, guide_trace)
        loss = loss.detach() if isinstance(loss, Tensor) else loss
        count = self.elbo.num_particles
        return (loss, surrogate) if count == 1 else (loss / count, surrogate / count)

    def _sums(
        self, policy: Policy, inspect: Inspector | None
    ) -> tuple[Tensor | float, Tensor | float]:
        terms = [self.terms(*pair) for pair in self.traces(policy, inspect)]
        return sum(loss for loss, _ in terms), sum(surrogate for _, surrogate in terms)

    def value(self, policy: Policy, inspect: Inspector | None = None) -> Loss:
        """The loss alone."""
        return self._sums(policy, inspect)[0]

    def differentiable(self, policy: Policy, inspect: Inspector | None = None) -> Loss:
        """A tensor with the loss's value and the surrogate's gradient."""
        loss, surrogate = self._sums(policy, inspect)
        if is_validation_enabled():  # It reads the value, which syncs and which vmap forbids.
            warn_if_nan(loss, "loss")  # type: ignore[arg-type]
        if not isinstance(surrogate, Tensor):
            return torch.tensor(float(loss))
        return loss + (surrogate - surrogate.detach())

    def reported(self, losses: list[float]) -> list[float]:
        """The losses of some steps, as the user is to see them."""
        return losses

    def carried(self) -> list[Tensor]:
        """What a pass changes for the next one, other than buffers."""
        return []

    def backward(
        self,
        policy: Policy,
        scale: float | None = None,
        stash: GradientStash | None = None,
        inspect: Inspector | None = None,
    ) -> Loss:
        """Add the gradients to `.grad`, or keep them apart in `stash`, and return the loss.

        `scale` multiplies the loss if float16 is used, and never reaches the gradients.
        """
        # The branches of a sequential enumeration share their first part.
        retain = self.elbo.retain_graph or isinstance(self.elbo, TraceEnum_ELBO)
        if scale is not None:  # A second try must get through the graph behind an argument again.
            arguments = upstream.tree_leaves((self.args, self.kwargs))
            retain = retain or any(getattr(value, "grad_fn", None) for value in arguments)
        summed: Tensor | float = 0.0
        with Sandbox(random=False, buffers="statistics") as statistics:
            for pair in self.traces(policy, inspect):
                loss, surrogate = self.terms(*pair)
                summed = summed + loss
                has_params = any(
                    s["type"] == "param" for trace in pair for s in trace.nodes.values()
                )
                if has_params and isinstance(surrogate, Tensor) and surrogate.requires_grad:
                    backward([surrogate], policy, stash, scale, retain_graph=retain)
            # One bad batch would leave NaN in running statistics for good.
            if is_recording() or math.isfinite(summed):
                statistics.keep()
        return summed


def backward(
    outputs: list[Tensor],
    policy: Policy,
    stash: GradientStash | None,
    scale: float | None,
    gradients: list[Tensor | None] | None = None,
    **options: Any,
) -> None:
    """The one backward pass of every loss: `torch.autograd.backward`, with two additions.

    `stash` keeps the new gradients apart from earlier ones. `scale` multiplies the outputs if
    `policy` has used float16, and is divided out of the gradients again.
    """
    scaled = GradientStash() if scale is not None and policy.used_float16 else None
    for holder in filter(None, (stash, scaled)):
        for output in outputs:
            holder.hold_all(output, policy.modules)
    if scaled is None or scale is None:
        return torch.autograd.backward(outputs, gradients, **options)
    try:
        torch.autograd.backward([output * scale for output in outputs], gradients, **options)
        scaled.scale(1 / scale)
    finally:
        scaled.keep()


def total(loss: Loss) -> Tensor | float:
    return sum(loss) if isinstance(loss, tuple) else loss


def as_tensors(loss: Loss) -> Any:
    if isinstance(loss, tuple):
        return tuple(map(as_tensors, loss))
    return loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)


def as_floats(loss: Loss) -> Any:
    if isinstance(loss, tuple):
        return tuple(map(as_floats, loss))
    return float(loss.item() if isinstance(loss, Tensor) else loss)


def _refuse_half(params: dict[str, Tensor]) -> None:
    for name, param in params.items():
        if param.dtype in LOW_DTYPES and param.requires_grad:
            raise half_parameter_error(name, param.dtype)


@contextmanager
def without_autocast() -> Iterator[None]:
    """Undo an autocast around the training loop, which would lower what must stay float32."""
    with ExitStack() as stack:
        if upstream.any_autocast_enabled():
            for device_type in ("cpu", "cuda", "mps", "xpu"):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
