import os
import subprocess

import numpy as np
import pytest
import torch
import torch.distributed as td
from filelock import FileLock  # torch requires it.

from pyro_amp import SVI, PyroAmpWarning
from pyro_amp.distributed import shard
from pyro_amp.train.group import Group
from tests.distributed.ranks import PASSED, SCENARIOS, Y, close, outcome_file, sharded
from tests.helpers import run_python, values

APART = "continues_the_relay", "fit_converges_and_resumes"
TOGETHER = [name for name in SCENARIOS if name not in APART]


def run_ranks(folder, size, *names, **environment):
    run_python("-m", "tests.distributed.ranks", folder, size, *names, timeout=280, **environment)
    for name in names:
        assert outcomes(folder, name, size) == [PASSED] * size


def outcomes(folder, name, size):
    files = [outcome_file(folder, name, rank) for rank in range(size)]
    return [file.read_text() if file.exists() else None for file in files]


@pytest.fixture(scope="session")
def outcomes_of(tmp_path_factory):
    """Gives each rank's outcome of a scenario.

    One launch runs all scenarios, for all of xdist's workers. Only a failure calls for another.
    """
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get(name, size):
        with FileLock(root / f"ranks{size}.lock"):
            while True:
                launches = list(root.glob(f"ranks{size}-*"))
                found = {
                    n: outcomes(f, n, size)
                    for f in launches
                    for n in TOGETHER
                    if any(outcomes(f, n, size))
                }
                if name in found:
                    return found[name]
                (folder := root / f"ranks{size}-{len(launches)}").mkdir()
                left = [n for n in TOGETHER if n not in found]
                try:
                    run_ranks(folder, size, *left)
                except (AssertionError, subprocess.TimeoutExpired):
                    if not any(outcomes(folder, left[0], size)):  # The ranks did not even start.
                        raise

    return get


@pytest.mark.parametrize("name", TOGETHER)
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_scenario(name, size, outcomes_of):
    found = outcomes_of(name, size)
    assert found == [PASSED] * size, "\n".join(f"Rank {i}: {text}" for i, text in enumerate(found))


@pytest.mark.exhaustive
def test_until_converged(tmp_path):
    run_ranks(tmp_path, 2, "fit_converges_and_resumes")


@pytest.mark.exhaustive
@pytest.mark.slow
def test_with_the_c_back_end(tmp_path):
    run_ranks(tmp_path, 2, "sharded_follows_one_process", IN_C="1")


@pytest.mark.exhaustive
def test_a_checkpoint_passes_from_one_rank_to_two_to_three_to_one(tmp_path):
    svi = sharded(kind=SVI)
    svi.fit(3, (Y,), progress=False)
    svi.save(tmp_path / "relay.pt")
    svi.fit(9, (Y,), progress=False)
    expected = values()
    for size in (2, 3):
        run_ranks(tmp_path, size, "continues_the_relay")
    svi = sharded(kind=SVI)
    svi.load(tmp_path / "relay.pt")
    svi.fit(3, (Y,), progress=False)
    close(values(), expected)


def test_without_a_process_group_it_is_one_process(monkeypatch):
    assert sharded().fit(3, (Y,), progress=False) == sharded(kind=SVI).fit(3, (Y,), progress=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(PyroAmpWarning, match="init_process_group"):
        sharded()


def test_shard_takes_tensors_arrays_and_indices():
    parts = shard({"x": Y, "labels": np.arange(13)})
    assert torch.equal(parts["labels"], torch.arange(13)) and parts["x"].data_ptr() != Y.data_ptr()
    assert shard([4, 2]).tolist() == [4, 2]
    with pytest.raises(ValueError, match="differ in length"):
        shard((Y, Y[1:]))


@pytest.mark.parametrize(
    "asked, accelerator, expected",
    [
        ("undefined", "cuda", "cuda:1"),
        ("undefined", "cpu", "cpu"),
        ("nccl", "cuda", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cuda", "cuda:1"),
        ("gloo", "cuda", "cpu"),
    ],
)
def test_collectives_use_a_device_that_the_backend_takes(asked, accelerator, expected, monkeypatch):
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device(accelerator))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    config = str(td.BackendConfig(td.Backend(asked)))  # As `init_process_group` makes it.
    answers = {"is_initialized": True, "get_rank": 0, "get_world_size": 2}
    for name, answer in {**answers, "get_backend": asked, "get_backend_config": config}.items():
        monkeypatch.setattr(td, name, lambda *group, answer=answer: answer)
    assert Group.of().device == torch.device(expected)
