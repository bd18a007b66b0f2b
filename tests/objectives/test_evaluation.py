"""`loss` and `differentiable_loss`, compiled, give what stock Pyro's do."""

import random

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_amp
from pyro_amp import SVI, AmpLoss, AmpTraceELBO, PyroAmpWarning
from pyro_amp.objectives.evaluation import EAGER_CALLS
from tests.helpers import no_guide, store, values
from tests.precision.test_loss_scale import problem
from tests.zoo import ZOO, regression, regression_data

pytestmark = pytest.mark.usefixtures("no_inductor")
MAKERS = pytest.mark.parametrize(
    "make", [AmpTraceELBO, lambda **options: AmpLoss(infer.Trace_ELBO(), **options)]
)


def both(work, ours, stock=infer.Trace_ELBO, **tolerances):
    results = []
    for elbo in (ours, stock()):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        results.append(work(elbo))
    torch.testing.assert_close(*results, **{"rtol": 1e-4, "atol": 1e-5, **tolerances})


@MAKERS
@pytest.mark.parametrize("name", ["hierarchical", "score_function", "dropout_and_batch_norm"])
def test_evaluate_loss(name, make):
    def work(elbo):
        case = ZOO[name]()
        svi = infer.SVI(case.model, case.guide, pyro.optim.SGD({"lr": 1e-3}), elbo)
        losses = [svi.evaluate_loss(*case.args) for _ in range(EAGER_CALLS + 3)]
        assert all(param.grad is None for param in store().values())
        for param in store().values():
            param.data += 0.1
        losses.append(svi.evaluate_loss(*case.args))
        return losses + [elbo.loss(*case[:2], *case.args) for _ in range(3)]

    both(work, ours := make(compile=True))
    assert ours.compile_status.compiled


@pytest.mark.stays_eager
def test_a_few_evaluations_record_nothing():
    elbo, guide, data = AmpTraceELBO(compile=True), AutoNormal(regression), regression_data()
    for _ in range(EAGER_CALLS):
        elbo.loss(regression, guide, *data)
    assert elbo.compile_status.compilations == 0


def test_evaluations_leave_the_step_alone_and_their_counts_are_saved():
    elbo, data = AmpTraceELBO(compile="strict"), regression_data()
    svi = SVI(regression, AutoNormal(regression), pyro_amp.optim.Adam({}), elbo)
    svi.step(*data)
    before = elbo.objective.state_dict()
    for rows in (5, 6, 6):
        svi.evaluate_loss(*(column[:rows] for column in data))
    after = elbo.objective.state_dict()
    assert after["values"]["calls"] == 3 and {**after, "values": before["values"]} == before
    svi.step(*data)
    assert elbo.compile_status.compiled and elbo.compile_status.compilations == 1
    (fresh := AmpTraceELBO()).objective.load_state_dict(after)
    assert fresh.objective.state_dict()["values"]["graphs"] == after["values"]["graphs"]


def test_evaluation_under_a_handler_or_in_inference_mode():
    def work(elbo):
        case = ZOO["point_mass"]()
        losses = [elbo.loss(*case[:2], *case.args) for _ in range(2)]
        with poutine.scale(scale=2.0):
            losses.append(elbo.loss(*case[:2], *case.args))
        with torch.inference_mode():
            return [*losses, elbo.loss(*case[:2], *case.args)]

    both(work, AmpTraceELBO(compile="strict"))


def test_a_model_that_cannot_be_compiled_gives_one_warning():
    def model():
        pyro.factor("f", -pyro.param("w", torch.ones(())) * random.random())

    svi = SVI(model, no_guide, pyro_amp.optim.Adam({}), AmpTraceELBO(compile=True))
    with pytest.warns(PyroAmpWarning, match="random") as caught:
        losses = {call() for _ in range(EAGER_CALLS + 2) for call in (svi.step, svi.evaluate_loss)}
    assert len(caught) == 1 and len(losses) == 2 * (EAGER_CALLS + 2)


def test_evaluation_in_float16():
    model, guide, x, _ = problem()
    pyro_amp.materialize(model, guide, (x,))
    losses = []
    for compile in (False, "strict"):
        elbo = AmpTraceELBO(dtype=torch.float16, compile=compile)
        pyro.set_rng_seed(1)
        losses.append([elbo.loss(model, guide, x) for _ in range(3)])
    assert losses[0] == pytest.approx(losses[1]) and elbo.compile_status.compiled


