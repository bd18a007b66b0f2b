"""The one way to undo: a trial run, or a step that failed."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import BUFFERS, NormBase
from pyro_amp._internal.gradients import GradientStash


class Sandbox:
    """On exit, puts back random state, module buffers, held gradients and all that was saved.

    `keep` lets the changes stand instead.

    Args:
        random: Whether to put back the global generators; "torch" leaves NumPy's and Python's.
        buffers: Which to put back, of `modules` and of each module that this thread calls inside.
            "statistics" are those of normalisation layers; others can be as large as the data.
            None watches no calls, and puts back only the statistics of `modules`.
        modules: Those whose buffers change without their being called, as in a compiled step.
    """

    def __init__(
        self,
        *,
        random: bool | Literal["torch"] = True,
        buffers: Literal["all", "statistics"] | None = "all",
        modules: Iterable[nn.Module] = (),
    ) -> None:
        self.gradients = GradientStash()
        self.saved: dict[int, Tensor] = {}  # By id.
        self._which_buffers = buffers
        self._noted_modules: set[nn.Module] = set()
        self._undo_log: list[Callable[[], object]] = []
        self._is_kept = False
        if random is True and not random_state.is_shared():
            self.on_roll_back(random_state.set_state, random_state.get_state())
        elif random:
            self.on_roll_back(random_state.set_torch_state, random_state.torch_state())
        for module in modules:
            self._save_buffers(module)

    def on_roll_back(self, undo: Callable, *args: object) -> None:
        """Have `roll_back` call `undo(*args)`. What was added last is undone first."""
        self._undo_log.append(partial(undo, *args))

    def save(self, tensors: Iterable[Tensor]) -> None:
        """Put back the present values of these too."""
        for tensor in tensors:
            if id(tensor) not in self.saved and tensor.layout is torch.strided:
                self.saved[id(tensor)] = tensor
                self.on_roll_back(_restore, tensor.detach(), tensor.detach().clone())

    def keep(self) -> None:
        self._is_kept = True
        self.gradients.keep()

    def roll_back(self) -> None:
        """Put everything back now. This may be done more than once."""
        self.gradients.drop()
        for undo in reversed(self._undo_log):
            undo()

    def _save_buffers(self, module: nn.Module) -> None:
        if not (buffers := vars(module)[BUFFERS]) or module in self._noted_modules:
            return
        if self._which_buffers == "all" or (module.training and isinstance(module, NormBase)):
            ready = {
                k: b for k, b in buffers.items() if b is not None and not nn.parameter.is_lazy(b)
            }
            self._noted_modules.add(module)
            self.on_roll_back(buffers.update, ready)
            for buffer in ready.values():
                self.on_roll_back(setattr, buffer, "data", buffer.data)
            self.save(ready.values())

    def __enter__(self) -> Self:
        thread = threading.get_ident()

        def before_forward(module: nn.Module, args: tuple) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                self._save_buffers(module)

        watches = self._which_buffers is not None
        self._hook = register_module_forward_pre_hook(before_forward) if watches else None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._hook is not None:
            self._hook.remove()
        if not self._is_kept:
            self.roll_back()


def _restore(tensor: Tensor, copy: Tensor) -> None:
    if not tensor.equal(copy):  # It may be expanded, or mapped read-only.
        tensor.data.copy_(copy)
