"""The compiler on plain torch functions, against the functions themselves."""

import sys

import pytest
import torch
from torch import nn

from pyro_amp import CompileError, PyroAmpWarning
from pyro_amp.jit import Jit


def assert_same(jit, function, *args, seed=0):
    results = []
    for run in (function, jit):
        torch.manual_seed(seed)
        results.append((run(*args), torch.get_rng_state()))
    torch.testing.assert_close(*results)


def test_values_gradients_and_noise(backend):
    net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Tanh(), nn.Linear(4, 1))

    def function(batch, weight):
        loss = (net(batch["x"]) + torch.randn(5, 1)).square().sum() * weight
        return {"loss": loss.detach(), "grads": torch.autograd.grad(loss, list(net.parameters()))}

    jit = Jit(function, mode="strict")
    for step in range(10):
        assert_same(jit, function, {"x": torch.randn(5, 3)}, 0.5 + step, seed=step)
    assert jit.reporter.status.compiled and jit.reporter.status.compilations == 1


def test_guards_of_equal_source_each_watch_their_own_state(no_inductor):
    def scaling(state):
        return lambda x: x * state["factor"]

    states = [{"factor": 2}, {"factor": 3}]
    jits = [Jit(scaling(state), mode="strict") for state in states]
    assert [jit(torch.ones(())) for jit in jits] == [2, 3]
    states[0]["factor"] = 3
    assert [jit(torch.ones(())) for jit in jits] == [3, 3]
    states[1]["factor"] = 2
    assert [jit(torch.ones(())) for jit in jits] == [3, 2]


READS_VALUES = {
    "bool": lambda x: 1 if x.sum() > 0 else 2,
    "item": lambda x: (x > 0).sum().item(),
    "where": lambda x: len(torch.where(x > 0)[0]),
    "repeat_interleave": lambda x: len(x.repeat_interleave((x > 0).long())),
    "one_hot": lambda x: nn.functional.one_hot(x.abs().long()).shape[1],
    "a mask": lambda x: x[x > 0].mean().item(),
}


@pytest.mark.parametrize("read", READS_VALUES.values(), ids=READS_VALUES)
def test_values_that_are_read_in_inference_mode(read, no_inductor):
    def function(x):
        with torch.inference_mode():  # Here torch does not decompose composite operators.
            number = read(x)
        return x + number

    jit = Jit(function, mode="strict")
    for x in torch.ones(4), torch.tensor([2.0, -3, -3, -2]), torch.ones(4):
        assert_same(jit, function, x)
    assert jit.reporter.status.compiled


def test_a_write_through_an_alias_in_inference_mode_is_made_once(no_inductor):
    def function(x):
        with torch.inference_mode():
            count.type_as(x).add_(1)
        return x + 1

    jit, count = Jit(function, mode="auto"), torch.tensor(1e6)
    for _ in range(8):
        jit(torch.ones(()))
    assert count == 1e6 + 8 and jit.reporter.status.compiled


def test_torchs_own_assertion_still_raises(no_inductor):
    jit = Jit(lambda x: (torch._assert_async(x.sum() > 0), x + 1)[1], mode="strict")
    jit(torch.ones(2))
    with pytest.raises(RuntimeError, match="nonzero"):
        jit(-torch.ones(2))


@pytest.mark.parametrize("order", [1, -1])
def test_a_lazily_negated_input(order, c_backend):
    def function(x):
        return x * 2

    jit, z = Jit(function, mode="auto"), torch.complex(torch.zeros(3), torch.arange(3.0))
    for x in [z.imag, z.conj().imag][::order]:
        for _ in range(5):
            assert_same(jit, function, x)


def test_the_python_does_not_run_again(no_inductor):
    def function(x):
        return x.exp()

    jit, called = Jit(function, mode="strict"), []
    jit(torch.ones(2))
    sys.setprofile(lambda frame, *_: called.append(frame.f_code))
    try:
        result = jit(torch.zeros(2))
    finally:
        sys.setprofile(None)
    assert result.tolist() == [1, 1] and called and function.__code__ not in called


def test_a_missed_assumption_takes_back_writes_and_draws(no_inductor):
    def function(x, total):
        total += torch.rand(())
        return x + total if x.sum() > 0 else x - total

    jit, totals = Jit(function, mode="strict"), torch.zeros(2)
    for step, sign in enumerate([1, 1, -1, 1, -1, -1]):
        results = []
        for run, total in zip((function, jit), totals):
            torch.manual_seed(step)
            results.append(run(sign * torch.ones(2), total))
        torch.testing.assert_close(*results)
    assert totals[0] == totals[1] and jit.reporter.status.compilations == 2


def test_results_share_no_memory_with_inputs_or_each_other(no_inductor):
    jit, x = Jit(lambda x: (x[1:], (y := x * 2), y, x * 2), mode="strict"), torch.ones(3)
    jit(x)
    results = jit(x)
    assert len({t.untyped_storage().data_ptr() for t in (x, *results)}) == 5


def test_a_refusal_warns_once_or_raises(no_inductor):
    def function(x):
        return torch.from_numpy(x.numpy() + 1)

    with pytest.warns(PyroAmpWarning, match="NumPy") as caught:
        jit = Jit(function)
        assert [jit(torch.full((), float(n)).view(1)).item() for n in range(4)] == [1, 2, 3, 4]
    assert len(caught) == 1
    with pytest.raises(CompileError):
        Jit(function, mode="strict")(torch.ones(1))
