"""A resume is the same run, or is refused with nothing changed."""

import fcntl
import os
import shutil
import stat
import sysconfig
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam
from torch import nn
from torch.distributions import constraints
from torch.utils.data import DataLoader, Dataset

from pyro_amp import SVI, Minibatches
from pyro_amp.optim import SGD, CosineAnnealingLR, ExponentialLR, StepLR
from pyro_amp.train.fit import checkpointing, fingerprint
from tests.data import version_1_flow
from tests.helpers import ROOT, no_guide, run_python, values
from tests.train.fit.programs import X, estimate, location, new_svi
from tests.train.runs import start


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def normal(z, y=3.0):
    pyro.sample("y", dist.Normal(z, 1.0), obs=torch.as_tensor(y))


def with_prior(prior):
    return lambda: normal(pyro.sample("z", prior).sum())


def with_param(**options):
    return lambda: normal(
        pyro.param(
            "p",
            torch.tensor(0.5, dtype=options.get("dtype")),
            constraint=options.get("constraint", constraints.real),
        )
    )


def subsampled(row, convert=torch.as_tensor):
    data = convert(torch.ones(1000).index_fill(0, torch.tensor(row), 5.0))

    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 1000, subsample_size=2) as rows:
            normal(z, data[rows])

    return model


def row_by_row(row):
    data = torch.ones(1000).index_fill(0, torch.tensor(row), 5.0)

    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        for index in pyro.plate("rows", 1000, subsample_size=1):
            normal(z, data[int(index)])

    return model


class Held(PyroModule):
    def __init__(self, scale=1.0, constraint=constraints.positive):
        super().__init__()
        self.register_buffer("scale", torch.tensor([scale, 1.0]))
        self.p = PyroParam(torch.tensor(0.5), constraint)

    def forward(self):
        normal(pyro.sample("z", dist.Normal(self.p, self.scale[0])))


CHANGES = {
    "prior": (
        lambda new: with_prior(dist.Normal(0.0, 10.1 if new else 10.0)),
        "density at site 'z'",
    ),
    "support": (
        lambda new: with_prior(dist.HalfNormal(9.0) if new else dist.Normal(0.0, 9.0)),
        "Normal there, HalfNormal here",
    ),
    "shape": (
        lambda new: with_prior(dist.Normal(torch.zeros(1 + new), 9.0).to_event(1)),
        "shape of 'AutoNormal.locs.z'",
    ),
    "constraint": (
        lambda new: with_param(constraint=constraints.interval(0.0, 2.0 + new)),
        "constraint of 'p'",
    ),
    "dtype": (lambda new: with_param(dtype=torch.float64 if new else None), "dtype of 'p'"),
    "unseen row": (lambda new: subsampled(int(new)), "tensor model.data"),
    "NumPy row": (lambda new: subsampled(int(new), torch.Tensor.numpy), "tensor model.data"),
    "row in a loop": (lambda new: row_by_row(int(new)), "tensor model.data"),
    "buffer": (lambda new: Held(1.0 + new), "tensor model.scale"),
    "PyroParam": (
        lambda new: Held(constraint=constraints.real if new else constraints.positive),
        "constraint of 'p'",
    ),
}


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize("kind", CHANGES)
def test_another_program_is_refused_and_then_starts_afresh(kind, steps, path):
    make, difference = CHANGES[kind]
    expected = new_svi(guide=AutoNormal, model=make(True)).fit(steps)
    new_svi(guide=AutoNormal, model=make(False)).fit(2, checkpoint=path)
    svi = new_svi(guide=AutoNormal, model=make(True))
    with pytest.raises(ValueError, match=f"run.pt is from another.*{difference}.*afresh.*svi.load"):
        svi.fit(steps, checkpoint=path)
    assert not values() and svi.report is None
    assert svi.fit(steps) == expected


def test_a_refused_file_serves_as_a_warm_start(path):
    (svi := new_svi()).fit(3, (X,), checkpoint=path)
    reached = estimate(svi)
    (svi := new_svi(SGD({"lr": 0.0}))).load(path)
    svi.optim = SGD({"lr": 0.0})
    svi.fit(1, (X + 1,), checkpoint=path.with_name("other.pt"))
    assert estimate(svi) == reached


