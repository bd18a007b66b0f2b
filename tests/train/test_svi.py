"""`step`, `step_chunked` and `fit`."""

import gc
import math
import os
import re
import signal
import tracemalloc

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.utils.data import DataLoader, TensorDataset

from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning
from pyro_amp.optim import SGD, Adam
from tests.helpers import no_guide, relative_error, store, values
from tests.train.runs import start
from tests.zoo import regression, regression_data

CELLS = 9
COUNTS = torch.arange(CELLS * 2.0).view(CELLS, 2)


def cells_plate(rows, counts):
    return pyro.plate("cells", CELLS, subsample=rows)


def counts_model(rows, counts):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0).expand([2]).to_event(1))
    with cells_plate(rows, counts):
        depth = pyro.sample("depth", dist.LogNormal(0.0, 1.0))
        pyro.sample("counts", dist.Poisson(depth[:, None] * rate).to_event(1), obs=counts)


def point_mass_svi(elbo):
    pyro.clear_param_store()
    guide = AutoDelta(
        counts_model, pyro.infer.autoguide.init_to_feasible, create_plates=cells_plate
    )
    return SVI(counts_model, guide, SGD({"lr": 0.003}), elbo)


def chunks_of(*parts):
    return ((torch.as_tensor(rows), COUNTS[list(rows)]) for rows in parts)


def test_step_follows_pyros_svi_when_a_parameter_goes_unused():
    def model(use):
        a, b = pyro.param("a", torch.zeros(())), pyro.param("b", torch.zeros(()))
        pyro.factor("f", -(a + (b if use else 0) - 1).square())

    results = []
    for kind in (pyro.infer.SVI, SVI):
        pyro.clear_param_store()
        svi = kind(model, no_guide, Adam({"lr": 0.1}), Trace_ELBO())
        results.append(([svi.step(use) for use in (False, True, False, False)], values()))
    torch.testing.assert_close(*results)


def test_pyros_optimizers_are_guarded_too():
    svi = SVI(
        lambda: pyro.factor("f", pyro.param("p", torch.zeros(())).sqrt()),
        no_guide,
        pyro.optim.Adam({}),
        Trace_ELBO(),
    )
    with pytest.warns(PyroAmpWarning, match="Skipped"):
        svi.step()
    assert pyro.param("p") == 0


@pytest.mark.parametrize("kind", ["stock", "ours", "compiled"])
@settings(max_examples=12)
@given(st.permutations(range(CELLS)), st.sets(st.integers(1, CELLS - 1), min_size=1, max_size=3))
def test_a_chunked_step_is_the_full_step(kind, no_inductor, order, cuts):
    svi = point_mass_svi(Trace_ELBO())
    expected = [svi.step(torch.arange(CELLS), COUNTS) for _ in range(2)], values()
    svi = point_mass_svi(
        Trace_ELBO() if kind == "stock" else AmpTraceELBO(compile=kind == "compiled" and "strict")
    )
    edges = [0, *sorted(cuts), CELLS]
    parts = [order[a:b] for a, b in zip(edges, edges[1:])]
    losses = [svi.step_chunked(chunks_of(*parts), plate="cells") for _ in range(2)]
    torch.testing.assert_close((losses, values()), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "parts, plate, message",
    [
        ([range(5), range(4, 9)], "cells", "overlap.*rows 4"),
        ([range(4), range(5, 9)], "cells", "miss 1 of the 9.*: 4"),
        ([range(8, -1, -1)], "cells", "another order"),
        ([], "cells", "no chunks"),
        ([range(9)], "cell", "no plate 'cell'"),
    ],
)
def test_bad_chunks_move_nothing(parts, plate, message):
    svi = point_mass_svi(AmpTraceELBO())
    svi.step(torch.arange(CELLS), COUNTS)
    before = values()
    with pytest.raises(ValueError, match=message):
        svi.step_chunked(chunks_of(*parts), plate=plate)
    assert relative_error(values(), before) == 0 and all(p.grad is None for p in store().values())


def test_an_autoguide_that_draws_its_own_rows_is_caught():
    svi = SVI(counts_model, AutoNormal(counts_model), SGD({}), AmpTraceELBO())
    with pytest.raises(ValueError, match="create_plates"), pytest.warns(match="has other rows"):
        svi.step_chunked(chunks_of(range(3), range(3, 6), range(6, 9)), plate="cells")


