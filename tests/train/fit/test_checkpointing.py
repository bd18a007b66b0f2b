"""A rerun of `fit` loses nothing, and says when the file is not of this run."""

import itertools
import os
import random
import resource
import shutil
import signal

import numpy as np
import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset

from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning
from pyro_amp.optim import Adam
from tests.data import version_1_fit
from tests.helpers import ROOT, values
from tests.train.fit.programs import Killed, X, estimate, kill_at, new_svi
from tests.train.runs import start


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


@pytest.mark.parametrize(
    "given",
    [
        lambda fold: {"args": (torch.where(torch.arange(24) == 7, fold, X),)},
        lambda fold: {"args": (X,), "kwargs": {"weight": 1.0 + fold}},
        lambda fold: {"loader": [X + fold]},
        lambda fold: {"loader": DataLoader(Subset(X, range(fold, 24, 2)), 4)},
    ],
)
def test_other_data_is_refused(given, path):
    for steps in (2, 3):
        new_svi().fit(steps, checkpoint=path, **given(0))
    with pytest.raises(ValueError, match="run.pt is from another model or other data"):
        new_svi().fit(4, checkpoint=path, **given(1))


def test_another_rate_is_reported(path):
    svi = new_svi()
    svi.fit(2, (X,), checkpoint=path)
    next(iter(svi.optim.optim_objs.values())).param_groups[0]["lr"] = 0.5
    with pytest.warns(PyroAmpWarning, match="has the rate 0.1, not 0.5"):
        svi.fit(3, (X,), checkpoint=path)
    with pytest.warns(PyroAmpWarning, match="began with {'lr': 0.1}, not {'lr': 0.01}"):
        new_svi(Adam(lambda name: {"lr": 0.01})).fit(4, (X,), checkpoint=path)


def test_newer_training_in_memory_is_not_lost(path):
    svi = new_svi()
    svi.fit(2, (X,), checkpoint=path)
    svi.step(X)
    before = estimate(svi)
    for _ in range(2):
        with pytest.raises(ValueError, match="from step 2, but this SVI has taken 3"):
            svi.fit(5, (X,), checkpoint=path)
    assert estimate(svi) == before
    svi.save(path)
    assert svi.fit(5, (X,), checkpoint=path)[3:] == new_svi().fit(5, (X,))[3:]


def test_a_retry_after_an_error_in_a_step_goes_back_to_the_file(path):
    expected, svi = new_svi().fit(6, (X,)), new_svi()
    options = {"args": (args := [X]), "checkpoint": path, "checkpoint_every": 2}
    with pytest.raises(TypeError):
        svi.fit(6, callback=lambda step, loss: step == 3 and args.clear(), **options)
    assert svi.report.reason == "error"
    args.append(X)
    assert svi.fit(6, **options) == expected


def test_continues_a_fit_of_release_0_1_0(path):
    """The losses are those of that release's unbroken run. Never regenerate the file."""
    shutil.copy(ROOT / "tests" / "data" / "version_1_fit.pt", path)
    losses = version_1_fit.fit(8, checkpoint=path)
    assert losses[4:] == pytest.approx([4.58649, 8.83052, 9.75919, 3.55124], abs=1e-4)


def test_an_early_stop_is_remembered(path):
    new_svi().fit(9, (X,), checkpoint=path, callback=lambda step, loss: step == 3)
    with pytest.warns(PyroAmpWarning, match="callback stopped.*raise num_steps"):
        assert len(new_svi().fit(9, (X,), checkpoint=path)) == 3
    assert new_svi().fit(10, (X,), checkpoint=path) == new_svi().fit(10, (X,))


def test_reopening_a_finished_fit_moves_no_statistics(path):
    states = []
    for seed in (0, 1):
        svi, args = start("plain", seed)
        svi.fit(2, args, checkpoint=path)
        states.append(svi._stepper.state.state_dict()["module_tensors"])
    assert any("running_mean" in name for name in states[0])
    torch.testing.assert_close(*states, rtol=0, atol=0)


class Shuffled(IterableDataset):
    def __init__(self, generator):
        self.generator_of_any_name = generator

    def __iter__(self):
        order = list(range(24))
        self.generator_of_any_name.shuffle(order)
        return iter(X[order])


