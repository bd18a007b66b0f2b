"""One pass of a step that leaves no trace, recorded or not."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution, Unit
from pyro.distributions.constraints import is_dependent
from pyro.poutine import Trace
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.gradients import leaves_of
from pyro_amp._internal.params import ParamCollector, Usage
from pyro_amp._internal.reach import Link
from pyro_amp.jit import arguments
from pyro_amp.jit.escapes import Escapes
from pyro_amp.jit.recorder import Recorder
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.snapshot import address
from pyro_amp.jit.tape import Tape, Value
from pyro_amp.objectives.ordinary import OrdinaryStep, Problem, without_autocast
from pyro_amp.precision.policy import Policy

LOSS_SCALE = "ordinary.loss_scale.value"


class Pass(NamedTuple):
    loss: Tensor
    grads: dict[Tensor, Tensor]
    usage: Usage
    policy: Policy
    in_support: list[Tensor]


def _observations_in_support(trace: Trace) -> Iterator[Tensor]:
    for name in trace.observation_nodes:
        site = trace.nodes[name]
        fn: Any = site["fn"]
        if not isinstance(fn, Unit | MaskedDistribution) and isinstance(site["value"], Tensor):
            try:
                if fn.support is not None and not is_dependent(fn.support):
                    yield fn.support.check(site["value"].detach())
            except (NotImplementedError, AttributeError):  # It declares no support.
                pass


def run_pass(problem: Problem, ordinary: OrdinaryStep, scale: float | Tensor) -> Pass:
    """The loss and gradients, without touching `.grad`."""
    validates = pyro.distributions.is_validation_enabled()
    policy = problem.policy()
    loss: Any = 0.0
    surrogate: Any = 0.0
    in_support: list[Tensor] = []
    with without_autocast(), pyro.validation_enabled(False), poutine.block():
        with ParamCollector() as collector:
            for model_trace, guide_trace in problem.traces(policy):
                terms = problem.terms(model_trace, guide_trace)
                loss, surrogate = loss + terms[0], surrogate + terms[1]
                if validates:
                    in_support.extend(_observations_in_support(model_trace))
                with upstream.without_dispatch_modes():
                    ordinary.check_rounding(policy, model_trace)
        if not (collector.params and getattr(surrogate, "requires_grad", False)):
            raise Refusal("the loss depends on no parameter", "There is nothing to train.")
        leaves = leaves_of(surrogate)
        if policy.used_float16:
            surrogate = surrogate * scale
        # Given edges and not tensors, torch leaves function modes on during backward.
        edges = [get_gradient_edge(leaf) for leaf in leaves]
        seed = torch.ones_like(surrogate)
        grads = torch.autograd.grad(
            [get_gradient_edge(surrogate)], edges, [seed], allow_unused=True
        )
    found = {
        leaf: grad / scale if policy.used_float16 else grad
        for leaf, grad in zip(leaves, grads)
        if grad is not None
    }
    return Pass(loss, found, collector.usage, policy, in_support)


@dataclass
class Variables:
    """The Python numbers that enter the graph as inputs; all others are baked in."""

    arguments: Collection[str]
    links: Collection[Link]
    dtype: torch.dtype
    device: torch.device

    def kind(self, number: Any) -> tuple[torch.dtype, torch.device]:
        return self.dtype if arguments.is_float(number) else torch.int64, self.device


@dataclass
class Recording:
    tape: Tape
    # For each input: an argument's path, a variable's address, or else the tensor itself.
    sources: list[Hashable]
    loss: Value
    leaves: list[Tensor]
    grads: list[Value]
    conditions: list[Value]
    params: dict[str, Tensor]
    plate: tuple[int, Value] | None
    marks: list[tuple[Tensor, int, Value]]
    low_dtypes: set[torch.dtype]
    draws_after: dict[str, Tensor]

    def extras(self) -> list[Value]:
        return [mark[2] for mark in self.marks] + ([self.plate[1]] if self.plate else [])

    def text(self) -> str:
        return repr((self.tape.text(), self.loss, self.grads, self.extras(), list(self.params)))


@contextmanager
def _standing_in(links: Collection[Link], stand_ins: list[Tensor]) -> Iterator[None]:
    originals = [link.read() for link in links]
    try:
        for link, stand_in in zip(links, stand_ins):
            link.write(stand_in)
        yield
    finally:
        for link, original in zip(links, originals):
            link.write(original)


def record(
    problem: Problem, ordinary: OrdinaryStep, variables: Variables, plate: str | None
) -> Recording:
    """Draws random numbers, and changes no tensor."""
    known: dict[int, tuple[Hashable, Tensor]] = {}
    numbers: list[Tensor] = []

    def stand_in(source: Hashable, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.requires_grad:
                return value
            tensor = value.detach()  # A new object, in case the model also reaches it otherwise.
        elif isinstance(source, str) and source != LOSS_SCALE and source not in variables.arguments:
            return value
        else:
            dtype, device = variables.kind(value)
            numbers.append(tensor := torch.full((), value, dtype=dtype, device=device))
        known[id(tensor)] = source, tensor
        return tensor

    args = arguments.rebuild("args", problem.args, stand_in)
    kwargs = arguments.rebuild("kwargs", problem.kwargs, stand_in)
    in_place_of_links = [stand_in(address(link), link.read()) for link in variables.links]
    scale = stand_in(LOSS_SCALE, ordinary.loss_scale.value)
    recorder = Recorder(numbers)
    try:
        with _standing_in(variables.links, in_place_of_links), recorder, Escapes(recorder):
            result = run_pass(problem.with_arguments(args, kwargs), ordinary, scale)
    finally:
        recorder.undo_writes()
    if recorder.refusal is not None:
        raise recorder.refusal
    if any(upstream.gradient_hooks(leaf)[1] for leaf in result.grads):
        raise Refusal("a parameter has a post-accumulate gradient hook", "Use `register_hook`.")
    watched = None
    if plate in result.usage.plates:
        size, rows = result.usage.plates[plate]
        if not isinstance(rows, Tensor):
            raise Refusal(f"plate {plate!r} is subsampled with a list", "Pass a tensor.")
        watched = size, recorder.value(rows)
    marks = [
        (leaf, dim, recorder.value(rows))
        for leaf in result.grads
        for dim, rows in upstream.subsample_marks(leaf).items()
        if recorder.has_seen(rows)
    ]
    loss, grads = recorder.value(result.loss), list(map(recorder.value, result.grads.values()))
    # What fails now passed the ordinary step, so its distribution does not validate.
    conditions = [recorder.value(holds) for holds in result.in_support if holds.all()]
    sources = [known[id(t)][0] if id(t) in known else t for t in recorder.tensors]
    return Recording(
        recorder.tape,
        sources,
        loss,
        list(result.grads),
        grads,
        conditions,
        result.usage.params,
        watched,
        marks,
        set(result.policy.lowered.values()),
        random_state.torch_state(),
    )
