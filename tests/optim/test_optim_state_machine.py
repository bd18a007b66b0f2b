"""Each optimizer is held to Pyro's through any history of steps, faults and round trips."""

import copy
import io
import math
import pickle
import warnings

import pyro
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import pyro_amp
from tests.helpers import OLD_PYRO

SHAPES = {"a": (3, 2), "b": (2, 2), "c": (2, 4), "d": (3, 2), "e": (2, 3)}


def _scheduled(**options):
    return {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.1, "momentum": 0.5}, **options}


CASES = [
    ("Adam", {"lr": 0.1}),
    ("Adam", {"lr": 0.1, "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    ("Adam", lambda name: {"lr": 0 if name == "a" else 0.1, "betas": [0.8, 0.9]}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.2}),
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("ClippedAdam", {"lr": 0.1, "lrd": 0.9, "clip_norm": 0.5, "eps": 0.1, "weight_decay": 0.1}),
    ("ClippedAdam", {"lr": 0.1, "lrd": 0.9, "centered_variance": True}),
    ("DCTAdam", {"lr": 0.1, "lrd": 0.9}),
    *((name, {}) for name in ["AdagradRMSProp", "ASGD", "Adadelta", "Adafactor", "Adagrad"]),
    *((name, {}) for name in ["Adamax", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"]),
    ("SparseAdam", {"lr": 0.1}),
    ("ExponentialLR", _scheduled(gamma=0.5)),
    ("MultiStepLR", _scheduled(milestones=[1, 3])),
]
# These take the path that Adagrad and Adafactor take: the class's own `step`, once for a batch.
LONG_TAIL = {"AdagradRMSProp", "ASGD", "Adadelta", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop"}
LONG_TAIL |= {"Rprop", "MultiStepLR"}


def assert_same(actual, expected, exact=False):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], exact)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, exact)
    elif isinstance(expected, torch.Tensor):
        tolerance = 0 if exact else 2e-5
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, check_dtype=exact
        )
    else:
        assert actual == expected


class Side:
    """One library's optimizer, with a param store of its own."""

    def __init__(self, library, name, options):
        self.make = lambda: getattr(library, name)(copy.copy(options))
        self.optim = self.make()
        self.scope = {"params": {}, "constraints": {}}
        self.params = {}
        with self.active():
            for index, (key, shape) in enumerate(SHAPES.items()):
                dtype = torch.float64 if key == "c" else torch.float32
                start = torch.linspace(-1, index, math.prod(shape), dtype=dtype).view(shape)
                self.params[key] = pyro.param(key, start).unconstrained()
            self.params["e"].data = self.params["e"].data.T.contiguous().T

    def active(self):
        return pyro.get_param_store().scope(self.scope)

    def state(self):
        with self.active():
            waiting = getattr(self.optim, "_state_waiting_to_be_consumed", {})
            return copy.deepcopy({**waiting, **self.optim.get_state()})

    def step(self, grads):
        for key, grad in grads.items():
            self.params[key].grad = (
                None if grad is None else grad.to(self.params[key].dtype, copy=True)
            )
        with self.active():
            self.optim([self.params[key] for key in grads])


def machine(name, options):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.ours, self.stock = (
                Side(lib, name, options) for lib in (pyro_amp.optim, pyro.optim)
            )
            self.generator = torch.Generator().manual_seed(0)
            self.frozen = set()
            self.skips = 0

        def gradients(self, keys, absent=()):
            grads = {key: torch.randn(SHAPES[key], generator=self.generator) for key in keys}
            if name == "SparseAdam":
                grads = {key: grad.to_sparse(1) for key, grad in grads.items()}
            return {key: None if key in absent else grad for key, grad in grads.items()}

        @rule(
            keys=st.lists(st.sampled_from(list(SHAPES)), unique=True),
            absent=st.sets(st.sampled_from(list(SHAPES)), max_size=1),
            repeats=st.integers(1, 3),
        )
        def step(self, keys, absent, repeats):
            for _ in range(repeats):
                grads = self.gradients(keys, absent)
                self.ours.step(grads)
                self.stock.step({key: g for key, g in grads.items() if key not in self.frozen})
                assert not self.ours.optim.step_was_skipped

        @rule(key=st.sampled_from(list(SHAPES)), poison=st.sampled_from([math.nan, -math.inf]))
        def step_with_a_fault(self, key, poison):
            if key in self.frozen:
                return
            grads = self.gradients(SHAPES)
            (grads[key].values() if grads[key].is_sparse else grads[key])[0, 0] = poison
            before = self.ours.state(), {k: p.detach().clone() for k, p in self.ours.params.items()}
            with warnings.catch_warnings(action="ignore", category=pyro_amp.PyroAmpWarning):
                self.ours.step(grads)
            self.skips += 1
            assert self.ours.optim.step_was_skipped and self.ours.optim.skipped_steps == self.skips
            assert_same((self.ours.state(), self.ours.params), before, exact=True)

        @rule(key=st.sampled_from(list(SHAPES)))
        def freeze_or_thaw(self, key):
            self.frozen ^= {key}
            self.ours.params[key].requires_grad_(key not in self.frozen)

        @rule(live=st.booleans())
        def trade_checkpoints(self, live):
            files = []
            for side in (self.ours, self.stock):
                torch.save(side.state(), file := io.BytesIO())
                files.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            self.stock.optim = self.stock.make()
            if not live:
                self.ours.optim, self.skips = self.ours.make(), 0
            with self.ours.active():
                self.ours.optim.set_state(files[1])
            self.stock.optim.set_state(files[0])

        @rule()
        def pickle_ours(self):
            with self.ours.active():
                copier = (
                    copy.deepcopy if callable(options) else lambda o: pickle.loads(pickle.dumps(o))
                )
                self.ours.optim = copier(self.ours.optim)

        @rule()
        def advance_the_schedule(self):
            if hasattr(self.stock.optim, "step"):
                self.step(list(SHAPES), (), 1)  # Pyro's schedules miss steps while state waits.
                if not self.frozen:
                    self.ours.optim.step()
                    self.stock.optim.step()

        @invariant()
        def agree(self):
            assert_same(self.ours.params, self.stock.params)
            assert_same(self.ours.state(), self.stock.state())

    return Machine


@pytest.mark.parametrize(
    "name, options",
    [
        pytest.param(name, options, id=name, marks=[pytest.mark.exhaustive] * (name in LONG_TAIL))
        for name, options in CASES
    ],
)
def test_follows_pyro(name, options):
    if OLD_PYRO and name == "ClippedAdam" and "centered_variance" in options:
        pytest.skip("needs Pyro 1.9.2")
    budget = settings(max_examples=settings().max_examples // 5, stateful_step_count=15)
    run_state_machine_as_test(machine(name, options), settings=budget)
