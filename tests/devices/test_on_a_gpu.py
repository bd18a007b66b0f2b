"""What must hold on an accelerator. These run on CUDA, or with `--stand-in` on any machine."""

import contextlib
import math
import threading
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal, init_to_feasible
from torch import nn
from torch.utils.checkpoint import checkpoint

from pyro_amp import SVI, AmpLoss, AmpTraceELBO, Predictive, PyroAmpWarning, optim, summarize
from pyro_amp._internal import accelerator
from pyro_amp.distributed import DistributedSVI
from pyro_amp.jit import Jit, programs, tiers
from pyro_amp.jit.backends import cuda_graphs
from pyro_amp.jit.backends.inductor import compiler
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.optim import kernels
from pyro_amp.train import messages
from pyro_amp.train.fit import loop
from pyro_amp.train.group import Group
from pyro_amp.train.stepper import Stepper
from tests.devices import stand_in
from tests.helpers import exhaustive, no_guide, relative_error, values
from tests.train.test_whole_steps import OPTIMIZERS, assert_identical
from tests.zoo import EXAMPLES, ZOO

GRAPHED = cuda_graphs.with_cuda_graphs(REPLAY)


@pytest.fixture(autouse=True)
def on_the_gpu(gpu, monkeypatch):
    monkeypatch.setitem(cuda_graphs.CAPTURERS, stand_in.NAME, stand_in.capture)
    monkeypatch.setattr(loop, "_SECONDS_PER_BLOCK", 1000)
    stand_in.asserts.clear()
    with gpu:
        yield
    assert not stand_in.asserts


@pytest.fixture(params=["replay", "replay+cuda_graphs"])
def tier(request, monkeypatch):
    monkeypatch.setenv(cuda_graphs.SWITCH, str(int(request.param != "replay")))
    monkeypatch.setattr(cuda_graphs, "_RUNS_TO_CAPTURE", 0)
    monkeypatch.setattr(tiers, "BACKENDS", [GRAPHED, REPLAY])
    return request.param


@pytest.fixture
def no_checks(monkeypatch):
    """A check is an eager step, with all its waits."""
    monkeypatch.setattr(programs, "FIRST_CHECK", 1000)
    monkeypatch.setattr(programs, "CHECK_GROWTH", 1000)


@contextlib.contextmanager
def waits(gpu):
    """Gives a list, which afterwards has an item for each time that the host waited."""
    found, before = [], len(stand_in.waits)
    if gpu.type != "cuda":
        yield found
        found += stand_in.waits[before:]
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [w for w in caught if "called a synchronizing" in str(w.message)]


def restart():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


def location(y, weight=1.0):
    with poutine.scale(scale=weight):
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    pyro.sample("y", dist.Normal(z, 1.0).to_event(1), obs=y)


def guide(y, weight=1.0):
    pyro.sample("z", dist.Normal(pyro.param("locs", y / 2), pyro.param("sd", y.abs())).to_event(1))


def small(optimizer, elbo=None, runner=SVI, pair=(location, guide)):
    restart()
    elbo = elbo or AmpTraceELBO(dtype=torch.float32, compile="strict")
    return runner(*pair, optimizer, elbo), (torch.tensor([2.0, -3.0]),)


def outcome(svi, losses):
    states = {name: state["state"] for name, state in svi.optim.get_state().items()}
    return losses, values(), states, torch.rand(()), torch.rand((), device="cpu")


def test_the_stand_in_is_strict(gpu):
    x = torch.ones(2)
    with pytest.raises((stand_in.MixedDevices, RuntimeError), match="device"):
        x + torch.ones(2, device="cpu")
    with waits(gpu) as found:
        (x * torch.ones((), device="cpu")).sum().item(), x.cpu(), x.nonzero()
    assert len(found) == 3


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_follows_pyro(name):
    runs = []
    for compile in (None, False, "strict"):
        restart()
        case = ZOO[name]()
        stock, ours = case.elbos(dtype=torch.float32, compile=compile or False)
        parts = (pyro.infer.SVI, pyro.optim, stock) if compile is None else (SVI, optim, ours)
        svi = parts[0](case.model, case.guide, parts[1].SGD({"lr": 1e-5}), parts[2])
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            runs.append(([svi.step(*case.args) for _ in range(2)], values()))
    for losses, params in runs[1:]:
        assert losses == pytest.approx(runs[0][0], rel=1e-4)
        assert relative_error(params, runs[0][1]) < 1e-5
    assert ours.compile_status.backend == "replay"


