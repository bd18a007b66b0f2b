"""A pass whose gradients are kept apart, to be judged or compiled before anyone sees them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.finite import all_finite
from pyro_amp._internal.gradients import accumulate
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.objectives import compiling
from pyro_amp.objectives.passes import Inspector, LossCall


class Pass(NamedTuple):
    loss: Any
    gradients: dict[str, Tensor]
    leaves: list[Tensor]  # One for each gradient.
    params: dict[str, Tensor]
    used_float16: bool
    plates: dict[str, tuple[int, Tensor]]
    subsampled: list[tuple[Tensor, int, Tensor]]  # A parameter, an axis, and the rows in use.

    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and all_finite(list(self.gradients.values()))

    def deliver(self) -> bool:
        """Add the gradients to `.grad` as autograd would. Returns whether it holds just these."""
        is_plain = all(p.grad is None for p in self.params.values())
        for leaf, grad in zip(self.leaves, self.gradients.values()):
            accumulate(leaf, grad)
        for leaf, dim, rows in self.subsampled:
            upstream.subsample_marks(leaf)[dim] = rows
        return is_plain


def separate_pass(
    call: LossCall, plate: str | None, scale: Any, inspect: Inspector, dtype: Any = None
) -> Pass:
    """Leaves `.grad` as it was. If float16 fails outright, the loss is infinite."""
    loss, found = math.inf, []
    with (
        Sandbox(random=False, buffers=None) as sandbox,
        call.surviving_float16(dtype) as policy,
        ParamCollector() as collector,
        compiling.recordable(call),
    ):
        stash = sandbox.gradients
        loss, found = call.backward(policy, scale, stash, inspect), stash.gradients()
    names = {id(leaf): name for name, leaf in collector.params.items()}
    gradients: dict[str, Tensor] = {}
    for position, (leaf, grad) in enumerate(found):
        name = names.get(id(leaf), "a tensor")
        gradients[f"{name} #{position}" if name in gradients else name] = grad
    in_use = {id(rows) for _, rows in collector.plates.values()}
    leaves = [leaf for leaf, _ in found]
    return Pass(
        torch.as_tensor(loss),
        gradients,
        leaves,
        collector.params,
        policy.used_float16,
        {name: rows for name, rows in collector.plates.items() if name == plate},
        [
            (leaf, dim, rows)
            for leaf in leaves
            for dim, rows in upstream.subsample_marks(leaf).items()
            if id(rows) in in_use
        ],
    )
