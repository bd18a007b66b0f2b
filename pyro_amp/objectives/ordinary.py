"""The ordinary, uncompiled step in mixed precision."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from pyro.infer.util import is_validation_enabled, torch_item
from pyro.poutine import Trace
from torch import Tensor

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import any_autocast_enabled, stored_params, tree_leaves
from pyro_amp._internal.buffers import BufferLog
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.gradients import GradientStash
from pyro_amp._internal.params import leaf_of
from pyro_amp._internal.warnings import warn
from pyro_amp.precision.devices import LOW_DTYPES, float16_is_possible
from pyro_amp.precision.loss_scale import LossScale
from pyro_amp.precision.policy import Policy, half_parameter_error
from pyro_amp.precision.rounding import coarse_site


class Problem(NamedTuple):
    """An ELBO with the model, guide and arguments of one step."""

    elbo: Any
    model: Callable
    guide: Callable
    args: tuple
    kwargs: dict[str, Any]

    def with_arguments(self, args: tuple, kwargs: dict[str, Any]) -> "Problem":
        return self._replace(args=args, kwargs=kwargs)

    def policy(self, **options: Any) -> Policy:
        return Policy(self.elbo.dtype, self.elbo.autocast == "all", **options)

    def traces(self, policy: Policy) -> Iterator[tuple[Trace, Trace]]:
        """Each particle's traces. The policy is off in between, and so during backward."""
        pairs = iter(self.elbo._get_traces(self.model, self.guide, self.args, self.kwargs))
        while True:
            try:
                with policy:
                    pair = next(pairs, None)
            except RuntimeError:  # Perhaps a kernel that half precision lacks.
                _refuse_half(stored_params())
                raise
            if pair is None:
                return
            for trace in pair:
                sites = trace.nodes.items()
                _refuse_half({k: leaf_of(v["value"]) for k, v in sites if v["type"] == "param"})
            yield pair

    def terms(self, model_trace: Trace, guide_trace: Trace) -> tuple[Any, Any]:
        """A particle's share of the loss, and of the surrogate."""
        loss, surrogate = self.elbo._differentiable_loss_particle(model_trace, guide_trace)
        loss = loss.detach() if isinstance(loss, Tensor) else loss
        count = self.elbo.num_particles
        return (loss, surrogate) if count == 1 else (loss / count, surrogate / count)


def _refuse_half(params: dict[str, Tensor]) -> None:
    for name, param in params.items():
        if param.dtype in LOW_DTYPES and param.requires_grad:
            raise half_parameter_error(name, param.dtype)


@contextmanager
def without_autocast() -> Iterator[None]:
    """Undo an autocast around the training loop, which would lower what must stay float32."""
    with ExitStack() as stack:
        if any_autocast_enabled():
            for device_type in ("cpu", "cuda", "mps", "xpu"):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


