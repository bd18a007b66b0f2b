"""Eager programs that a recording could get wrong. Each must follow stock Pyro, compiled."""

import copy
import ctypes
import functools
import math
import operator
import sys
import threading
import types
import weakref

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal, AutoNormalMessenger
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from pyro_amp import SVI, AmpTraceELBO, AmpTraceEnumELBO, PyroAmpWarning, optim
from pyro_amp.jit.state import trust
from tests.helpers import no_guide, store, values

pytestmark = pytest.mark.usefixtures("no_inductor")


def observe(scale):
    loc = pyro.param("loc", torch.tensor(0.0))
    pyro.sample("x", dist.Normal(loc, scale).expand([4]).to_event(1), obs=torch.ones(4))


def stepping(model, arguments=lambda index: ()):
    """A program that only takes steps."""

    def program(make):
        svi = make(model)
        return lambda index: svi.step(*arguments(index))

    return program


def follows_stock(program, steps=20, most_graphs=3, compile="strict"):
    """`program(make_svi)` gives a function that takes one step, and may return anything."""
    runs, elbo = [], AmpTraceELBO(compile=compile)
    for runner, library, loss in (pyro.infer.SVI, pyro.optim, Trace_ELBO()), (SVI, optim, elbo):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        sgd = library.SGD({"lr": 0.01})
        step = program(functools.partial(runner, guide=no_guide, optim=sgd, loss=loss))
        runs.append(([step(index) for index in range(steps)], values(), torch.rand(())))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)
    status = elbo.compile_status
    assert (status.compiled or compile is True) and status.compilations <= most_graphs
    return status


@pytest.mark.parametrize("in_place", [False, True])
def test_clamping_through_data(in_place, c_backend):
    def model():
        scale = pyro.param("scale", torch.tensor(2.0))
        if in_place:
            scale.data.clamp_(min=1.9)
        else:
            scale.data = scale.data.clamp(min=1.9)
        observe(scale)

    follows_stock(stepping(model), most_graphs=1)


def test_tensors_left_in_attributes():
    class Model:
        def __call__(self, refresh):
            if refresh:
                self.scale = 1.0 + pyro.param("loc", torch.tensor(0.0)).detach().abs()
            observe(self.scale)
            self.notes = {"double": 2 * pyro.param("loc"), "size": self.scale.item()}

    def program(make):
        svi = make(model := Model())
        return lambda index: (svi.step(index % 5 == 0), model.notes)

    follows_stock(program)


def test_a_stored_alias_of_a_parameter_moves_with_it(c_backend):
    def program(make):
        def model():
            observe(1 + notes.loc.abs())
            notes.loc = pyro.param("loc").detach()

        notes, svi = types.SimpleNamespace(loc=torch.zeros(())), make(model)
        return lambda _: svi.step()

    follows_stock(program)


def test_an_object_left_for_later_steps_is_refused():
    def program(make):
        def model(refresh):
            if refresh:
                notes.noise = dist.Normal(0.0, 1 + pyro.param("loc", torch.tensor(0.0)).detach())
            observe(notes.noise.scale)

        notes, svi = types.SimpleNamespace(), make(model)
        return lambda index: svi.step(index % 3 == 0)

    with pytest.warns(PyroAmpWarning, match="'noise'"):
        follows_stock(program, compile=True)


def test_annealing_on_a_count_in_the_model():
    def program(make):
        def model():
            nonlocal count
            count += 1
            with poutine.scale(scale=min(1.0, count / 10)):
                observe(1.0)

        count, svi = 0, make(model)
        return lambda _: (svi.step(), count)

    follows_stock(program)


def test_annealing_on_steps_taken(c_backend):
    def model():
        observe(10.0 if svi.steps_taken < 200 else 1.0 + svi.steps_taken / 400)

    svi = SVI(model, no_guide, optim.SGD({"lr": 0.0}), AmpTraceELBO(compile="strict"))
    scales = torch.tensor([10.0 if step < 200 else 1 + step / 400 for step in range(400)])
    expected = -4 * dist.Normal(0.0, scales).log_prob(torch.ones(()))
    torch.testing.assert_close(torch.tensor(svi.fit(400, progress=False)), expected)
    assert svi.report.compile_status.compiled


