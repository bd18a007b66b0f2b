"""A loaded model and guide give the trained posterior at once, on any arguments."""

import copy
import pickle
from functools import partial

import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from pyro import poutine
from pyro.contrib import gp
from pyro.contrib.easyguide import EasyGuide
from pyro.infer import Trace_ELBO, TraceTailAdaptive_ELBO, autoguide
from pyro.nn import PyroModule, PyroParam
from torch import nn
from torch.distributions import constraints

from pyro_amp import SVI, AmpLoss, AmpTraceELBO, Predictive, load, summarize
from pyro_amp.optim import Adam
from tests.helpers import ROOT, exhaustive, no_guide, values

X = torch.linspace(-1, 1, 16).view(8, 2)
Y, NEW = X.sum(-1) + 3, torch.eye(3, 2)


def model(x, y=None):
    weight = pyro.sample("weight", dist.Normal(torch.zeros(2), 5.0).to_event(1))
    noise = pyro.sample("noise", dist.Uniform(0.5, 3.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal((x * weight).sum(-1), noise), obs=y)


def sample_from(values):
    pyro.sample("weight", dist.Normal(values[:2], 0.1).to_event(1))
    pyro.sample("noise", dist.Delta(1 + values[2].sigmoid()))


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoDelta(poutine.block(model, expose=["noise"])))
    guide.append(autoguide.AutoMultivariateNormal(poutine.block(model, hide=["noise"])))
    return guide


def permuted_flow(size):
    layers = [T.affine_coupling(size), T.permute(size), T.affine_coupling(size)]
    return T.ComposeTransformModule(layers)


class Easy(EasyGuide):
    def guide(self, x, y=None):
        self.map_estimate("noise")
        loc = pyro.param("loc", lambda: torch.randn(2))
        self.group("weight").sample("joint", dist.Normal(loc, 0.1).to_event(1))


class NeedsArguments(autoguide.AutoNormal):
    def _setup_prototype(self, x, y=None):
        super()._setup_prototype(x, y)


class Late(PyroModule):
    def __init__(self, model):
        super().__init__()
        can_be_lazy = pyro.settings.get("module_local_params")  # Pyro's store refuses it.
        self.net, self.sized_late = None, nn.LazyLinear(2) if can_be_lazy else nn.Linear(2, 2)

    def forward(self, x, y=None):
        if self.net is None:
            self.net = nn.Linear(2, 3)
            nn.init.zeros_(self.net.bias)
            self.gain = PyroParam(torch.rand(3) + 1, constraints.positive)
        sample_from(self.gain * self.net(self.sized_late(torch.ones(2))))


def with_network(model):
    net = nn.Linear(2, 3)
    return lambda x, y=None: sample_from(pyro.module("net", net)(torch.ones(2)))


