"""`AmpLoss` gives what the loss that it wraps would."""

import copy
import math
import pickle
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.contrib import gp
from pyro.infer.autoguide import AutoNormal

import pyro_amp
from pyro_amp import SVI, AmpLoss, AmpTraceELBO
from tests.helpers import (
    LOW,
    assert_matches_stock,
    exhaustive,
    loss_and_grads,
    no_guide,
    relative_error,
    store,
    values,
)
from tests.precision.test_loss_scale import problem
from tests.zoo import EXAMPLES, ZOO, regression, regression_data

pytestmark = pytest.mark.usefixtures("no_inductor")
VECTORISED = {"num_particles": 4, "vectorize_particles": True, "max_plate_nesting": 1}


def by_hand(model, guide, *args):
    guide_trace = poutine.trace(guide).get_trace(*args)
    model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(*args)
    return guide_trace.log_prob_sum() - model_trace.log_prob_sum()


class Tempered(infer.Trace_ELBO):
    """Has a setting that the training loop changes, and clips its own gradients."""

    heat = 1.0

    def loss_and_grads(self, model, guide, *args):
        loss = self.heat * self.differentiable_loss(model, guide, *args)
        torch.autograd.backward([loss])
        for param in guide.parameters():
            param.grad = param.grad.clamp(-20, 20)
        return loss.item()


class DoubledJit(infer.JitTrace_ELBO):
    def differentiable_loss(self, *args):
        return 2 * super().differentiable_loss(*args)


def regression_case():
    return regression, AutoNormal(regression), regression_data()


def run(build, loss, runner=infer.SVI, between=lambda step: None):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    model, guide, args = build()[:3]
    library = pyro_amp.optim if runner is SVI else pyro.optim
    svi, losses = runner(model, guide, library.SGD({"lr": 1e-3}), loss), []
    for step in range(6):
        between(step)
        losses.append(svi.step(*args))
    return torch.tensor(losses), values()