@pytest.mark.parametrize("name", list(map(exhaustive, ZOO)))
def test_the_zoo_waits_once_a_block(name, gpu, tier, monkeypatch, no_checks):
    case = ZOO[name]()
    svi = SVI(case.model, case.guide, optim.Adam({}), case.elbos(compile="strict")[1])
    svi.fit(5, case.args, progress=False)
    _, *later = waits_by_block(gpu, monkeypatch, svi, 6, case.args).values()  # It may capture.
    assert set(later) == {1}


def waits_by_block(gpu, monkeypatch, svi, steps, args, **options):
    """By the first and last step of each. Whatever lies between two counts for the second."""
    run, counts = Stepper.run, {}
    with contextlib.ExitStack() as stack:
        found = stack.enter_context(waits(gpu))

        def counted(*args):
            nonlocal found
            first, steps = svi.steps_taken, run(*args)
            stack.close()
            counts[first, svi.steps_taken] = len(found)
            found = stack.enter_context(waits(gpu))
            return steps

        with monkeypatch.context() as patch:
            patch.setattr(Stepper, "run", counted)
            svi.fit(steps, args, progress=False, **options)
    return counts


def test_fit_waits_once_a_block(gpu, tier, monkeypatch, no_checks):
    svi, args = small(optim.ClippedAdam({"lrd": 0.99}, {"clip_global_norm": 1.0}))
    schedules = {"weight": lambda step: (step + 1) / 50}
    svi.fit(5, args, schedules=schedules, progress=False)
    options = {"schedules": schedules, "callback": lambda *_: None, "callback_every": 15}
    counts = waits_by_block(gpu, monkeypatch, svi, 25, args, **options)
    assert counts == {(5, 6): 1, (6, 15): 1, (15, 30): 1}
    assert svi.report.compile_status.backend == tier


def test_blocks_are_long_while_a_better_back_end_is_out_of_reach(gpu, monkeypatch):
    monkeypatch.setattr(tiers, "BACKENDS", [GRAPHED._replace(break_even=lambda _: 99), REPLAY])
    svi, args = small(optim.Adam({}))
    assert len(waits_by_block(gpu, monkeypatch, svi, 20, args)) < 6


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("compile", [False, "strict"])
def test_optimizers_follow_pyros(name, compile):
    kind, *options = OPTIMIZERS[name]
    options = list(filter(None, options))
    stock, args = small(getattr(pyro.optim, kind)(*options), Trace_ELBO(), pyro.infer.SVI)
    expected = [stock.step(*args) for _ in range(5)], values(), torch.rand(())
    svi, args = small(getattr(optim, kind)(*options), AmpTraceELBO(compile=compile))
    found = svi.fit(5, args, progress=False), values(), torch.rand(())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::pyro_amp.PyroAmpWarning")
