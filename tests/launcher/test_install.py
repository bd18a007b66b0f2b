"""Stock Pyro code gives stock results under `install()`, from compiled steps."""

import copy
import gc
import math
import os
import pickle
import warnings
import weakref
from unittest import mock

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, optim, poutine
from pyro.contrib import gp
from pyro.contrib.forecast import Forecaster, ForecastingModel
from pyro.infer import SVI, Trace_ELBO
from torch.distributions import constraints

import pyro_amp
from pyro_amp.launcher import report
from tests.helpers import exhaustive, store, values

pytestmark = pytest.mark.usefixtures("no_inductor")
DATA = torch.linspace(-1, 3, 8)
STEPS = 12


def model(data):
    loc = pyro.sample("loc", dist.Normal(0.0, 3.0))
    with pyro.plate("data", len(data)):
        pyro.sample("x", dist.Normal(loc, 1.0), obs=data)


def guide(data):
    scale = pyro.param("scale", torch.tensor(0.5), constraints.positive)
    pyro.sample("loc", dist.Normal(pyro.param("mean", torch.tensor(0.3)), scale))


def sgd(**clip_args):
    return optim.SGD({"lr": 0.01, "momentum": 0.5}, clip_args)


def steps(svi, count=STEPS):
    return [svi.step(DATA) for _ in range(count)]


def compiled_calls():
    return sum(tally.compiled for tally in report.tallies.values())


def assert_as_stock(program, compiled=5):
    """Its result, parameters, gradients and random state. So many calls must compile."""

    def run():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        result = program()
        return result, values(), {name: p.grad for name, p in store().items()}, torch.rand(1)

    expected = run()
    with pyro_amp.install():
        found = run()
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5, equal_nan=True)
    assert compiled_calls() >= compiled, report.lines()


