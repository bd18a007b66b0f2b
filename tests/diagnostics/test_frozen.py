import pytest
import torch

from pyro_amp.jit import Jit
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.frozen import freeze


@pytest.mark.parametrize("backend", [REPLAY, C], ids=lambda b: b.name, indirect=True)
def test_a_frozen_call_follows_its_moving_input(backend):
    def function(point, data):
        scratch = data.exp().T[1:]
        written = data.sum(0)
        written += point
        return (scratch * point[0]).sum() + written.sum() if point[0] > 0 else point[1], data.mean()

    point, data = torch.ones(3), torch.randn(4, 3)
    frozen = freeze(Jit(function), (point, data), point, runs=10)
    assert frozen.backend == backend
    for _ in range(3):
        point.uniform_(1, 2)
        torch.testing.assert_close(frozen(), function(point, data))
    point.neg_()
    assert frozen() is None


def test_a_function_with_effects_is_not_frozen():
    point, count = torch.ones(3), torch.zeros(())
    for function in (lambda x: x + torch.randn(3), lambda x: x + count.add_(1)):
        jit = Jit(function, mode="auto")
        assert freeze(jit, (point,), point, runs=10) is None
        assert "changes state or draws" in jit.reporter.reason
