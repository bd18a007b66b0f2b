"""`loss_and_grads` adds to `.grad` inside the graph, with the outcome that Pyro's has."""

import weakref

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO

from pyro_amp import AmpTraceELBO
from pyro_amp.objectives import accumulation
from pyro_amp.objectives.separate import Pass

pytestmark = pytest.mark.usefixtures("c_backend")
SIDE = 70  # Large enough for fused loops.


def model(data):
    a, b = (pyro.param(name, lambda: torch.zeros(SIDE, SIDE)) for name in "ab")
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("data", dist.Normal(a + b + z, 1.0).to_event(2), obs=data)


def guide(data):
    pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 0.1))


def leaves():
    return [pyro.param(name).unconstrained() for name in ("a", "b", "loc")]


@pytest.fixture
def deliveries(monkeypatch):
    """Gets an item for each step whose gradients came out of the graph as new tensors."""
    seen, deliver = [], Pass.deliver
    monkeypatch.setattr(Pass, "deliver", lambda step: seen.append(1) or deliver(step))
    return seen


def test_pyros_svi_takes_the_same_steps(deliveries):
    def run(elbo):
        pyro.clear_param_store()
        pyro.set_rng_seed(1)
        svi, data = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), elbo), torch.randn(SIDE, SIDE)
        return [svi.step(data) for _ in range(12)], leaves(), [leaf.grad for leaf in leaves()]

    found = run(elbo := AmpTraceELBO())
    assert elbo.compile_status.compiled and not deliveries
    torch.testing.assert_close(found, run(Trace_ELBO()), rtol=1e-4, atol=1e-4)


def test_batch_shapes_that_take_turns_each_keep_their_effect(monkeypatch):
    made, sites = [], accumulation.param_sites
    monkeypatch.setattr(accumulation, "param_sites", lambda params: made.append(1) or sites(params))
    elbo, batches = AmpTraceELBO(), [torch.randn(SIDE, SIDE), torch.randn(1, SIDE)]
    for data in batches * 20:
        elbo.loss_and_grads(model, guide, data)
    assert len(made) == 2


def views_of_one_buffer(a, b, loc):
    flat = torch.ones(2 * SIDE**2 + 1)
    a.grad, b.grad = flat[1:].view(2, SIDE, SIDE)
    loc.grad = flat[0]


def overlapping(a, b, loc):
    table = torch.ones(SIDE + 1, SIDE)
    a.grad, b.grad = table[1:], table[:-1]


EARLIER_GRADS = {
    "ones": lambda *leaves: [setattr(leaf, "grad", torch.ones_like(leaf)) for leaf in leaves],
    "missing": lambda a, b, loc: setattr(b, "grad", None),
    "transposed": lambda a, b, loc: setattr(a, "grad", torch.rand(SIDE, SIDE).t()),
    "sparse": lambda a, b, loc: setattr(a, "grad", torch.eye(SIDE).to_sparse()),
    "views of one buffer": views_of_one_buffer,
    "overlapping": overlapping,
    "hooked": lambda a, b, loc: a.register_hook(lambda grad: 3 * grad),
}


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("prepare", EARLIER_GRADS.values(), ids=EARLIER_GRADS)
def test_it_adds_to_whatever_grad_holds(prepare):
    def run(elbo):
        pyro.clear_param_store()
        pyro.set_rng_seed(1)
        data = torch.randn(SIDE, SIDE)
        for step in range(14):
            if step == 8:
                prepare(*leaves())
            elbo.loss_and_grads(model, guide, data)
        return [leaf.grad for leaf in leaves()]

    torch.testing.assert_close(run(AmpTraceELBO()), run(Trace_ELBO()), rtol=1e-4, atol=1e-4)


@pytest.fixture
def warm(deliveries):
    elbo, data = AmpTraceELBO(), torch.randn(SIDE, SIDE)
    for _ in range(8):
        elbo.loss_and_grads(model, guide, data)
    assert elbo.compile_status.compiled and not deliveries
    return lambda: elbo.loss_and_grads(model, guide, data), data


def test_a_step_that_fails_validation_adds_nothing(warm):
    step, data = warm
    before = [leaf.grad.clone() for leaf in leaves()]
    data[3, 3] = torch.nan
    with pytest.raises(ValueError, match="support"):
        step()
    torch.testing.assert_close([leaf.grad for leaf in leaves()], before, rtol=0, atol=0)


def test_autograd_notices_that_a_grad_has_changed(warm):
    penalty = (leaves()[0] * leaves()[0].grad).sum()
    warm[0]()
    with pytest.raises(RuntimeError, match="inplace"):
        penalty.backward()


def test_a_replaced_grad_is_freed(warm):
    leaf = leaves()[0]
    earlier, leaf.grad = weakref.ref(leaf.grad), None
    assert earlier() is None
