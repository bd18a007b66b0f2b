"""The compiled step never optimises a stale model, and says when it cannot run."""

import ctypes
import dataclasses
import random
import sys
import types

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

from pyro_amp import SVI, AmpTraceELBO, CompileError, PyroAmpWarning, keep_float32
from pyro_amp.jit import tiers
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.state import trust
from pyro_amp.optim import SGD
from tests.helpers import assert_matches_stock, no_guide, run_python, store
from tests.zoo import regression, regression_data

GLOBAL = 1.0
config = types.ModuleType("config")


def pull(target):
    pyro.sample(
        "y",
        dist.Normal(pyro.param("p", torch.full((2,), 0.5)) * target, 1.0).to_event(1),
        obs=torch.full((2,), 1.3),
    )


@pytest.fixture
def check(no_inductor):
    """Takes a compiled step, and holds it to stock Pyro."""

    def check(model, *args, guide=no_guide, **kwargs):
        assert_matches_stock(check.elbo, model, guide, *args, **kwargs)
        assert check.elbo.compile_status.compiled
        return check.elbo.compile_status.compilations

    check.elbo = AmpTraceELBO(compile="strict")
    return check


def test_new_values_shapes_and_a_short_batch(check):
    x, y = regression_data()
    guide = poutine.block(AutoNormal(regression), hide=[])
    assert check(regression, x, y, guide=guide) == 1
    assert check(regression, x + 1, y.flip(0), guide=guide) == 1
    assert check(regression, x[:7], y[:7], guide=guide) == 2
    assert check(regression, x.T.contiguous().T, y, guide=guide) == 3
    assert check(regression, x, y, guide=guide) == 3


def test_a_float_argument_changes_without_compiling_again(check):
    def model(kl_weight=1.0):
        with poutine.scale(scale=max(kl_weight, 0.001)):
            pull(2.0)

    assert {check(model, kl_weight=min(1, step / 20)) for step in range(1, 20)} == {1}
    assert check(model, kl_weight=1e-5) == 2


def test_structured_arguments(check):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    def model(batch, options, array, flag):
        pull(
            batch.x * options["gain"][0]
            + torch.as_tensor(array, dtype=torch.float32)
            + (flag == "on")
        )

    for value in (1.0, 2.0):
        assert check(model, Batch(torch.rand(2)), {"gain": [value]}, np.ones(2) * value, "on") == 1
    assert check(model, Batch(torch.rand(2)), {"gain": [1.0]}, np.ones(2), "off") == 2


def test_an_argument_that_was_also_a_closure_variable(check):
    x = torch.rand(2)
    model = lambda given: pull(given + 3 * x)  # noqa: E731
    check(model, x)
    check(model, x + 1)


class Holder(nn.Module):
    on_class = 1.0

    def __init__(self):
        super().__init__()
        self.attribute, self.items, self.options = 1.0, [1.0], {"key": 1.0}

    def helper(self):
        return GLOBAL * config.value

    def forward(self):
        pull(self.attribute * self.items[-1] * self.options["key"] * self.on_class * self.helper())


PLACES = {
    "attribute": lambda model, value: setattr(model, "attribute", value),
    "list": lambda model, value: model.items.__setitem__(0, value),
    "dict": lambda model, value: model.options.update(key=value),
    "class": lambda model, value: setattr(Holder, "on_class", value),
    "shadow": lambda model, value: setattr(model, "on_class", value),
    "global": lambda model, value: setattr(sys.modules[__name__], "GLOBAL", value),
    "module": lambda model, value: setattr(config, "value", value),
}


@pytest.mark.parametrize("convert", [float, int, lambda v: torch.tensor(float(v))])
@pytest.mark.parametrize("place", PLACES)
def test_changed_state_shows_in_the_very_next_step(place, convert, check, monkeypatch):
    monkeypatch.setattr(Holder, "on_class", 1.0)
    monkeypatch.setattr(sys.modules[__name__], "GLOBAL", 1.0)
    config.value, model = 1.0, Holder()
    check(model)
    for value in range(3, 28):
        PLACES[place](model, convert(value))
        assert check(model) <= 3