def assert_same_run(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


LOSSES = {
    "trace": (infer.Trace_ELBO, regression_case),
    "particles": (partial(infer.TraceMeanField_ELBO, num_particles=2), regression_case),
    "renyi": (partial(infer.RenyiELBO, alpha=0.5, num_particles=3), regression_case),
    "tail_adaptive": (partial(infer.TraceTailAdaptive_ELBO, **VECTORISED), regression_case),
    "wake_sleep": (partial(infer.ReweightedWakeSleep, max_plate_nesting=1), ZOO["score_function"]),
    "enumerated": (infer.TraceEnum_ELBO, ZOO["enumerated_in_the_guide"]),
    "baselines": (
        partial(infer.TraceGraph_ELBO, num_particles=2),
        EXAMPLES["mixture_with_baselines"],
    ),
    "messenger": (infer.Trace_ELBO, ZOO["messenger_guide"]),
    "subclass": (Tempered, regression_case),
    "frozen_kernel": (
        lambda: infer.Trace_MMD(gp.kernels.RBF(1), num_particles=3, max_plate_nesting=1),
        ZOO["eight_schools"],
    ),
    "function": (lambda: by_hand, regression_case),
    "method": (lambda: infer.TraceEnum_ELBO().differentiable_loss, ZOO["enumerated_mixture"]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_seed_gives_the_wrapped_losss_run(name):
    make, build = LOSSES[name]
    expected = run(build, make())
    assert_same_run(run(build, AmpLoss(make())), expected)
    for runner in (infer.SVI, SVI):
        loss = AmpLoss(make(), compile="strict")
        assert_same_run(run(build, loss, runner), expected)
        # The subclass uses `.grad`, which Pyro's SVI has filled from the second step on.
        graphs = 1 + (name == "subclass" and runner is infer.SVI)
        assert loss.compile_status.compiled and loss.compile_status.compilations == graphs


@pytest.mark.parametrize("name", ["tail_adaptive", exhaustive("wake_sleep")])
def test_odd_results_survive_the_fused_update(name, c_backend):
    make, build = LOSSES[name]
    assert_same_run(run(build, AmpLoss(make(), compile="strict"), SVI), run(build, make()))


@pytest.mark.parametrize("kind", ["Trace_ELBO", "TraceGraph_ELBO", "TraceMeanField_ELBO"])
def test_a_jit_loss_runs_as_its_plain_class(kind):
    loss = AmpLoss(getattr(infer, f"Jit{kind}")(), compile="strict")
    assert_same_run(run(regression_case, loss), run(regression_case, getattr(infer, kind)()))


def test_a_subclass_of_a_jit_loss_keeps_its_own_methods():
    loss = AmpLoss(DoubledJit().differentiable_loss, compile="strict")
    expected = run(regression_case, lambda *args: 2 * by_hand(*args))
    assert_same_run(run(regression_case, loss), expected)


@pytest.mark.parametrize("is_set_on_ours", [False, True])
def test_a_changed_setting_counts_from_the_next_step(is_set_on_ours):
    def change(loss):
        def between(step):
            loss.heat, loss.num_particles = 1 / (1 + step), 1 + (step > 3)

        return between

    stock, wrapped = Tempered(), Tempered()
    ours = AmpLoss(wrapped, compile="strict")
    found = run(regression_case, ours, between=change(ours if is_set_on_ours else wrapped))
    assert_same_run(found, run(regression_case, stock, between=change(stock)))
    assert ours.num_particles == wrapped.num_particles == 2


@pytest.mark.parametrize("runner", [infer.SVI, SVI])
def test_a_frozen_parameter_stays_itself(runner, c_backend):
    def model():
        gap = pyro.param("free", torch.tensor(0.0)) - pyro.param("frozen", torch.tensor(1.0))
        pyro.factor("pull", -gap.square())

    pyro_amp.materialize(model, no_guide)["frozen"].requires_grad_(False)
    optim = pyro_amp.optim.SGD({"lr": 0.25})
    svi = runner(model, no_guide, optim, AmpLoss(infer.Trace_ELBO(), compile="strict"))
    assert [svi.step() for _ in range(4)] == pytest.approx([1, 1 / 4, 1 / 16, 1 / 64])
    assert set(optim.optim_objs) <= set(store().values())


def test_a_loss_that_assigns_gradients_itself(local_params):
    class Signs(infer.Trace_ELBO):
        def loss_and_grads(self, model, guide, *args):
            loss, params = self.differentiable_loss(model, guide, *args), list(guide.parameters())
            for param, grad in zip(params, torch.autograd.grad(loss, params)):
                param.grad = 10 * grad.sign()
            return loss.item()

    expected = run(regression_case, Signs(), SVI)
    assert_same_run(run(regression_case, AmpLoss(Signs(), compile="strict"), SVI), expected)


def test_a_functions_closure_is_watched():
    def attempt(wrap):
        weight = [1.0]

        def between(step):
            weight[0] = 1 / (1 + step)

        return run(regression_case, wrap(lambda *args: weight[0] * by_hand(*args)), SVI, between)

    assert_same_run(attempt(partial(AmpLoss, compile="strict")), attempt(lambda loss: loss))


@pytest.mark.parametrize("compile", [False, "strict"])
@pytest.mark.parametrize("loss", [infer.TraceGraph_ELBO(), by_hand], ids=["elbo", "function"])
@pytest.mark.parametrize("dtype", LOW)
def test_low_precision_leaves_true_gradients(dtype, loss, compile):
    model, guide, x, _ = problem(plate_scale=1e3)
    ours = AmpLoss(loss, dtype=dtype, compile=compile)
    ours.load_state_dict({"scale": 2.0**20, "clean_steps": 0})
    for _ in range(2):
        grads = assert_matches_stock(ours, model, guide, x, tolerance=0.02)
    assert relative_error(*grads) > 1e-5, "it did not run low"
    assert (ours.state_dict()["scale"] < 1) == (dtype is torch.float16)


@pytest.mark.parametrize("compile", [False, "strict"])
@pytest.mark.parametrize("loss", [infer.TraceGraph_ELBO(), by_hand], ids=["elbo", "function"])
def test_a_masked_nan_stays_out_of_the_gradient(loss, compile):
    def model(y):
        loc = pyro.param("loc", torch.tensor(0.5))
        with pyro.plate("rows", 3), poutine.mask(mask=y.isfinite()):
            pyro.sample("y", dist.Normal(loc, 1.0, validate_args=False), obs=y)

    ours, y = AmpLoss(loss, compile=compile), torch.tensor([1.0, math.nan, 3.0])
    for _ in range(2):
        assert loss_and_grads(ours, model, no_guide, y)[1]["loc"].item() == pytest.approx(-3.0)


def test_gradients_add_to_those_that_are_there():
    model, guide, args = regression_case()
    pyro_amp.materialize(model, guide, args)
    ours = AmpLoss(infer.RenyiELBO(), compile="strict")
    once = loss_and_grads(ours, model, guide, *args)[1]
    pyro.set_rng_seed(1)
    ours.loss_and_grads(model, guide, *args)
    torch.testing.assert_close({k: param.grad / 2 for k, param in store().items()}, once)


def test_a_run_with_baselines_resumes_exactly(tmp_path):
    def start():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        program = EXAMPLES["mixture_with_baselines"]()
        loss = program.our_loss(compile="strict")
        return SVI(program.model, program.guide, pyro_amp.optim.Adam({}), loss), program.args

    svi, args = start()
    svi.fit(4, args, progress=False)
    svi.save(tmp_path / "run.pt")
    expected = svi.fit(4, args, progress=False), values()
    svi, args = start()
    svi.load(tmp_path / "run.pt")
    torch.testing.assert_close(
        (svi.fit(4, args, progress=False), values()), expected, rtol=0, atol=0
    )


@pytest.mark.filterwarnings("ignore")
def test_a_bad_batch_does_not_spoil_a_baseline():
    pyro.enable_validation(False)
    program = EXAMPLES["mixture_with_baselines"]()
    guide = lambda points: program.guide(points.nan_to_num())  # noqa: E731
    svi = SVI(program.model, guide, pyro_amp.optim.Adam({}), program.our_loss(compile=True))
    (points,) = program.args
    losses = [svi.step(batch) for batch in (points, points, points * math.nan, points)]
    assert [math.isfinite(loss) for loss in losses] == [True, True, False, True]
    assert svi.optim.skipped_steps == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stands_alone(duplicate):
    original = AmpLoss(infer.RenyiELBO(alpha=0.5), compile="strict")
    expected, second = run(regression_case, original), duplicate(original)
    original.alpha = 0.0
    assert_same_run(run(regression_case, second), expected)


def test_what_is_no_loss_is_refused():
    for loss, advice in [
        (infer.RenyiELBO, r"AmpLoss\(RenyiELBO\(\)\)"),
        (AmpTraceELBO(), "already"),
        ("elbo", "not a str"),
    ]:
        with pytest.raises(TypeError, match=advice):
            AmpLoss(loss)
    with pytest.raises(ValueError, match="compile must"):
        AmpLoss(by_hand, compile="yes")
    with pytest.raises(NotImplementedError, match="loss_and_grads"):
        AmpLoss(infer.RenyiELBO()).differentiable_loss(no_guide, no_guide)