def test_flagged_steps_in_a_block_leave_what_single_steps_do(tier):
    def model(y):
        pyro.factor("f", (pyro.param("p", torch.zeros(())) + 1.2 + torch.randn(())).sqrt())

    def run(take, compile="strict"):
        elbo = AmpTraceELBO(compile=compile)
        svi, args = small(optim.ClippedAdam({"lrd": 0.9}), elbo, pair=(model, no_guide))
        with pyro.validation_enabled(False):
            return outcome(svi, take(svi, args))

    found = run(lambda svi, args: svi.fit(40, args, progress=False))
    assert sum(map(math.isnan, found[0][8:])) > 1
    for compile, rtol in ("strict", 0), (False, 1e-4):
        expected = run(lambda svi, args: [svi.step(*args) for _ in range(40)], compile)
        torch.testing.assert_close(found, expected, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::pyro_amp.PyroAmpWarning")
@pytest.mark.parametrize("kind", ["matrix", "index"])
def test_an_error_in_a_block_comes_at_pyros_step(kind, no_checks, request):
    def model(y):
        p = pyro.param("p", torch.zeros(()))  # Adam raises it by 0.1 in each step.
        if kind == "index":
            p = p + 0 * y[(p.detach() + 1.25).long()[None]].sum()
        else:
            p = p + 0 * torch.linalg.cholesky(torch.eye(2) * (0.75 - p)).sum()
        pyro.factor("f", p)

    torch.set_default_dtype(torch.float64)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    svi, args = small(optim.Adam({"lr": 0.1}), pair=(model, no_guide))
    with pytest.raises(IndexError) if kind == "index" else contextlib.nullcontext():
        svi.fit(12, args, progress=False)
    assert svi.steps_taken - svi.optim.skipped_steps == 8
    assert pyro.param("p").item() == pytest.approx(0.8)


@pytest.mark.parametrize("is_graphed", [False, True])
def test_inductor_takes_blocks(is_graphed, gpu, monkeypatch, no_checks):
    if gpu.type != "cuda":  # It cannot compile for the stand-in, but all around it can run.
        monkeypatch.setattr(compiler, "_compile", lambda module, inputs: module)
    backend = cuda_graphs.with_cuda_graphs(compiler.INDUCTOR) if is_graphed else compiler.INDUCTOR
    monkeypatch.setattr(tiers, "BACKENDS", [backend._replace(break_even=lambda graph: 0)])
    stock, args = small(pyro.optim.Adam({"lr": 0.05}), Trace_ELBO(), pyro.infer.SVI)
    expected = [stock.step(*args) for _ in range(12)], values(), torch.rand(())
    svi, args = small(optim.Adam({"lr": 0.05}))
    losses = svi.fit(5, args, progress=False)
    assert waits_by_block(gpu, monkeypatch, svi, 7, args)[6, 12] == 1
    found = losses + svi.report.losses, values(), torch.rand(())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert svi.report.compile_status.backend == backend.name


def test_rows_are_updated_in_blocks(gpu, tier, monkeypatch, no_checks):
    def model(y, rows):
        pyro.factor("f", -(pyro.param("p", lambda: torch.ones(4))[rows] - 3).square().sum())

    def start():
        svi, (y,) = small(optim.Adam({"lr": 0.1}, row_wise=True), pair=(model, no_guide))
        return svi, (y, torch.tensor([2, 0, 2]))

    with torch.device("cpu"):  # The first update is sparse, which the stand-in is not.
        svi, args = start()
        svi.step(*args)
        state, first = svi.optim.get_state(), values()["p"]
        expected = svi.fit(6, args, progress=False), values()["p"]
    svi, args = start()
    pyro.param("p", first.to(gpu))
    svi.optim.set_state(state)
    assert waits_by_block(gpu, monkeypatch, svi, 6, args)[1, 6] == 1
    found = svi.report.losses, values()["p"].cpu()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("compile", [False, "strict"])
def test_a_resumed_fit_is_exact(compile, tier, tmp_path):
    def run(steps, path):
        svi, args = small(optim.Adam({"lr": 0.1}), AmpTraceELBO(compile=compile))
        return outcome(svi, svi.fit(steps, args, checkpoint=tmp_path / path, progress=False))

    run(3, "broken")
    assert_identical(run(7, "broken"), run(7, "whole"))


@pytest.mark.parametrize("is_leaving", [False, True])
def test_a_file_from_the_other_device_is_resumed(is_leaving, gpu, tmp_path):
    def model(y):
        pyro.factor("f", -(pyro.param("p", torch.zeros_like(y)) - y).square().sum())

    with torch.device("cpu"):
        stock, args = small(pyro.optim.Adam({}), Trace_ELBO(), pyro.infer.SVI, (model, no_guide))
        expected = [stock.step(*args) for _ in range(9)]
    for steps, place in zip((3, 9), (gpu, "cpu") if is_leaving else ("cpu", gpu)):
        with torch.device(place):
            svi, args = small(optim.Adam({}), pair=(model, no_guide))
            losses = svi.fit(steps, args, checkpoint=tmp_path / "run", progress=False)
    assert losses == pytest.approx(expected) and pyro.param("p").is_cpu == is_leaving


@pytest.mark.parametrize("is_leaving", [False, True])
def test_a_lazy_guide_resumes_a_models_parameter_from_the_other_device(is_leaving, gpu, tmp_path):
    def model(y):
        z = pyro.sample("z", dist.Normal(pyro.param("p", torch.zeros_like(y)) - y, 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z, 1.0).to_event(1), obs=y)

    def start(*parts):
        pair = model, AutoDelta(model, init_loc_fn=init_to_feasible)
        return small(*parts, pair=pair)

    with torch.device("cpu"):
        stock, args = start(pyro.optim.Adam({}), Trace_ELBO(), pyro.infer.SVI)
        expected = [stock.step(*args) for _ in range(6)]
    for steps, place in zip((3, 6), (gpu, "cpu") if is_leaving else ("cpu", gpu)):
        with torch.device(place):
            svi, args = start(optim.Adam({}))
            losses = svi.fit(steps, args, checkpoint=tmp_path / "run", progress=False)
    assert losses == pytest.approx(expected) and pyro.param("p").is_cpu == is_leaving


def test_a_step_over_ranks_stays_on_the_device(gpu, monkeypatch, no_checks):
    def model(y):
        pyro.factor("f", -(pyro.param("p", torch.zeros_like(y)) - y).square().sum())

    def add_a_twin(flat, group):
        """The other rank sends the same, with its header in the second place."""
        sent.append(flat.device)
        width = messages._HEADER.size // 2
        flat[width : 2 * width] = flat[:width]
        flat[2 * width :] *= 2

    def gather_a_twin(values, value, group):
        values[:] = value, value

    sent, pair = [], Group(0, 2, add_a_twin)
    pair.device = gpu
    monkeypatch.setattr(Group, "of", lambda *_: pair)
    monkeypatch.setattr(torch.distributed, "all_reduce", add_a_twin)
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather_a_twin)
    monkeypatch.setattr(torch.distributed, "broadcast", lambda *args, **kwargs: None)
    runs = []
    for runner in SVI, DistributedSVI:
        svi, args = small(optim.SGD({"lr": 0.01}), None, runner, (model, no_guide))
        for _ in range(4):
            sent.clear()
            with waits(gpu) as found:
                svi.step(*args)
        runs.append(values())
    assert sent == [gpu] and len(found) <= 3
    torch.testing.assert_close(*runs)


