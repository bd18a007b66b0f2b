"""`audit`: whether low precision is safe and worth it for one model."""

import math
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor, nn

from pyro_amp._internal import random_state
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.modules import find_modules
from pyro_amp._internal.params import as_arguments, materialize
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.objectives.elbo import AmpTraceELBO, AmpTraceEnumELBO, check_dtype
from pyro_amp.objectives.passes import LossCall, without_autocast
from pyro_amp.precision.devices import fast_dtype
from pyro_amp.precision.loss_scale import LossScale
from pyro_amp.precision.policy import Policy

DRAWS = 8
# A gradient may be off by this share of its Monte Carlo noise, plus this share of its size.
NOISE_SHARE, SIZE_SHARE = 0.5, 0.15
# A site's log-probability, per value, may be off by this many nats, plus this share of its size.
NATS, LOG_PROB_SHARE = 0.05, 0.02


class Finding(NamedTuple):
    """A root-mean-square difference from float32, and how much would be acceptable."""

    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


@dataclass(frozen=True)
class AuditReport:
    """What `audit` found. Print it."""

    dtype: torch.dtype
    sites: list[Finding]
    gradients: list[Finding]
    low_layers: list[str]
    layers_to_keep: list[str]
    speedup: float

    @property
    def ok(self) -> bool:
        """Whether low precision is safe. It may be safe and still not faster: see `speedup`."""
        return all(finding.ok for finding in (*self.sites, *self.gradients))

    @property
    def sites_at_risk(self) -> list[str]:
        return [finding.name for finding in self.sites if not finding.ok]

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        if not self.low_layers:
            return f"{name} is safe, and changes nothing: no layer is big enough to run in it."
        worth = "worth it" if self.speedup > 1.05 else "not worth it on this device"
        lines = [
            f"{name} is {'safe' if self.ok else 'NOT safe'} at the present parameters.",
            f"With {len(self.low_layers)} layers in it, a step is {self.speedup:.2f}x as fast as "
            f"in float32: {worth}.",
        ]
        for kind, findings in (("site", self.sites), ("gradient of", self.gradients)):
            ranked = sorted(findings, key=_excess, reverse=True)
            for finding in [f for f in ranked if not f.ok][:10] or ranked[:1]:
                verdict = "closest to its limit" if finding.ok else "AT RISK"
                lines.append(
                    f"  {kind} {finding.name!r}: off by {finding.error:.3g}, "
                    f"limit {finding.allowed:.3g} ({verdict})"
                )
        if self.layers_to_keep:
            lines.append(f"Wrap in keep_float32: {', '.join(self.layers_to_keep)}")
        return "\n".join(lines)

    __repr__ = __str__


def _excess(finding: Finding) -> float:
    if not math.isfinite(finding.error):
        return math.inf
    return finding.error / max(finding.allowed, 1e-30)


class _Draw(NamedTuple):
    log_probs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    seconds: float


class _Probe:
    """Evaluates one loss on numbered draws of noise."""

    def __init__(self, call: LossCall, params: dict[str, Tensor]) -> None:
        self._call = call
        self._params = {name: param for name, param in params.items() if param.requires_grad}
        self._scale = LossScale()

    def draw(self, seed: int, policy: Policy) -> _Draw:
        for scale in self._scale.candidates():
            draw = self._draw(seed, policy, scale)
            if not policy.used_float16 or not all_finite([*draw.log_probs.values()]):
                break
            if all_finite([*draw.gradients.values()]):
                self._scale.worked_at(scale)
                break
        return draw

    def _draw(self, seed: int, policy: Policy, scale: float) -> _Draw:
        random_state.seed(seed)
        log_probs = {}

        def note(policy: Policy, model_trace: Trace, guide_trace: Trace) -> None:
            for suffix, trace in (("", model_trace), (" (guide)", guide_trace)):
                for name, site in trace.nodes.items():
                    if site["type"] == "sample":
                        log_probs[name + suffix] = _per_value(site)

        with Sandbox(random=False) as sandbox:
            start = time.perf_counter()
            self._call.backward(policy, scale, sandbox.gradients, note)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start
            found = {n: p.grad.to_dense() for n, p in self._params.items() if p.grad is not None}
        return _Draw(log_probs, found, seconds)


def _per_value(site: Message) -> Tensor:
    """The log-probability without plate scaling, per value of its event."""
    log_prob = site["unscaled_log_prob"].detach()
    if site["mask"] is not None:
        log_prob = log_prob.where(torch.as_tensor(site["mask"], device=log_prob.device), 0.0)
    return log_prob / max(getattr(site["fn"], "event_shape", torch.Size()).numel(), 1)


def _rms(tensors: Sequence[Tensor]) -> float:
    squares = [t.cpu().double().square().mean().item() if t.numel() else 0.0 for t in tensors]
    return math.sqrt(sum(squares) / len(squares))