class OrdinaryStep:
    """Evaluates problems, redoing a draw that float16 could not hold."""

    def __init__(self) -> None:
        self.loss_scale = LossScale()
        self.redone_draws = 0
        self._passes = 0
        self._warned: set[str] = set()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def evaluate(self, problem: Problem) -> tuple[Any, Any]:
        """The loss and its unscaled surrogate."""

        def attempt(policy: Policy, scale: float | None) -> tuple[Any, bool]:
            terms = [problem.terms(*pair) for pair in self._traces(problem, policy)]
            loss, surrogate = (sum(column) for column in zip(*terms))
            return (loss, surrogate), scale is None or math.isfinite(torch_item(loss))

        return self._survive_overflow(problem, attempt, _buffer_log(problem), scales=[1.0])

    def accumulate(self, problem: Problem, outer: GradientStash | None = None) -> float:
        """Add true gradients to `.grad`, and return the loss. `outer` gets to hold them apart."""

        def attempt(policy: Policy, scale: float | None) -> tuple[float, bool | None]:
            stash = GradientStash()
            stashes = [s for s in (outer, None if scale is None else stash) if s is not None]
            try:
                loss, used_scale = self._backward(problem, policy, scale, stashes)
                stash.scale(1 / used_scale)
                if scale is not None and policy.used_float16:
                    if not math.isfinite(loss):
                        return loss, False
                    if not all_finite(stash.new_gradients()):
                        return loss, None
                    self.loss_scale.worked_at(scale)
                stash.keep()
                return loss, True
            finally:
                stash.drop()

        buffers = _buffer_log(problem)
        is_good = False
        try:
            loss = self._survive_overflow(problem, attempt, buffers, self.loss_scale.candidates())
            is_good = math.isfinite(loss)
            return loss
        finally:
            if not is_good:  # One bad batch would leave NaN in running statistics for good.
                buffers.restore()

    def _backward(
        self, problem: Problem, policy: Policy, scale: float | None, stashes: list[GradientStash]
    ) -> tuple[float, float]:
        retain = problem.elbo._retains_graph()
        if scale is not None:  # A second try must get through the graph behind an argument again.
            arguments = tree_leaves((problem.args, problem.kwargs))
            retain = retain or any(getattr(value, "grad_fn", None) for value in arguments)
        total: Any = 0.0
        factor = None
        for pair in self._traces(problem, policy):
            loss, surrogate = problem.terms(*pair)
            total = total + loss
            has_params = any(s["type"] == "param" for trace in pair for s in trace.nodes.values())
            if not (has_params and getattr(surrogate, "requires_grad", False)):
                continue
            for stash in stashes:
                stash.hold_all(surrogate, policy.modules)
            if factor is None:
                factor = scale if scale is not None and policy.used_float16 else 1.0
            (surrogate if factor == 1 else surrogate * factor).backward(retain_graph=retain)
        return float(torch_item(total)), factor or 1.0

    def _survive_overflow(
        self, problem: Problem, attempt: Callable, buffers: BufferLog, scales: list[float]
    ) -> Any:
        """`attempt` gives a result and True if it stands, None if a lower scale may help."""
        with without_autocast():
            if not _may_use_float16(problem):
                return attempt(problem.policy(buffers=buffers), None)[0]
            draws = random_state.get_state()
            for scale in scales:
                # Validation would complain of the NaN that follows an overflow, so stop first.
                policy = problem.policy(buffers=buffers, check_overflow=is_validation_enabled())
                try:
                    result, stands = attempt(policy, scale)
                except Exception:
                    if not policy.used_float16:
                        raise
                    stands = False
                if stands or not policy.used_float16:
                    return result
                result = None
                self.redone_draws += 1
                buffers.restore()
                random_state.set_state(draws)
                if stands is False:
                    break
            result = attempt(Policy(torch.float32, buffers=buffers), None)[0]
        if math.isfinite(torch_item(result[0] if isinstance(result, tuple) else result)):
            self.warn_once(
                "overflow",
                "float16 could not hold this step, so it was redone in float32, which is slower. "
                "Standardise large inputs, wrap the layer in keep_float32, or use bfloat16.",
            )
        return result

    def _traces(self, problem: Problem, policy: Policy) -> Iterator[tuple[Trace, Trace]]:
        for pair in problem.traces(policy):
            self.advise(policy, pair[0])
            yield pair

    def advise(self, policy: Policy, model_trace: Trace) -> None:
        for device in policy.slow_devices:
            self.warn_once(
                "device",
                f"Layers run in float32: this {device.type} device has no fast low-precision "
                "arithmetic. Pass dtype=torch.float32 to say that you expect this.",
            )
        self._passes += 1
        is_due = self._passes.bit_count() == 1 or self._passes % 1024 == 0  # It costs a sync.
        if is_due and policy.lowered:
            self.check_rounding(policy, model_trace)

    def check_rounding(self, policy: Policy, model_trace: Trace) -> None:
        for dtype in set(policy.lowered.values()):
            if site := coarse_site(model_trace, dtype):
                self.warn_once(
                    "rounding",
                    f"The location of site {site!r} comes from a {dtype} layer, whose rounding is "
                    "as large as the site's scale. Wrap that layer in keep_float32; "
                    "pyro_amp.audit names it.",
                )


def _may_use_float16(problem: Problem) -> bool:
    dtype = problem.elbo.dtype
    return dtype is torch.float16 or (dtype is None and float16_is_possible())


def _buffer_log(problem: Problem) -> BufferLog:
    return BufferLog(statistics_only=not _may_use_float16(problem))
