"""The operations that can run in low precision, and how.

Each takes float32, computes in the low type, and leaves the cast back up to its caller. Nothing
here uses `torch.autocast`, whose lists of operations differ between devices.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyro_amp._internal.nested import find, map_tensors
from pyro_amp.precision.recurrent import RECURRENT, has_hidden_dropout, run_recurrent, suits_cudnn

Outputs = Tensor | tuple[Tensor | None, ...]
# Narrower layers gain nothing, and are where regressions and output heads live.
MIN_WIDTH = 32
MIN_CHANNELS = 8
# Below this many multiplications, the casts cost more than the product saves.
MIN_WORK = 2**18


class _Product(torch.autograd.Function):
    """A linear or convolution layer that stores its input as given, and casts again in backward.

    That input is usually stored by the activation before it too, so a low copy would be extra.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, conv: tuple | None
    ) -> Tensor:
        low = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        return F.linear(*low) if conv is None else torch.convolution(*low, *conv)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        x, weight, _, ctx.dtype, ctx.conv = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        to_x = to_weight = to_bias = None
        if ctx.conv is None:
            rows = grad.reshape(-1, grad.shape[-1])
            if wanted[1]:
                to_weight = rows.T @ x.reshape(-1, x.shape[-1]).to(ctx.dtype)
            if wanted[0]:
                to_x = (rows @ weight.to(ctx.dtype)).view(x.shape)
            if wanted[2]:
                to_bias = rows.sum(0)
        else:
            to_x, to_weight, to_bias = torch.ops.aten.convolution_backward(
                grad, x.to(ctx.dtype), weight.to(ctx.dtype), [grad.shape[1]], *ctx.conv, wanted[:3]
            )
        # Autograd casts each to the type of its input.
        return to_x, to_weight, to_bias, None, None


