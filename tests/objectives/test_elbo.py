"""The ELBOs keep everything of Pyro's."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

from benchmarks import workloads
from pyro_amp import AmpTraceELBO, materialize
from pyro_amp.optim import SGD
from tests.helpers import LOW, ROOT, assert_matches_stock, no_guide, relative_error, store
from tests.zoo import ZOO, Case


@pytest.mark.parametrize("name", ZOO)
def test_loss_and_grads_are_pyros(name, device):
    case = ZOO[name]()
    stock, ours = case.elbos()
    assert isinstance(ours, type(stock))
    assert_matches_stock(ours, case.model, case.guide, *case.args, stock=stock)


def big_layers():
    return Case(*workloads.vae(hidden=128, batch=64, latent=4))


WITH_PRODUCTS = (
    "hierarchical spatial_counts mean_field_vae dropout_and_batch_norm bayesian_network "
    "recurrent_and_attention"
)


@pytest.mark.parametrize(
    "build, autocast",
    [(big_layers, "layers"), *((ZOO[name], "all") for name in WITH_PRODUCTS.split())],
)
def test_float16_gradients_differ_from_pyros_by_its_rounding(build, autocast, device):
    """Any closer and nothing was lowered; any further and it was lowered wrongly."""
    case = build()
    stock, ours = case.elbos(dtype=torch.float16, autocast=autocast)
    ours_and_stock = assert_matches_stock(
        ours, case.model, case.guide, *case.args, stock=stock, tolerance=2e-3
    )
    assert relative_error(*ours_and_stock) > 1e-5


@pytest.mark.parametrize("name", ZOO)
def test_float16_leaves_small_layers_and_bare_products_alone(name):
    case = ZOO[name]()
    stock, ours = case.elbos(dtype=torch.float16)
    assert_matches_stock(ours, case.model, case.guide, *case.args, stock=stock)


@pytest.mark.parametrize("name", ZOO)
def test_loss_and_differentiable_loss_are_pyros(name):
    case = ZOO[name]()
    params = materialize(case.model, case.guide, case.args)
    results = []
    for elbo in case.elbos():
        pyro.set_rng_seed(1)
        number = elbo.loss(case.model, case.guide, *case.args)
        tensor = elbo.differentiable_loss(case.model, case.guide, *case.args)
        grads = torch.autograd.grad(tensor, list(params.values()), materialize_grads=True)
        results.append((number, tensor.item(), dict(zip(params, grads))))
    expected, actual = results
    assert actual[:2] == pytest.approx(expected[:2], rel=1e-5)
    assert relative_error(actual[2], expected[2]) < 1e-5


def test_elbo_module_trains_with_a_torch_optimizer():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    guide = AutoNormal(model)
    module = AmpTraceELBO(8, vectorize_particles=True)(model, guide)
    module(torch.tensor(3.0))
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        module(torch.tensor(3.0)).backward()
        optimizer.step()
    assert guide.median()["mean"].item() == pytest.approx(1.5, abs=0.2)


def test_a_late_parameter_trains():
    def model(late):
        mean = pyro.param("early", torch.zeros(())) + (
            pyro.param("late", torch.zeros(())) if late else 0
        )
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(1.0))

    svi = SVI(model, no_guide, SGD({"lr": 0.5}), AmpTraceELBO())
    svi.step(False)
    svi.step(True)
    assert {name: p.item() for name, p in store().items()} == {"early": 0.75, "late": 0.25}


def test_a_model_without_sites_has_no_loss():
    for elbo in (Trace_ELBO(), AmpTraceELBO()):
        assert elbo.loss_and_grads(no_guide, no_guide) == elbo.loss(no_guide, no_guide) == 0


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dtype": torch.float64}, "dtype must be"),
        ({"dtype": "bf16"}, "torch.bfloat16"),
        ({"autocast": True}, "'layers' or 'all'"),
        ({"compile": "yes"}, "'strict'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        AmpTraceELBO(**options)


@pytest.mark.parametrize("dtype", LOW)
def test_half_parameters_are_refused(dtype):
    net = nn.Linear(2, 1).to(dtype)

    def with_network():
        pyro.module("net", net)(torch.ones(2))

    def with_param():
        pyro.sample("x", dist.Gamma(pyro.param("shape", torch.ones((), dtype=dtype)), 1.0))

    for function in (with_network, with_param):
        pyro.clear_param_store()
        with pytest.raises(TypeError, match="Keep parameters in float32"):
            AmpTraceELBO().loss_and_grads(function, function)


@pytest.mark.stays_eager
def test_state_dict_and_copies():
    elbo = AmpTraceELBO(dtype=torch.float16, compile=True)
    elbo.load_state_dict({"scale": 0.25, "clean_steps": 7})
    for twin in (pickle.loads(pickle.dumps(elbo)), copy.deepcopy(elbo)):
        assert twin.state_dict() == {"scale": 0.25, "clean_steps": 7}
    with pytest.raises(ValueError, match="state_dict"):
        elbo.load_state_dict({"scale": 0.0, "clean_steps": 0})


def test_a_pickle_of_release_0_1_0_opens():
    elbo = pickle.loads((ROOT / "tests" / "data" / "elbo_0.1.0.pickle").read_bytes())
    assert elbo.state_dict() == {"scale": 0.25, "clean_steps": 7} and elbo.num_particles == 2
    case = ZOO["eight_schools"]()
    stock = pyro.infer.TraceMeanField_ELBO(2)
    for _ in range(3):
        assert_matches_stock(elbo, case.model, case.guide, *case.args, stock=stock)
    assert elbo.compile_status.compiled
