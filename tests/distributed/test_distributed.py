import numpy as np
import pytest
import torch
import torch.distributed as td

from pyro_amp import SVI, PyroAmpWarning
from pyro_amp.distributed import shard
from pyro_amp.train.group import Group
from tests.distributed.ranks import SCENARIOS, Y, close, sharded
from tests.helpers import run_python, values

APART = "continues_the_relay", "fit_converges_and_resumes"


def run_ranks(folder, size, *names, **environment):
    output = run_python(
        "-m", "tests.distributed.ranks", folder, size, *names, timeout=280, **environment
    )
    for name in names:
        assert output.count(f"passed {name}") == size - (name == "a_dead_rank")


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_scenarios(size, tmp_path):
    run_ranks(tmp_path, size, *(name for name in SCENARIOS if name not in APART))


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