LOADERS = {
    "persistent": lambda: DataLoader(X, 8, shuffle=True, num_workers=1, persistent_workers=True),
    "batch_sampler": lambda: DataLoader(
        X, batch_sampler=BatchSampler(RandomSampler(X, generator=torch.Generator()), 8, False)
    ),
    "numpy": lambda: DataLoader(Shuffled(np.random.default_rng(0)), 8),
    "old numpy": lambda: DataLoader(Shuffled(np.random.RandomState(0)), 8),
    "python": lambda: DataLoader(Shuffled(random.Random(0)), 8),
    "global": lambda: DataLoader(Shuffled(random), 8),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_an_error_in_the_callback_saves_and_the_loader_resumes_exactly(kind, path):
    expected = new_svi(guide=AutoNormal).fit(11, loader=LOADERS[kind]())
    for seed, step in enumerate((2, 4, 6)):
        svi = new_svi(guide=AutoNormal, seed=seed)
        with pytest.raises(Killed):
            svi.fit(11, loader=LOADERS[kind](), checkpoint=path, callback=kill_at(step))
        assert torch.load(path)["steps"] == step
    assert new_svi(guide=AutoNormal).fit(11, loader=LOADERS[kind](), checkpoint=path) == expected


def test_a_loader_that_cannot_resume_exactly_is_reported(path):
    class Rotating:
        def __iter__(self, epochs=itertools.count()):  # noqa: B008
            return iter(X.roll(next(epochs)).split(8))

    new_svi().fit(4, loader=Rotating(), checkpoint=path)
    with pytest.warns(PyroAmpWarning, match="other batches than before"):
        new_svi().fit(6, loader=Rotating(), checkpoint=path)


@pytest.mark.parametrize("good", [4, 6])
def test_an_error_in_the_loader_saves(good, path):
    def fit(good, **options):
        def collate(rows, count=itertools.count()):  # noqa: B008
            if next(count) == good:
                raise Killed
            return torch.stack(rows)

        loader = DataLoader(X, 8, shuffle=True, collate_fn=collate)
        return new_svi(guide=AutoNormal).fit(9, loader=loader, **options)

    with pytest.raises(Killed):
        fit(good, checkpoint=path)
    assert torch.load(path)["steps"] == good
    assert fit(-1, checkpoint=path) == fit(-1)


def test_a_place_that_cannot_be_written_is_found_before_any_step(tmp_path):
    with pytest.raises(IsADirectoryError, match="Name a file"):
        new_svi().fit(2, (X,), checkpoint=tmp_path)
    tmp_path.chmod(0o500)
    # Permissions do not bind root, but the limit on a name's length does.
    name = "run" * 83 if os.access(tmp_path, os.W_OK) else "run"
    with pytest.raises(OSError, match="Cannot save to.*save elsewhere"):
        new_svi().fit(2, (X,), checkpoint=tmp_path / name)
    assert not values()


def test_a_full_disk_is_named_and_stale_files_go(path):
    stale, foreign = (path.with_name(f".{name}.0123abcd.partial") for name in ("run.pt", "other"))
    stale.touch(), foreign.touch()
    (svi := new_svi()).fit(2, (X,), checkpoint=path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="run.pt: the disk or its quota is full"):
            svi.fit(4, (X,), checkpoint=path, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(path.parent.iterdir()) == {path, foreign} and torch.load(path)["steps"] == 2


def test_a_second_load_is_reported_and_scopes_keep_the_two_apart(tmp_path):
    expected, scopes, store = {}, {}, pyro.get_param_store()
    for name, shift in (("a", 0), ("b", -6)):
        (svi := new_svi()).fit(5, (X + shift,), checkpoint=tmp_path / name)
        expected[name] = estimate(svi)
    first, second = new_svi(), new_svi()
    first.load(tmp_path / "a")
    first.evaluate_loss(X)
    with pytest.warns(PyroAmpWarning, match=r"overwrites 'AutoDelta.z'.*scope\(\)"):
        second.load(tmp_path / "b")
    del first
    with pytest.warns(PyroAmpWarning, match="overwrites"):  # As with a guide that is a function.
        SVI(second.model, second.guide, Adam({}), AmpTraceELBO()).load(tmp_path / "a")
    runs = {name: new_svi() for name in expected}
    for name, svi in runs.items():
        with store.scope() as scopes[name]:
            svi.load(tmp_path / name)
            svi.evaluate_loss(X)
    for name, svi in runs.items():
        with store.scope(scopes[name]):
            assert estimate(svi) == expected[name]
