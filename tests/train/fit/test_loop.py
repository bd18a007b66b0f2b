"""Arguments, callbacks, signals, schedules and the report."""

import functools
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader

from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning, optim
from tests.helpers import ROOT, environment, no_guide, values
from tests.train.fit.programs import Killed, X, kill_at, location, new_svi, rate


def decaying(module=optim):
    rule = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.5}
    return module.ExponentialLR(rule)


def test_a_callback_can_change_the_arguments():
    kwargs, args, seen = {"weight": 0.1}, [X], []

    def model(x, weight):
        seen.append((len(x), weight))
        location(x, weight)

    def callback(step, loss):
        args[0], kwargs["weight"] = X[:step], float(step)

    new_svi(model=model).fit(3, args, kwargs, callback=callback)
    assert seen[-3:] == [(24, 0.1), (1, 1.0), (2, 2.0)]


@pytest.mark.parametrize(
    "answer, steps", [(2.5, 3), (7, 3), ("text", 3), (np.True_, 1), (torch.tensor(True), 1)]
)
def test_only_true_stops_it(answer, steps):
    assert len(new_svi().fit(3, (X,), callback=lambda *_: answer)) == steps


def test_callback_every():
    seen = []
    losses = new_svi().fit(10, (X,), callback=lambda *pair: seen.append(pair), callback_every=4)
    assert seen == [(4, losses[3]), (8, losses[7])]


def test_a_none_batch_is_passed_over():
    expected = new_svi().fit(5, loader=[X[:3], X[3:]])
    assert new_svi().fit(5, loader=[None, X[:3], None, X[3:], None]) == expected
    with pytest.raises(ValueError, match="no batches"):
        new_svi().fit(1, loader=[None])


