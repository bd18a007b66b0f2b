"""Deciding, call by call, what runs in low precision.

Module hooks tell which layer is running; only inside a layer is a function mode switched on, to
catch the layer's product. So weights may be sampled or computed, and other code pays nothing.
"""

import threading
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.nested import find, map_tensors
from pyro_amp.precision.callers import ask_callers
from pyro_amp.precision.devices import LOW_DTYPES, fast_dtype, float16_is_possible
from pyro_amp.precision.keep import is_kept, regions
from pyro_amp.precision.products import (
    ALL_OPERATIONS,
    LAYER_OPERATIONS,
    LowPrecisionRule,
    Outputs,
    cast_and_call,
)
from pyro_amp.precision.recurrent import RECURRENT, has_hidden_dropout, run_recurrent

LAYERS = (nn.Linear, upstream.ConvBase, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_PLAIN_LAYERS = {
    kind.forward
    for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    + (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
}
# Between two layers these may see low values. Dropout may not: it would round its 1 / (1 - p).
_PASS_THROUGH = {
    kind.forward
    for kind in (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Tanh)
    + (nn.Identity, nn.Flatten, nn.Unflatten, nn.MaxPool1d, nn.MaxPool2d)
}
_DENSE_FLOAT32 = (torch.float32, torch.strided, False)
# torch's own backward is quicker than ours, but stores low copies. A pass may spend this on them.
_SPARE_BYTES = 2**22


class Float16Overflow(Exception):
    """A layer's output left float16's range."""


def half_parameter_error(name: str, dtype: torch.dtype) -> TypeError:
    return TypeError(
        f"The parameter {name!r} is {dtype}, in which small updates are lost. Keep parameters in "
        "float32 (remove `.half()` or `.bfloat16()`): the ELBO lowers the arithmetic by itself."
    )


@dataclass
class _ModuleCall:
    """A module whose `forward` is running."""

    module: nn.Module
    kept: bool
    stays_low: bool = False
    has_mode: bool = False
    position: int = 0  # In a Sequential, how many of its children have started.


@dataclass(eq=False)
class Policy:
    """While entered, runs this thread's big layers in `dtype`, and notes what it did."""

    dtype: torch.dtype | None
    everything: bool = False
    check_overflow: bool = False
    only: Container[nn.Module | None] | None = None  # Lower just these; None is bare products.
    # A pass that itself starts CUDA has begun without a loss scale.
    may_pick_float16: bool = field(default_factory=float16_is_possible)

    lowered: dict[nn.Module | None, torch.dtype] = field(default_factory=dict)
    wanted_float16: bool = False  # Whether a layer ran in float32 only for want of a loss scale.
    modules: list[nn.Module] = field(default_factory=list)

    @property
    def used_float16(self) -> bool:
        return torch.float16 in self.lowered.values()

    def __enter__(self) -> Self:
        self._thread = threading.get_ident()
        self._calls: list[_ModuleCall] = []
        self._mode = _ProductMode(self)
        self._mode_depth = 0
        self._spare_bytes = _SPARE_BYTES
        self._handles = (
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after, always_call=True),
        )
        if self.everything and self.dtype is not torch.float32:
            self._switch_on()
        return self

    def __exit__(self, *exception: object) -> None:
        for handle in self._handles:
            handle.remove()
        if self._mode_depth:  # Also after Ctrl-C, for which torch runs no hooks.
            self._mode.__exit__(None, None, None)
        self._calls.clear()
        del self._mode, self._handles

    def _switch_on(self) -> None:
        self._mode_depth += 1
        if self._mode_depth == 1:
            self._mode.__enter__()

    def _is_ours(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self._thread

    def _before(self, module: nn.Module, args: tuple) -> None:
        if not self._is_ours():
            return
        parent = self._calls[-1] if self._calls else None
        call = _ModuleCall(module, is_kept(module) or (parent is not None and parent.kept))
        self._calls.append(call)
        self.modules.append(module)
        if parent is not None:
            parent.position += 1
        if not isinstance(module, LAYERS):
            return
        for name, param in vars(module)[upstream.PARAMETERS].items():
            if param is not None and param.dtype in LOW_DTYPES and param.requires_grad:
                raise half_parameter_error(f"{type(module).__name__}.{name}", param.dtype)
        if self.dtype is not torch.float32 or (isinstance(module, nn.RNNBase) and module.dropout):
            call.has_mode = True
            self._switch_on()

    def _after(self, module: nn.Module, args: tuple, output: object) -> None:
        if not self._is_ours() or not self._calls or self._calls[-1].module is not module:
            return
        if self._calls.pop().has_mode:
            self._mode_depth -= 1
            if not self._mode_depth:
                self._mode.__exit__(None, None, None)

    def _feeds_a_layer(self) -> bool:
        """Whether only plain activations lie between this layer and the next of a Sequential."""
        parent, call = self._calls[-2:]
        if type(parent.module).forward is not nn.Sequential.forward:
            return False
        rest = list(vars(parent.module)[upstream.MODULES].values())[parent.position - 1 :]
        if not rest or rest[0] is not call.module or not _is_plain(call.module, _PLAIN_LAYERS):
            return False
        for module in rest[1:]:
            if not _is_plain(module, _PASS_THROUGH):
                is_low = self._may_lower(module) and not is_kept(module)
                return is_low and _is_plain(module, _PLAIN_LAYERS)
        return False

    def _may_lower(self, module: nn.Module | None) -> bool:
        return self.only is None or module in self.only

    def run(self, rule: LowPrecisionRule, func: Callable, args: tuple, kwargs: dict) -> Outputs:
        """Run one product, in low precision if it qualifies."""
        call = self._calls[-1] if self._calls else None
        layer = call.module if call is not None and call.has_mode else None
        is_own_product = layer is not None and func in LAYER_OPERATIONS and len(self._calls) > 1
        handed_low = is_own_product and self._calls[-2].stays_low
        if handed_low:
            self._calls[-2].stays_low = False
        dtype = None
        is_kept_high = self.dtype is torch.float32 or regions.depth or (call and call.kept)
        if not is_kept_high and self._may_lower(layer):
            dtype = self._choose(rule.is_big, args, kwargs, handed_low)
        if dtype is None:
            args = (args[0].float(), *args[1:]) if handed_low else args
            # A checkpoint's second pass must be split in the same way, which `ask_callers` sees to.
            if (
                func in RECURRENT
                and has_hidden_dropout(args)
                and ask_callers(self._for_recompute)[0]
            ):
                return run_recurrent(func, args, args[0].dtype, by_layers=True)
            return func(*args, **kwargs)
        self.lowered[layer] = dtype
        is_small = func is F.linear and self._can_spare(args[0].numel() + args[1].numel(), dtype)
        output = (cast_and_call if is_small else rule.run)(func, args, kwargs, dtype)
        may_overflow = dtype is torch.float16 and self.check_overflow
        if may_overflow and not all(t.detach().isfinite().all() for t in find(Tensor, [output])):
            raise Float16Overflow
        if is_own_product and self._feeds_a_layer():
            self._calls[-2].stays_low = True
            return output
        return map_tensors(Tensor.float, output)

    def _can_spare(self, elements: int, dtype: torch.dtype) -> bool:
        if (size := elements * dtype.itemsize) > self._spare_bytes:
            return False
        self._spare_bytes -= size
        return True

    def _choose(
        self, is_big: Callable[[tuple], bool], args: tuple, kwargs: dict, handed_low: bool
    ) -> torch.dtype | None:
        """The low type in which to run this call, or None to leave it as it is."""
        if len(args) < 2 or "out" in kwargs or not is_big(args):
            return None
        floats = [t for t in find(Tensor, args)[handed_low:] if t.is_floating_point()]
        if {(t.dtype, t.layout, t.is_nested) for t in floats} != {_DENSE_FLOAT32}:
            return None
        dtype = self.dtype or fast_dtype(floats[0].device)
        if dtype is torch.float32:
            return None
        if dtype is torch.float16 and not (self.dtype or self.may_pick_float16):
            self.wanted_float16 = True
            return None
        if handed_low:  # The layer before it has asked the same callers.
            return dtype
        is_allowed, is_checkpointed = ask_callers(self._for_recompute)
        if is_checkpointed:  # Both of its passes must store the same tensors.
            self._spare_bytes = 0
        return dtype if is_allowed else None

    def _for_recompute(self) -> "Policy":
        return Policy(self.dtype, self.everything, False, self.only, self.may_pick_float16)


def _is_plain(module: nn.Module, forwards: set[Callable]) -> bool:
    """Whether calling `module` runs one of torch's `forwards` and nothing of the user's."""
    unchanged = type(module).forward in forwards and "forward" not in vars(module)
    return unchanged and not upstream.has_forward_hooks(module)


class _ProductMode(TorchFunctionMode):
    """Hands each product to the policy, and lets all else pass."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self._operations = ALL_OPERATIONS if policy.everything else LAYER_OPERATIONS

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func in self._operations and not torch.compiler.is_compiling():
            return self._policy.run(self._operations[func], func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
