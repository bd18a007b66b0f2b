"""A model or loss that itself uses `.grad` or `backward` gets what it would get from Pyro."""

import contextlib

import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO

import pyro_amp
from pyro_amp import AmpLoss, AmpTraceELBO
from pyro_amp.objectives.stash import Replacement

pytestmark = pytest.mark.usefixtures("c_backend")


def assign_zeros(net):
    net.weight.grad = torch.zeros_like(net.weight)


def clamp(net):
    if net.weight.grad is not None:
        net.weight.grad = net.weight.grad.clamp(-1, 1)


USES = {
    "assigns": assign_zeros,
    "reads and assigns": clamp,
    "zero_grad": lambda net: net.zero_grad(),
    "clips in place": lambda net: torch.nn.utils.clip_grad_norm_([net.weight], 1.0),
    "backward": lambda net: (net.weight - 5).square().sum().backward(),
}


def accumulating(loss, model):
    return lambda: loss.loss_and_grads(model, no_guide)


def stepping(loss, model):
    return SVI(model, no_guide, pyro.optim.SGD({"lr": 0.01}), loss).step


def differentiating(loss, model):
    return lambda: (2 * loss.differentiable_loss(model, no_guide)).backward()


def no_guide():
    pass


def history(loop, wrap, in_model=None, in_loss=None, hook=None):
    """The weight and its `.grad` after each step, and the loss object."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    net = torch.nn.Linear(3, 1)
    if hook:
        net.weight.register_hook(hook)

    def model():
        pyro.module("net", net)
        if in_model:
            in_model(net)
        pyro.factor("fit", -(net(torch.ones(3)) - 4).square().sum())

    class Subclass(Trace_ELBO):
        def loss_and_grads(self, *args):
            loss = super().loss_and_grads(*args)
            in_loss(net)
            return loss

    loss = wrap(Subclass() if in_loss else Trace_ELBO())
    step, seen = loop(loss, model), []
    for _ in range(36):  # Past the first check against an eager step.
        step()
        tensors = net.weight, net.weight.grad, net.bias.grad
        seen.append([None if tensor is None else tensor.detach().clone() for tensor in tensors])
    return seen, loss


WAYS = {
    "ours": (lambda elbo: AmpTraceELBO(), contextlib.nullcontext),
    "wrapped": (AmpLoss, contextlib.nullcontext),
    "installed": (lambda elbo: elbo, pyro_amp.install),
}


@pytest.mark.parametrize("wrap, context", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("loop", [accumulating, stepping, differentiating])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_in_the_model(use, loop, wrap, context):
    expected, _ = history(loop, lambda elbo: elbo, in_model=use)
    with context():
        torch.testing.assert_close(history(loop, wrap, in_model=use)[0], expected)


@pytest.mark.parametrize("way", ["wrapped", "installed"])
@pytest.mark.parametrize("hook", [None, lambda grad: 3 * grad], ids=["plain", "hooked"])
@pytest.mark.parametrize("loop", [accumulating, stepping])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_in_the_loss(use, loop, hook, way):
    wrap, context = WAYS[way]
    expected, _ = history(loop, lambda elbo: elbo, in_loss=use, hook=hook)
    with context():
        torch.testing.assert_close(history(loop, wrap, in_loss=use, hook=hook)[0], expected)


def test_the_status_names_the_cause_and_the_line():
    reason = history(stepping, lambda elbo: AmpTraceELBO(), clamp)[1].compile_status.reason
    assert "`.grad`" in reason and __file__ in reason


@pytest.mark.parametrize("loop", [accumulating, stepping])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_such_a_loss_is_compiled(use, loop):
    assert history(loop, AmpLoss, in_loss=use)[1].compile_status.compiled


def test_such_a_loss_follows_a_grad_that_comes_and_goes():
    def loop(loss, model):
        def step():
            for param in pyro.get_param_store().values() if torch.rand(()) < 0.4 else ():
                param.grad = None
            loss.loss_and_grads(model, no_guide)

        return step

    def halve(net):
        net.weight.grad.div_(2)

    expected, _ = history(loop, lambda elbo: elbo, in_loss=halve)
    found, _ = history(loop, lambda elbo: AmpLoss(elbo, compile="strict"), in_loss=halve)
    torch.testing.assert_close(found, expected)


def test_clipping_in_place_keeps_the_tensor_that_is_in_grad():
    addresses = set()

    def loop(loss, model):
        def step():
            loss.loss_and_grads(model, no_guide)
            addresses.add(pyro.param("net$$$weight").grad.data_ptr())

        return step

    assert history(loop, AmpLoss, in_loss=USES["clips in place"])[1].compile_status.compiled
    assert len(addresses) == 1


@pytest.mark.parametrize("wrap", [WAYS["ours"][0], AmpLoss], ids=["ours", "wrapped"])
def test_moving_a_module_to_where_it_is_is_no_such_use(wrap, monkeypatch):
    monkeypatch.setattr(Replacement, "deliver", None)
    assert history(stepping, wrap, lambda net: net.to("cpu").float())[1].compile_status.compiled


def test_a_hook_that_the_loss_adds_and_removes():
    def with_a_hook(net):
        with net.weight.register_hook(lambda grad: 3 * grad):
            net.weight.sum().backward()

    expected, _ = history(accumulating, lambda elbo: elbo, in_loss=with_a_hook)
    found, loss = history(accumulating, AmpLoss, in_loss=with_a_hook)
    torch.testing.assert_close(found, expected)
    assert loss.compile_status.compiled


def test_a_loss_that_changes_grad_through_another_tensor_is_not_compiled():
    buffer = torch.zeros(4)

    def loop(loss, model):
        pyro.poutine.trace(model).get_trace()
        pyro.param("net$$$weight").grad = buffer[:3].view(1, 3)
        return accumulating(loss, model)

    _, loss = history(loop, AmpLoss, in_loss=lambda net: buffer.clamp_(-1, 1))
    assert "another tensor" in loss.compile_status.reason and buffer.abs().max() == 1


def test_a_models_backward_reaches_picked_rows():
    def model():
        table, rows = pyro.param("table", torch.ones(6, 2)), torch.tensor([1, 2])
        (table[rows] - 30).square().sum().backward()
        pyro.factor("fit", -table[rows].square().sum())

    def table(svi):
        pyro.clear_param_store()
        for _ in range(6):
            svi.step()
        return pyro.param("table")

    by_rows = pyro_amp.optim.SGD({"lr": 0.01}, row_wise=True)
    found = table(pyro_amp.SVI(model, no_guide, by_rows, AmpTraceELBO()))
    expected = table(SVI(model, no_guide, pyro.optim.SGD({"lr": 0.01}), Trace_ELBO()))
    torch.testing.assert_close(found, expected)


def overflowing(make_loss, in_model=lambda net: None):
    """The last of some gradients, which overflow float16 at the first loss scales."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
    x, y = torch.randn(256, 128), torch.randn(256, 128) + 300

    def model():
        in_model(pyro.module("net", net))
        pyro.factor("fit", -(net(x) - y).square().sum() / 100)

    class Cleaning(Trace_ELBO):
        def loss_and_grads(self, *args):
            loss = super().loss_and_grads(*args)
            for param in net.parameters():
                param.grad.nan_to_num_(0, 0, 0)
            return loss

    loss = make_loss(Cleaning())
    for _ in range(5):
        net.zero_grad()
        loss.loss_and_grads(model, no_guide)
    return net[0].bias.grad


@pytest.mark.parametrize("compile", [False, True])
def test_a_loss_that_cleans_gradients_hides_no_overflow(compile):
    found = overflowing(lambda elbo: AmpLoss(elbo, dtype=torch.float16, compile=compile))
    torch.testing.assert_close(found, overflowing(lambda elbo: elbo), rtol=0.01, atol=2)


def test_float16_does_not_repeat_a_models_backward():
    with pytest.raises(RuntimeError, match="AmpLoss"):
        overflowing(
            lambda elbo: AmpTraceELBO(dtype=torch.float16), lambda net: net[0].bias.sum().backward()
        )


def test_complex_gradients_accumulate():
    def model():
        z = pyro.param("z", torch.full((3,), 1 + 2j))
        pyro.factor("fit", -(z.conj() * 2 - 1j).abs().square().sum())

    def gradient(loss):
        pyro.clear_param_store()
        for _ in range(8):
            loss.loss_and_grads(model, no_guide)
        return pyro.param("z").grad

    torch.testing.assert_close(gradient(AmpTraceELBO()), gradient(Trace_ELBO()))