def test_empty_data_is_named():
    def model(rows):
        with pyro.plate("rows", 4, subsample=rows):
            pyro.sample("x", dist.Normal(pyro.param("p", torch.zeros(())), 1.0), obs=X[rows])

    svi, parts = SVI(model, no_guide, optim.Adam({}), AmpTraceELBO()), torch.arange(4).split([4, 0])
    with pytest.raises(ValueError, match="Chunk 1 gives a plate no rows"):
        svi.step_chunked([(part,) for part in parts], "rows")
    with pytest.raises(ValueError, match="A batch gives a plate no rows"):
        svi.fit(2, loader=parts)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"callback_every": 0}, "callback_every must be a whole"),
        ({"callback": 3}, "callback must be a function"),
        ({"until_converged": 0.01}, "until_converged must be True or False"),
        ({"recover": "yes"}, "recover must be True or False"),
        ({"validation": X}, r"validation must be a tuple.*\(x,\)"),
        ({"validation": (X, 1.0, 2.0)}, "validation does not fit the model: too many"),
        ({"schedules": [abs]}, "schedules must be a dict"),
        ({"schedules": {"weight": 0.5}}, "schedules must map.*constant in kwargs"),
        ({"schedules": {"wieght": abs}}, r"schedules does not fit.*wieght.*weight=1\.0"),
        ({"schedules": {"weight": str}}, r"schedules\['weight'\] must give a number"),
        ({"schedules": {"weight": abs}, "kwargs": {"weight": 1}}, "both schedules and kwargs"),
        ({"scheduler_interval": "batch"}, "scheduler_interval='batch' must be 'step'"),
        ({"scheduler_interval": "epoch"}, "scheduler_interval='epoch' needs a loader"),
        ({"scheduler_interval": "step", "until_converged": True}, "cannot go with"),
    ],
)
def test_a_bad_value_is_named_before_any_step(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new_svi(decaying()).fit(3, (X,), **options)
    assert not values()


@pytest.mark.parametrize("compile", [False, True])
def test_schedules_follow_the_step_across_a_resume(compile, tmp_path, no_inductor):
    weights = [0.5 + step for step in range(12)]
    make = functools.partial(new_svi, guide=AutoNormal, model=pyro.poutine.scale(location, 0.5))
    svi = make()
    expected = [svi.step(X, weight=weight) for weight in weights]
    options = {"schedules": {"weight": weights.__getitem__}, "checkpoint": tmp_path / "run"}
    make(compile=compile).fit(5, (X,), **options)
    losses = make(compile=compile, seed=1).fit(12, (X,), **options)
    assert losses == pytest.approx(expected, rel=1e-5)


class TestScheduler:
    @pytest.mark.parametrize("module", [optim, pyro.optim])
    @pytest.mark.parametrize("interval, every", [("step", 1), ("epoch", 3)])
    def test_is_stepped_as_in_a_plain_loop(self, interval, every, module, tmp_path):
        svi, batches, expected = new_svi(decaying(module)), X.split(8), []
        for step in range(9):
            expected.append(svi.step(batches[step % 3]))
            if (step + 1) % every == 0:
                svi.optim.step()
        options = {"loader": batches, "scheduler_interval": interval, "checkpoint": tmp_path / "a"}
        with pytest.raises(Killed):
            new_svi(decaying(module)).fit(9, callback=kill_at(3), **options)
        svi = new_svi(decaying(module))
        assert svi.fit(9, **options) == expected and rate(svi) == 0.1 / 2 ** (9 // every)

    def test_a_plateau_is_judged_by_the_loss(self):
        rule = {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.1}, "patience": 0}
        svi = new_svi(optim.ReduceLROnPlateau(rule))
        svi.fit(4, (X,), scheduler_interval="step")  # No later loss is as low as the first.
        assert rate(svi) == pytest.approx(0.1 * 0.1**3)

    @pytest.mark.parametrize("callback", [None, print])
    def test_one_that_nobody_steps_is_reported(self, callback):
        with pytest.warns(PyroAmpWarning, match="Nothing has stepped the scheduler"):
            new_svi(decaying()).fit(3, (X,), callback=callback)
        svi = new_svi(decaying())
        svi.fit(3, (X,), callback=lambda step, loss: step == 2 and svi.optim.step())
        assert rate(svi) == 0.05


@pytest.mark.filterwarnings("ignore:Skipped an update", "ignore:A step was not finite")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("by_hand, message", [(True, "not be factorised"), (False, "PositiveDef")])
def test_a_bad_matrix_is_a_step_to_skip(by_hand, message, compile, no_inductor):
    def model(matrix):
        given = (
            {"scale_tril": torch.linalg.cholesky(matrix)}
            if by_hand
            else {"covariance_matrix": matrix}
        )
        pyro.sample(
            "y", dist.MultivariateNormal(pyro.param("loc", torch.zeros(2)), **given), obs=X[:2]
        )

    def fit(batches):
        pyro.clear_param_store()
        svi = SVI(model, no_guide, optim.Adam({"lr": 0.1}), AmpTraceELBO(compile=compile))
        svi.fit(len(batches), loader=batches)
        return svi.report.skipped_steps, values()["loc"].tolist()

    good, bad = torch.eye(2), torch.ones(2, 2)
    with pytest.warns(PyroAmpWarning, match=f"Step 4.*{message}"):
        skipped, loc = fit([good] * 3 + [bad, good])
    assert skipped == 1 and loc == pytest.approx(fit([good] * 4)[1])


@pytest.mark.filterwarnings("ignore::pyro_amp.PyroAmpWarning")
def test_the_report():
    svi = new_svi(compile=False)
    losses = svi.fit(3, loader=[X, X * math.nan], validation=(X,))
    report = svi.report
    assert (report.reason, report.steps, report.skipped_steps) == ("num_steps", 3, 1)
    assert report.seconds > 0 and not report.compile_status.compiled
    for words in ("reached num_steps after 3 steps", "skipped steps  1", "at step 3", "compile=F"):
        assert words in str(report)
    figure = pytest.importorskip("matplotlib.figure").Figure()
    report.rate_changes.append((2, 0.5))
    report.losses += [1.0] * 300
    assert report.plot(figure.subplots()).lines[0].get_ydata()[2] == losses[2]


def test_a_signal_goes_to_the_programs_own_handler_after_the_save(tmp_path):
    def callback(step, loss):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    saved_at = []
    before = signal.signal(signal.SIGTERM, lambda *_: saved_at.append(torch.load(path)["steps"]))
    try:
        losses = new_svi().fit(4, (X,), callback=callback, checkpoint=(path := tmp_path / "run"))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved_at == [2] and len(losses) == 4


SIGNALLED = """
import os, signal, sys, time
from torch.utils.data import DataLoader
from tests.train.fit.programs import X, new_svi
signal.signal(signal.SIGINT, signal.default_int_handler)
def fit(at, number):
    def callback(step, loss):
        if step == at:
            os.killpg(0, number)  # As a terminal or a cluster does: the workers get it too.
            time.sleep(0.3)
    loader = DataLoader(X, 4, shuffle=True, num_workers=1)
    new_svi().fit(99, loader=loader, callback=callback, checkpoint=sys.argv[1])
for step in (2, 4):
    try:
        fit(step, signal.SIGINT)
    except KeyboardInterrupt:
        pass
fit(8, signal.SIGTERM)
"""


@pytest.mark.slow
def test_signals_to_a_resumed_run_with_workers_lose_nothing(tmp_path):
    command = [sys.executable, "-c", SIGNALLED, tmp_path / "run"]
    result = subprocess.run(
        command, cwd=ROOT, env=environment(), capture_output=True, start_new_session=True
    )
    assert result.returncode == -signal.SIGTERM, result.stderr.decode()[-3000:]
    expected = new_svi().fit(8, loader=DataLoader(X, 4, shuffle=True))
    assert torch.load(tmp_path / "run")["fit"]["losses"].tolist() == expected
