"""`until_converged`, `validation` and `recover`."""

import math
from unittest.mock import Mock

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch import nn

from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning
from pyro_amp.optim import SGD, Adam, ClippedAdam
from pyro_amp.train.fit.distance import assign
from pyro_amp.train.fit.window import BLOCKS, Window
from tests.helpers import no_guide, values
from tests.train.fit.programs import MEAN, SD, Killed, X, estimate, kill_at, location, new_svi, rate


def outcome(svi):
    report = {**vars(svi.report), "seconds": 0, "compile_status": None}
    return repr(report), {name: value.tolist() for name, value in values().items()}


def resumed(path, steps, kills, make, *args, **options):
    """The outcome of a run that is killed, and started in what might be a new process."""
    for seed, step in enumerate(kills):
        with pytest.raises(Killed):
            every = {"callback": kill_at(step), "callback_every": step}
            make(seed=seed).fit(steps, *args, checkpoint=path, **every, **options)
    outcomes = []
    for _ in range(2):  # The second time, nothing is left to do.
        (svi := make(seed=9)).fit(steps, *args, checkpoint=path, **options)
        outcomes.append(outcome(svi))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


@pytest.mark.usefixtures("c_backend")
class TestConvergence:
    @given(st.integers(0, 99), st.integers(1, 3), st.floats(-1, 1))
    def test_running_sums_give_the_statistics_of_the_samples(self, seed, size, slope):
        torch.manual_seed(seed)
        samples = torch.randn(BLOCKS * size).double() + slope * torch.arange(BLOCKS * size) + 9
        (window := Window()).begin(size)
        for sample in samples:
            window.add(sample[None])
        blocks, index = samples.view(BLOCKS, size).mean(1), torch.arange(BLOCKS) - 15.5
        trend = index * (index.double() @ blocks) / index.square().sum()
        rest = (blocks - trend).var(correction=0)
        ratio = (blocks.diff().square().mean() - (trend[1] - trend[0]) ** 2) / rest
        drift = (trend.square().sum() / rest / (4 / ratio.clamp(0.1, 2) - 1)).sqrt()
        assert window.is_full and window.mean().item() == pytest.approx(samples.mean().item())
        assert window.drift().item() == pytest.approx(drift.item(), rel=1e-4)

    def test_stops_at_the_posterior_and_resumes_exactly(self, tmp_path):
        def make(seed=0):
            return new_svi(guide=AutoNormal, seed=seed, compile=True)

        (svi := make()).fit(50_000, (X,), until_converged=True)
        assert svi.report.reason == "converged" and rate(svi) <= 0.025
        assert "optimizer has finished" in str(svi.report) and "diagnose" in str(svi.report)
        assert estimate(svi) == pytest.approx(MEAN, abs=0.1 * SD)
        assert svi.guide.scales.z.item() == pytest.approx(SD, rel=0.1)
        expected, path = outcome(svi), tmp_path / "run"
        for _ in range(2):
            with pytest.warns(PyroAmpWarning, match="not converged in 1500 steps"):
                make().fit(1500, (X,), until_converged=True, checkpoint=path)
        assert resumed(path, 50_000, [2000], make, (X,), until_converged=True) == expected

    @pytest.mark.parametrize("lr, is_averaged", [(0.001, False), (0.5, True)])
    def test_the_ceiling_gives_the_better_of_the_average_and_the_last_step(self, lr, is_averaged):
        def fit(**options):
            svi = new_svi(Adam({"lr": lr}), AutoNormal, compile=True)
            svi.fit(1300, (X,), **options)
            return estimate(svi)

        with pytest.warns(PyroAmpWarning, match="not converged"):
            found = fit(until_converged=True)
        assert (found != fit()) == is_averaged == (abs(found - MEAN) < 0.2 * SD)

    def test_a_run_at_rest_ends_on_the_average_whatever_a_few_draws_say(self, monkeypatch):
        monkeypatch.setattr("pyro_amp.train.fit.convergence._TOLERANCE", 0.0)
        monkeypatch.setattr("pyro_amp.train.fit.convergence.loss_at", lambda *args, draws: 0.0)
        svi, averages = new_svi(Adam({"lr": 0.5}), AutoNormal, compile=True), Mock(wraps=assign)
        monkeypatch.setattr("pyro_amp.train.fit.convergence.assign", averages)
        with pytest.warns(PyroAmpWarning, match="average over a whole window"):
            svi.fit(6000, (X,), until_converged=True)
        assert averages.called and estimate(svi) == pytest.approx(MEAN, abs=0.1 * SD)

    def test_a_point_estimate_from_minibatches(self):
        svi = new_svi(Adam({"lr": 1.0}), compile=True)
        svi.fit(50_000, loader=[X[::2], X[1::4], X[3::4]], until_converged=True)
        unweighted = (X[::2].mean() + X[1::4].mean() + X[3::4].mean()) / 3 * 24 / 25
        assert svi.report.reason == "converged"
        assert estimate(svi) == pytest.approx(unweighted.item(), abs=0.1 * SD)

    @pytest.mark.parametrize(
        "optim, options, message",
        [
            (Adam({"lr": 1e-4}), {}, "'AutoDelta.z' was still moving"),
            (ClippedAdam({"lr": 0.01, "lrd": 0.9}), {}, "something else lowers the rate"),
            (
                Adam({"lr": 0.1}),
                {"schedules": {"weight": lambda s: 1 + s // 3300}},
                "too few|sched",
            ),
        ],
    )
    def test_a_run_that_only_looks_still_gets_the_warning(self, optim, options, message):
        svi = new_svi(optim, compile=True)
        with pytest.warns(PyroAmpWarning, match=f"not converged in 3400 steps: .*({message})"):
            svi.fit(3400, (X,), until_converged=True, **options)


@pytest.mark.usefixtures("c_backend")
class TestValidation:
    def test_ends_on_the_best_state_and_resumes_exactly(self, tmp_path):
        def make(seed=0):
            return new_svi(Adam({"lr": 0.005}), seed=seed, compile=True)

        held_out = X - 2  # On its way to the training data, the estimate passes their mean.
        (svi := make()).fit(5000, (X,), validation=(held_out,))
        report, expected = svi.report, outcome(svi)
        assert (report.reason, report.best_step, report.steps) == ("validation", 200, 700)
        assert svi.steps_taken == 700
        assert svi.evaluate_loss(held_out) == pytest.approx(min(dict(report.held_out).values()))
        best = estimate(svi)
        (svi := make()).fit(200, (X,))
        assert estimate(svi) == pytest.approx(best)
        make().fit(350, (X,), validation=(held_out,), checkpoint=(path := tmp_path / "run"))
        assert resumed(path, 5000, [450], make, (X,), validation=(held_out,)) == expected

    def test_training_data_in_kwargs_never_stand_in_for_held_out_data(self):
        def fit(validation, **kwargs):
            svi = new_svi(model=regression)
            svi.fit(1, (x,), kwargs, validation=validation)
            return svi.report.held_out

        def regression(x, y=None, scales=(1.0,)):
            fn = dist.Normal(x * pyro.sample("z", dist.Normal(0.0, 1.0)), scales[0])
            pyro.sample("y", fn.to_event(1), obs=y)

        x, y = torch.arange(4.0), torch.ones(4)
        with pytest.raises(ValueError, match="kwargs has 'y'"):
            fit((x + 1,), y=y)
        with pytest.raises(ValueError, match="1 of the model's 2"):
            new_svi(model=regression).fit(1, (x, y), validation=(x + 1,))
        svi = new_svi(model=regression)
        svi.fit(1, (x, y), validation=(x + 1, -y))
        assert fit((x + 1, -y), y=y, scales=torch.ones(3)) == svi.report.held_out

    def test_is_in_eval_mode_on_fixed_noise_and_leaves_training_alone(self):
        def run(**options):
            pyro.clear_param_store()
            pyro.set_rng_seed(0)
            net = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout())

            def model(x):
                modes[len(x)] = net.training
                z = pyro.sample("z", dist.Normal(0.0, 1.0))
                pyro.sample("x", dist.Normal(z + net(x), 1.0).to_event(2), obs=x)

            svi = SVI(model, AutoNormal(model), SGD({"lr": 0.0}), AmpTraceELBO())
            net[0].momentum = 1.0
            return svi.fit(4, (X[:, None],), **options), svi.report

        modes = {}
        losses, report = run(validation=(X[:5, None],))
        assert losses == run()[0] and modes == {24: True, 5: False}
        assert report.held_out == [(1, report.held_out[0][1]), (4, report.held_out[0][1])]

    def test_leaves_nothing_behind_in_the_model(self):
        class Remembering(nn.Module):
            def forward(self, x):
                nonlocal last
                self.rows = last = seen["x"] = x
                self.calls += 1
                location(x)

        last, seen, model = None, {}, Remembering()
        model.register_buffer("calls", torch.zeros(2))
        new_svi(model=model, compile=False).fit(3, (X,), validation=(X[:5],))
        assert model.rows is last is seen["x"] is X
        calls, model.calls = model.calls, torch.zeros(2)
        new_svi(model=model, compile=False).fit(3, (X,))
        assert model.calls.equal(calls)

    def test_takes_the_users_own_loss_and_a_patience(self, tmp_path):
        def make(seed=0):
            runs.append(new_svi(Adam({"lr": 0.005}), seed=seed, compile="strict"))
            return runs[-1]

        runs = []
        options = {"validation": lambda: abs(estimate(runs[-1]) - 0.5), "patience": 2}
        (svi := make()).fit(5000, (X,), **options)
        report, expected = svi.report, outcome(svi)
        assert (report.reason, report.best_step, report.steps) == ("validation", 100, 300)
        assert dict(report.held_out)[100] == abs(estimate(svi) - 0.5) < 0.05
        assert report.compile_status.compiled
        assert resumed(tmp_path / "run", 5000, [150], make, (X,), **options) == expected

    @pytest.mark.parametrize(
        "options, message",
        [
            ({"validation": lambda x: 0.0}, "without arguments"),
            ({"validation": lambda: X}, r"one number.*\(24,\)"),
            ({"validation": (X,), "patience": 0}, "patience must be"),
        ],
    )
    def test_a_bad_function_or_patience_is_named(self, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            new_svi().fit(2, (X,), **options)


@pytest.mark.filterwarnings("ignore::pyro_amp.PyroAmpWarning")
@pytest.mark.usefixtures("no_inductor")
class TestRecovery:
    def test_changes_nothing_when_nothing_goes_wrong(self):
        expected = new_svi(guide=AutoNormal).fit(120, (X,))
        assert new_svi(guide=AutoNormal).fit(120, (X,), recover=True) == expected

    @pytest.mark.parametrize("module, compile", [(None, True), (pyro.optim, False)])
    def test_a_rate_that_diverges(self, module, compile, tmp_path):
        def make(seed=0):
            sgd = (module.SGD if module else SGD)({"lr": 0.5})  # Stable below 2 / 25.
            return new_svi(sgd, seed=seed, compile=compile)

        with pytest.warns(PyroAmpWarning, match="Going on from the last good state"):
            (svi := make()).fit(200, (X,), recover=True)
        assert estimate(svi) == pytest.approx(MEAN) and rate(svi) == 0.5 / 8
        expected = outcome(svi)
        assert resumed(tmp_path / "run", 200, [30, 75], make, (X,), recover=True) == expected

    def test_a_corrupt_batch_in_each_epoch(self):
        batches = [X] * 9 + [X * 1e6]
        (svi := new_svi(compile=True)).fit(500, loader=batches)
        assert abs(estimate(svi) - MEAN) > 5 * SD
        (svi := new_svi(compile=True)).fit(500, loader=batches, recover=True)
        assert estimate(svi) == pytest.approx(MEAN, abs=0.1 * SD)
        assert len(svi.report.recoveries) == 1 and svi.report.skipped_steps == 45

    def test_a_loss_that_rises_and_stays_finite(self):
        def callback(step, loss):
            pyro.param("AutoDelta.z").unconstrained().data += 5 * (step == 200)

        svi = new_svi(SGD({"lr": 0.04}), AutoDelta, compile=True)
        svi.fit(2, (X,))
        svi.optim = SGD({"lr": 1e-4})
        svi.fit(260, (X,), callback=callback, callback_every=200, recover=True)
        assert "rose" in svi.report.recoveries[0][1] and estimate(svi) == pytest.approx(MEAN)

    @pytest.mark.parametrize("value", [math.nan, 1e9])
    def test_gives_up_with_the_site_at_fault(self, value):
        def model(x):
            p = pyro.param("p", torch.zeros(()))
            pyro.factor("fine", -p.square())
            pyro.sample("broken", dist.Normal(p, 1.0), obs=x)

        svi = SVI(model, no_guide, Adam({}, max_consecutive_skips=3), AmpTraceELBO())
        with pytest.raises(FloatingPointError, match="after 6 recoveries.*site 'broken' was most"):
            svi.fit(99, loader=[torch.ones(())] + [torch.tensor(value)] * 99, recover=True)
        assert pyro.param("p") == 0
