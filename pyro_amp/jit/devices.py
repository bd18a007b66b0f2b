"""Making an eager call on an accelerator behave as it would on the CPU.

That is for calls that are recorded, compared with a graph, or likely to have bad inputs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import accelerator
from pyro_amp._internal.nested import find
from pyro_amp.jit.hazards import ArgumentSanitizer, require

_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class _RaiseOnBadInputs(upstream.DispatchMode):
    """Raises as the CPU would, where the device would assert."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: upstream.OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        with upstream.without_function_modes():
            sanitize = ArgumentSanitizer()
            if not all(tensor.is_cpu for tensor in find(Tensor, args)):
                sanitize(func, args)
            for flag, holds in sanitize.conditions:
                require(func, flag, holds)
            return func(*args, **(kwargs or {}))


class _WithoutCudnnRecurrence(TorchFunctionMode):
    """Runs recurrent layers without cuDNN, which a graph cannot hold.

    cuDNN finds its weights by their addresses, and hides its random state.
    """

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func not in _RECURRENT or args[0].is_cpu or not torch.backends.cudnn.enabled:
            return func(*args, **(kwargs or {}))
        torch.backends.cudnn.enabled = False
        try:
            return func(*args, **(kwargs or {}))
        finally:
            torch.backends.cudnn.enabled = True


@contextmanager
def as_on_the_cpu() -> Iterator[None]:
    """Bad inputs raise, recurrent layers are plain operators, and backward stays in this thread.

    In a device's own thread it would race with the CPU's part, and no observer would see it.
    """
    with ExitStack() as stack:
        if accelerator.in_use():
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(_RaiseOnBadInputs())
            stack.enter_context(_WithoutCudnnRecurrence())
        yield
