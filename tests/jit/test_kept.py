"""A resumed run serves each call as an unbroken one does, since back ends round differently."""

import copy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from pyro_amp.jit import Jit, kept


def function(x, branch, number, options):
    return x * options.scale + int(branch) + 1 / (2 + number)


class Options:
    def __init__(self):
        self.scale = torch.rand(())


OPTIONS = Options()


def call(size=3, branch=0, number=0, options=OPTIONS):
    return torch.ones(size), torch.tensor(branch), number, options


def backends(calls, stop=None, function=function):
    """What ran each call, or None where it was eager."""
    jit, found = Jit(function, mode="auto"), []
    for position, args in enumerate(calls):
        if position == stop:
            state, jit = copy.deepcopy(jit.state_dict()), Jit(function, mode="auto")
            jit.load_state_dict(state)
        torch.testing.assert_close(jit(*args), function(*args))
        found.append(jit.reporter.status.backend)
    return found


phase = st.tuples(st.integers(2, 3), st.integers(0, 5), st.integers(0, 2), st.integers(1, 40))


@given(st.lists(phase, max_size=12), st.integers(0, 150))
@example([(3, 1, 2, 27), (3, 5, 0, 25), (3, 1, 2, 27)], 50)  # Back to a graph with a constant.
@example([(2, 1, 2, 5), (3, 1, 1, 21), (3, 1, 0, 9)], 6)  # Another number, with another shape.
def test_any_shapes_branches_and_numbers(phases, stop):
    calls = [call(*variant) for *variant, length in phases for _ in range(length)]
    assert backends(calls, stop) == backends(calls)


def in_phases(length, *variants):
    return [variant for variant in variants for _ in range(length)]


RUNS = {
    "a number for each epoch": lambda: in_phases(30, *(call(number=n) for n in range(4))),
    "branches in turns": lambda: [call(branch=step % 5) for step in range(400)],
    "objects in turns": lambda: [call(), call(options=Options())] * 60,
    "gone and back": lambda: [call()] * 8 + [call(branch=n) for n in range(1, 50)] + [call()] * 63,
}


@pytest.mark.parametrize("make", RUNS.values(), ids=RUNS)
@pytest.mark.parametrize("stop", [7, 30, 31, 70])
def test_runs_that_change(make, stop):
    expected = backends(calls := make())
    assert backends(calls, stop) == expected and "c" in expected


def test_a_new_object_is_not_taken_for_an_old_one_with_the_same_graph():
    calls = in_phases(30, *(call(options=Options()) for _ in range(4)))
    assert backends(calls, 75) == backends(calls)


@pytest.mark.parametrize("stop", [20, 60])
def test_a_padded_graph_returns_after_padding_has_been_given_up(stop):
    def selecting(x, can_pad):
        return x[x > 0].sum() if can_pad else x[x > 0].cumsum(0).sum()

    x = torch.arange(-2.0, 5)
    calls = in_phases(40, (x, True), (x, False), (x + 1, True), (x[1:], True))
    assert backends(calls, stop, selecting) == backends(calls, None, selecting)


def test_the_oldest_program_makes_room_in_a_resumed_run_too(monkeypatch):
    monkeypatch.setattr(kept, "MOST_PROGRAMS", 2)
    calls = in_phases(30, *(call(size) for size in (2, 3, 4, 2)))
    expected = backends(calls)
    assert expected[89] == "c" and expected[90] is None
    assert backends(calls, 45) == backends(calls, 75) == expected


def test_a_resumed_run_does_not_look_for_a_graph_for_ever():
    jit = Jit(function, mode="auto")
    for _ in range(100):
        jit(*call())
    state, jit = jit.state_dict(), Jit(function, mode="auto")
    jit.load_state_dict(state)
    for branch in range(1, 200):
        jit(*call(branch=branch))
    assert len(jit.state_dict()["graphs"]) < 40