@MAKERS
@pytest.mark.parametrize("name", ["bayesian_network", "score_function"])
def test_a_torch_loop(name, make):
    def work(elbo):
        case, losses = ZOO[name](), []
        with poutine.trace(param_only=True) as seen:
            elbo.differentiable_loss(*case[:2], *case.args)
        optimizer = torch.optim.SGD(store().values(), lr=1e-3)
        assert set(seen.trace.nodes) == set(store())
        for step in range(5):
            optimizer.zero_grad()
            loss = elbo.differentiable_loss(*case[:2], *case.args)
            loss /= 2 + step
            (loss + elbo.differentiable_loss(*case[:2], *case.args).square() / 100).backward()
            optimizer.step()
            losses.append(loss.item())
        with torch.no_grad():
            return losses, values(), elbo.differentiable_loss(*case[:2], *case.args)

    both(work, ours := make(compile="strict"))
    assert ours.compile_status.compiled and ours.compile_status.compilations == 1


def test_the_module_of_a_model_and_a_guide(local_params, c_backend):
    def work(elbo):
        case = ZOO["bayesian_network"]()
        module = elbo(case.model, case.guide)
        module(*case.args)
        optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
        for _ in range(4):
            optimizer.zero_grad()
            module(*case.args).backward()
            optimizer.step()
        return module.state_dict()

    both(work, ours := AmpTraceELBO(compile="strict"))
    assert ours.compile_status.backend == "c"


def curved(x):
    loc = pyro.param("loc", torch.tensor([0.3, -0.2]))
    pyro.sample("x", dist.Normal(loc.sin() + torch.randn(2), loc.exp()).to_event(1), obs=x)


@MAKERS
def test_second_derivatives_and_hooks(make):
    def work(elbo):
        pyro_amp.materialize(curved, no_guide, (torch.ones(2),))
        (loc := store()["loc"]).register_hook(lambda grad: 3 * grad)
        found = []
        for _ in range(3):
            loss = elbo.differentiable_loss(curved, no_guide, torch.ones(2))
            noise = torch.rand(())
            (slope,) = torch.autograd.grad(loss * noise, loc, create_graph=True)
            found += [slope, *torch.autograd.grad(slope.square().sum(), loc)]
            found += torch.autograd.grad(
                elbo.differentiable_loss(curved, no_guide, slope.data), loc
            )
        return found

    both(work, ours := make(compile="strict"))
    assert ours.compile_status.compiled


def test_second_derivatives_of_a_model_that_has_changed_are_refused():
    elbo, x = AmpTraceELBO(compile="strict"), torch.ones(2)
    loss = [elbo.differentiable_loss(curved, no_guide, x) for _ in range(2)][-1]
    x += 5
    with pytest.raises(RuntimeError, match="changed between"):
        torch.autograd.grad(loss, store()["loc"], create_graph=True)


def test_torch_func_runs_the_eager_way():
    def work(elbo):
        def loss(x):
            return elbo.differentiable_loss(curved, no_guide, x)

        return [loss(torch.ones(2)) for _ in range(2)], torch.func.grad(loss)(torch.ones(2))

    with pytest.warns(PyroAmpWarning, match="torch.func"):
        both(work, AmpTraceELBO(compile=True))


def test_gradients_reach_a_network_outside_the_model():
    def work(elbo):
        net, found = nn.Linear(2, 2), []
        for is_attached in (False, False, True, True):
            x = net(torch.ones(2)).exp()
            loss = elbo.differentiable_loss(curved, no_guide, x if is_attached else x.detach())
            found += torch.autograd.grad(loss + x.sum(), [x, net.weight, store()["loc"]])
            assert net.weight.grad is None
        return found

    with pytest.warns(PyroAmpWarning, match="gradients from outside") as caught:
        both(work, AmpTraceELBO(compile=True))
    assert len(caught) == 1


@pytest.mark.parametrize("keeps_object", [False, True])
def test_what_a_guide_stores_keeps_its_gradients(keeps_object):
    class Guide(nn.Module):
        def forward(self):
            loc = 2 * pyro.param("loc", torch.tensor(1.0))
            self.kept = dist.Normal(loc, 1.0) if keeps_object else loc
            pyro.sample("z", dist.Normal(loc, 1.0))

    def model():
        pyro.sample("z", dist.Normal(0.0, 1.0))

    def work(elbo):
        guide, gradients = Guide(), []
        for _ in range(5):
            loss = elbo.differentiable_loss(model, guide)
            penalty = (guide.kept.mean if keeps_object else guide.kept) ** 2
            gradients += torch.autograd.grad(loss + penalty, list(store().values()))
        return gradients

    with pytest.warns(PyroAmpWarning, match="'kept'") as caught:
        both(work, AmpTraceELBO(compile=True))
    assert len(caught) == 1