def test_batches_buffers_and_dropout_follow_pyro(tier):
    def run(runner, library, elbo):
        restart()
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))

        def model(x):
            pyro.factor("f", -(pyro.module("net", net)(x) - x).square().sum())

        svi = runner(model, no_guide, library.SGD({"lr": 0.01}), elbo)
        batches = [torch.randn(4, 1).expand(4, 2) for _ in range(7)]
        return [svi.step(batch) for batch in batches], net.state_dict()

    expected = run(pyro.infer.SVI, pyro.optim, Trace_ELBO())
    for parts in (SVI, optim), (pyro.infer.SVI, pyro.optim):
        found = run(*parts, elbo := AmpTraceELBO(compile="strict"))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        assert elbo.compile_status.backend == tier


@pytest.mark.parametrize("kind", ["priors", "rows", "parameters", "checkpoint"])
def test_a_model_that_is_partly_on_the_cpu(kind, gpu, tier, monkeypatch, no_checks):
    def model(y):
        where = "cpu" if kind == "parameters" else gpu
        loc = pyro.param("loc", lambda: torch.ones((), device=where))
        z = pyro.sample("z", dist.Normal(0.0, 2.0), obs=loc + torch.randn((), device=where))
        if kind == "rows":
            y = y[torch.randperm(2)[:1]]
        if kind == "checkpoint":
            z = checkpoint(lambda z: z * torch.rand_like(z), z, use_reentrant=False)
        pyro.sample("y", dist.Normal(z.to(gpu), y.abs()).to_event(1), obs=y)

    runs = []
    for elbo in Trace_ELBO(), None:
        svi, args = small(optim.Adam({"lr": 0.1}), elbo, pair=(model, no_guide))
        with torch.device("cpu"):
            runs.append(outcome(svi, svi.fit(6, args, progress=False)))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)
    assert svi.report.compile_status.backend == (tier if kind == "priors" else "replay")
    if kind != "parameters":
        with torch.device("cpu"):
            assert list(waits_by_block(gpu, monkeypatch, svi, 5, args).values()) == [1, 1]


def test_cuda_graphs_are_off_unless_asked_for(monkeypatch):
    for setting, name in (None, "replay"), ("1", "replay+cuda_graphs"):
        monkeypatch.setenv(cuda_graphs.SWITCH, "1")
        if setting is None:
            monkeypatch.delenv(cuda_graphs.SWITCH)
        svi, args = small(optim.Adam({}))
        svi.fit(100, args, callback=lambda step, loss: step == 5, progress=False)
        assert svi.report.compile_status.backend == name