GUIDES = {
    "normal": autoguide.AutoNormal,
    "list": guide_list,
    "flow": partial(autoguide.AutoNormalizingFlow, init_transform_fn=permuted_flow),
    "gaussian": autoguide.AutoGaussian,
    "structured": autoguide.AutoStructured,
    "messenger": autoguide.AutoNormalMessenger,
    "blocked": lambda model: poutine.block(autoguide.AutoIAFNormal(model), hide=["other"]),
    "easy": Easy,
    "subclass": NeedsArguments,
    "late": Late,
    "network": with_network,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def new_svi(make_guide, seed):
    """As in a new process."""
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    return SVI(model, make_guide(model), Adam({"lr": 0.1}), AmpTraceELBO(dtype=torch.float32))


def trained(make_guide, path):
    (svi := new_svi(make_guide, 0)).fit(3, (X, Y), progress=False)
    svi.save(path)
    return svi


def latents(guide, *args):
    pyro.set_rng_seed(0)
    nodes = poutine.trace(guide).get_trace(*args).nodes
    return {name: nodes[name]["value"] for name in ("weight", "noise")}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def as_release_0_2_0(path):
    later = ("guides", "observed", "attributes", "extra_state", "local_stores", "first_random")
    torch.save({k: v for k, v in torch.load(path).items() if k not in later}, path)


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("kind", GUIDES)
def test_a_guide_gives_the_trained_draws_on_new_rows_and_trains_on(kind, is_local, path):
    with pyro.settings.context(module_local_params=is_local and kind not in ("network", "easy")):
        svi = trained(GUIDES[kind], path)
        losses = [svi.step(X, Y) for _ in range(2)]
        svi.load(path)
        expected = latents(svi.guide, X, Y)
        load(path, model, guide := new_svi(GUIDES[kind], 1).guide)
        latents(guide, NEW)  # Lazy layers draw their first weights.
        assert_identical(latents(guide, NEW), expected)

        (svi := new_svi(GUIDES[kind], 2)).load(path)
        with torch.random.fork_rng():
            latents(svi.guide, NEW)
            assert_identical(latents(svi.guide, NEW), expected)
        assert [svi.step(X, Y) for _ in range(2)] == losses


@pytest.mark.parametrize("kind", ["normal", "list"])
def test_a_guides_own_methods_need_no_arguments(kind, path):
    expected = trained(GUIDES[kind], path).guide.median()
    guide, noise = new_svi(GUIDES[kind], 1).guide, torch.get_rng_state()
    load(path, model, guide)
    assert_identical((guide.median(), torch.get_rng_state()), (expected, noise))


@pytest.mark.parametrize("kind", ["normal", "messenger", exhaustive("flow")])
def test_predictions_have_the_models_noise(kind, path):
    guide = trained(GUIDES[kind], path).guide
    draws = pyro.infer.Predictive(model, guide=guide, num_samples=150, return_sites=None)(X, Y)
    mean = draws["weight"].view(-1, 2).mean(0) @ NEW.T
    load(path, model, guide := new_svi(GUIDES[kind], 1).guide)
    ours = Predictive(model, guide=guide, num_samples=150, compile="strict")(NEW)["y"]
    stock = pyro.infer.Predictive(model, guide=guide, num_samples=150)(NEW)["y"]
    summary = summarize(model, guide, (NEW, None), sites=["y"], num_samples=150)["y"]
    for found in (ours.mean(0), stock.mean(0), summary.mean):
        torch.testing.assert_close(found, mean, rtol=0, atol=0.7)
    assert min(ours.std(0).min(), stock.std(0).min(), summary.sd.min()) > 1


def test_a_gaussian_process_predicts(path):
    def new_process():
        pyro.clear_param_store()
        kernel = gp.kernels.RBF(2)
        kernel.lengthscale = pyro.nn.PyroSample(dist.LogNormal(0.0, 1.0))
        return gp.models.VariationalSparseGP(X, Y, kernel, X[:3].clone(), gp.likelihoods.Gaussian())

    process = new_process()
    svi = SVI(process.model, process.guide, Adam({"lr": 0.1}), AmpTraceELBO())
    svi.fit(3, checkpoint=path, progress=False)
    expected = process(NEW)
    load(path, (process := new_process()).model, process.guide)
    assert_identical(process(NEW), expected)


@pytest.mark.parametrize(
    "make_guide",
    [
        autoguide.AutoIAFNormal,
        autoguide.AutoDiagonalNormal,
        autoguide.AutoNormal,
        autoguide.AutoNormalMessenger,
    ],
)
def test_an_old_file_gives_trained_values_or_raises(make_guide, path):
    expected = latents(trained(make_guide, path).guide, X, Y)
    as_release_0_2_0(path)
    load(path, model, guide := new_svi(make_guide, 1).guide)
    for _ in range(2):
        with pytest.raises(ValueError, match="run.pt.*training arguments before you predict"):
            guide(NEW)
    if make_guide is autoguide.AutoNormal:
        with pytest.raises(ValueError, match="Give median the model's arguments"):
            guide.median()
    assert_identical(latents(guide, X, Y), expected)


def test_a_network_that_got_no_weights_raises(path):
    expected = latents(trained(with_network, path).guide, X, Y)
    renamed = nn.Linear(2, 3)

    def guide(x, y=None):
        sample_from(pyro.module("net", renamed)(torch.ones(2)))

    svi = new_svi(lambda model: guide, 1)
    with pytest.raises(ValueError, match="weights for 'guide.net.weight'"):
        load(path, model, guide)
    assert not values()
    svi.load(path)
    with pytest.raises(ValueError, match="no trained value for 'guide.renamed.weight'"):
        guide(NEW)
    svi.evaluate_loss(X, Y)
    assert_identical(latents(guide, NEW), expected)


def test_another_kind_of_guide_raises(path):
    trained(autoguide.AutoNormal, path)
    (svi := new_svi(autoguide.AutoDelta, 1)).load(path)
    with pytest.raises(ValueError, match="no trained value for 'weight', 'noise'"):
        svi.guide(X, Y)


def test_a_load_survives_saving_again(path):
    expected = latents(trained(GUIDES["flow"], path).guide, X, Y)
    for seed in (1, 2):
        (svi := new_svi(GUIDES["flow"], seed)).load(path)
        svi.save(path)
    assert_identical(latents(svi.guide, NEW), expected)


def test_the_report_comes_back(path):
    report = trained(autoguide.AutoNormal, path).report
    (svi := new_svi(autoguide.AutoNormal, 1)).load(path)
    assert (svi.report.losses, svi.report.reason) == (report.losses, "num_steps")
    losses = svi.fit(5, (X, Y), checkpoint=path, progress=False)
    (svi := new_svi(autoguide.AutoNormal, 1)).load(path)
    assert svi.report.losses[3:] == losses[3:] and len(losses) == 5


def test_a_loss_that_has_only_gradients_resumes(path):
    def start():
        elbo = TraceTailAdaptive_ELBO(
            num_particles=4, vectorize_particles=True, max_plate_nesting=1
        )
        guide = new_svi(autoguide.AutoNormal, 0).guide
        return SVI(model, guide, Adam({}), AmpLoss(elbo))

    (svi := start()).step(X, Y)
    svi.save(path)
    svi.step(X, Y)
    expected = values()
    (svi := start()).load(path)
    svi.step(X, Y)
    assert_identical(values(), expected)


def pull(target):
    pyro.factor("pull", -(pyro.param("p", torch.zeros(())) - target).square())


@pytest.mark.parametrize("loss", [Trace_ELBO, AmpTraceELBO])
def test_a_copy_steps_with_its_own_parts(loss):
    (svi := SVI(pull, no_guide, Adam({"lr": 0.1}), loss())).step(1.0)
    twin, before = copy.copy(svi), pyro.param("p").item()
    twin.optim = Adam({"lr": 0.0})
    twin.step(1.0)
    assert (pyro.param("p").item(), svi.steps_taken, twin.steps_taken) == (before, 1, 2)
    svi.step(1.0)
    assert pyro.param("p").item() > before


def test_an_svi_that_release_0_2_0_pickled_opens():
    """It was made by `SVI(pull, no_guide, SGD({"lr": 0.25}), AmpTraceELBO())`."""
    svi = pickle.loads((ROOT / "tests" / "data" / "svi_0.2.0.pickle").read_bytes())
    assert svi.fit(2, (1.0,), progress=False) == [1.0, 0.25]
    assert copy.deepcopy(pickle.loads(pickle.dumps(svi.report))).steps == 2


class Deep(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(2, 2) for _ in range(depth))
        self.last = nn.Linear(2, 3)

    def forward(self, x, y=None):
        pyro.module("deep", self)
        sample_from(self.last(nn.Sequential(*self.hidden)(torch.ones(2))))


@pytest.mark.parametrize("saved, built", [(1, 0), (2, 1), (0, 1), (1, 2)])
def test_a_network_of_another_depth_is_refused(saved, built, path):
    trained(lambda model: Deep(saved), path)
    guide = new_svi(lambda model: Deep(built), 1).guide
    before = copy.deepcopy(guide.state_dict())
    with pytest.raises(ValueError, match=f"guide.hidden.{min(saved, built)}.weight"):
        load(path, model, guide)
    assert_identical(guide.state_dict(), before)
    assert not values()
