"""The update inside the compiled step, many steps at once, and the choice of back end."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO

from benchmarks import workloads
from pyro_amp import SVI, AmpTraceELBO, Minibatches, PyroAmpWarning, materialize, optim
from pyro_amp.jit import tiers
from pyro_amp.optim.batches import Plan
from pyro_amp.train.stepper import Stepper
from tests.helpers import no_guide, values

OPTIMIZERS = {
    "Adam": ("Adam", {"lr": 0.05}, None),
    "all of Adam": ("Adam", {"lr": 0.05, "amsgrad": True, "weight_decay": 0.1, "eps": 0.1}, None),
    "AdamW": ("AdamW", {"lr": 0.05, "weight_decay": 0.5, "betas": (0.5, 0.8)}, {"clip_value": 1.0}),
    "by name": ("Adam", lambda name: {"lr": 0.1 if "locs" in name else 0.01}, {"clip_norm": 0.5}),
    "ClippedAdam": ("ClippedAdam", {"lr": 0.1, "lrd": 0.9, "clip_norm": 0.5, "eps": 0.1}, None),
    "SGD": ("SGD", {"lr": 0.01, "momentum": 0.8, "dampening": 0.2, "weight_decay": 0.1}, None),
    "Nesterov": ("SGD", {"lr": 0.002, "momentum": 0.8, "nesterov": True, "maximize": True}, None),
}


def schools(optimizer, elbo=None, runner=SVI):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    model, guide, args = workloads.eight_schools()
    return runner(model, guide, optimizer, elbo or AmpTraceELBO(compile="strict")), args


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture
def batched_updates(monkeypatch):
    """Counts the updates that were made outside the graph."""
    calls, step = [], Plan.step
    monkeypatch.setattr(Plan, "step", lambda plan: calls.append(step(plan)))
    return calls


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_in_the_graph_is_pyros(name, c_backend, batched_updates):
    kind, *options = OPTIMIZERS[name]
    options = list(filter(None, options))
    stock, args = schools(getattr(pyro.optim, kind)(*options), Trace_ELBO(), pyro.infer.SVI)
    expected = [stock.step(*args) for _ in range(25)], values(), torch.rand(())
    states = stock.optim.get_state()
    svi, args = schools(getattr(optim, kind)(*options))
    found = svi.fit(25, args, progress=False), values(), torch.rand(())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert len(batched_updates) == 1
    for key, state in states.items():
        ours = svi.optim.get_state()[key]
        torch.testing.assert_close(ours["state"], state["state"], rtol=1e-3, atol=1e-5)
        assert ours["param_groups"][0]["lr"] == state["param_groups"][0]["lr"]


def test_global_clipping_and_a_scheduler_need_no_new_graph(c_backend, batched_updates):
    runs = []
    for compile in (False, "strict"):
        rule = {"optimizer": torch.optim.Adam, "optim_args": {}, "max_lr": 0.2, "total_steps": 20}
        schedule = optim.OneCycleLR(rule, {"clip_global_norm": 0.1})
        svi, args = schools(schedule, AmpTraceELBO(compile=compile))
        runs.append((svi.fit(19, args, scheduler_interval="step", progress=False), values()))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)
    assert len(batched_updates) == 19 + 1


def test_blocks_equal_single_steps_and_are_long(c_backend, monkeypatch):
    def model(y, weight):
        with poutine.scale(scale=weight):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    def start():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        guide = pyro.infer.autoguide.AutoNormal(model)
        return SVI(model, guide, optim.ClippedAdam({"lrd": 0.999}), AmpTraceELBO(compile="strict"))

    def weight(step):
        return min(1.0, (step + 1) / 300)

    svi, y = start(), torch.tensor(2.0)
    expected = [svi.step(y, weight=weight(step)) for step in range(500)], values(), torch.rand(())
    svi, calls, run = start(), [], Stepper.run
    monkeypatch.setattr(Stepper, "run", lambda *args: calls.append(1) or run(*args))
    losses = svi.fit(500, (y,), schedules={"weight": weight}, progress=False)
    assert_identical((losses, values(), torch.rand(())), expected)
    assert svi.steps_taken == 500 and len(calls) < 100


@pytest.mark.filterwarnings("ignore:Skipped an update", "ignore:A step was not finite")
def test_a_bad_step_inside_a_block_is_skipped(c_backend):
    def model():
        pyro.factor("f", (pyro.param("p", torch.zeros(())) + 1.5 + torch.randn(())).sqrt())

    runs = []
    for compile in (False, "strict"):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        svi = SVI(model, no_guide, optim.Adam({}), AmpTraceELBO(compile=compile))
        with pyro.validation_enabled(False), pytest.warns(PyroAmpWarning, match="site 'f'"):
            runs.append((svi.fit(100, progress=False), values(), svi.optim.skipped_steps))
    assert svi.report.compile_status.compilations == 1
    assert runs[0][2] == sum(map(math.isnan, runs[0][0])) > 2
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-5, equal_nan=True)


def test_the_back_end_follows_the_steps_asked_for_or_taken(monkeypatch):
    monkeypatch.setattr(tiers, "BACKENDS", [tiers.C._replace(break_even=lambda graph: 800)])
    svi, args = schools(optim.Adam({}), elbo := AmpTraceELBO(compile="strict"))
    svi.fit(20, args, progress=False)
    assert elbo.compile_status.backend == "replay"
    svi.fit(5000, args, callback=lambda step, loss: step == 30, progress=False)
    assert elbo.compile_status.backend == "c"


@pytest.mark.parametrize("saved_at", [4, 12])
def test_a_resume_changes_back_end_at_the_same_step(saved_at, tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "BACKENDS", [tiers.C._replace(break_even=lambda graph: 8)])
    svi, args = schools(optim.Adam({"lr": 0.05}))
    for _ in range(saved_at):
        svi.step(*args)
    svi.save(tmp_path / "run")
    expected = [svi.step(*args) for _ in range(10)], values()
    svi, args = schools(optim.Adam({"lr": 0.05}), elbo := AmpTraceELBO(compile="strict"))
    svi.load(tmp_path / "run")
    assert_identical(([svi.step(*args) for _ in range(10)], values()), expected)
    assert elbo.compile_status.backend == "c"


def test_changes_to_the_optimizer_take_effect(c_backend):
    def changes(svi):
        first = next(iter(sorted(svi.optim.optim_objs, key=lambda p: p.sum().item())))
        yield svi.optim.optim_objs[first].param_groups[0].update(lr=0.3)
        yield svi.optim.optim_objs[first].state[first]["step"].fill_(1)
        yield svi.optim.optim_objs[first].state[first].update(exp_avg=torch.ones_like(first))
        yield svi.optim.optim_objs[first].register_step_post_hook(lambda *_: first.data.mul_(2))
        yield svi.optim.optim_objs.pop(first)

    runs = []
    for elbo in Trace_ELBO(), None:
        svi, args = schools(optim.Adam({"lr": 0.05}), elbo)
        materialize(svi.model, svi.guide, args)
        losses = svi.fit(3, args, progress=False)
        runs.append([losses, *(svi.fit(3, args, progress=False) for _ in changes(svi)), values()])
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)
    assert svi.report.compile_status.backend == "c"


@pytest.fixture
def blocks(monkeypatch):
    """The number of steps in each call of `Stepper.run`."""

    def run(stepper, *args):
        steps = original(stepper, *args)
        sizes.append(len(steps.losses))
        return steps

    sizes, original = [], Stepper.run
    monkeypatch.setattr(Stepper, "run", run)
    return sizes


SCHEDULERS = {
    "CosineAnnealingLR": {"T_max": 70},
    "CosineAnnealingWarmRestarts": {"T_0": 7, "T_mult": 2},
    "MultiStepLR": {"milestones": [30, 90]},
    "ExponentialLR": {"gamma": 0.98},
    "OneCycleLR": {"max_lr": 0.005, "total_steps": 120, "base_momentum": 0.0},
    "LambdaLR": {"lr_lambda": lambda step: 0.5 + torch.rand(()).item()},
}


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_inside_blocks_is_that_of_single_steps(name, optimizer, c_backend, blocks):
    def make(library):
        rates = lambda name: {"lr": 0.004 if "locs" in name else 0.001}  # noqa: E731
        options = {"optimizer": optimizer, "optim_args": rates, **SCHEDULERS[name]}
        return getattr(library, name)(options)

    def by_hand(svi, args):
        return [(svi.step(*args), svi.optim.step())[0] for _ in range(120)], values()

    def schedules(svi):
        states = svi.optim.get_state().items()
        return {k: repr([s["scheduler"], s["optimizer"]["param_groups"]]) for k, s in states}

    stock = by_hand(*schools(make(pyro.optim), Trace_ELBO(), pyro.infer.SVI))
    single, args = schools(make(optim))
    expected, expected_schedules = by_hand(single, args), schedules(single)
    svi, args = schools(make(optim))
    found = svi.fit(120, args, scheduler_interval="step", progress=False), values()
    assert_identical(found, expected)
    assert schedules(svi) == expected_schedules
    if name != "LambdaLR":  # Its function might do anything, so it is called in its turn.
        torch.testing.assert_close(found, stock, rtol=1e-3, atol=1e-4)
    assert svi.report.compile_status.compiled and (max(blocks) > 5) is (name != "LambdaLR")


def test_a_scheduler_raises_past_its_end_after_the_same_step(c_backend):
    options = {"optimizer": torch.optim.Adam, "optim_args": {}, "max_lr": 0.1, "total_steps": 50}
    svi, args = schools(optim.OneCycleLR(options))
    with pytest.raises(ValueError, match="total steps"):
        svi.fit(80, args, scheduler_interval="step", progress=False)
    assert svi.steps_taken == 51 and svi.report.compile_status.compiled


@pytest.mark.filterwarnings("ignore::pyro_amp.PyroAmpWarning")
@pytest.mark.parametrize("form", [lambda x: x, torch.Tensor.numpy, torch.Tensor.to_sparse_csr])
@pytest.mark.parametrize("has_a_bad_row", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_minibatches_inside_blocks_are_those_of_single_steps(
    form, has_a_bad_row, c_backend, blocks, tmp_path
):
    def model(rows, x, y):
        weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("rows", 203, subsample=rows):
            pyro.sample("y", dist.Normal(x @ weight + offsets[rows], 1.0), obs=y)

    def start():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.05}, "gamma": 0.99}
        guide = pyro.infer.autoguide.AutoNormal(model)
        return SVI(model, guide, optim.ExponentialLR(options), AmpTraceELBO(compile="strict"))

    def fit(steps, **options):
        losses = start().fit(steps, loader=loader, scheduler_interval="step", **options)
        return torch.tensor(losses).nan_to_num(), values(), torch.rand(())

    x, y, offsets = torch.randn(203, 3), torch.randn(203), torch.randn(203)
    y[77] = math.nan if has_a_bad_row else 0.0
    loader = Minibatches(form(x), y, batch_size=5)
    expected = fit(130, callback=lambda step, loss: None)
    assert max(blocks) == 1
    assert_identical(fit(130), expected)
    assert max(blocks) > 5
    fit(57, checkpoint=tmp_path / "run")
    assert_identical(fit(130, checkpoint=tmp_path / "run"), expected)
