"""The one way to make a trial run, or to take back a step that failed."""

import threading
from collections.abc import Iterable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import BUFFERS, NormBase
from pyro_amp._internal.gradients import GradientStash


class Sandbox:
    """On exit, puts back random state, module buffers, saved tensors and held gradients.

    `keep` lets them stand instead.

    Args:
        random: Whether to put back the global generators.
        buffers: Which to put back, of `modules` and of each module that this thread calls inside.
            "statistics" are those of normalisation layers; others can be as large as the data.
            None watches no calls, and puts back only the statistics of `modules`.
        modules: Those whose buffers change without their being called, as in a compiled step.
    """

    def __init__(
        self,
        *,
        random: bool = True,
        buffers: Literal["all", "statistics"] | None = "all",
        modules: Iterable[nn.Module] = (),
    ) -> None:
        self.gradients = GradientStash()
        self._random = random_state.get_state() if random else None
        self._which = buffers
        self._bindings: dict[int, tuple[dict, dict]] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._is_kept = False
        for module in modules:
            self._note(module)

    def save(self, tensors: Iterable[Tensor]) -> None:
        """Put back the present values of these too."""
        for tensor in tensors:
            if id(tensor) not in self._copies and tensor.layout is torch.strided:
                self._copies[id(tensor)] = tensor, tensor.detach().clone()

    def saved(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._copies.values()]

    def has_saved(self, tensor: Tensor) -> bool:
        return id(tensor) in self._copies

    def keep(self) -> None:
        self._is_kept = True
        self.gradients.keep()

    def roll_back(self) -> None:
        """Put everything back now, for another try."""
        self.gradients.drop()
        for buffers, before in self._bindings.values():
            buffers.update(before)
        for tensor, copy in self._copies.values():
            if not tensor.equal(copy):  # It may be expanded, or mapped read-only.
                tensor.data.copy_(copy)
        if self._random is not None:
            random_state.set_state(self._random)

    def _note(self, module: nn.Module) -> None:
        if not (buffers := vars(module)[BUFFERS]):
            return
        is_wanted = self._which == "all" or (module.training and isinstance(module, NormBase))
        if is_wanted and id(module) not in self._bindings:
            ready = {
                k: b for k, b in buffers.items() if b is not None and not nn.parameter.is_lazy(b)
            }
            self._bindings[id(module)] = buffers, ready
            self.save(ready.values())

    def __enter__(self) -> Self:
        thread = threading.get_ident()

        def note(module: nn.Module, args: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                self._note(module)

        self._hook = register_module_forward_pre_hook(note) if self._which else None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._hook is not None:
            self._hook.remove()
        if not self._is_kept:
            self.roll_back()
