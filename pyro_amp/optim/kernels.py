"""One fused call for many tensors, on state kept in the layout of the stock optimizers.

They follow the definitions in `rules.py`. Each returns False, having changed nothing, where it
does not apply.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter

import torch
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.finite import one
from pyro_amp.optim.rules import ParamGroup


_COUNT_DTYPES = torch.float32, torch.float64


class StepCounts:
    """Advances optimizers' step counts through their memory, ten times as fast as torch does."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._cells: list[memoryview] = []

    def read(self, steps: list[Tensor]) -> bytes | list[float]:
        """Their values, in some form that can be compared."""
        # Not identity: sending a tensor to another process moves its memory.
        if (addresses := [*map(Tensor.data_ptr, steps)]) != self._addresses:
            is_plain = all(step.is_cpu and step.dtype in _COUNT_DTYPES for step in steps)
            self._addresses = addresses
            self._cells = [step.numpy().reshape(1).data for step in steps if is_plain]
        return b"".join(self._cells) if self._cells else [step.item() for step in steps]

    def advance(self, steps: list[Tensor], count: int = 1) -> bytes | list[float]:
        """Add to those that were last `read`, and give what reading them again would."""
        if steps and not self._cells:
            upstream.foreach_add(steps, one(steps[0].device), alpha=float(count))
            return self.read(steps)
        for cell in self._cells:
            cell[0] += count
        return b"".join(self._cells) if steps else []


FusedKernel = Callable[[ParamGroup, list[Tensor], list[Tensor], list[dict], StepCounts], bool]


def _columns(params: list[Tensor], states: list[dict], *keys: str) -> list[list[Tensor]] | None:
    """A list of state tensors for each key, if all exist and line up with their parameters.

    Fused kernels walk raw memory, and would silently mix up elements of other layouts.
    """
    try:
        columns = [list(map(itemgetter(key), states)) for key in keys]
        sizes = list(map(Tensor.numel, params))
        for column in columns:
            if list(map(Tensor.numel, column)) != sizes:
                return None
            if not all(map(Tensor.is_contiguous, column)):
                return None
    except (KeyError, TypeError):  # Before the first step, state is absent or None.
        return None
    return columns


def _fused_adam(options: dict, params: list, grads: list, moments: list, steps: list) -> None:
    kernel = upstream.fused_adamw if options.get("decoupled_weight_decay") else upstream.fused_adam
    kernel(
        params,
        grads,
        moments[0],
        moments[1],
        moments[2] if options.get("amsgrad") else [],
        steps,
        lr=options["lr"],
        beta1=options["betas"][0],
        beta2=options["betas"][1],
        weight_decay=options["weight_decay"],
        eps=options["eps"],
        amsgrad=options.get("amsgrad", False),
        maximize=options.get("maximize", False),
    )


def _count_dtype() -> torch.dtype:
    return torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32


def adam(
    options: dict, params: list[Tensor], grads: list[Tensor], states: list[dict], counts: StepCounts
) -> bool:
    extra = ("max_exp_avg_sq",) if options["amsgrad"] else ()
    for param, state in zip(params, states) if not (all(states) or options["fused"]) else ():
        if not state:  # As torch makes it, whose own `step` would start CUDA for a CPU model.
            state["step"] = torch.zeros((), device="cpu", dtype=_count_dtype())
            state.update(
                {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq", *extra)}
            )
    columns = _columns(params, states, "exp_avg", "exp_avg_sq", *extra)
    if columns is None:
        return False
    steps = [state["step"] for state in states]
    counts.read(steps)
    counts.advance(steps)
    if not params[0].is_cpu:  # Counts stay on the host, as in stock checkpoints.
        sent = torch.stack(steps).float()  # CUDA's kernel reads float32, whatever they are.
        steps = list(sent.to(params[0].device, non_blocking=True).unbind())
    _fused_adam(options, params, grads, columns, steps)
    return True


def sgd(
    options: dict, params: list[Tensor], grads: list[Tensor], states: list[dict], _: StepCounts
) -> bool:
    columns = _columns(params, states, "momentum_buffer") if options["momentum"] else [[]]
    if columns is None:
        return False
    upstream.fused_sgd(
        params,
        grads,
        columns[0],
        lr=options["lr"],
        momentum=options["momentum"],
        dampening=options["dampening"],
        weight_decay=options["weight_decay"],
        nesterov=options["nesterov"],
        maximize=options["maximize"],
        is_first_step=False,
    )
    return True


def clipped_adam(
    options: dict, params: list[Tensor], grads: list[Tensor], states: list[dict], _: StepCounts
) -> bool:
    columns = _columns(params, states, "exp_avg", "exp_avg_sq")
    if columns is None or options.get("centered_variance"):  # New in Pyro 1.9.2.
        return False
    options["lr"] *= options["lrd"]
    upstream.foreach_clamp_min(grads, -options["clip_norm"])
    upstream.foreach_clamp_max(grads, options["clip_norm"])
    by_step = defaultdict(list)
    for index, state in enumerate(states):
        state["step"] += 1
        by_step[state["step"]].append(index)
    for step, indices in by_step.items():
        count = torch.full((), step, dtype=torch.float32, device=params[0].device)
        values, slopes, *moments = ([c[i] for i in indices] for c in (params, grads, *columns))
        # Pyro adds eps before the bias correction, and torch after it.
        eps = options["eps"] / math.sqrt(1 - options["betas"][1] ** step)
        _fused_adam({**options, "eps": eps}, values, slopes, moments, [count] * len(indices))
    return True


KERNELS: dict[type, FusedKernel] = {
    torch.optim.Adam: adam,
    torch.optim.AdamW: adam,
    torch.optim.SGD: sgd,
    ClippedAdam: clipped_adam,
}