NUMBERS = {
    "negative power": lambda k: 1.0 + 2 ** -(k // 8),
    "timestamp": lambda k: (1.7e9 + k + 0.5) - 1.7e9,
    "floor and modulo": lambda k: 5 + (-k) // 7 + (-k) % 3,
    "isinstance": lambda k: 2.0 if isinstance(k, int) and not torch.is_tensor(k) else 1.0,
    "rounding": lambda k: 1 + round(k / 2) + math.floor(k / 3),
    "integer tensor": lambda k: (torch.tensor([3]) * (k + 1) / 7).sum(),
    "lookup": lambda k: dict.fromkeys(range(1, 9), 3.0).get(k // 10, 1.0),
    "text": lambda k: float(len(f"{k // 10 * 1000}")),
    "numpy": lambda k: float(np.exp(k // 10) * np.float32(0.5)),
    "copied": lambda k: copy.deepcopy(k // 10) + 1.0,
    "no aliasing": lambda k: [j := k, j := j + 1, k + j][-1] / 9,
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_changing_number_acts_as_itself(name):
    def model(epoch):
        observe(NUMBERS[name](epoch))

    follows_stock(lambda make: make(model).step)


def test_a_number_whose_type_is_tested_is_baked_in():
    def model(weight):
        observe(weight if type(weight) is float else 9.0)

    follows_stock(stepping(model, lambda index: (1.0 + index // 10,)))


class Config:
    __slots__ = ("__weakref__", "scale")

    def __init__(self, scale):
        self.scale = scale


def _imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "a_config", module := types.ModuleType("a_config"))

    def read():
        import a_config

        return a_config.scale

    return read, functools.partial(setattr, module, "scale")


def _cached(monkeypatch):
    def change(scale):
        monkeypatch.setenv("SCALE", str(scale))
        config.cache_clear()
        config()

    config = functools.lru_cache(lambda: Config(float(sys.modules["os"].getenv("SCALE"))))
    return lambda: config().scale, change


def _weak(monkeypatch):
    reference = weakref.ref(config := Config(1.0))
    return lambda: reference().scale, functools.partial(setattr, config, "scale")


def _reloaded(monkeypatch):
    def read():
        pass

    return read, lambda scale: setattr(read, "__code__", eval(f"lambda: {scale}").__code__)


def _thread_local(monkeypatch):
    local = threading.local()
    return lambda: local.scale, functools.partial(setattr, local, "scale")


def _matched(monkeypatch):
    def read():
        match config:
            case Config(scale=found):
                return found

    config = Config(1.0)
    return read, functools.partial(setattr, config, "scale")


def _getter(monkeypatch):
    config, get = Config(1.0), operator.attrgetter("scale")
    return lambda: get(config), functools.partial(setattr, config, "scale")


def _view(monkeypatch):
    table = {"scale": 1.0}
    proxy, view = types.MappingProxyType(table), table.values()
    return lambda: proxy["scale"] + sum(view), functools.partial(table.__setitem__, "scale")


def _order(monkeypatch):
    def rotate(scale):
        table[key] = table.pop(key := next(iter(table)))

    table = {"a": 1.0, "b": 2.0, "c": 3.0}
    return lambda: list(table.values())[0], rotate


def _in_arrays(monkeypatch):
    def change(scale):
        objects[0].scale = row["scale"] = scale

    objects, row = np.array([Config(1.0)]), np.ones(1, [("scale", float)])[0]
    return lambda: objects[0].scale * float(row["scale"]), change


PLACES = [_imported, _cached, _weak, _reloaded, _thread_local, _matched, _getter, _view, _order]


@pytest.mark.parametrize("place", [*PLACES, _in_arrays])
def test_state_behind_an_indirection_shows_at_once(place, monkeypatch):
    def program(make):
        read, change = place(monkeypatch)
        svi = make(lambda: observe(read()))
        return lambda index: svi.step() if index % 7 else (change(1.0 + index), svi.step())[1]

    follows_stock(program)


def test_data_that_is_not_read_is_not_watched():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.data, self.rows, self.log = np.zeros(5), list(range(300_000)), []

        def forward(self, array):
            data = self.data
            observe(len(data) + array.shape[0] + self.rows[-1] / 1e5)

    model, array, elbo = Model(), np.zeros(3), AmpTraceELBO(compile="strict")
    for step in range(30):  # Each change that a guard saw would be a capture, and they are few.
        model.data[0] = array[0] = model.rows[0] = step
        model.log.append(elbo.loss_and_grads(model, no_guide, array))
    model.data = np.zeros(6)
    expected = Trace_ELBO().loss(model, no_guide, array)
    assert elbo.loss_and_grads(model, no_guide, array) == pytest.approx(expected)
    assert elbo.compile_status.compiled


@pytest.mark.parametrize("particles", [1, 2])
def test_gradient_hooks_run_on_every_step(particles):
    def model():
        observe(pyro.sample("scale", dist.LogNormal(0.0, 1.0)))

    runs = []
    for elbo in Trace_ELBO(particles), AmpTraceELBO(particles, compile="strict"):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        svi, seen = SVI(model, AutoNormal(model), optim.SGD({"lr": 0.01}), elbo), []
        svi.step()
        store()["loc"].register_hook(lambda g, seen=seen: seen.append(g.item()) or g.clamp(min=-1))
        store()["loc"].register_post_accumulate_grad_hook(lambda p, s=seen: s.append(p.grad.item()))
        svi.fit(10, progress=False)
        runs.append((seen, values()))
    assert len(seen) == 20 * particles and elbo.compile_status.compiled
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_rng_state()
        return x * torch.rand_like(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng():
            torch.set_rng_state(ctx.state)
            return grad * torch.rand_like(grad)


@pytest.mark.parametrize(
    "apply",
    [
        lambda body, x: checkpoint(body, x, use_reentrant=False),
        lambda body, x: checkpoint(body, x.clone().requires_grad_(), use_reentrant=True),
        lambda body, x: NoisyBackward.apply(body(x)),
    ],
)
def test_random_state_that_is_restored(apply, backend):
    def program(make):
        body, head = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Tanh()), nn.Linear(8, 1)
        nn.init.zeros_(head.weight)  # It hides what the body does from the first step.

        def model(x):
            pyro.module("body", body), pyro.module("head", head)
            pyro.sample("y", dist.Normal(head(apply(body, x)), 1.0).to_event(2), obs=3 * x[:, :1])

        svi, x = make(model), torch.randn(16, 4)
        return lambda _: svi.step(x)

    follows_stock(program, steps=8, most_graphs=1)


def test_a_seed_set_in_the_model_is_refused():
    def model():
        torch.manual_seed(3)
        observe(1 + torch.rand(()))

    with pytest.warns(PyroAmpWarning, match="random seed"):
        follows_stock(stepping(model), compile=True)


def test_an_argument_that_leaves_its_range_raises():
    def model():
        chance = pyro.param("chance", torch.tensor(0.5))
        pyro.sample("y", dist.Bernoulli(chance), obs=torch.ones(()))

    svi = SVI(model, no_guide, optim.Adam({"lr": 0.1}), elbo := AmpTraceELBO(compile="strict"))
    with pytest.raises(ValueError, match="Interval"):
        for _ in range(20):
            svi.step()
    assert 1 < pyro.param("chance") < 1.11 and elbo.compile_status.compilations == 1


def test_masked_observations_are_validated():
    def model(counts):
        fn = dist.Poisson(pyro.param("rate", torch.ones(()))).mask(torch.tensor([True, False]))
        pyro.sample("counts", fn.to_event(1), obs=counts)

    elbo = AmpTraceELBO(compile="strict")
    elbo.loss_and_grads(model, no_guide, torch.ones(2))
    assert elbo.compile_status.compiled
    with pytest.raises(ValueError, match="support"):
        elbo.loss_and_grads(model, no_guide, torch.tensor([1.5, 1.0]))


@pytest.mark.parametrize("kind", [AmpTraceELBO, AmpTraceEnumELBO])
@pytest.mark.parametrize("compile", [False, "strict"])
@pytest.mark.parametrize("by_handler", [False, True])
@pytest.mark.parametrize("missing", [math.nan, math.inf, -3.0])
def test_masked_values_never_reach_the_gradient(missing, by_handler, compile, kind):
    def model(x, mask):
        z = pyro.sample("z", dist.Normal(0.0, 10.0))
        fn = dist.LogNormal(z, 1.0)
        with pyro.plate("rows", len(x)), poutine.mask(mask=mask if by_handler else True):
            pyro.sample("x", fn if by_handler else fn.mask(mask), obs=x)

    x, guide = torch.tensor([1.0, 3.0, missing, 2.0]), AutoDelta(model)
    svi = SVI(model, guide, optim.SGD({"lr": 0.3}), kind(max_plate_nesting=1, compile=compile))
    with pyro.validation_enabled(False):
        svi.fit(12, (x, torch.tensor([True, True, False, True])), progress=False)
    assert guide.median()["z"].item() == pytest.approx(math.log(6) / 3.01, abs=1e-4)
    assert svi.report.compile_status.compiled is bool(compile)


def test_fit_checks_its_last_step_and_says_which_are_in_doubt(monkeypatch):
    def change(step, loss):
        scale.value = 1.001 if step >= 40 else 1.0

    monkeypatch.setattr(trust, "unknown_part", lambda value: None)
    scale = ctypes.c_double(1)
    model = lambda: observe(scale.value)  # noqa: E731
    svi = SVI(model, no_guide, optim.SGD({"lr": 0.01}), AmpTraceELBO(compile=True))
    with pytest.warns(PyroAmpWarning, match="no guard can see, so steps 36 to 50"):
        svi.fit(50, callback=change, progress=False)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_under_the_profiler():
    with profile(with_stack=True):
        follows_stock(stepping(lambda: observe(1.0)), steps=3)


def test_entering_a_scope_of_the_store_needs_no_new_recording():
    def program(make):
        svi, scope = make(observe), {"params": {}, "constraints": {}}

        def step(index):
            with pyro.get_param_store().scope(scope):
                return svi.step(1.0)

        return step

    follows_stock(program, steps=30)


def test_a_failed_factorisation_that_is_caught_is_a_branch():
    def model(matrix):
        try:
            observe(torch.linalg.cholesky(matrix).sum())
        except torch.linalg.LinAlgError:
            observe(5.0)

    follows_stock(stepping(model, lambda index: (torch.ones(2, 2) + torch.eye(2) * (index % 3),)))


def test_another_error_that_is_caught_is_refused():
    def model(rows):
        try:
            observe(torch.ones(2)[rows].sum())
        except IndexError:
            observe(5.0)

    with pytest.warns(PyroAmpWarning, match="catches an error"):
        follows_stock(stepping(model, lambda index: (torch.tensor([2 - index % 3]),)), compile=True)


def test_a_nan_that_python_reads():
    def model(x):
        observe(2.0 if math.isnan(x.item()) else 1.0)

    follows_stock(stepping(model, lambda index: (torch.tensor(math.nan if index < 9 else 1.0),)))


@pytest.mark.parametrize("reads", ["nothing", "arguments", "upstream values"])
def test_a_subclass_of_a_messenger_guide(reads):
    """Pyro gives the guide attributes that last only as long as its call."""

    def model(batch):
        first = pyro.sample("first", dist.Normal(0.0, 1.0))
        pyro.sample("second", dist.Normal(first, 1.0))

    class Guide(AutoNormalMessenger):
        def get_posterior(self, name, prior):
            if name == "first":
                return super().get_posterior(name, prior)
            loc = self.upstream_value("first") if reads == "upstream values" else 0.0
            if reads == "arguments":
                (batch,), _ = self.args_kwargs
                loc = batch["x"] * batch["factor"]
            return dist.Normal(loc + self.shift, 1.0)

    def program(make):
        guide, batch = Guide(model), {}
        svi = make(model, guide=guide)

        def step(index):
            guide.shift = float(index > 5)
            batch.update(x=torch.tensor(index / 7), factor=1 + (index > 12))
            return svi.step(batch)

        return step

    follows_stock(program, most_graphs=5)
