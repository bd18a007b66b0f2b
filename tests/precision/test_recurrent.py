"""Recurrent modules run one layer at a time, against torch's own."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

from pyro_amp.precision.recurrent import RECURRENT, run_recurrent


class ByLayers(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in RECURRENT:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        return run_recurrent(func, args, args[0].dtype, by_layers=True)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "kind, options",
    [
        (nn.LSTM, {"proj_size": 2, "bidirectional": True}),
        (nn.GRU, {"batch_first": True, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_outputs_noise_and_gradients_are_torchs(kind, options, is_packed):
    def run():
        torch.manual_seed(1)
        output, state = net(x)
        output = output.data if is_packed else output
        return output, state, torch.autograd.grad(output.square().sum(), list(net.parameters()))

    net = kind(2, 4, 3, dropout=0.3, dtype=torch.float64, **options)
    x = torch.randn(3, 3, 2, dtype=torch.float64)
    x = pack_padded_sequence(x, [3, 2, 1]) if is_packed else x
    with ByLayers() as mode:
        found = run()
    assert mode.calls == 1
    torch.testing.assert_close(found, run())