def test_closures_arrays_growth_and_writes_in_place(check):
    number, tensor, array, terms = 1.0, torch.ones(2), np.ones(2, "float32"), [1.0]

    def model():
        pull(number * tensor * torch.from_numpy(array) * sum(terms))

    check(model)
    number = 3.0
    check(model)
    tensor.mul_(2)
    check(model)
    array[0] = 5
    check(model)
    terms.append(2.0)
    check(model)
    tensor = torch.ones(())
    check(model)


def test_a_handlers_setting(check):
    handler = poutine.scale(scale=1.0)
    model = handler(pull)
    check(model, 3.0)
    handler.scale = 4.0
    check(model, 3.0)


def test_modes_hooks_marks_and_parameters(check):
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5), nn.Linear(2, 2))

    def model():
        pull(pyro.module("net", net)(torch.ones(9, 2)).sum(0))

    check(model)
    net[1].p = 0.1
    check(model)
    net.eval()
    check(model)
    net[0].bias.requires_grad_(False)
    check(model)
    net[2].register_forward_hook(lambda module, args, output: 2 * output)
    check(model)
    net[2].weight.register_hook(lambda grad: 3 * grad)
    check(model)
    net.append(nn.Linear(2, 2))
    check(model)
    keep_float32(net)
    pyro.clear_param_store()
    net[0].weight = nn.Parameter(torch.ones(2, 2))
    check(model)


def test_a_cleared_loaded_or_edited_store(no_inductor):
    svi = SVI(pull, no_guide, SGD({"lr": 0.1}), elbo := AmpTraceELBO(compile="strict"))
    first = svi.step(1.0)
    changes = [
        pyro.clear_param_store,
        lambda: pyro.get_param_store().__setitem__("p", torch.full((2,), 0.5)),
        lambda: pyro.get_param_store().set_state(
            {"params": {"p": torch.full((2,), 0.5, requires_grad=True)}, "constraints": {}}
        ),
    ]
    for change in changes:
        change()
        assert svi.step(1.0) == first and store()["p"].tolist() == pytest.approx([0.58] * 2)
    assert elbo.compile_status.compiled and elbo.compile_status.compilations == 1


def test_scratch_attributes_are_no_obstacle(check):
    notes = types.SimpleNamespace()

    def model():
        notes.target = pyro.param("q", torch.ones(2)) * 3
        pull(notes.target)

    assert [check(model) for _ in range(20)] == [1] * 20


def _branch(state):
    pull(float(pyro.param("p", torch.ones(2)).detach().sum()))