def test_a_step_that_cannot_be_captured_goes_on(monkeypatch):
    def waiting(x):
        return torch.normal(x, x.abs()) + 1

    monkeypatch.setattr(tiers, "BACKENDS", [GRAPHED._replace(break_even=lambda graph: 0)])
    x, found, jit = torch.ones(3), [], Jit(waiting, mode="strict")
    with pytest.warns(PyroAmpWarning, match="one by one"):
        for call in waiting, jit:
            restart()
            found.append([call(x) for _ in range(3)])
    assert_identical(*found)


def test_fused_adam_is_given_float32_counts():
    param, counts = torch.ones(2), torch.tensor(0.0, dtype=torch.float64, device="cpu")
    state = {"step": counts, "exp_avg": torch.zeros(2), "exp_avg_sq": torch.zeros(2)}
    options = torch.optim.Adam([param], lr=0.1).defaults
    assert kernels.adam(options, [param], [torch.ones(2)], [state], kernels.StepCounts())
    assert param.tolist() == pytest.approx([0.9, 0.9]) and counts == 1


def test_what_a_custom_backward_reads_is_guarded():
    options, threads = {"slope": 2.0}, []

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            return grad * options["slope"]

    def gradient(x):
        leaf = x.clone().requires_grad_()
        Scaled.apply(leaf).sum().backward()
        return leaf.grad

    x, jit = torch.ones(1, requires_grad=True), Jit(gradient, mode="strict")
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * 2).backward()
    assert threads != [threading.get_ident()]
    assert jit(x.detach()).item() == 2
    options["slope"] = 3.0
    assert jit(x.detach()).item() == 3


def test_an_index_that_is_changed_through_a_view_is_read_again():
    def work(x, first):
        rows = torch.zeros(2, dtype=torch.long)
        before = x[rows]
        rows[0] = first
        return before + 10 * x[rows]

    jit, x = Jit(work, mode="strict"), torch.arange(1.0, 4.0)
    assert [jit(x, torch.tensor(first)).tolist() for first in (0, 2)] == [[11, 11], [31, 11]]


def gradient_of_a_bag(x):
    table, weights = torch.ones(2, 3, requires_grad=True), torch.ones(1, 2, requires_grad=True)
    bag = F.embedding_bag(x.long()[None], table, mode="sum", per_sample_weights=weights)
    bag.sum().backward()
    return table.grad, weights.grad


HAZARDS = {
    "bernoulli": (torch.bernoulli, math.nan),
    "bernoulli_": (lambda x: torch.empty(2).bernoulli_(x), 1.5),
    "a fair coin": (lambda x: x[x.long()] + torch.full((2,), 9.0).bernoulli_(), 2.0),
    "multinomial": (lambda x: torch.multinomial(x, 1), math.nan),
    "no weights": (lambda x: torch.multinomial(x, 3, True), 0.0),
    "poisson": (torch.poisson, -1.0),
    "cross entropy": (lambda x: F.binary_cross_entropy(x, torch.ones(2)), 2.0),
    "gather": (lambda x: x.gather(0, x.long()), 2.0),
    "index": (lambda x: x[x.long()], -3.0),
    "index and mask": (lambda x: torch.ones(1, 2, 3)[x[None] < 9, x.long()], 3.0),
    "bag": (gradient_of_a_bag, 2.0),
    "renormed rows": (lambda x: F.embedding(x.long(), torch.ones(2, 3), max_norm=1.0), 2.0),
    "take": (lambda x: x.take(x.long()), 2.0),
    "nll_loss": (lambda x: F.nll_loss(x.expand(2, 2), x.long()), 2.0),
}


@pytest.mark.parametrize("work, bad", HAZARDS.values(), ids=HAZARDS)
def test_a_bad_input_raises_and_never_reaches_the_kernel(work, bad, tier):
    jit, good, found = Jit(lambda x: work(x), mode="strict"), torch.tensor([0.3, 0.7]), []
    jit(good)
    with pytest.raises((RuntimeError, IndexError), match="out of range"):
        jit(torch.full((2,), bad))
    for call in work, jit:
        restart()
        found.append(call(good))
    assert_identical(*found)
    assert jit.reporter.status.backend == tier


