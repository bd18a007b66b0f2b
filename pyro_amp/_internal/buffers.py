"""Undoing what a forward pass does to module buffers, such as batch-norm statistics."""

import threading
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from pyro_amp._internal._upstream import BUFFERS, NormBase


class BufferLog:
    """Copies of buffers as they were. As a context, it notes each module that this thread calls.

    With `statistics_only` it passes over all but normalisation layers, since other buffers are
    mostly constant and can be as large as the data.
    """

    def __init__(self, modules: Iterable[nn.Module] = (), statistics_only: bool = False) -> None:
        self._statistics_only = statistics_only
        self._saved: dict[int, tuple[dict, list[tuple[str, Tensor, Tensor]]]] = {}
        for module in modules:
            self.note(module)

    def note(self, module: nn.Module) -> None:
        buffers = vars(module)[BUFFERS]
        if not buffers or id(module) in self._saved:
            return
        if self._statistics_only and not (module.training and isinstance(module, NormBase)):
            return
        copies = [
            (name, buffer, buffer.detach().clone())
            for name, buffer in buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
        self._saved[id(module)] = buffers, copies

    def covers(self, tensor: Tensor) -> bool:
        return any(saved[1] is tensor for _, copies in self._saved.values() for saved in copies)

    def restore(self, only: list[Tensor] | None = None) -> None:
        for buffers, copies in self._saved.values():
            for name, buffer, copy in copies:
                if only is not None and not any(buffer is tensor for tensor in only):
                    continue
                buffers[name] = buffer
                if buffer.layout is torch.strided and not buffer.equal(copy):
                    buffer.data.copy_(copy)

    def __enter__(self) -> Self:
        thread = threading.get_ident()

        def hook(module: nn.Module, args: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                self.note(module)

        self._handle = register_module_forward_pre_hook(hook)
        return self

    def __exit__(self, *exception: object) -> None:
        self._handle.remove()
