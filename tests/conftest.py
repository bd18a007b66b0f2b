import importlib.util
import os
from pathlib import Path
from unittest import mock

import pyro
import pytest
import torch

from pyro_amp.jit import tiers
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.inductor import INDUCTOR
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.jit.status import Reporter
from pyro_amp.jit.tiers import Tiers
from pyro_amp.objectives.elbo import AmpELBO

if importlib.util.find_spec("hypothesis"):  # `make gpu-check` does without.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=40,
        suppress_health_check=list(HealthCheck),
    )
    settings.register_profile(
        "deep", settings.get_profile("quick"), max_examples=500, derandomize=False
    )
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
torch.set_num_threads(1)
os.environ.setdefault(
    "PYRO_AMP_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "c")
)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the long tail")
    parser.addoption("--stand-in", action="store_true", help="use a stand-in in place of CUDA")


def pytest_configure(config):
    if config.getoption("--stand-in"):
        importlib.import_module("tests.devices.stand_in").install()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(
            items=[i for i in items if i.get_closest_marker("exhaustive")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    pyro.enable_validation(True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fails a test that asks for compiling, if no graph ran and no refusal said why."""

    def configure(elbo, dtype, autocast, compile):
        seen["asked"] |= compile in (True, "strict")
        return real_configure(elbo, dtype, autocast, compile)

    def code(tiers, *args):
        seen["compiled"] = True
        return real_code(tiers, *args)

    def refuse(reporter, refusal):
        seen["refused"] = True
        return real_refuse(reporter, refusal)

    seen = dict.fromkeys(["asked", "compiled", "refused"], False)
    real_configure, real_code, real_refuse = AmpELBO._configure, Tiers.code, Reporter.refuse
    with (
        mock.patch.object(AmpELBO, "_configure", configure),
        mock.patch.object(Tiers, "code", code),
        mock.patch.object(Reporter, "refuse", refuse),
    ):
        result = yield
    if seen["asked"] and not item.get_closest_marker("stays_eager"):
        assert seen["compiled"] or seen["refused"], "every call was eager"
    return result


@pytest.fixture
def gpu(request):
    if request.config.getoption("--stand-in"):
        return torch.device("standin", 0)
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or --stand-in")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs the test with each device as the default."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    with request.getfixturevalue("gpu") as gpu:
        yield gpu


@pytest.fixture
def local_params():
    with pyro.settings.context(module_local_params=True):
        yield


def use_backend(monkeypatch, backend):
    monkeypatch.setattr(tiers, "BACKENDS", [backend._replace(break_even=lambda graph: 0)])


@pytest.fixture
def no_inductor(monkeypatch):
    """Replays recorded graphs, for tests of capture and guards."""
    use_backend(monkeypatch, REPLAY)


@pytest.fixture
def c_backend(monkeypatch):
    use_backend(monkeypatch, C)


@pytest.fixture
def inductor_backend(monkeypatch):
    use_backend(monkeypatch, INDUCTOR)


@pytest.fixture(
    params=[REPLAY, C, pytest.param(INDUCTOR, marks=pytest.mark.inductor)], ids=lambda b: b.name
)
def backend(request, monkeypatch):
    """Runs the test on each back end, from the first step on, and gives its name."""
    is_on_gpu = "device" in request.fixturenames and request.getfixturevalue("device").type != "cpu"
    if is_on_gpu and request.param is C:
        pytest.skip("C serves only the CPU")
    use_backend(monkeypatch, request.param)
    return request.param.name
