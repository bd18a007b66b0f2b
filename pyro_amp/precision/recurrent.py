"""Running a recurrent module so that cuDNN finds its weights and keeps no random state.

cuDNN draws the dropout between layers from a state of its own, which can be neither saved nor put
back. So a module with dropout runs one layer at a time, with torch's dropout in between.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pyro_amp._internal.nested import map_tensors

RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def _is_packed(args: tuple) -> bool:
    """Whether the arguments are a `PackedSequence`'s: with batch sizes, and no `batch_first`."""
    return not isinstance(args[3], bool)


def suits_cudnn(args: tuple) -> bool:
    """Whether this is a call as `nn.RNNBase` makes it, on an accelerator."""
    return len(args) == 9 and not args[0].is_cpu


def has_hidden_dropout(args: tuple) -> bool:
    """Whether cuDNN would draw from its own random state in this call."""
    if not suits_cudnn(args):
        return False
    layers, dropout, is_training = args[4 + _is_packed(args) :][:3]
    return layers > 1 and dropout > 0 and is_training


def _in_one_buffer(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copies of `weights` in cuDNN's layout: all matrices, then all biases.

    Given any other layout, it makes a second copy and warns.
    """
    order = sorted(range(len(weights)), key=lambda i: weights[i].dim() == 1)
    parts = [weights[i].reshape(-1) for i in order]
    if all(weight.dim() == 2 for weight in weights):  # cuDNN reads biases even so.
        parts.append(parts[0].new_zeros(sum(map(len, weights))))
    views = dict(zip(order, torch.cat(parts).to(dtype).split([len(part) for part in parts])))
    return [views[i].view(weight.shape) for i, weight in enumerate(weights)]


def run_recurrent(
    func: Callable, args: tuple, dtype: torch.dtype, by_layers: bool
) -> tuple[Tensor, ...]:
    """Compute `func(*args)` in `dtype`, with one call for each layer if `by_layers`."""
    if _is_packed(args):
        x, *sizes, hidden, weights, has_biases, layers, dropout, is_training, is_two_way = args
        batch_first = False
    else:
        x, hidden, weights, has_biases, layers, dropout, is_training, is_two_way, batch_first = args
        sizes = []
    calls = layers if by_layers else 1
    x = (x.transpose(0, 1) if batch_first else x).to(dtype)
    options = has_biases, layers // calls, 0.0 if by_layers else dropout, is_training, is_two_way
    each, states = len(weights) // calls, []
    for i in range(calls):
        x = F.dropout(x, dropout) if i else x
        start = map_tensors(lambda h, i=i: h.chunk(calls)[i].to(dtype), hidden)
        own = _in_one_buffer(weights[i * each : (i + 1) * each], dtype)
        x, *state = func(x, *sizes, start, own, *options, *([] if sizes else [False]))
        states.append(state)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*states))
