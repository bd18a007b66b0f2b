"""What changes during a run, or between it and its rerun."""

import os

import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader

from pyro_amp import PyroAmpWarning
from tests.train.fit.programs import Killed, X, kill_at, location, new_svi


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def test_a_change_to_kwargs_is_carried_on(path):
    def fit(steps, kind=float, **options):
        kwargs = {"weight": kind(1.0)}

        def callback(step, loss):
            if step == 2:
                kwargs["weight"] *= 50

        return new_svi().fit(steps, (X,), kwargs, callback=callback, **options)

    for steps in (3, 4, 6):
        assert fit(steps, checkpoint=path) == fit(steps)
    path.unlink()
    fit(3, torch.tensor, checkpoint=path)
    assert fit(4, torch.tensor, checkpoint=path) == fit(4, torch.tensor)


def test_other_schedules_are_refused(path):
    new_svi().fit(3, (X,), checkpoint=path, schedules={"weight": lambda step: 1.0})
    with pytest.raises(ValueError, match="schedule of 'weight' at step 0"):
        new_svi().fit(3, (X,), checkpoint=path, schedules={"weight": lambda step: 2.0})


def test_a_file_without_the_loaders_position_is_reported(path):
    (svi := new_svi()).fit(2, loader=X.split(8), callback=lambda step, loss: svi.save(path))
    with pytest.warns(PyroAmpWarning, match="keeps no loader's position"):
        new_svi().fit(4, loader=X.split(8), checkpoint=path)


@pytest.mark.parametrize("good", [4, 6])
def test_an_error_in_the_model_saves_the_last_whole_step(good, path):
    def fit(good, **options):
        norm = torch.nn.BatchNorm1d(1, affine=False)

        def model(x):
            norm(x[:, None])
            location(x + norm.running_mean)
            kill_at(good)(svi.steps_taken, None)

        svi = new_svi(guide=AutoNormal, model=model)
        return svi.fit(9, loader=DataLoader(X, 8, shuffle=True), **options)

    with pytest.raises(Killed):
        fit(good, checkpoint=path)
    assert torch.load(path)["steps"] == good
    assert fit(-1, checkpoint=path) == fit(-1)


def test_an_error_in_a_schedule_comes_at_its_step_and_saves(path):
    def fit(bad, **options):
        schedules = {"weight": lambda step: kill_at(bad)(step, None) or 2.0}
        return new_svi(guide=AutoNormal).fit(12, (X,), schedules=schedules, **options)

    with pytest.raises(Killed):
        fit(8, checkpoint=path)
    assert torch.load(path)["steps"] == 8
    assert fit(-1, checkpoint=path) == fit(-1)


def test_a_relative_path_stays_where_the_run_began(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    os.mkdir("other")
    new_svi().fit(1, (X,), checkpoint=path.name, callback=lambda step, loss: os.chdir("other"))
    assert path.exists() and not os.listdir()


def test_a_jump_in_a_schedule_is_no_blow_up(path):
    options = {"args": (X,), "schedules": {"weight": lambda step: 1.0 if step < 60 else 1e4}}
    expected = new_svi().fit(120, **options)
    assert new_svi().fit(120, recover=True, **options) == expected
    for steps in (60, 120):
        assert new_svi().fit(steps, recover=True, checkpoint=path, **options) == expected[:steps]


def test_another_validation_set_is_scored_afresh(path):
    new_svi().fit(3, (X,), checkpoint=path, validation=(X,))
    with pytest.warns(PyroAmpWarning, match="another validation set"):
        (svi := new_svi()).fit(6, (X,), checkpoint=path, validation=(X + 9,))
    assert [step for step, _ in svi.report.held_out] == [4, 6] and svi.report.best_step == 6
