"""Recording waits until it is likely to pay, and the default changes nothing that a user sees."""

import gc
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks import workloads
from pyro_amp import SVI, AmpTraceELBO, optim
from pyro_amp.jit import capture, observed_call
from tests.helpers import no_guide, run_python, values


def model(x):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("x", dist.Normal(z, 1.0).expand(x.shape).to_event(1), obs=x)


def guide(x):
    pyro.sample("z", dist.Normal(pyro.param("centre", lambda: torch.randn(())), 0.5))


@pytest.fixture
def spent(monkeypatch):
    """Counts the calls that were observed, and those that were recorded."""

    def count(owner, name, key):
        def counted(*args):
            counts[key] += 1
            return original(*args)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    counts = {"observed": 0, "recorded": 0}
    count(observed_call.ObservedCall, "__init__", "observed")
    count(capture.Capturer, "capture", "recorded")
    return counts


@pytest.mark.parametrize("compile", [True, "auto"])
def test_short_trials_are_not_recorded_and_the_real_run_is(compile, spent):
    x, elbo = torch.randn(8), AmpTraceELBO(compile=compile)
    for steps in [1, 2] * 10 + [20]:
        assert not spent["observed"]
        pyro.clear_param_store()
        SVI(model, AutoNormal(model), optim.Adam({}), elbo).fit(steps, (x,), progress=False)
    assert elbo.compile_status.compiled and spent == {"observed": 1, "recorded": 1}


@pytest.mark.parametrize("runner", [SVI, pyro.infer.SVI])
def test_a_recording_outlives_a_cleared_store(runner, spent):
    x, elbo, runs = torch.randn(8), AmpTraceELBO(), []
    for library, loss in (pyro.optim, Trace_ELBO()), (optim, elbo):
        pyro.set_rng_seed(0)
        svi, found = runner(model, guide, library.Adam({"lr": 0.1}), loss), []
        for steps in 40, 3, 3, 30:
            pyro.clear_param_store()
            found += [svi.step(x) for _ in range(steps)], values()
        runs.append(found)
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)
    assert elbo.compile_status.compiled and spent["recorded"] == 1


def test_a_step_that_never_takes_a_path_twice_is_given_up(spent):
    def solver():
        level = pyro.param("level", torch.ones(()))
        for _ in range(20):
            level = level * 0.9 if torch.rand(()) > 0.5 else level + 0.1
        pyro.factor("f", -level)

    svi = SVI(solver, no_guide, optim.Adam({}), elbo := AmpTraceELBO())
    for steps in 50, 250:
        svi.fit(steps, progress=False)
        assert "keeps changing" in elbo.compile_status.reason and spent["recorded"] <= 3


def test_a_refusal_ends_with_its_cause_and_is_seldom_looked_at(spent, capsys):
    def talking(x):
        if is_verbose:
            print(end="")
        model(x)

    x, is_verbose, elbo = torch.randn(8), True, AmpTraceELBO()
    svi = SVI(talking, guide, optim.Adam({}), elbo)
    svi.fit(100, (x,), progress=False)
    assert "print" in elbo.compile_status.reason and spent == {"observed": 2, "recorded": 0}
    is_verbose = False
    svi.fit(100, (x,), progress=False)
    assert elbo.compile_status.compiled


def test_the_default_leaves_big_products_alone(spent):
    def products(x):
        pyro.factor("f", -(x @ pyro.param("w", lambda: torch.eye(1000))).sum())

    svi = SVI(products, no_guide, optim.SGD({}), elbo := AmpTraceELBO(dtype=torch.float32))
    svi.fit(8, (torch.randn(500, 1000),), progress=False)
    assert "matrix products" in elbo.compile_status.reason and not spent["recorded"]


def test_the_environment_turns_only_the_default_off(monkeypatch):
    monkeypatch.setenv("PYRO_AMP_COMPILE", "0")
    for compile in "auto", True:
        elbo = AmpTraceELBO(compile=compile)
        SVI(model, guide, optim.Adam({}), elbo).fit(10, (torch.ones(2),), progress=False)
        assert elbo.compile_status.compiled is (compile is True)


def test_the_default_stays_eager_on_a_gpu(gpu):
    with gpu:
        elbo = AmpTraceELBO()
        SVI(model, guide, optim.Adam({}), elbo).fit(10, (torch.ones(2),), progress=False)
    assert "only on a CPU" in elbo.compile_status.reason


def schools(steps_of_each_fit, path=None):
    for steps in steps_of_each_fit:
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        model, guide, args = workloads.eight_schools()
        svi = SVI(model, guide, optim.Adam({"lr": 0.05}), AmpTraceELBO())
        losses = svi.fit(steps, args, checkpoint=path, progress=False)
    assert svi.report.compile_status.backend == "c"
    return losses, values()


@pytest.mark.parametrize("stop", [1, 4, 6, 7, 10, 40])
def test_the_default_resumes_bit_for_bit_and_its_length_changes_nothing(stop, tmp_path):
    found = schools([stop, 60], tmp_path / "run")
    torch.testing.assert_close(found, schools([60]), rtol=0, atol=0)


