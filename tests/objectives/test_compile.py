"""The compiled step computes what the eager one does."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger
from torch import nn

import pyro_amp
from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning, materialize
from pyro_amp.optim import Adam, ClippedAdam
from tests.helpers import (
    LOW,
    assert_matches_stock,
    loss_and_grads,
    no_guide,
    relative_error,
    run_python,
    store,
    values,
)
from tests.precision.test_loss_scale import problem
from tests.zoo import ZOO


def inductor(test):
    return pytest.mark.inductor(pytest.mark.usefixtures("inductor_backend")(test))


QUICK = {"dropout_and_batch_norm"}


@pytest.mark.parametrize("name", ZOO)
def test_zoo(name, device, backend, request):
    if backend == "inductor" and name not in QUICK and not request.config.getoption("exhaustive"):
        pytest.skip("runs with --exhaustive")
    case = ZOO[name]()
    stock, ours = case.elbos(compile="strict")
    tolerance = 1e-9 if name == "float64_counts" else 1e-4
    for seed in range(3):
        assert_matches_stock(
            ours, case.model, case.guide, *case.args, stock=stock, seed=seed, tolerance=tolerance
        )
        assert ours.compile_status.backend == backend
        for param in store().values():
            param.data += 0.05 * torch.randn_like(param)
    assert ours.compile_status.compilations == 1


def run_of(name, ours, rate=None, steps=10):
    """The losses, how far each parameter has moved, and the rate."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    case = ZOO[name]()
    elbo = case.elbos(compile="strict")[ours is not None]
    materialize(case.model, case.guide, case.args)
    _, grads = loss_and_grads(case.elbos()[0], case.model, case.guide, *case.args)
    pyro.infer.util.zero_grads(store().values())
    rate = rate or 0.03 / torch.cat([grad.flatten() for grad in grads.values()]).norm().item()
    if "subsampled" in name:
        optim = pyro.optim.DCTAdam({"lr": 0.01, "subsample_aware": True})
    else:
        optim = (pyro_amp.optim if ours is SVI else pyro.optim).SGD({"lr": rate})
    svi, start = (ours or pyro.infer.SVI)(case.model, case.guide, optim, elbo), values()
    losses = [svi.step(*case.args) for _ in range(steps)]
    return losses, {key: value - start[key] for key, value in values().items()}, rate


@pytest.mark.parametrize("name", ZOO)
def test_a_seed_gives_stock_pyros_run(name, c_backend):
    expected_losses, expected, rate = run_of(name, None)
    assert max(moved.abs().max() for moved in expected.values()) > 1e-3
    for runner in (pyro.infer.SVI, SVI):
        losses, moved, _ = run_of(name, runner, rate)
        assert losses == pytest.approx(expected_losses, rel=1e-4)
        assert relative_error(moved, expected) < 1e-3


@pytest.mark.parametrize("kind", [AutoNormal, AutoNormalMessenger])
def test_recovers_a_closed_form_posterior(kind):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y), subsample_size=5) as rows:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    y, guide = torch.randn(15) + 2, kind(model)
    svi = SVI(
        model,
        guide,
        ClippedAdam({"lr": 0.05, "lrd": 0.999, "clip_norm": 1e3}),
        AmpTraceELBO(compile="strict"),
    )
    for _ in range(5000):
        svi.step(y)
    assert guide.locs.mean.item() == pytest.approx(y.sum().item() / 16, abs=0.04)
    assert guide.scales.mean.item() == pytest.approx(0.25, rel=0.1)


@inductor
@pytest.mark.parametrize("dtype", LOW)
def test_low_precision(dtype, device):
    model, guide, x, _ = problem(plate_scale=1e3)
    elbo = AmpTraceELBO(dtype=dtype, compile="strict")
    assert_matches_stock(elbo, model, guide, x, tolerance=0.02)
    if dtype is torch.float16:
        elbo.load_state_dict({"scale": 2.0**20, "clean_steps": 0})
        assert_matches_stock(elbo, model, guide, x, tolerance=0.02)
        assert elbo.state_dict()["scale"] < 1
    grads = assert_matches_stock(elbo, model, guide, x, tolerance=0.02)
    assert relative_error(*grads) > 1e-5, "it did not run low"
    assert elbo.compile_status.compiled and elbo.compile_status.compilations == 1


def test_batch_norm_statistics_advance_once_a_step(c_backend):
    means = []
    for elbo in (Trace_ELBO(), AmpTraceELBO(dtype=torch.float32, compile="strict")):
        model, guide, x, net = problem(norm=True)
        for _ in range(10):
            elbo.loss_and_grads(model, guide, x)
        assert net[1].num_batches_tracked == 10
        means.append(net[1].running_mean)
    torch.testing.assert_close(*means)


@inductor
@pytest.mark.exhaustive
def test_gradients_do_not_share_memory_and_lgamma_may_turn_negative():
    def model(shift):
        total = pyro.param("a", torch.zeros(5000)) + pyro.param("b", torch.zeros(5000))
        pyro.factor("f", (total + shift).lgamma().sum())

    elbo = AmpTraceELBO(compile="strict")
    for shift in (2.5, 3.5, -2.25, -0.25):
        assert_matches_stock(elbo, model, no_guide, torch.full((5000,), shift), tolerance=1e-4)
        assert store()["a"].grad.data_ptr() != store()["b"].grad.data_ptr()
    assert elbo.compile_status.compiled and elbo.compile_status.compilations == 2


