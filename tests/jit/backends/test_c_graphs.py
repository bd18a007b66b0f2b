"""Fusion, reuse of buffers and threads must not change what a graph computes."""

import random

import pytest
import torch
from hypothesis import strategies as st

from pyro_amp.jit.backends.c import C, kernels, linker, needs_own_loops, program, schedule
from pyro_amp.jit.backends.replay import REPLAY
from tests.jit.backends.graphs import examples, record

SIDE = 19
VIEWS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[3].expand(SIDE, SIDE),
    lambda x: x[:, 5:6].expand(SIDE, SIDE),
    lambda x: x.diagonal().expand(SIDE, SIDE),
    lambda x: x.flatten()[7 : 7 + SIDE].expand(SIDE, SIDE),
    lambda x: x.t().reshape(SIDE, SIDE),
]
NEW = [
    lambda x, y: x + y,
    lambda x, y: (x * y).tanh(),
    lambda x, y: x.maximum(y) - 0.5,
    lambda x, y: x.clone(),
    lambda x, y: x * 1,
    lambda x, y: torch.ones_like(x),
    lambda x, y: x - y.mean(0),
    lambda x, y: x - y.amax(1, keepdim=True),
    lambda x, y: x + y.mean(),
    lambda x, y: x @ y / 50,
    lambda x, y: x + x @ y[0] / 50,
    lambda x, y: (x.double() - y).float(),
    lambda x, y: x[torch.arange(SIDE).flip(0)],
    lambda x, y: torch.cat([x[:4], y[4:]]),
    lambda x, y: x.sort(1)[0],  # Left to torch, as are the next two.
    lambda x, y: torch.atan2(x, y.abs() + 1),
    lambda x, y: x + torch.randn(SIDE, SIDE),
]
WRITES = [
    lambda x, y: x.add_(y),
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.mul_(1),
    lambda x, y: x.fill_(2),
    lambda x, y: x.copy_(y),
    lambda x, y: x.t().sub_(y),
    lambda x, y: x[2:].lerp_(y[:-2], 0.3),
    lambda x, y: x[0].add_(x[1]),
    lambda x, y: x[:, 3].zero_(),
    lambda x, y: x.diagonal().add_(y[0]),
    lambda x, y: x.index_add_(0, torch.arange(3), y[:3]),
    lambda x, y: x.atan2_(y.abs() + 1),
    lambda x, y: x[4].normal_(),
]


def random_function(seed):
    """A function that computes from two inputs of its own, and writes to whatever it can."""
    inputs = [torch.randn(SIDE, SIDE), torch.randn(SIDE + 1, SIDE + 2)[1:, 2:]]

    def function():
        choose, pool = random.Random(seed).choice, list(inputs)
        for _ in range(14):
            x, y = (choose(VIEWS)(choose(pool)) for _ in range(2))
            if choose([True, True, True, False, False]):
                pool.append(choose(NEW)(x, y))
            else:
                target = choose(pool)
                is_shared = target.untyped_storage() is y.untyped_storage()
                choose(WRITES)(target, y.clone() if is_shared else y)
        return [choose(pool), pool[-1]]

    return function


def outcome(backend, graph, inputs):
    copies = [torch.empty_strided(x.shape, x.stride()).copy_(x) for x in inputs]
    executable, results = backend.compile(graph), []
    torch.manual_seed(0)
    for _ in range(2):  # The second run finds what the first left in the buffers.
        flags, outputs = executable.run(copies)
        assert flags == 0
        results += outputs
    return [*results, *copies, torch.rand(3)]


@pytest.mark.parametrize("mode", ["apart", "fused", "threads"])
def test_random_graphs_agree_with_replay(mode, monkeypatch):
    if mode != "apart":
        monkeypatch.setattr(schedule, "SMALLEST_FUSED", 2)
        monkeypatch.setattr(kernels, "_SMALLEST_IN_VECTORS", 2)
    if mode == "threads":
        monkeypatch.setattr(program, "_LEAST_FOR_A_THREAD", 1)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    seeds = examples(st.integers(), {"apart": 60, "fused": 30, "threads": 12}[mode])
    functions = [random_function(f"{mode}{seed}") for seed in seeds]
    graph, inputs = record(lambda: [x for function in functions for x in function()])
    results, expected = outcome(C, graph, inputs), outcome(REPLAY, graph, inputs)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


def likelihood(rows, scale):
    counts, rate = torch.ones(rows, 300), torch.rand(300)
    return lambda: [(scale * (counts * rate.log() - rate - (counts + 1).lgamma())).sum(0)]


def test_elementwise_work_is_never_stored():
    graph, _ = record(likelihood(1000, 2.5))
    assert program.CProgram(graph, lanes=8, threads=1).arena_bytes < 10 * 300 * 8


def test_the_source_depends_on_no_size_number_or_length_of_graph():
    def source(*functions):
        graph, _ = record(lambda: [x for function in functions for x in function()])
        return linker.parts(list(program.CProgram(graph, lanes=8, threads=1).elements_by_kernel), 8)

    expected = source(likelihood(1000, 2.5))
    assert source(likelihood(333, 7.0)) == expected
    assert source(*(likelihood(1000, 2.5) for _ in range(20))) == expected


def test_threads_give_the_same_bits_each_time_and_the_right_answer(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x, w = torch.randn(1001, 403), torch.randn(403, 20)

    def function():
        return [x.exp().sum(), x.exp().sum(0), x.tanh().amax(0), x.tanh().sum(1), x @ w]

    graph, inputs = record(function)
    executable = C.compile(graph)
    torch.set_num_threads(2)
    try:
        first, second = (executable.run(inputs)[1] for _ in range(2))
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, function(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows, is_own", [(13, False), (14, True)])
def test_needs_own_loops_says_whether_any_kernel_is_fused(rows, is_own):
    graph, _ = record(likelihood(rows, 2.5))
    is_fused = any(
        len(kernel.lines) > 1 for kernel in program.CProgram(graph, 8, 1).elements_by_kernel
    )
    assert needs_own_loops(graph) == is_fused == is_own


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_stages_and_panels_agree_with_torch(dtype, monkeypatch):
    """With strips and panels that are cut short, and rows whose parameters repeat or change."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    counts, moment = torch.rand(2, 2, 150, 531, dtype=dtype) * 9
    by_column = torch.rand(531, dtype=dtype) + 0.2
    by_row = torch.rand(2, 30, 1, dtype=dtype).repeat_interleave(5, 1) + 0.2
    start = moment.clone()

    def function():
        shape = by_row * by_column
        terms = (counts + shape).lgamma() - shape.lgamma() + shape.digamma() * moment.log1p()
        moment.mul_(0.5).add_(terms.tanh())
        return [terms.sum(1), (terms * counts).sum((0, 1)), terms.sum(2), terms.amax(1), terms]

    graph, inputs = record(function)
    executable = C.compile(graph)
    assert any(kernel.same_in_rows for kernel in program.CProgram(graph, 8, 2).elements_by_kernel)
    found = [*executable.run(inputs)[1], moment.clone()]
    moment.copy_(start)
    for result, expected in zip(found, [*function(), moment], strict=True):
        atol = 20 * torch.finfo(dtype).eps * expected.abs().max()
        torch.testing.assert_close(result, expected, rtol=0, atol=atol)