def _pairs(name: str, exact: list[dict], low: list[dict]) -> tuple[list[Tensor], list[Tensor]]:
    """float32's values and the differences, on the draws in which both have `name` alike."""
    both = [(a[name], b[name]) for a, b in zip(exact, low) if name in a and name in b]
    both = [(a, b) for a, b in both if a.shape == b.shape == both[0][0].shape]
    return [a for a, _ in both], [b - a for a, b in both]


def _compare(exact: list[_Draw], low: list[_Draw]) -> tuple[list[Finding], list[Finding]]:
    sites, gradients = [], []
    for name in exact[0].log_probs:
        values, errors = _pairs(name, [d.log_probs for d in exact], [d.log_probs for d in low])
        if values:
            # The mean, for a discrete draw that rounding has flipped is no fault of the site.
            error = _rms([error.mean() for error in errors])
            sites.append(Finding(name, error, NATS + LOG_PROB_SHARE * _rms(values)))
    for name in exact[0].gradients:
        values, errors = _pairs(name, [d.gradients for d in exact], [d.gradients for d in low])
        if values:
            mean = sum(values[1:], values[0]) / len(values)
            noise = _rms([value - mean for value in values])
            gradients.append(
                Finding(name, _rms(errors), NOISE_SHARE * noise + SIZE_SHARE * _rms([mean]))
            )
    return sites, gradients


def _layers_to_keep(
    layers: list[nn.Module | None], findings: Callable[[Container], list[Finding]]
) -> list[nn.Module | None]:
    """The worst layers, judged one at a time, until the rest pass together."""
    harm = {layer: max(map(_excess, findings({layer}))) for layer in layers}
    ranked = sorted(layers, key=harm.__getitem__, reverse=True)
    for count in range(1, len(ranked)):
        if all(finding.ok for finding in findings(set(ranked[count:]))):
            return ranked[:count]
    return ranked


class _EnumerationProbe(Messenger):
    """Notes whether any site asks to be enumerated."""

    found = False

    def _pyro_sample(self, msg: Message) -> None:
        self.found = self.found or bool((msg["infer"] or {}).get("enumerate"))


def audit(
    model: Callable,
    guide: Callable,
    args: Sequence = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> AuditReport:
    """Compare low precision with float32 on the same noise, at the present parameters.

    `dtype=None` audits what the ELBOs would pick, or bfloat16 where they would keep float32.
    Lazy parameters are created. No parameter, gradient, buffer or random state changes.
    """
    check_dtype(dtype)
    if dtype is torch.float32:
        raise ValueError("audit compares with float32. Pass torch.bfloat16, torch.float16 or None.")
    args, kwargs = as_arguments(args), dict(kwargs or {})
    with Sandbox(), poutine.block(), without_autocast(), torch.enable_grad():
        with _EnumerationProbe() as enumeration:
            params = materialize(model, guide, args, kwargs)
        if dtype is None:
            dtype = fast_dtype(next((p.device for p in params.values()), torch.device("cpu")))
            dtype = torch.bfloat16 if dtype is torch.float32 else dtype
        elbo = AmpTraceEnumELBO() if enumeration.found else AmpTraceELBO()
        probe = _Probe(LossCall(elbo, model, guide, args, kwargs), params)
        probe.draw(0, Policy(torch.float32))  # Validates, and warms up for the timing.
        with pyro.validation_enabled(False):
            exact = [probe.draw(seed, Policy(torch.float32)) for seed in range(DRAWS)]
            if not all(all_finite([*d.log_probs.values(), *d.gradients.values()]) for d in exact):
                raise ValueError(
                    "The model is not finite in float32 either. `SVI.fit` names the site."
                )
            policy = Policy(dtype)
            low = [probe.draw(seed, policy) for seed in range(DRAWS)]
            sites, gradients = _compare(exact, low)

            def findings(only: Container) -> list[Finding]:
                trial = [probe.draw(seed, Policy(dtype, only=only)) for seed in range(DRAWS)]
                return [finding for part in _compare(exact, trial) for finding in part]

            layers = list(policy.lowered)
            is_safe = all(finding.ok for finding in (*sites, *gradients))
            culprits = [] if is_safe else _layers_to_keep(layers, findings)
    modules = find_modules({"model": model, "guide": guide, "args": args, "kwargs": kwargs})
    paths = {id(module): path for path, module in modules.items()}
    low_names, kept_names = ([paths.get(id(m), repr(m)) for m in ms] for ms in (layers, culprits))
    speedup = min(draw.seconds for draw in exact) / min(draw.seconds for draw in low)
    return AuditReport(dtype, sites, gradients, low_names, kept_names, speedup)