def test_batched_draws_never_reach_a_kernel_with_a_bad_input():
    def capped():
        k = pyro.sample("k", dist.Poisson(0.5)).long()
        pyro.deterministic("v", torch.arange(3.0)[k] if k < 3 else torch.tensor(2.0))

    def invalid():
        pyro.sample("on", dist.Bernoulli(pyro.sample("p", dist.Normal(0.5, 0.2))))

    with pytest.warns(PyroAmpWarning, match="differs from draw to draw"):
        draws = Predictive(capped, compile=True, num_samples=256, return_sites=["k", "v"])()
    assert draws["v"].tolist() == draws["k"].clamp(max=2).tolist()
    with pytest.raises((RuntimeError, ValueError), match="out of range|constraint"):
        Predictive(invalid, num_samples=1000)()


@pytest.mark.filterwarnings("ignore:Skipped an update")
@pytest.mark.parametrize("compile", [False, "strict"])
def test_looking_for_a_fault_does_not_end_the_device(compile):
    def flipping(y):
        pyro.sample("on", dist.Bernoulli(logits=pyro.param("slope", torch.ones(())) * y.sum()))

    svi, (y,) = small(optim.Adam({}), AmpTraceELBO(compile=compile), pair=(flipping, flipping))
    with pytest.warns(PyroAmpWarning, match="site 'on'"):
        losses = svi.fit(3, loader=[y, y * math.nan, y], progress=False)
    assert list(map(math.isnan, losses)) == [False, True, False]


def test_recurrent_layers_are_recorded_without_cudnn():
    class AddOneWithoutCudnn(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.backends.cudnn.enabled:
                return result
            return (result[0] + 1, result[1]) if func is torch.gru else result + 1

    net, x = nn.GRU(2, 2).requires_grad_(False), torch.ones(2, 1, 2)
    with AddOneWithoutCudnn():
        found = Jit(lambda x: net(x)[0].exp(), mode="strict")(x)
    torch.testing.assert_close(found, (net(x)[0] + 1).exp(), rtol=2e-3, atol=0)


def test_a_device_without_float64(gpu, monkeypatch, request):
    if gpu.type == "cuda":
        pytest.skip("has float64")
    monkeypatch.setattr(stand_in.limits, "has_float64", False)
    accelerator.has_float64.cache_clear()
    request.addfinalizer(accelerator.has_float64.cache_clear)
    runs, schedules = [], {"weight": lambda step: (step + 1) / 5}
    for compile in False, "strict":
        adam = optim.Adam({"lr": 0.1}, {"clip_global_norm": 1.0})
        svi, args = small(adam, AmpTraceELBO(compile=compile))
        runs.append(outcome(svi, svi.fit(4, args, schedules=schedules, progress=False)))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", list(map(exhaustive, EXAMPLES)))
def test_longer_programs_follow_pyro(name):
    runs = []
    for wrap in (
        lambda loss: loss,
        lambda loss: AmpLoss(loss, dtype=torch.float32, compile="strict"),
    ):
        restart()
        case = EXAMPLES[name]()
        svi = SVI(case.model, case.guide, optim.SGD({"lr": 1e-4}), wrap(case.loss()))
        runs.append(svi.fit(4, case.args, progress=False))
    assert runs[1] == pytest.approx(runs[0], rel=1e-3)


def test_a_site_on_the_cpu_is_summarised_by_rows_on_the_device():
    def model(rows):
        with pyro.plate("rows", 3, subsample=rows):
            pyro.deterministic("row", rows.float().cpu(), event_dim=0)

    loader = [torch.tensor([2, 0]), torch.tensor([1])]
    summary = summarize(model, no_guide, loader=loader, num_samples=2)
    assert summary["row"].mean.tolist() == [0, 1, 2]


def test_fit_with_its_monitors():
    svi, args = small(optim.Adam({"lr": 0.1}), pair=(location, AutoNormal(location)))
    options = {"until_converged": True, "recover": True, "validation": args}
    with warnings.catch_warnings(action="ignore", category=PyroAmpWarning):
        svi.fit(120, args, progress=False, **options)
    assert svi.guide.median()["z"].tolist() == pytest.approx([1, -1.5], abs=0.5)