class Table(Dataset):
    """Like a data frame with a text column."""

    def __init__(self, last):
        self.frame = np.array([[x, "a"] for x in (*X.tolist(), last)], dtype=object)

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, row):
        return torch.tensor(self.frame[row, 0])


def test_a_row_that_no_batch_has_had_yet_counts(path):
    new_svi().fit(1, loader=DataLoader(Table(0.0), 4), checkpoint=path)
    with pytest.raises(ValueError, match="data in loader.frame"):
        new_svi().fit(2, loader=DataLoader(Table(1.0), 4), checkpoint=path)


@pytest.mark.parametrize("count, other", [(200, [X] * 150 + [X + 1] + [X] * 49), (3, [X] * 4)])
def test_a_batch_that_no_step_has_had_yet_counts(count, other, path):
    new_svi().fit(1, loader=[X] * count, checkpoint=path)
    with pytest.raises(ValueError, match="These differ: the data in"):
        new_svi().fit(2, loader=other, checkpoint=path)


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_saving_and_validation_leave_a_models_arrays_alone(zeros, path):
    def model(x):
        totals[...] += len(x)
        location(x)

    totals = zeros(2)
    options = {"checkpoint": path, "checkpoint_every": 1, "validation": (X[:5],)}
    new_svi(model=model, compile=False).fit(3, (X,), **options)
    found, totals = totals, zeros(2)
    new_svi(model=model, compile=False).fit(3, (X,))
    assert found.tolist() == totals.tolist()


def test_data_that_are_rounded_otherwise_are_the_same(path):
    def model(x):  # Its factorisation magnifies rounding.
        scale = pyro.param("scale", torch.tensor(3.0))
        kernel = (-((x - x[:, None]) / scale).square()).exp() + 3e-5 * torch.eye(len(x))
        pyro.sample("y", dist.MultivariateNormal(0 * x, kernel), obs=x.cos() + 0.1 * (9 * x).sin())

    new_svi(model=model, guide=AutoNormal).fit(2, (X,), checkpoint=path)
    other = X.nextafter(torch.tensor(9.0))
    assert len(new_svi(model=model, guide=AutoNormal).fit(3, (other,), checkpoint=path)) == 3


def test_a_machine_with_other_noise_resumes_but_notices_other_data(path):
    def fit(steps, x):
        return new_svi(guide=AutoNormal, model=lambda: location(x)).fit(steps, checkpoint=path)

    expected = new_svi(guide=AutoNormal).fit(3, (X,))
    fit(2, X)
    seed = fingerprint.random_state.seed_torch
    with mock.patch.object(fingerprint.random_state, "seed_torch", lambda value: seed(value + 9)):
        with pytest.raises(ValueError, match="data at site 'x'"):
            fit(3, X + 1)
        assert fit(3, X) == expected


def test_a_model_that_fails_when_disturbed_still_notices_other_data(path):
    def fit(steps, y):
        def model():
            if frozen.weight.item() != 1:
                raise ValueError("It has been disturbed.")
            normal(pyro.param("p", torch.zeros(())), y)

        frozen = nn.LayerNorm(1)
        return new_svi(model=model, guide=lambda *_, **__: no_guide).fit(steps, checkpoint=path)

    fit(2, 3.0)
    with pytest.raises(ValueError, match="site 'y'"):
        fit(3, 4.0)


@pytest.mark.parametrize(
    "kind, options, interval, message",
    [
        (ExponentialLR, {"gamma": 0.99}, "step", "not that of a ExponentialLR"),
        (CosineAnnealingLR, {"T_max": 9}, "step", "not that of a CosineAnnealingLR"),
        (StepLR, {"step_size": 2, "gamma": 0.5}, None, "scheduler_interval"),
    ],
)
@pytest.mark.filterwarnings("ignore:The optimizer in")
def test_another_schedule_of_rates_is_refused(kind, options, interval, message, path):
    def fit(steps, kind, options, interval):
        scheduler = kind({"optimizer": torch.optim.Adam, "optim_args": {}, **options})
        return new_svi(scheduler).fit(steps, (X,), checkpoint=path, scheduler_interval=interval)

    first = StepLR, {"step_size": 2, "gamma": 0.5}, "step"
    fit(3, *first)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(5, kind, options, interval)
    assert path.read_bytes() == before