def cast_and_call(func: Callable, args: tuple, kwargs: dict, dtype: torch.dtype) -> Outputs:
    """Call `func` with its float32 tensors cast to `dtype`."""

    def lower(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype is torch.float32 else tensor

    kwargs = {key: map_tensors(lower, value) for key, value in kwargs.items()}
    return func(*map_tensors(lower, args), **kwargs)


def _linear(func: Callable, args: tuple, kwargs: dict, dtype: torch.dtype) -> Outputs:
    x, weight = args[:2]
    bias = args[2] if len(args) > 2 else kwargs.get("bias")
    if weight.dim() != 2 or not x.numel() or (bias is not None and bias.dim() != 1):
        return cast_and_call(func, args, kwargs, dtype)
    if x.dim() == 2:
        return _Product.apply(x, weight, bias, dtype, None)
    # With more dimensions the result is a view, which an in-place activation may not write to.
    output = _Product.apply(x.reshape(-1, x.shape[-1]), weight, bias, dtype, None)
    return output.view(*x.shape[:-1], -1)


def _convolution(func: Callable, args: tuple, kwargs: dict, dtype: torch.dtype) -> Outputs:
    transposed = func in _TRANSPOSED
    as_a_layer_calls_it = not kwargs and len(args) == 7 + transposed
    if not as_a_layer_calls_it or args[0].dim() != args[1].dim():
        return cast_and_call(func, args, kwargs, dtype)
    if transposed:
        x, weight, bias, stride, padding, output_padding, groups, dilation = args
    else:
        x, weight, bias, stride, padding, dilation, groups = args
        output_padding = 0
    if padding == "valid":
        padding = 0
    elif padding == "same":
        spans = [d * (k - 1) for d, k in zip(_per_axis(dilation, x), weight.shape[2:])]
        if any(span % 2 for span in spans):
            return cast_and_call(func, args, kwargs, dtype)
        padding = [span // 2 for span in spans]
    geometry = [_per_axis(value, x) for value in (stride, padding, dilation)]
    conv = (*geometry, transposed, _per_axis(output_padding, x), groups)
    return _Product.apply(x, weight, bias, dtype, conv)


def _per_axis(value: int | Sequence[int], x: Tensor) -> list[int]:
    return [value] * (x.dim() - 2) if isinstance(value, int) else list(value)


def _attention(func: Callable, args: tuple, kwargs: dict, dtype: torch.dtype) -> Outputs:
    kwargs = dict(kwargs)
    for key in ("attn_mask", "key_padding_mask"):
        mask = kwargs.get(key)
        if mask is not None and mask.is_floating_point():  # -1e9 must stay finite.
            kwargs[key] = torch.where(
                mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min / 4)
            )
    output, weights = cast_and_call(func, args, kwargs, dtype)
    dropout = args[10] if kwargs.get("training", True) else 0.0
    if weights is not None and not dropout:  # They may be used as probabilities.
        weights = weights.float()
        weights = weights / weights.sum(-1, keepdim=True)
    return output, weights


def _recurrent(func: Callable, args: tuple, kwargs: dict, dtype: torch.dtype) -> Outputs:
    if suits_cudnn(args):
        return run_recurrent(func, args, dtype, by_layers=has_hidden_dropout(args))
    return cast_and_call(func, args, kwargs, dtype)


def _linear_is_big(args: tuple) -> bool:
    x, weight = args[:2]
    wide = weight.dim() == 2 and min(weight.shape) >= MIN_WIDTH
    return wide and x.numel() * len(weight) >= MIN_WORK


def _convolution_is_big(args: tuple) -> bool:
    x, weight = args[:2]
    wide = min(weight.shape[:2]) >= MIN_CHANNELS and weight.shape[1:].numel() >= MIN_WIDTH
    return wide and x.numel() * weight.numel() // weight.shape[1] >= MIN_WORK


def _recurrent_is_big(args: tuple) -> bool:
    matrices = [t for t in find(Tensor, args[2:]) if t.dim() == 2]
    rows = args[0].numel() // max(args[0].shape[-1], 1)
    # The last one acts on the hidden state; a narrow input alone does not make the layer small.
    return min(matrices[-1].shape) >= MIN_WIDTH and rows * matrices[-1].numel() >= MIN_WORK


def _attention_is_big(args: tuple) -> bool:
    width = args[0].shape[-1]
    return width >= MIN_WIDTH and args[0].numel() * width >= MIN_WORK


class LowPrecisionRule(NamedTuple):
    """Says whether a call is big enough to gain from low precision, and runs it so."""

    is_big: Callable[[tuple], bool]
    run: Callable[[Callable, tuple, dict, torch.dtype], Outputs] = cast_and_call


_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_CELLS = (torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)
_BARE = ["matmul", "mm", "bmm", "addmm", "baddbmm"]

LAYER_OPERATIONS: dict[Callable, LowPrecisionRule] = {
    F.linear: LowPrecisionRule(_linear_is_big, _linear),
    F.multi_head_attention_forward: LowPrecisionRule(_attention_is_big, _attention),
    **dict.fromkeys(
        (F.conv1d, F.conv2d, F.conv3d, *_TRANSPOSED),
        LowPrecisionRule(_convolution_is_big, _convolution),
    ),
    **dict.fromkeys(RECURRENT, LowPrecisionRule(_recurrent_is_big, _recurrent)),
    **dict.fromkeys(_CELLS, LowPrecisionRule(_recurrent_is_big)),
}
# Those who ask for everything get it whatever the size.
ALL_OPERATIONS: dict[Callable, LowPrecisionRule] = {
    **{
        func: LowPrecisionRule(lambda args: True, rule.run)
        for func, rule in LAYER_OPERATIONS.items()
    },
    **dict.fromkeys(
        [getattr(owner, name) for owner in (torch, Tensor) for name in _BARE]
        + [Tensor.__matmul__, torch.einsum, torch.tensordot, F.scaled_dot_product_attention],
        LowPrecisionRule(lambda args: True),
    ),
}