@inductor
def test_thin_products_and_sums_of_large_matrices():
    def model(batch, y):
        effects = pyro.param("effects", lambda: torch.randn(3, 300))
        rows, columns = pyro.param("rows", torch.ones(256, 1)), pyro.param("columns", y[0] + 1)
        with pyro.plate("genes", 300), pyro.plate("cells", 256):
            pyro.sample("y", dist.Normal((batch @ effects) * rows + columns, 1.0), obs=y)

    elbo, y = AmpTraceELBO(compile="strict"), torch.randn(256, 300)
    for _ in range(2):
        assert_matches_stock(elbo, model, no_guide, torch.rand(256, 3), y, tolerance=1e-4)
    assert elbo.compile_status.compiled


@inductor
@pytest.mark.exhaustive
def test_an_index_out_of_range_raises_on_many_threads():
    script = """
import pyro, pytest, torch, pyro_amp
torch.set_num_threads(2)
from pyro_amp.jit import tiers
tiers.BACKENDS = [tiers.INDUCTOR._replace(break_even=lambda graph: 0)]
def model(rows):
    pyro.factor("f", pyro.param("p", torch.ones(4))[rows].exp().sum())
def guide(rows):
    pass
elbo, rows = pyro_amp.AmpTraceELBO(compile="strict"), torch.zeros(200_000, dtype=torch.long)
elbo.loss_and_grads(model, guide, rows)
rows[-1] = 9
with pytest.raises(IndexError):
    elbo.loss_and_grads(model, guide, rows)
print("survived")
"""
    assert "survived" in run_python("-c", script)


def test_dropout_kernel_of_accelerators(no_inductor):
    def model(x):
        kept = torch.native_dropout(x * pyro.param("p", torch.ones(50)), 0.3, True)[0]
        pyro.factor("f", (kept + torch.randn_like(kept)).square().sum())

    elbo, x = AmpTraceELBO(compile="strict"), torch.randn(50)
    for seed in range(2):
        assert_matches_stock(elbo, model, no_guide, x, seed=seed)


@pytest.mark.filterwarnings("ignore:Skipped an update")
@pytest.mark.usefixtures("backend")
class TestNonFinite:
    @staticmethod
    def start():
        model, guide, x, net = problem(norm=True)
        svi = SVI(model, guide, Adam({}), AmpTraceELBO(dtype=torch.float32, compile="strict"))
        svi.step(x)
        return svi, x, net, values()

    def test_without_validation_the_site_is_named_and_the_step_skipped(self):
        pyro.enable_validation(False)
        svi, x, net, before = self.start()
        with pytest.warns(pyro_amp.PyroAmpWarning, match="site 'y'"):
            assert math.isnan(svi.step(x * math.nan))
        assert svi.optim.step_was_skipped and relative_error(values(), before) == 0
        assert net[1].num_batches_tracked == 1 and net[1].running_mean.isfinite().all()
        assert math.isfinite(svi.step(x)) and svi.loss.__self__.compile_status.compiled

    def test_with_validation_it_raises_as_the_eager_step_does(self):
        svi, x, net, before = self.start()
        with pytest.raises(ValueError, match="site 'y'"):
            svi.step(x * math.nan)
        assert relative_error(values(), before) == 0 and net[1].running_mean.isfinite().all()
        assert math.isfinite(svi.step(x)) and not svi.optim.step_was_skipped

    def test_data_outside_the_support_is_still_refused(self):
        def model(counts, labels):
            rate = nn.functional.one_hot(labels, 2).float() @ pyro.param("rate", torch.ones(2)) + 1
            pyro.sample("counts", dist.Poisson(rate).to_event(1), obs=counts)

        elbo, labels = AmpTraceELBO(compile="strict"), torch.tensor([0, 1])
        elbo.loss_and_grads(model, no_guide, torch.tensor([1.0, 2.0]), labels)
        with pytest.raises(ValueError, match="support"):
            elbo.loss_and_grads(model, no_guide, torch.tensor([1.5, 2.0]), labels)
        with pytest.raises(RuntimeError, match="Class values"):
            elbo.loss_and_grads(model, no_guide, torch.tensor([1.0, 2.0]), labels + 1)


def test_a_nan_already_in_grad_still_skips_the_update(no_inductor):
    def model():
        pyro.factor("pull", -pyro.param("w", torch.ones(2)).square().sum())

    svi = SVI(model, no_guide, Adam({}), AmpTraceELBO(compile="strict"))
    svi.step()
    before = values()
    (store()["w"] * math.nan).sum().backward()
    with pytest.warns(pyro_amp.PyroAmpWarning, match="Skipped"):
        svi.step()
    torch.testing.assert_close(values(), before, rtol=0, atol=0)


@inductor
@pytest.mark.exhaustive
def test_a_second_process_finds_the_graph_in_the_cache():
    script = """
import pyro_amp
from torch._dynamo.utils import counters
from tests.zoo import ZOO
from pyro_amp.jit import tiers

tiers.BACKENDS = [tiers.INDUCTOR._replace(break_even=lambda graph: 0)]
case = ZOO["eight_schools"]()
pyro_amp.materialize(case.model, case.guide, case.args)
elbo = pyro_amp.AmpTraceELBO(max_plate_nesting=1, compile="strict")
elbo.loss_and_grads(case.model, case.guide, *case.args)
print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""
    run_python("-c", script)
    assert run_python("-c", script).split() == ["1", "0"]


def test_a_step_that_runs_uncompiled_still_tells_of_a_bad_gradient():
    def model(x):
        x.numpy()
        pyro.factor("f", (pyro.param("p", torch.ones(())) * x).sqrt())

    elbo, guide = AmpTraceELBO(compile=True), lambda x: None
    with pytest.warns(PyroAmpWarning, match="Running uncompiled"):
        for _ in range(4):
            elbo.loss_and_grads(model, guide, torch.ones(()))
    with pytest.warns(PyroAmpWarning, match="not finite"):
        assert elbo.loss_and_grads(model, guide, torch.zeros(())) == 0