def test_another_low_precision_resumes(path):
    svi, args = start("float16")
    svi.fit(2, args, checkpoint=path)
    svi, args = start("plain", seed=1)
    assert len(svi.fit(3, args, checkpoint=path)) == 3


def test_a_model_that_never_repeats_resumes(path):
    def model():
        normal(
            pyro.sample("z", dist.Normal(0.0, 1.0)), np.random.default_rng().normal(size=9).sum()
        )

    for steps in (2, 3):
        assert len(new_svi(model=model).fit(steps, checkpoint=path)) == steps


class Counting(nn.Module):
    calls = 0

    def get_extra_state(self):
        return [self.calls]

    def set_extra_state(self, state):
        (self.calls,) = state

    def forward(self, x):
        self.calls += 1
        location(x, self.calls)


def counting_closure():
    calls, generator, log = 0, np.random.default_rng(0), []

    def model(x):
        nonlocal calls
        calls += 1
        log.append(calls)
        print("called")
        location(x + generator.normal(), calls)

    return model


def averaging():
    in_place, replaced = torch.zeros(2), torch.zeros(2)

    def model(x):
        nonlocal replaced
        replaced = replaced + in_place.lerp_(x[:2], 0.5)
        location(x + replaced.sum())

    return model


def permuting():
    order = []

    def model(x):
        if not order:
            order.append(torch.randperm(len(x)))
        location(x[order[0]][:5])

    return model


@pytest.mark.parametrize("make", [Counting, counting_closure, averaging, permuting])
def test_a_models_own_state_goes_on_and_saving_does_not_touch_it(make, path, capsys):
    expected, printed = new_svi(model=make()).fit(6, (X,)), capsys.readouterr().out
    assert new_svi(model=make()).fit(6, (X,), checkpoint=path, checkpoint_every=1) == expected
    assert capsys.readouterr().out == printed
    path.unlink()
    for seed, steps in enumerate((2, 4, 4, 6)):
        assert (
            new_svi(model=make(), seed=seed).fit(steps, (X,), checkpoint=path) == expected[:steps]
        )


def test_other_initial_values_are_no_other_run(path):
    def fit(steps, starts, **options):
        svi = new_svi(model=lambda: location(X + pyro.param("shift", starts[0].clone())))
        return svi.fit(steps, **options)

    fit(2, torch.ones(2), checkpoint=path)
    assert fit(3, torch.zeros(2), checkpoint=path) == fit(3, torch.ones(2))


def test_saving_takes_nothing_from_a_models_iterator(path):
    def fit(**options):
        weights = iter(range(1, 99))
        return new_svi(model=lambda: location(X, next(weights))).fit(4, **options)

    assert fit(checkpoint=path, checkpoint_every=1) == fit()


def test_another_stages_parameter_is_left_alone(path):
    for value in (3.0, -3.0):
        svi = new_svi()
        pyro.param("earlier", torch.tensor(value))
        svi.fit(2, (X,), checkpoint=path)
        assert pyro.param("earlier") == value


def test_continues_a_fit_of_release_0_2_0(path):
    """The losses are those of that release's unbroken run. Never regenerate the file."""
    shutil.copy(ROOT / "tests" / "data" / "version_1_flow.pt", path)
    assert version_1_flow.fit(7, checkpoint=path)[4:] == pytest.approx(
        [4.34574, 3.65504, 5.72116], rel=1e-4
    )


@pytest.mark.parametrize(
    "option, value, difference",
    [
        ("loader", Minibatches(torch.ones(6), batch_size=2), "the data in"),
        ("kwargs", {"shift": 9.0}, "kwargs"),
        ("schedules", {"scale": lambda step: 1.0}, "the schedules at step"),
    ],
)
def test_a_fit_of_release_0_2_0_is_refused_by_its_checksums(option, value, difference, path):
    shutil.copy(ROOT / "tests" / "data" / "version_1_flow.pt", path)
    with pytest.raises(ValueError, match=f"These differ: {difference}"):
        version_1_flow.fit(7, checkpoint=path, **{option: value})