@pytest.mark.parametrize("stop", [30, 80, 81])
def test_a_resume_is_exact_where_a_number_has_been_seen_to_change(stop, tmp_path):
    def fit(steps, path=None):
        def annealed(x, epoch):
            with pyro.poutine.scale(scale=1 + 1 / (2 + epoch)):
                model(x)

        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        svi = SVI(annealed, AutoNormal(model_of_any_epoch), optim.Adam({}), AmpTraceELBO())
        options = {"schedules": {"epoch": lambda step: step // 20}, "progress": False}
        losses = svi.fit(steps, (torch.arange(50.0),), checkpoint=path, **options)
        assert svi.report.compile_status.compiled
        return losses, values()

    def model_of_any_epoch(x, epoch):
        model(x)

    fit(stop, tmp_path / "run")
    torch.testing.assert_close(fit(130, tmp_path / "run"), fit(130), rtol=0, atol=0)


def test_a_resume_is_exact_where_the_path_is_random(tmp_path):
    def fit(steps, path=None):
        def branching(x):
            model(x + int(torch.randint(6, ())) / 9)

        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        svi = SVI(branching, guide, optim.Adam({"lr": 0.01}), AmpTraceELBO())
        data = torch.arange(500.0) / 70
        return svi.fit(steps, (data,), checkpoint=path, progress=False), values()

    fit(9, tmp_path / "run")
    torch.testing.assert_close(fit(150, tmp_path / "run"), fit(150), rtol=0, atol=0)


def test_a_nan_is_skipped_while_a_resumed_run_still_awaits_a_graph(tmp_path):
    def rooted(x, is_doubled):
        root = (pyro.param("centre") * 0 + x).sqrt()  # At zero, only its gradient is NaN.
        pyro.factor("root", -(2 * root if is_doubled else root).sum())

    def new_svi():
        pyro.clear_param_store()
        pyro.param("centre", torch.ones(()))
        return SVI(rooted, no_guide, optim.Adam({}), elbo := AmpTraceELBO()), elbo

    svi, _ = new_svi()
    for is_doubled in [False] * 50 + [True] * 50:
        svi.step(torch.ones(2), is_doubled)
    svi.save(tmp_path / "run")
    svi, elbo = new_svi()
    svi.load(tmp_path / "run")
    svi.step(torch.ones(2), False)
    assert elbo.compile_status.compiled
    with pytest.warns(UserWarning, match="Skipped"):
        svi.step(torch.zeros(2), False)
    assert pyro.param("centre") == 1
    assert not elbo.compile_status.compiled


@pytest.mark.slow
def test_the_default_is_quiet_without_a_compiler_or_a_cache():
    script = """
import pyro, pyro_amp
from benchmarks import workloads
model, guide, args = workloads.eight_schools()
svi = pyro.infer.SVI(model, guide, pyro_amp.optim.Adam({}), elbo := pyro_amp.AmpTraceELBO())
for _ in range(60):
    svi.step(*args)
print(elbo.compile_status.backend)
"""
    options = {"CC": "no-such-compiler", "PYRO_AMP_CACHE_DIR": "/dev/null/cache"}
    assert run_python("-W", "error", "-c", script, **options).split() == ["replay"]


def test_an_interrupted_compiler_is_tried_again(tmp_path, monkeypatch):
    script = f'#!/bin/sh\n[ -e {tmp_path}/once ] && exec cc "$@"\n>{tmp_path}/once\nkill -INT $$\n'
    (compiler := tmp_path / "cc").write_text(script)
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    svi = SVI(model, guide, optim.Adam({}), elbo := AmpTraceELBO(compile=True))
    with warnings.catch_warnings(record=True, action="always") as caught:
        svi.fit(1000, (torch.randn(8),), progress=False)
    assert len(caught) == 1 and elbo.compile_status.backend == "c"


def test_cancellation_is_not_taken_for_a_fault_of_the_back_end(c_backend):
    def student(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.StudentT(pyro.param("df", torch.tensor(1.0)) * 1e5), obs=y)

    svi = SVI(student, no_guide, optim.Adam({"lr": 1e-4}), elbo := AmpTraceELBO(compile="strict"))
    svi.fit(1100, (torch.arange(5000.0) % 7,), progress=False)
    assert elbo.compile_status.backend == "c"


@pytest.mark.parametrize("extreme", [torch.amax, torch.amin, torch.max, torch.min, torch.median])
def test_cancellation_is_told_apart_behind_a_maximum(c_backend, extreme):
    def shifted(y):  # As in a log-sum-exp that is written out.
        terms = dist.StudentT(pyro.param("df", torch.tensor(1.0)) * 1e5).log_prob(y)
        pyro.factor("y", (terms - extreme(terms)).sum() + len(y) * extreme(terms).detach() / 2)
        pyro.factor("again", terms.sum())

    svi = SVI(shifted, no_guide, optim.Adam({"lr": 1e-4}), elbo := AmpTraceELBO(compile="strict"))
    svi.fit(1100, (torch.arange(5000.0) % 7,), progress=False)
    assert elbo.compile_status.backend == "c"


@pytest.mark.parametrize("is_enabled", [True, False])
def test_recording_pauses_the_garbage_collector_and_leaves_it_as_it_was(monkeypatch, is_enabled):
    def record(*args):
        during.append(gc.isenabled())
        return original(*args)

    original, during = capture.record, []
    monkeypatch.setattr(capture, "record", record)
    svi = SVI(model, guide, optim.Adam({}), AmpTraceELBO())
    (gc.enable if is_enabled else gc.disable)()
    try:
        svi.fit(20, (torch.randn(8),), progress=False)
        assert during == [False] and gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_graphs_for_outcomes_that_never_return_are_dropped(monkeypatch):
    def censored(x):
        kept = x[torch.rand(len(x)) < 0.1 + torch.rand(()) / 2]
        model(kept[: len(kept) - 1])

    svi, x = SVI(censored, guide, optim.Adam({}), elbo := AmpTraceELBO()), torch.randn(5000)
    svi.fit(300, (x,), progress=False)
    tried = []
    monkeypatch.setattr("pyro_amp.jit.Jit._try", lambda *args: tried.append(args))
    svi.step(x)
    assert elbo.compile_status.compilations and not tried