class TestFit:
    @staticmethod
    def with_loader(seed=0, generator=None):
        svi, rows = start("autoguide", seed)
        return svi, DataLoader(TensorDataset(*rows), 6, shuffle=True, generator=generator)

    def test_is_a_loop_of_steps_with_a_bar(self, capsys):
        svi, args = start("autoguide")
        expected = [svi.step(*args) for _ in range(5)]
        svi, args = start("autoguide")
        assert svi.fit(5, args) == expected
        assert (
            re.search(r"5/5.*step/s.*loss=.*skipped=0", capsys.readouterr().err)
            and svi.steps_taken == 5
        )

    @pytest.mark.parametrize("own_generator", [False, True])
    @pytest.mark.parametrize("crash_at", [5, 7])
    def test_a_rerun_continues_exactly(self, crash_at, own_generator, tmp_path):
        def run(seed, **options):
            svi, loader = self.with_loader(
                seed, torch.Generator().manual_seed(seed) if own_generator else None
            )
            return svi, svi.fit(11, loader=loader, progress=False, checkpoint_every=2, **options)

        expected = run(0)[1], values()
        with pytest.raises(ZeroDivisionError):
            run(
                0,
                checkpoint=tmp_path / "run",
                callback=lambda step, loss: 1 / (crash_at - step) > 9,
            )
        for _ in range(2):  # The second time, nothing is left to do.
            svi, losses = run(5, checkpoint=tmp_path / "run")
            torch.testing.assert_close((losses, values()), expected, rtol=0, atol=0)
            assert svi.guide.median()["weight"].any()

    def test_calls_the_step_of_a_subclass(self):
        class Halving(SVI):
            def step(self, pair):
                return super().step(*pair) / 2

        svi, args = start("autoguide")
        expected = [svi.step(*args) / 2 for _ in range(3)]
        svi, args = start("autoguide")
        svi = Halving(svi.model, svi.guide, svi.optim, AmpTraceELBO(2, vectorize_particles=True))
        assert svi.fit(3, (args,), progress=False) == expected
        with pytest.warns(PyroAmpWarning) as caught:
            svi.fit(1, ((args[0], args[1] * math.nan),), progress=False)
        assert "site 'y'" in str(caught[-1].message)

    def test_a_callback_stops_it(self):
        svi, args = start("autoguide")
        assert len(svi.fit(9, args, callback=lambda step, loss: step == 3, progress=False)) == 3

    def test_ctrl_c_finishes_the_step_and_saves(self, tmp_path):
        def model():
            pyro.factor("f", pyro.param("p", torch.zeros(())) + 0)
            if svi.steps_taken == 2:
                os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
        svi = SVI(model, no_guide, SGD({"lr": 1.0}), AmpTraceELBO())
        with pytest.raises(KeyboardInterrupt):
            svi.fit(9, checkpoint=tmp_path / "run", progress=False)
        saved = torch.load(tmp_path / "run")
        assert saved["steps"] == saved["params"]["p"] == pyro.param("p") == 3
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    @pytest.mark.filterwarnings("ignore:Skipped an update", "ignore:A step was not finite")
    @pytest.mark.parametrize("compile", [False, "strict"])
    @pytest.mark.parametrize("validate", [False, True])
    def test_a_nan_batch_is_skipped_and_its_site_named(self, validate, compile, no_inductor):
        pyro.enable_validation(validate)
        x, y = regression_data()
        svi = SVI(regression, AutoNormal(regression), Adam({}), AmpTraceELBO(compile=compile))
        with pytest.warns(PyroAmpWarning, match="Step 2.*site 'y' has a non-finite observed value"):
            losses = svi.fit(4, loader=[(x, y), (x, y * math.nan)], progress=False)
        assert list(map(math.isnan, losses)) == [False, True] * 2 and svi.optim.skipped_steps == 2
        assert all(p.isfinite().all() for p in store().values())

    @pytest.mark.filterwarnings("ignore:Skipped an update")
    def test_a_gradient_fault_is_traced_to_its_site(self):
        def model():
            p = pyro.param("p", torch.zeros(()))
            pyro.factor("fine", p + 1)
            pyro.factor("root", p.sqrt())

        svi = SVI(model, no_guide, Adam({}), AmpTraceELBO())
        with pytest.warns(PyroAmpWarning, match="site 'root' gives 'p' a non-finite gradient"):
            svi.fit(1, progress=False)

    def test_other_errors_are_not_skipped(self):
        svi, (x, y) = start("autoguide")
        with pytest.raises(ValueError):
            svi.fit(2, loader=[(x, y), (x, y[:7])], progress=False)
        with pytest.raises(ValueError, match="spent generator"):
            svi.fit(2, loader=iter([(x, y)]), progress=False)
        with pytest.raises(FileNotFoundError):
            svi.fit(2, (x, y), checkpoint="no/such/folder/run")


def bytes_left_by(work):
    """What Python and what torch allocated during a call of `work`, and did not free."""
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(2):  # The first replaces what was allocated before tracing began.
            work()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        work()
        gc.collect()
    events = profiler.kineto_results.events()
    return sizes[1] - sizes[0], sum(
        event.nbytes() for event in events if event.name() == "[memory]"
    )


@pytest.mark.filterwarnings("ignore::pyro_amp.PyroAmpWarning")
@pytest.mark.parametrize(
    "kind",
    [
        "eager",
        "c",
        pytest.param("inductor", marks=pytest.mark.inductor),
    ],
)
def test_memory_does_not_grow(kind, request):
    def model(y):
        loc = pyro.param("p", lambda: torch.zeros(1000))
        pyro.sample("y", dist.Normal(loc, 1.0).to_event(1), obs=y.expand(1000))

    def work():
        for step in range(300):
            if step % 150 == 0:
                pyro.clear_param_store()
            svi.step(torch.tensor(math.nan if step % 50 == 25 else 1.0))

    if kind != "eager":
        request.getfixturevalue(f"{kind}_backend")
    pyro.enable_validation(False)
    svi = SVI(model, no_guide, Adam({}), elbo := AmpTraceELBO(compile=kind != "eager"))
    svi.step(torch.ones(()))
    in_python, in_torch = bytes_left_by(work)
    assert in_python < 300 * 100 and in_torch < 8 * 4000  # Those of the latest parameter.
    assert svi.optim.skipped_steps == 18 and elbo.compile_status.compiled == (kind != "eager")
