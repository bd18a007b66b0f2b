"""What every back end promises: flags, effects, noise and `repeat`."""

import math

import pytest
import torch

from pyro_amp.jit.backends import replay
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.c.noise import small_draws_can_be_joined
from pyro_amp.jit.backends.inductor import INDUCTOR
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.graph import Flags
from pyro_amp.jit.refusal import Refusal
from tests.helpers import exhaustive
from tests.jit.backends.graphs import record

each_backend = pytest.mark.parametrize("backend", [REPLAY, C], ids=lambda backend: backend.name)
DRAWS = {
    "none": lambda x: x,
    "small": lambda x: x + torch.empty(()).normal_() + torch.empty(3).normal_().sum(),
    "many small": lambda x: x + sum(torch.empty(n, 3).normal_().mean() for n in [1, 5, 2] * 3),
    "mixed": lambda x: (x + torch.randn_like(x) + torch.rand(()))[torch.randperm(20)],
    "dependent": lambda x: x + torch.poisson(x.abs()),
}


class Descent:
    """Noisy gradient descent, with a rate as an input."""

    def __init__(self, draw):
        self.x, self.rate, self.draw = torch.linspace(1, 2, 20), torch.tensor(0.1), draw

    def loss_and_gradient(self):
        noisy = self.draw(self.x)
        assert (self.rate > 0).item()
        return [noisy.square().sum() / self.rate, 2 * noisy]

    def update(self, loss, gradient):
        self.x.sub_(self.rate * gradient)

    def compiled(self, backend):
        graph, inputs = record(self.loss_and_gradient, self.update, finite=True)
        position = next(i for i, tensor in enumerate(inputs) if tensor is self.rate)
        return backend.compile(graph), inputs, position


@each_backend
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("bad_run", [None, 0, 100])
def test_repeat_equals_runs_and_follows_torch(backend, draw, bad_run):
    rates = torch.linspace(0.1, 0.01, 300)[::2]
    if bad_run is not None:
        rates[bad_run] = -1
    count = len(rates) if bad_run is None else bad_run

    def outcome(take_steps):
        descent = Descent(draw)
        compiled = descent.compiled(backend)
        torch.manual_seed(1)
        return take_steps(descent, *compiled), descent.x.tolist(), torch.randn(3).tolist()

    def one_by_one(descent, executable, inputs, position):
        return [
            (descent.rate.copy_(r), executable.run(inputs))[1][1][0].item() for r in rates[:count]
        ]

    def repeating_once(descent, executable, inputs, position):
        feeds = ({position: rate[None]} for rate in rates[: count + 1])
        return [loss for feed in feeds for loss in executable.repeat(inputs, 1, feed)]

    def in_torch(descent, *_):
        losses = []
        for descent.rate in rates[:count]:
            descent.update(*(results := descent.loss_and_gradient()))
            losses.append(results[0].item())
        return losses

    repeated = outcome(lambda _, code, inputs, at: code.repeat(inputs, len(rates), {at: rates}))
    assert repeated == outcome(one_by_one)
    assert outcome(repeating_once) == repeated
    torch.testing.assert_close(repeated, outcome(in_torch), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "compile", [replay._on_a_device, exhaustive(INDUCTOR.compile)], ids=["replay", "inductor"]
)
def test_a_gated_write_of_rows_stops_at_the_first_flagged_run(compile):
    table, rows = torch.zeros(5, 2), torch.tensor([0, 1])

    def update(_, picked):
        torch.ops.aten.index_put_(table, [rows], picked + 1)

    graph, inputs = record(lambda: [table.sum(), table[rows]], update)
    at = next(i for i, tensor in enumerate(inputs) if tensor is rows)
    feed = torch.tensor([[0, 1], [1, -1], [2, 5], [3, 0]])
    assert compile(graph).repeat(inputs, 4, {at: feed}) == [0, 4]
    assert table[:, 0].tolist() == [1, 2, 0, 0, 1]


@pytest.mark.exhaustive
@pytest.mark.inductor
def test_inductor_gates_effects_as_it_must_on_a_gpu():
    test_repeat_equals_runs_and_follows_torch(INDUCTOR, DRAWS["small"], 100)


@each_backend
def test_a_flagged_run_has_no_effects(backend):
    descent = Descent(DRAWS["small"])
    executable, inputs, _ = descent.compiled(backend)
    before = descent.x.clone()
    descent.rate.fill_(-1)
    assert executable.run(inputs) == (Flags.ASSUMPTION_MISSED, [])
    descent.rate.fill_(1e-44)
    assert executable.run(inputs) == (Flags.NOT_FINITE, [])
    assert descent.x.equal(before)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 11, 5003])
def test_every_element_is_checked(backend, dtype, size):
    x = torch.ones(size, dtype=dtype)
    graph, inputs = record(lambda: [x * 2 if (x != 3).all() else x], finite=True)
    executable = backend.compile(graph)
    cases = {math.nan: Flags.NOT_FINITE, -math.inf: Flags.NOT_FINITE, 3: Flags.ASSUMPTION_MISSED}
    for position in (0, size // 2, -1):
        for number, flags in (cases | {1: 0}).items():
            x[position] = number
            assert executable.run(inputs)[0] == flags


@each_backend
def test_outputs_are_the_callers_and_memory_can_be_released(backend):
    x = torch.randn(70, 70)
    graph, inputs = record(lambda: [torch.linalg.inv(x + 20 * torch.eye(70)), torch.ones(3)])
    executable = backend.compile(graph)
    with torch.inference_mode():
        expected = [tensor.clone() for tensor in executable.run(inputs)[1]]
    first = executable.run(inputs)[1]
    for tensor in executable.run(inputs)[1]:
        tensor.zero_()
    executable.release_memory()
    torch.testing.assert_close([first, executable.run(inputs)[1]], [expected] * 2, rtol=0, atol=0)


@each_backend
def test_an_error_of_torch_is_a_flag(backend):
    p = torch.full((3,), 0.5)
    graph, inputs = record(lambda: [torch.bernoulli(p * 1.5)])
    p.fill_(0.9)
    assert backend.compile(graph).run(inputs) == (Flags.TORCH_ERROR, [])


def test_what_strides_cannot_describe_is_left_to_another_backend():
    x = torch.randn(4, dtype=torch.complex64)
    graph, inputs = record(lambda: [x.conj() * x])
    assert C.break_even(graph) == math.inf
    with pytest.raises(Refusal, match="_conj"):
        C.compile(graph)
    torch.testing.assert_close(REPLAY.compile(graph).run(inputs)[1], [x.conj() * x])


def test_this_torch_lets_small_draws_be_joined():
    assert small_draws_can_be_joined()


def test_break_even_follows_the_work_saved():
    def break_even(backend, size, dtype=torch.float32):
        x = torch.ones(size, dtype=dtype)
        return backend.break_even(record(lambda: [(x + 1).lgamma().exp().sum()])[0])

    assert break_even(C, 10**6) < break_even(C, 10**4) < math.inf
    assert break_even(C, 10) < break_even(C, 10**4)  # It needs no loops of its own.
    assert break_even(C, 10**6) < break_even(INDUCTOR, 10**6, torch.bfloat16) < math.inf
    assert break_even(INDUCTOR, 10**6) == math.inf
