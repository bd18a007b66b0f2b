"""Where CUDA, cuDNN, NCCL or Inductor on a GPU differs from a CPU.

These run on CUDA, or with `--stand-in` on any machine.
"""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.distributed as td
import torch.nn.functional as F
from pyro.infer import Trace_ELBO
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from pyro_amp import SVI, AmpTraceELBO, optim
from pyro_amp._internal import random_state
from pyro_amp.jit.backends.inductor import compiler
from pyro_amp.precision import devices
from pyro_amp.precision.policy import Policy
from pyro_amp.train.group import Group
from tests.devices import stand_in
from tests.devices.test_on_a_gpu import no_checks, on_the_gpu, restart, tier, waits  # noqa: F401
from tests.helpers import assert_matches_stock, no_guide, values

pytestmark = pytest.mark.usefixtures("no_checks")


@pytest.fixture
def inductor(gpu, inductor_backend, monkeypatch):
    if gpu.type != "cuda":
        monkeypatch.setattr(compiler, "compile_graph", stand_in.compile_graph)


def follows_pyro(model, batches, compile="strict"):
    """Asserts that, with a step for each tuple of arguments, and gives our SVI and its ELBO."""
    elbo, runs = AmpTraceELBO(dtype=torch.float32, compile=compile), []
    stock = pyro.infer.SVI(model, no_guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    for svi in stock, SVI(model, no_guide, optim.Adam({"lr": 0.01}), elbo):
        restart()
        runs.append(([svi.step(*args) for args in batches], values()))
    torch.testing.assert_close(runs[1], runs[0], rtol=1e-4, atol=1e-5)
    assert not compile or elbo.compile_status.compiled
    return svi, elbo


def takes_blocks(gpu, svi, *args):
    """Whether ten more steps of `fit` add only a few waits."""
    svi.fit(5, args, progress=False)
    with waits(gpu) as short:
        svi.fit(2, args, progress=False)
    with waits(gpu) as long:
        svi.fit(12, args, progress=False)
    return len(long) - len(short) < 5


def test_rows_drawn_on_the_host_reach_inductor_intact(gpu, inductor):
    def model(a, b):
        loc = pyro.param("loc", lambda: torch.zeros(20, device=gpu))
        with pyro.plate("a", len(a), subsample_size=4, device="cpu") as i:
            pyro.factor("fa", -(a[i] - loc.exp()[i]).square())
        with pyro.plate("b", len(b), subsample_size=4, device="cpu") as j:
            pyro.factor("fb", -(b[j.to(gpu)] - loc[0]).square())

    class Lagging(list):
        def __iter__(self):
            for args in super().__iter__():
                if gpu.type == "cuda":
                    torch.cuda._sleep(50_000_000)  # The device falls behind, as in a block.
                yield args

    data = torch.linspace(0, 9, 20), torch.linspace(0, 9, 30)
    svi, elbo = follows_pyro(model, Lagging([data] * 5))
    assert elbo.compile_status.backend == "inductor"
    assert takes_blocks(gpu, svi, *data)


def test_inductors_advice_is_no_error(inductor):
    def model(x):
        pyro.factor("f", -(x @ pyro.param("w", lambda: torch.ones(64, 64))).square().sum())

    _, elbo = follows_pyro(model, [(torch.rand(64, 64),)] * 3)
    assert elbo.compile_status.backend == "inductor"


def test_a_float64_gradient_beyond_float32_is_finite():
    def model(y):
        log_rate = pyro.param("log_rate", lambda: torch.full_like(y, 100.0))
        pyro.sample("y", dist.Poisson(log_rate.exp()).to_event(1), obs=y)

    svi, _ = follows_pyro(model, [(torch.ones(3, dtype=torch.float64),)] * 3, compile=False)
    assert svi.optim.skipped_steps == 0


def test_a_random_state_may_have_been_loaded_onto_the_device(gpu):
    def draws():
        return torch.rand(2).tolist(), torch.rand(2, device="cpu").tolist()

    draws()  # Starts the device.
    state, expected = random_state.torch_state(), draws()
    random_state.set_torch_state({name: tensor.to(gpu) for name, tensor in state.items()})
    assert draws() == expected


def _assign(x, mask, number):
    x[mask] = number
    return x


def _assign_columns(x, mask, number):
    x[:, mask[0]] = number
    return x


def _assign_rows(x, mask, number):
    x[mask[:, 0]] = number
    return x


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("fill", [_assign, _assign_columns, _assign_rows, torch.masked_fill])
def test_filling_a_mask_with_a_number_does_not_wait(fill, gpu):
    def model(y):
        x = pyro.param("x", lambda: torch.ones(2, 2)) * y
        pyro.factor("f", -fill(x, y > 2, torch.full((), 0.5, device="cpu")).square().sum())

    y = torch.tensor([[1.0, 4.0], [3.0, 2.0]])
    svi, _ = follows_pyro(model, [(y,), (5 - y,), (y,)])
    assert takes_blocks(gpu, svi, y)


def test_a_multinomial_does_not_wait(gpu, tier):  # noqa: F811
    def model(y):
        logits = pyro.param("logits", lambda: torch.zeros(3))
        pyro.sample("y", dist.Multinomial(6, logits=logits), obs=y)

    y = torch.tensor([1.0, 0.0, 5.0])
    svi, elbo = follows_pyro(model, [(y,)] * 3)
    assert takes_blocks(gpu, svi, y) and elbo.compile_status.backend == tier


def recurrent(net, call=lambda net, x: net(x)[0]):
    def model(x):
        pyro.factor("f", -(call(pyro.module("net", net), x) - 1).square().sum())

    return model


@pytest.mark.parametrize("bias", [True, False])
def test_low_precision_weights_stay_in_one_buffer(bias):
    net, x = nn.LSTM(64, 64, 2, bias=bias), torch.randn(2, 32, 64)
    with Policy(torch.float16) as policy:  # cuDNN would warn.
        net(x)
    assert policy.used_float16
    elbo = AmpTraceELBO(dtype=torch.float16)
    assert_matches_stock(elbo, recurrent(net), no_guide, x, tolerance=0.03)


def test_recurrent_dropout_resumes_exactly(tmp_path):
    def run(steps, name):
        restart()
        model, x = recurrent(nn.GRU(3, 3, 2, dropout=0.5)), torch.randn(2, 2, 3)
        svi = SVI(model, no_guide, optim.Adam({}), AmpTraceELBO(dtype=torch.float32))
        return svi.fit(steps, (x,), checkpoint=tmp_path / name, progress=False)

    run(2, "broken")
    assert run(4, "broken") == run(4, "whole")


@pytest.mark.parametrize("how", ["plain", "batch_first", "checkpointed", "compiled"])
def test_recurrent_dropout_is_torchs_without_cudnn(how):
    def call(net, x):
        found = checkpoint(net, x, use_reentrant=False) if how == "checkpointed" else net(x)
        parts = tree_leaves(found)
        return torch.cat([t.flatten() * torch.arange(t.numel()) for t in parts])

    class WithoutCudnn(Trace_ELBO):
        def loss_and_grads(self, *args):
            with torch.backends.cudnn.flags(enabled=False):
                return super().loss_and_grads(*args)

    net = nn.LSTM(2, 3, 3, batch_first=how == "batch_first", dropout=0.3, bidirectional=True)
    elbo = AmpTraceELBO(dtype=torch.float32, compile=how == "compiled" and "strict")
    model, x = recurrent(net, call), torch.randn(2, 3, 2)
    assert_matches_stock(elbo, model, no_guide, x, stock=WithoutCudnn(), tolerance=1e-3)
    assert how != "compiled" or elbo.compile_status.compiled


@pytest.fixture
def nccl(gpu, monkeypatch):
    """Two ranks' answers, for a group that `init_process_group` has bound to a second device."""
    answers = {"is_initialized": True, "get_rank": 0, "get_world_size": 2}
    for name, answer in {**answers, "get_backend_config": f"{gpu.type}:nccl"}.items():
        monkeypatch.setattr(td, name, lambda *group, answer=answer: answer)
    state = SimpleNamespace(current=0, bound_device_id=torch.device(gpu.type, 1))

    @contextlib.contextmanager
    def device(index):
        with mock.patch.object(state, "current", index):
            yield

    monkeypatch.setattr(torch.get_device_module(gpu), "device", device)
    return state


def test_objects_travel_through_the_groups_own_device(nccl, monkeypatch):
    used = []
    for name in "all_gather_object", "gather_object":
        monkeypatch.setattr(td, name, lambda *args, **kwargs: used.append(nccl.current))
    group = Group.of(nccl)
    group.exchange("a"), group.collect("a")
    assert used == [1, 1] and nccl.current == 0 and group.device == nccl.bound_device_id


def test_ranks_on_one_gpu_are_told_to_choose(nccl, monkeypatch):
    error = td.DistBackendError("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 10")
    monkeypatch.setattr(td, "all_gather_object", mock.Mock(side_effect=error))
    with pytest.raises(RuntimeError, match="set_device"):
        Group.of().exchange("a")


@pytest.mark.parametrize("kind", ["sliced", "unaligned"])
def test_dropout_follows_pyro_on_any_layout(kind):
    def model(x):
        w = pyro.param("w", lambda: torch.ones(x.shape[1]))
        pyro.factor("f", -(F.dropout(x, 0.5) * w).square().sum())

    data = torch.randn(12, 5)
    follows_pyro(model, [(data[:, :3] if kind == "sliced" else data[i : i + 8],) for i in range(4)])


def test_lightning_may_validate_before_it_fits(gpu, monkeypatch):
    pytest.importorskip("lightning")
    from pyro_amp.lightning import SVIModule

    def model(x):
        pyro.factor("f", -pyro.module("net", net)(x).square().sum())

    net, x = nn.Linear(2, 2, device="cpu"), torch.ones(4, 2)
    expected = copy.deepcopy(net)(x.cpu()).square().sum().item()
    module = SVIModule(model, no_guide, optim.Adam({}), AmpTraceELBO()).to(gpu)
    monkeypatch.setattr(module, "log", log := mock.Mock())
    with torch.inference_mode():  # As `Trainer.validate` calls them.
        module.on_validation_start()
        module.validation_step(x, 0)
    assert log.call_args.args == ("val_loss", pytest.approx(expected, rel=1e-3))
    module.on_fit_start()
    assert SVI(model, no_guide, optim.Adam({}), AmpTraceELBO()).step(x) > 0


def test_a_model_without_layers_takes_blocks_on_a_float16_card(gpu, monkeypatch):
    def model(y):
        pyro.factor("f", -(pyro.param("p", lambda: torch.zeros(2)) - y).square().sum())

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(devices, "_a_gpu_wants_float16", lambda: True)  # As on a T4.
    svi = SVI(model, no_guide, optim.Adam({}), AmpTraceELBO(compile="strict"))
    assert takes_blocks(gpu, svi, torch.ones(2))


def test_weights_in_one_buffer_take_blocks(gpu):
    model, x = recurrent(nn.GRU(2, 2)), torch.randn(1, 1, 2)
    svi = SVI(model, no_guide, optim.Adam({}), AmpTraceELBO(dtype=torch.float32, compile="strict"))
    assert takes_blocks(gpu, svi, x)