REFUSED = {
    "tensor's value": _branch,
    "Python or NumPy": lambda state: pull(
        pyro.param("p", torch.ones(2)).detach().numpy().sum().item()
    ),
    "Python's or NumPy's": lambda state: pull(1.0 + (random.random() < 2)),
    "NumPy's random": lambda state: pull(np.random.rand()),
    "random numbers": lambda state: pull(state.generator.random()),
    "advances an iterator": lambda state: pull(next(state.batches)),
    "changes Python state, 'log'": lambda state: (state.log.append(1), pull(len(state.log))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_compiled_runs_eagerly(cause, no_inductor):
    def run(elbo):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        state = types.SimpleNamespace(
            batches=iter(range(9)), log=[], generator=np.random.default_rng(0)
        )
        svi = SVI(REFUSED[cause], no_guide, SGD({"lr": 0.01}), elbo)
        return [svi.step(state) for _ in range(6)]

    with pytest.warns(PyroAmpWarning, match=f"{cause}.*test_guards.py:[0-9]+") as caught:
        losses = run(elbo := AmpTraceELBO(compile=True))
    assert (
        len(caught) == 1
        and not elbo.compile_status.compiled
        and cause in elbo.compile_status.reason
    )
    assert losses == pytest.approx(run(Trace_ELBO()))
    with pytest.raises(CompileError, match=cause):
        run(AmpTraceELBO(compile="strict"))


@pytest.mark.parametrize("compile", [True, "auto"])
def test_what_no_guard_sees_is_caught_by_the_periodic_check(compile, no_inductor, monkeypatch):
    monkeypatch.setattr(trust, "unknown_part", lambda value: None)
    target = ctypes.c_double(1)
    model = lambda: pull(target.value)  # noqa: E731
    elbo = AmpTraceELBO(compile=compile)
    for _ in range(12):
        elbo.loss_and_grads(model, no_guide)
    target.value = 5
    with pytest.warns(PyroAmpWarning, match="no guard can see"):
        losses = [elbo.loss_and_grads(model, no_guide) for _ in range(40)]
    assert losses[-1] == pytest.approx(Trace_ELBO().loss(model, no_guide))


def test_a_step_that_keeps_changing_ends_up_eager(no_inductor):
    def model(value):
        pull(1 + float(value))

    elbo = AmpTraceELBO(compile=True)
    for _ in range(5):
        assert_matches_stock(elbo, model, no_guide, 0.0)
    with pytest.warns(PyroAmpWarning, match="keeps changing") as caught:
        for step in range(30):
            assert_matches_stock(elbo, model, no_guide, step / 20)
    assert len(caught) == 1 and elbo.compile_status.compilations <= 3
    elbo.loss_and_grads(model, no_guide, 0.0)
    assert elbo.compile_status.compiled


def test_outer_handlers(no_inductor):
    elbo = AmpTraceELBO(compile=True)
    plain = elbo.loss_and_grads(pull, no_guide, 3.0)
    with pytest.warns(PyroAmpWarning, match="inside a Pyro handler"), poutine.scale(scale=2.0):
        assert elbo.loss_and_grads(pull, no_guide, 3.0) == pytest.approx(2 * plain)


def test_a_wrong_compilation_is_not_used(monkeypatch):
    def miscompile(graph):
        code = REPLAY.compile(graph)
        return types.SimpleNamespace(
            run=lambda inputs: (0, [1.1 * output for output in code.run(inputs)[1]]),
            optimize=code.optimize,
            release_memory=code.release_memory,
        )

    monkeypatch.setattr(tiers, "BACKENDS", [REPLAY._replace(name="bad", compile=miscompile)])
    with pytest.warns(PyroAmpWarning, match="the bad back end disagrees"):
        assert_matches_stock(elbo := AmpTraceELBO(compile="strict"), pull, no_guide, 3.0)
    assert elbo.compile_status.backend == "replay"


def test_users_are_told_of_a_long_compilation(c_backend, capsys, monkeypatch):
    monkeypatch.setattr(tiers, "_LONG_GRAPH", 10)
    assert_matches_stock(AmpTraceELBO(compile="strict"), pull, no_guide, 3.0)
    assert "compiling the step" in capsys.readouterr().err


@pytest.mark.slow
def test_without_a_compiler_it_replays(tmp_path):
    script = """
import sys, pyro, pytest, torch, pyro_amp
def model():
    pyro.factor("f", -(pyro.param("p", torch.ones(())) - 3).square())
elbo = pyro_amp.AmpTraceELBO(compile=True)
svi = pyro_amp.SVI(model, lambda: None, pyro_amp.optim.SGD({"lr": 0.1}), elbo)
with pytest.warns(pyro_amp.PyroAmpWarning, match="slower back end.*compiler"):
    svi.fit(10**6, callback=lambda step, loss: step == 200, progress=False)
print(pyro.param("p").item(), elbo.compile_status.backend, "torch._dynamo" in sys.modules)
"""
    output = run_python("-c", script, CC="no-such-compiler", PYRO_AMP_CACHE_DIR=str(tmp_path))
    value, *rest = output.split()
    assert float(value) == pytest.approx(3) and rest == ["replay", "False"]