OPTIMIZERS = {
    "sgd": sgd,
    "clipped": lambda: sgd(clip_norm=0.5, clip_value=0.4),
    "adam by name": lambda: optim.Adam(lambda name: {"lr": 0.1 if name == "mean" else 0.01}),
    "decaying": lambda: optim.ClippedAdam({"lr": 0.1, "lrd": 0.9, "clip_norm": 2.0}),
    "dct": lambda: optim.DCTAdam({"lr": 0.1, "lrd": 0.9, "clip_norm": 2.0}),
    "rmsprop": lambda: optim.RMSprop({"lr": 0.01}),
    "scheduled": lambda: optim.ExponentialLR(
        {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.8}
    ),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers_move_as_stock_and_keep_stock_state(make, c_backend):
    def program():
        svi, losses = SVI(model, guide, make(), Trace_ELBO()), []
        for step in range(2 * STEPS):
            losses.append(svi.step(DATA))
            if isinstance(svi.optim, optim.PyroLRScheduler) and step % 5:
                svi.optim.step()
        states = {k: v.get("optimizer", v) for k, v in svi.optim.get_state().items()}
        assert type(svi.optim).__module__.startswith("pyro.")
        return losses, {k: [v["state"], v["param_groups"][0]["lr"]] for k, v in states.items()}

    assert_as_stock(program)


def mixture(data):
    locs = pyro.param("locs", torch.tensor([-1.0, 2.0]))
    with pyro.plate("data", len(data)):
        which = pyro.sample("which", dist.Bernoulli(0.5)).long()
        pyro.sample("x", dist.Normal(locs[which], 1.0), obs=data)


def mixture_guide(data):
    with pyro.plate("data", len(data)):
        logits = pyro.param("logits", torch.zeros(len(data)))
        baseline = {"baseline": {"use_decaying_avg_baseline": True}}
        pyro.sample("which", dist.Bernoulli(logits=logits), infer=baseline)


class Doubled(Trace_ELBO):
    def loss_and_grads(self, model, guide, *args):
        loss = 2 * self.differentiable_loss(model, guide, *args)
        loss.backward()
        return loss.item()


ENUMERATED = mixture, infer.config_enumerate(mixture_guide)
LOSSES = {
    "particles": (model, guide, lambda: Trace_ELBO(3, vectorize_particles=True)),
    "mean field": (model, guide, infer.TraceMeanField_ELBO),
    "renyi": (model, guide, infer.RenyiELBO),
    "function": (model, guide, lambda: Trace_ELBO().differentiable_loss),
    "subclass": (model, guide, Doubled),
    "enumerated": (*ENUMERATED, infer.TraceEnum_ELBO),
    "baselines": (mixture, mixture_guide, infer.TraceGraph_ELBO),
    "jit": (model, guide, infer.JitTrace_ELBO),
    "jit enumerated": (*ENUMERATED, lambda: infer.JitTraceEnum_ELBO(max_plate_nesting=1)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("model, guide, loss", LOSSES.values(), ids=LOSSES)
def test_losses(model, guide, loss):
    assert_as_stock(lambda: steps(SVI(model, guide, sgd(), loss())))


@pytest.mark.parametrize("method", ["loss_and_grads", "differentiable_loss", "loss"])
def test_a_loop_that_calls_the_elbo_itself(method):
    def program():
        elbo, update, results = Trace_ELBO(retain_graph=True), sgd(), []
        for _ in range(40):
            with poutine.trace(param_only=True) as seen:
                loss = getattr(elbo, method)(model, guide, DATA)
            assert isinstance(loss, torch.Tensor if method == "differentiable_loss" else float)
            params = [site["value"] for site in seen.trace.nodes.values()]
            (loss + sum(params)).backward()
            update(leaves := [param.unconstrained() for param in params])
            infer.util.zero_grads(leaves)
            results.append(infer.util.torch_item(loss))
        return results

    assert_as_stock(program)


def test_a_gradient_that_the_program_adds_is_counted(c_backend):
    def program():
        svi = SVI(model, guide, sgd(), Trace_ELBO())
        steps(svi)
        store()["mean"].grad.data.add_(5.0)
        steps(svi, 2)
        (pyro.param("scale") * 7).backward()
        return steps(svi, 2)

    assert_as_stock(program)


def test_a_parameter_without_a_gradient_moves_on_by_its_momentum(c_backend):
    def fading(data, is_used):
        shift = pyro.param("shift", torch.tensor(1.0))
        model(data - shift if is_used else data)

    def program():
        svi = SVI(fading, lambda data, is_used: guide(data), sgd(), Trace_ELBO())
        return [svi.step(DATA, step < 3) for step in range(16)]

    assert_as_stock(program)


def test_own_methods_of_subclasses_run_in_every_step(c_backend):
    class Halving(optim.PyroOptim):
        def __call__(self, params):
            for param in params:
                param.grad /= 2
            super().__call__(params)

    class Counting(SVI):
        count = 0

        def step(self, *args):
            self.count += 1
            return super().step(*args) + self.count

    update = lambda: Halving(torch.optim.SGD, {"lr": 0.02})  # noqa: E731
    assert_as_stock(lambda: steps(Counting(model, guide, update(), Trace_ELBO())))


@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize("kind, name", [(SVI, "step"), (optim.PyroOptim, "__call__")])
def test_another_patch_of_pyro_runs_in_every_step(kind, name, comes_first, c_backend):
    if not comes_first:
        pyro_amp.install()
    with mock.patch.object(kind, name, autospec=True, side_effect=vars(kind)[name]) as patch:
        pyro_amp.install()
        steps(SVI(model, guide, sgd(), Trace_ELBO()))
    assert patch.call_count == STEPS and compiled_calls()


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_loss_that_has_been_compiled_can_still_be_traced():
    def program():
        elbo = Trace_ELBO()
        fixed = lambda data: pyro.sample("loc", dist.Normal(0.0, 1.0))  # noqa: E731
        loss = lambda data: elbo.differentiable_loss(model, fixed, data)  # noqa: E731
        for _ in range(STEPS):
            loss(DATA)
        return torch.jit.trace(loss, DATA, check_trace=False)(DATA + 1)

    assert_as_stock(program)


def test_state_that_was_loaded_is_used(c_backend):
    def program():
        steps(first := SVI(model, guide, OPTIMIZERS["scheduled"](), Trace_ELBO()))
        first.optim.step()
        second = SVI(model, guide, OPTIMIZERS["scheduled"](), Trace_ELBO())
        second.optim.set_state(copy.deepcopy(first.optim.get_state()))
        return steps(second, 3)

    assert_as_stock(program)


def test_a_held_out_loss_does_not_cost_the_step_its_graph():
    with pyro_amp.install():
        steps(svi := SVI(model, guide, sgd(), Trace_ELBO()))
        before = compiled_calls()
        svi.evaluate_loss(DATA)
        steps(svi)
    assert compiled_calls() == before + STEPS


def test_a_counter_named_like_a_builtin_does_not_cost_the_step_its_graph():
    class Trainer:
        def model(self, data):
            for layer in self.layers:  # torch calls `iter` for this.
                model(layer(data))

    with pyro_amp.install():
        (trainer := Trainer()).layers = torch.nn.ModuleList([torch.nn.Tanh()])
        svi = SVI(trainer.model, guide, sgd(), Trace_ELBO())
        for trainer.iter in range(STEPS):  # noqa: B020
            svi.step(DATA)
    assert compiled_calls() == STEPS - 3


def test_our_svi_can_load_and_evaluate_a_stock_elbo(tmp_path):
    with pyro_amp.install():
        svi = pyro_amp.SVI(model, guide, sgd(), Trace_ELBO())
        steps(svi, 1)
        svi.save(tmp_path / "fit.pt")
        saved = values()
        pyro.clear_param_store()
        svi.load(tmp_path / "fit.pt")
        svi.evaluate_loss(DATA)
    assert values() == saved


def test_a_step_that_is_not_finite_does_what_it_does_in_pyro(c_backend):
    def program():
        svi = SVI(model, guide, sgd(), Trace_ELBO())
        with pyro.validation_enabled(False):
            steps(svi)
            with pytest.warns(UserWarning, match="Encountered NaN"):
                losses = [svi.step(DATA * math.nan), *steps(svi, 2)]
        assert pyro.param("mean").isnan()
        return losses

    assert_as_stock(program)


def test_errors_are_pyros():
    def message():
        svi = SVI(model, guide, sgd(), Trace_ELBO())
        steps(svi)
        with pytest.raises(ValueError) as caught:
            svi.step(DATA * math.nan)
        return str(caught.value), getattr(caught.value, "__notes__", None)

    expected = message()
    with pyro_amp.install():
        assert message() == expected
    assert compiled_calls()


@pytest.mark.parametrize(
    "context", [lambda: poutine.scale(scale=3.0), lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_a_context_around_a_step_is_obeyed(context):
    def layered(data):
        model((data[None] @ (torch.eye(8) / 3))[0].float())

    def program():
        svi = SVI(layered, guide, sgd(), Trace_ELBO())
        steps(svi)
        with context():
            return steps(svi)

    assert_as_stock(program)


def test_objects_outlive_install_and_uninstall():
    methods = lambda: [dict(vars(kind)) for kind in (SVI, Trace_ELBO, optim.PyroOptim)]  # noqa: E731
    before, environment = methods(), dict(os.environ)
    earlier = SVI(model, guide, sgd(), Trace_ELBO())
    with pyro_amp.install():
        with pyro_amp.install():
            later = SVI(model, guide, sgd(), Trace_ELBO())
        steps(earlier)
        assert (count := compiled_calls())
    steps(earlier), steps(later)
    assert (compiled_calls(), methods(), dict(os.environ)) == (count, before, environment)


def test_pickles_and_copies_hold_nothing_of_ours():
    with pyro_amp.install():
        svi, elbo = SVI(model, guide, optim.Adam({}), Trace_ELBO()), Trace_ELBO()
        steps(svi)
        elbo.loss(model, guide, DATA)
        data = pickle.dumps((svi, elbo, svi.optim.get_state(), pyro.get_param_store().get_state()))
        twin = copy.copy(svi)
        twin.optim = optim.SGD({"lr": 0.0})
        before = values()
        steps(twin)
    assert values() == before
    assert b"pyro_amp." not in data and b"_pyro_amp" in data
    assert steps(pickle.loads(data)[0], 1)


def test_a_dropped_model_is_freed():
    class Owner:
        def model(self, data):
            model(data)

    with pyro_amp.install():
        owner = Owner()
        owner.svi = SVI(owner.model, guide, sgd(), Trace_ELBO())
        steps(owner.svi)
        link = weakref.ref(owner)
        del owner
        gc.collect()
        assert compiled_calls() and link() is None


def test_our_own_losses_keep_their_settings():
    with pyro_amp.install():
        for loss in (
            pyro_amp.AmpTraceELBO(compile=False),
            pyro_amp.AmpLoss(Doubled(), compile=False),
        ):
            steps(SVI(model, guide, sgd(), loss))
            loss.loss(model, guide, DATA)
    assert not report.tallies


def test_many_short_fits_are_not_each_recorded():
    with pyro_amp.install():
        for _ in range(4):
            steps(SVI(model, guide, sgd(), Trace_ELBO()))
        assert compiled_calls() == STEPS - 3
        steps(SVI(model, guide, sgd(), Trace_ELBO()), 50)
    assert compiled_calls() > 2 * STEPS


def test_an_untested_pyro_gets_one_warning_and_no_patch(monkeypatch):
    monkeypatch.setattr(pyro, "__version__", "1.9.77")
    stock = SVI.step
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pyro_amp.install(), pyro_amp.install()
    assert SVI.step is stock
    assert ["Pyro 1.9.77" in str(warning.message) for warning in caught] == [True]


def test_the_report_has_the_cause_and_the_line():
    def chatty(data):
        os.getpid()
        model(data)

    with pyro_amp.install():
        steps(SVI(chatty, guide, sgd(), Trace_ELBO()))
    (line,) = report.lines()
    assert f"chatty: 0 of {STEPS} steps compiled" in line and "getpid" in line
    assert f"{__file__}:{chatty.__code__.co_firstlineno + 1}" in line


def test_verifying_changes_no_result_and_gives_the_difference(monkeypatch, c_backend):
    monkeypatch.setenv(report.VERIFY, "1")
    data = torch.linspace(-1, 3, 500)  # So many that C sums them in another order.

    def program():
        svi = SVI(model, guide, optim.Adam({"lr": 0.01}), Trace_ELBO())
        return [svi.step(data) for _ in range(40)]

    assert_as_stock(program)
    (tally,) = report.tallies.values()
    assert tally.comparisons == 4 and 0 < tally.loss_difference + tally.gradient_difference < 1e-5
    assert "largest relative difference" in report.lines()[0]


def test_verifying_shows_a_graph_that_is_wrong(monkeypatch):
    def unseen(data):
        model(data + torch.distributions.utils.hidden())

    shift = [0.0]  # Trusted code is not watched, so no guard sees this.
    hidden = eval("lambda: shift[0]", {"__name__": "torch.hidden", "shift": shift})
    monkeypatch.setattr(torch.distributions.utils, "hidden", hidden, raising=False)
    monkeypatch.setenv(report.VERIFY, "1")
    with pyro_amp.install():
        steps(svi := SVI(unseen, guide, sgd(), Trace_ELBO()))
        shift[0] = 2.0
        with pytest.warns(pyro_amp.PyroAmpWarning, match="no guard can see"):
            steps(svi)
    (tally,) = report.tallies.values()
    assert tally.loss_difference > 0.1 and tally.gradient_difference > 0.1


def test_the_notebook_extension_reports_when_it_is_unloaded(capsys):
    pyro_amp.load_ipython_extension(None)
    svi = SVI(poutine.scale(poutine.reparam(model, {}), 2.0), guide, sgd(), Trace_ELBO())
    steps(svi)
    pyro_amp.unload_ipython_extension(None)
    steps(svi)
    assert capsys.readouterr().err.startswith(f"pyro_amp: {__name__}.model: 9 of {STEPS} steps")
    assert not report.tallies


def test_gp_train():
    def program():
        process = gp.models.GPRegression(DATA, DATA.sin(), gp.kernels.RBF(1))
        return gp.util.train(process, num_steps=2 * STEPS)

    assert_as_stock(program)


@pytest.mark.parametrize(
    "options", [{}, exhaustive({"time_reparam": "haar"}), {"dct_gradients": 1}]
)
def test_forecaster(options, c_backend):
    class Level(ForecastingModel):
        def model(self, zero_data, covariates):
            with self.time_plate:
                drift = pyro.sample("drift", dist.Normal(zero_data, 0.5).to_event(1))
            self.predict(dist.Normal(0.0, 1.0), drift.cumsum(-2))

    def program():
        data, covariates = DATA[:, None], torch.zeros(10, 0)
        forecaster = Forecaster(Level(), data, covariates[:8], num_steps=2 * STEPS, **options)
        return forecaster.losses, forecaster(data, covariates, num_samples=3)

    assert_as_stock(program)
