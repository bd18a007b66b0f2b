import os

import pyro
import pytest
import torch
from hypothesis import HealthCheck, settings

from pyro_amp.jit.backends.replay import REPLAY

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


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the long tail")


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


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs the test with each device as the default."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.device("cuda") as cuda:
        yield cuda


@pytest.fixture
def local_params():
    with pyro.settings.context(module_local_params=True):
        yield


@pytest.fixture
def no_inductor(monkeypatch):
    """Runs captured graphs as they are, for tests of capture and guards."""
    monkeypatch.setattr("pyro_amp.jit.tiers.BACKEND", REPLAY)


@pytest.fixture(params=["replay", pytest.param("inductor", marks=pytest.mark.inductor)])
def backend(request):
    """Runs the test on each back end."""
    if request.param == "replay":
        request.getfixturevalue("no_inductor")