@pytest.mark.parametrize("kind, is_checkpoint", [("prior", True), ("support", False)])
def test_a_file_from_save_is_checked_too(kind, is_checkpoint, path):
    def new(is_changed):
        return new_svi(guide=AutoNormal, model=CHANGES[kind][0](is_changed))

    expected = new(False).fit(3)
    (svi := new(False)).fit(2, checkpoint=path if is_checkpoint else None)
    svi.save(path)
    with pytest.raises(ValueError, match="These differ: .*site 'z'"):
        new(True).fit(2, checkpoint=path)
    assert new(False).fit(3, checkpoint=path) == expected


def test_a_finished_fit_fills_a_network_of_an_installed_package(path):
    source = "def model(x):\n    location(pyro.module('net', net)(x[:, None])[:, 0].detach())"

    def running_mean():
        names = {"pyro": pyro, "location": location, "net": nn.BatchNorm1d(1), "__name__": "other"}
        exec(compile(source, f"{sysconfig.get_path('purelib')}/other.py", "exec"), names)
        new_svi(model=names["model"]).fit(3, (X,), checkpoint=path)
        return names["net"].running_mean.item()

    assert running_mean() == running_mean() > 0


def test_a_pipe_is_not_replaced(path):
    os.mkfifo(path)
    for write in (new_svi().save, lambda path: new_svi().fit(1, (X,), checkpoint=path)):
        with pytest.raises(ValueError, match="a pipe"):
            write(path)
    assert stat.S_ISFIFO(path.stat().st_mode) and os.listdir(path.parent) == [path.name]


@pytest.mark.slow
def test_a_second_process_is_refused_and_a_killed_one_holds_no_lock(path):
    script = f"""
import os, signal, time
from tests.train.fit.programs import X, new_svi
path, (waiting, ready) = {str(path)!r}, os.pipe()
def callback(step, loss):
    if step == 3:
        os.write(ready, b".")
        time.sleep(60)
if not (first := os.fork()):
    new_svi().fit(9, (X,), checkpoint=path, checkpoint_every=1, callback=callback)
os.read(waiting, 1)
for write in (new_svi().save, lambda path: new_svi().fit(4, (X,), checkpoint=path)):
    try:
        write(path)
    except ValueError as error:
        print("another run" in str(error))
os.kill(first, signal.SIGKILL)
os.waitpid(first, 0)
print(len(new_svi().fit(4, (X,), checkpoint=path)))
"""
    assert run_python("-c", script).split() == ["True", "True", "4"]
    assert os.listdir(path.parent) == [path.name]


def test_a_file_system_without_locks_serves(path):
    with mock.patch.object(fcntl, "lockf", side_effect=OSError(38, "Function not implemented")):
        new_svi().fit(1, (X,), checkpoint=path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("every, saved_at", [(None, [2, 9]), (2, [2, 4, 6, 8, 9])])
def test_only_the_default_passes_over_saves_that_would_take_most_of_the_time(
    every, saved_at, path, monkeypatch
):
    clock, found, save = [0.0], [], torch.save

    def slow_save(state, file):
        clock[0] += 1
        found.append(state["steps"])
        save(state, file)

    monkeypatch.setattr(checkpointing, "_STEPS_BETWEEN_SAVES", 2)
    monkeypatch.setattr(checkpointing, "time", mock.Mock(monotonic=lambda: clock[0]))
    monkeypatch.setattr(torch, "save", slow_save)
    losses = new_svi().fit(9, (X,), checkpoint=path, checkpoint_every=every)
    assert found == saved_at and losses == new_svi().fit(9, (X,))


def test_a_run_on_all_rows_is_not_resumed_with_a_loader_of_others(tmp_path):
    def start():
        pyro.clear_param_store()
        return SVI(model, AutoNormal(model), SGD({}), pyro.infer.Trace_ELBO())

    def model(x):
        centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(centre, 1.0).expand(x.shape).to_event(1), obs=x)

    start().fit(3, (torch.zeros(4),), checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="other data"):
        start().fit(6, loader=[torch.ones(4)], checkpoint=tmp_path / "run")
