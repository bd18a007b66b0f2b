"""Scenarios for real gloo ranks on loopback. Each asserts on every rank.

Run as `python -m tests.distributed.ranks FOLDER SIZE NAME...`. It forks, so torch loads only once.
Each rank leaves each scenario's outcome in FOLDER, and the first failure ends all ranks.
"""

import datetime
import math
import os
import random
import shutil
import signal
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.distributed as td
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoDiagonalNormal, AutoNormal, init_to_feasible
from torch import nn

from pyro_amp import SVI, AmpTraceELBO, Minibatches, PyroAmpWarning
from pyro_amp.distributed import DistributedSVI, owners, shard
from pyro_amp.optim import SGD, Adam, ClippedAdam, ExponentialLR
from pyro_amp.train.fit import convergence
from pyro_amp.train.group import Group
from tests.helpers import no_guide, store, values

SCENARIOS = {}
PASSED = "passed"
Y = torch.linspace(-1, 4, 13)  # Two and three ranks both get uneven shards.


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def outcome_file(folder, name, rank):
    return folder / f"{name}.{rank}.outcome"


def assert_compiled(elbo):
    assert elbo.compile_status.compiled, elbo.compile_status.reason


def hierarchy(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("cells", len(y)):
        level = pyro.sample("level", dist.Normal(mean, 1.0))
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)


def batch_plate(rows):
    return pyro.plate("cells", 12, subsample=rows)


def batched_hierarchy(rows):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with batch_plate(rows):
        level = pyro.sample("level", dist.Normal(mean, 1.0))
        pyro.sample("y", dist.Normal(level, 1.0), obs=Y[rows])


def sharded(guide=AutoDelta, optim=None, elbo=None, kind=DistributedSVI):
    pyro.clear_param_store()
    options = {"shard_plate": "cells"} if kind is DistributedSVI else {}
    guide = guide(hierarchy, init_loc_fn=init_to_feasible)
    return kind(hierarchy, guide, optim or Adam({"lr": 0.1}), elbo or AmpTraceELBO(), **options)


def own_rows(whole):
    return {name: shard(value) if "level" in name else value for name, value in whole.items()}


def gathered(value):
    td.all_gather_object(everyone := [None] * td.get_world_size(), value)
    return everyone


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@scenario
def sharded_follows_one_process(folder):
    for clip, elbo in [
        (None, Trace_ELBO()),
        ({"clip_global_norm": 1.0}, AmpTraceELBO()),
        ({"clip_norm": 1.0}, AmpTraceELBO(compile="strict")),
    ]:
        svi = sharded(optim=SGD({"lr": 0.05, "momentum": 0.5}, clip), kind=SVI)
        expected = [svi.step(Y) for _ in range(10)] + [svi.evaluate_loss(Y)], own_rows(values())
        svi, y = sharded(optim=SGD({"lr": 0.05, "momentum": 0.5}, clip), elbo=elbo), shard(Y)
        close(([svi.step(y) for _ in range(10)] + [svi.evaluate_loss(y)], values()), expected)
    assert_compiled(elbo)


@scenario
def data_parallel_follows_one_process(folder):
    def run(kind, step):
        pyro.clear_param_store()
        guide = AutoDelta(batched_hierarchy, init_to_feasible, create_plates=batch_plate)
        svi = kind(batched_hierarchy, guide, SGD({"lr": 0.05}), AmpTraceELBO())
        return [step(svi) for _ in range(5)], values()

    rows = torch.arange(12)
    expected = run(SVI, lambda svi: svi.step(rows))
    close(run(DistributedSVI, lambda svi: svi.step(shard(rows))), expected)
    for mine in (shard(rows), rows):
        close(
            run(
                DistributedSVI,
                lambda svi, mine=mine: svi.step_chunked(((r,) for r in mine.split(3)), "cells"),
            ),
            expected,
        )
    with pytest.raises(ValueError, match="miss"):
        run(DistributedSVI, lambda svi: svi.step_chunked([(shard(rows)[1:],)], "cells"))


@scenario
def closed_form_posteriors(folder):
    def minibatches(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("cells", len(y), subsample_size=4) as rows:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    def parts():
        elbos.append(elbo := AmpTraceELBO(32, 1, vectorize_particles=True, compile="strict"))
        return ClippedAdam({"lr": 0.1, "lrd": 0.994, "clip_norm": 1e3}), elbo

    elbos = []
    svi, y = sharded(AutoNormal, *parts()), shard(Y)
    svi.fit(700, (y,), progress=False)
    mean = Y.sum().item() / 15  # Mean-field finds the exact means, and the conditional scales.
    assert svi.guide.locs.mean.item() == pytest.approx(mean, abs=0.03)
    assert svi.guide.scales.mean.item() == pytest.approx(14**-0.5, rel=0.07)
    torch.testing.assert_close(svi.guide.locs.level, (y + mean) / 2, atol=0.07, rtol=0)
    pyro.clear_param_store()
    svi = DistributedSVI(minibatches, AutoNormal(minibatches), *parts())
    svi.fit(700, (Y,), progress=False)
    assert svi.guide.locs.mean.item() == pytest.approx(Y.sum().item() / 14, abs=0.1)
    assert svi.guide.scales.mean.item() == pytest.approx(14**-0.5, rel=0.07)
    for elbo in elbos:
        assert_compiled(elbo)


@scenario
def equal_seeds_draw_different_noise(folder):
    draws = []

    def guide():
        with pyro.plate("rows", 1000, subsample_size=2) as rows:
            z = pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0))
        draws.append((z[0].item(), tuple(rows.tolist()), np.random.rand(), random.random()))

    svi = DistributedSVI(guide, guide, SGD({}), AmpTraceELBO())
    pyro.set_rng_seed(0)
    svi.step()
    assert {len(set(each)) for each in zip(*gathered(draws[-1]))} == {td.get_world_size()}
    assert len(set(gathered((torch.rand(()).item(), np.random.rand(), random.random())))) == 1


@scenario
def lazy_parameters_and_networks_stay_equal_in_low_precision(folder):
    pyro.set_rng_seed(td.get_rank())
    net = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))

    def model(x, late):
        shift = pyro.param("late", lambda: torch.randn(())) if late else 0.0
        pyro.sample("x", dist.Normal(pyro.module("net", net)(x) + shift, 1.0).to_event(), obs=x)

    svi = DistributedSVI(model, no_guide, Adam({}), AmpTraceELBO(dtype=torch.float16))
    for late in (False, False, True, td.get_rank() == 0):
        svi.step(torch.randn(128, 64), late)
    first, *others = gathered((values(), dict(net.state_dict())))
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
    assert "late" in store() and net[1].num_batches_tracked == 4


def by_hand(y):
    pyro.factor("prior", -pyro.param("mean", torch.zeros(())).square())
    level = pyro.param("level", torch.ones(len(y)))
    with pyro.plate("cells", len(y)):
        pyro.factor("fit", -(level - y).abs().sqrt() - (level - pyro.param("mean")).square())


@scenario
def named_locals_and_a_nan_on_one_rank(folder):
    svi = SVI(by_hand, no_guide, SGD({"lr": 0.01}), AmpTraceELBO())
    expected = [svi.step(Y) for _ in range(3)], own_rows(values())
    pyro.clear_param_store()
    svi = DistributedSVI(
        by_hand,
        no_guide,
        SGD({"lr": 0.01}),
        AmpTraceELBO(),
        shard_plate="cells",
        local_params=["level"],
    )
    losses = [svi.step(shard(Y)) for _ in range(2)]
    with pytest.warns(PyroAmpWarning, match="in 'level'"):  # Only a local gradient is NaN.
        svi.step(store()["level"].detach().clone() if td.get_rank() == 1 else shard(Y))
    assert svi.optim.step_was_skipped
    close((losses + [svi.step(shard(Y))], values()), expected)
    svi = sharded()
    with warnings.catch_warnings(action="ignore"):
        svi.fit(3, loader=[shard(Y), shard(Y) * (math.nan if td.get_rank() else 1)], progress=False)
    assert svi.optim.skipped_steps == 1 and all(p.isfinite().all() for p in store().values())


@scenario
def faults_end_every_rank(folder):
    rank = td.get_rank()

    def fails(model, error, message, *args, guide=no_guide, **options):
        pyro.clear_param_store()
        svi = DistributedSVI(model, guide, SGD({}), AmpTraceELBO(), **options)
        with pytest.raises(error, match=message):
            svi.step(*args)

    def using(name, size):
        return lambda: pyro.factor("f", pyro.param(name, torch.ones(size)).sum())

    y = shard(Y)
    fails(using(f"p{rank}", 1), ValueError, "disagree on parameter names")
    fails(using("p", rank + 1), ValueError, "disagree on the shape of 'p'")
    fails(by_hand, ValueError, "local_params", y, shard_plate="cells")
    fails(by_hand, ValueError, "Is it 'level'", y, shard_plate="cells", local_params=["levle"])
    fails(by_hand, ValueError, r"'cell'.*\['cells'\]", y, shard_plate="cell")
    fails(
        hierarchy,
        ValueError,
        "cannot be split",
        Y,
        guide=AutoDiagonalNormal(hierarchy),
        shard_plate="cells",
    )
    fails(hierarchy, Exception, "A shard gives a plate no rows", y[:rank], shard_plate="cells")
    svi = sharded()
    svi.step(y)
    before = values()
    with pytest.raises(TypeError if rank == 1 else RuntimeError, match="len"):
        svi.step(None if rank == 1 else y)
    with pytest.raises(RuntimeError, match="out of step"):
        svi.step(y) if rank else svi.save(folder / "never")
    with pytest.raises(Exception, match="create the folder"):
        svi.save(folder / "no" / "such")
    close(values(), before)
    assert math.isfinite(svi.step(y))
    pyro.clear_param_store()
    with pytest.warns(PyroAmpWarning, match="'level' is treated as global"):
        DistributedSVI(by_hand, no_guide, SGD({}), AmpTraceELBO(), shard_plate="cells").step(Y)


@scenario
def rows_observed_outside_the_plate(folder):
    def model(y, extra):
        hierarchy(y)
        pyro.sample("extra", dist.Normal(0.0, 1.0).expand(extra.shape).to_event(), obs=extra)

    def step(extra):
        pyro.clear_param_store()
        svi = DistributedSVI(model, AutoDelta(model), SGD({}), AmpTraceELBO(), shard_plate="cells")
        svi.step(shard(Y), extra)

    step(Y)  # The same on all ranks, so truly global.
    with pytest.warns(PyroAmpWarning, match="'extra' is outside plate 'cells'"):
        step(shard(Y))


@scenario
def checkpoints_resume_exactly(folder):
    y, path = shard(Y), folder / "normal.pt"
    svi = sharded(AutoNormal)
    svi.fit(3, (y,), progress=False, checkpoint=path)
    expected = [svi.step(y) for _ in range(3)], values()
    for fresh in (False, True):
        svi = sharded(AutoNormal) if fresh else svi
        svi.load(path)
        torch.testing.assert_close(
            ([svi.step(y) for _ in range(3)], values()), expected, rtol=0, atol=0
        )
    assert sharded(AutoNormal).fit(6, (y,), progress=False, checkpoint=path)[3:] == expected[0]
    svi = sharded(AutoNormal)
    svi.load(path)
    with pytest.raises(Exception, match="normal.pt.*rows in all"):
        svi.step(Y)


@scenario
def continues_the_relay(folder):
    svi = sharded()
    svi.load(folder / "relay.pt")
    for _ in range(3):
        svi.step(shard(Y))
    svi.save(folder / "relay.pt")


def collectives(work):
    """The bytes of each sum that `work` makes. The backend's own count shows any other kind."""
    with mock.patch.object(Group, "sum", autospec=True, side_effect=Group.sum) as spy:
        before = td.group.WORLD._get_sequence_number_for_group()
        work()
        assert td.group.WORLD._get_sequence_number_for_group() - before == spy.call_count
    return [call.args[1].nbytes for call in spy.call_args_list]


@scenario
def a_step_is_one_collective_without_local_parameters(folder):
    def steady(svi, *args):
        svi.fit(2, args, progress=False)
        svi.step(*args)
        svi.step(*args)
        return collectives(lambda: svi.step(*args))

    def fit(steps, **options):
        return collectives(lambda: svi.fit(steps, (y,), progress=False, **options))

    y, few = torch.zeros(1000), steady(sharded(AutoNormal), torch.zeros(10))
    svi = sharded(AutoNormal, elbo=(elbo := AmpTraceELBO(compile="strict")))
    assert steady(svi, y) == few and len(few) == 1
    assert_compiled(elbo)
    assert len(fit(9)) - len(fit(4)) == 5
    calls = []  # Only one rank knows when the callback is due.
    callback = None if td.get_rank() else lambda step, loss: calls.append(step)
    assert len(fit(8, callback=callback, callback_every=100)) == len(fit(8)) and not calls
    fit(8, callback=callback, callback_every=4)
    assert len(calls) == (0 if td.get_rank() else 2)

    def large():
        pyro.factor("f", -pyro.param("wide", torch.ones(2**18)).square().sum())
        pyro.factor("g", -pyro.param("precise", torch.ones(()).double()).square())

    pyro.clear_param_store()
    svi = DistributedSVI(large, no_guide, SGD({"lr": 0.1}), AmpTraceELBO())
    assert len(steady(svi)) == 1
    assert store()["precise"].item() == pytest.approx(0.8**5, rel=1e-14)
    close(store()["wide"].detach(), torch.full([2**18], 0.8**5))
    with pytest.raises(RuntimeError, match="out of step"):  # Though their messages differ in size.
        svi.step() if td.get_rank() else sharded().step(y)
    svi.evaluate_loss()
    assert max(collectives(svi.evaluate_loss)) < 1000


@scenario
def a_sum_that_overflows_is_skipped(folder):
    def model(slope):
        p = pyro.param("p", torch.zeros(2))
        pyro.factor("f", ((p - p.detach()) * slope).sum())

    svi = DistributedSVI(model, no_guide, SGD({"lr": 1.0}), elbo := AmpTraceELBO(compile="strict"))
    svi.step(torch.tensor(1.0))
    assert_compiled(elbo)
    with pytest.warns(PyroAmpWarning, match="non-finite gradients in 'p'"):
        svi.step(torch.tensor(2e38))
    assert store()["p"].tolist() == [1, 1]


@scenario
def sparse_and_complex_gradients(folder):
    def run(kind, pick):
        pyro.clear_param_store()
        table = nn.Embedding.from_pretrained(torch.ones(6, 2), freeze=False, sparse=True)

        def model(rows, weight):
            pyro.factor("g", -(pyro.param("c", torch.ones((), dtype=torch.cfloat)) - 1j).abs())
            if len(rows):
                pyro.factor("f", -weight * (pyro.module("table", table)(rows) ** 2).sum())

        svi = kind(model, no_guide, SGD({"lr": 0.05, "momentum": 0.5}), AmpTraceELBO())
        return [
            svi.step(*pick(rows)) for rows in torch.tensor([[0, 3, 3], [1, 3, 5]] * 2)
        ], values()

    rank, size = td.get_rank(), td.get_world_size()
    expected = run(SVI, lambda rows: (rows, 1.0))
    close(run(DistributedSVI, lambda rows: (rows[rank::size], size)), expected)


@scenario
@mock.patch.object(owners, "_WORTH_DIVIDING", 0)
def each_large_global_has_its_optimizer_state_on_one_rank(folder):
    def model(y, step):
        if step >= 2:  # Late, and so owned otherwise than in a run that has it from the start.
            wide = pyro.param("wide", torch.ones(50))
            if step != 3:  # Without a gradient, it must coast although one rank has its momentum.
                pyro.factor("pull", -wide.square().sum())
        hierarchy(y)

    def run(kind, y, make_optim, **options):
        pyro.clear_param_store()
        guide, optim = AutoDelta(hierarchy, init_loc_fn=init_to_feasible), make_optim()
        for steps in (range(4), range(4, 6)):  # A second SVI takes over the optimizer.
            svi = kind(model, lambda y, step: guide(y), optim, AmpTraceELBO(), **options)
            if options and steps[0]:
                with pytest.raises(RuntimeError, match="before save"):
                    svi.save(folder / "early.pt")
            for step in steps:
                svi.step(y, step)
                if hasattr(optim, "step"):
                    optim.step()
        svi.save(path := folder / f"{kind.__name__}{0 if options else td.get_rank()}.pt")
        saved = torch.load(path)["optimizer"]["wide"]
        return values(), optim.get_state(), saved.get("optimizer", saved)["state"]

    schedule = {"optimizer": torch.optim.Adagrad, "optim_args": {"lr": 0.1}, "gamma": 0.5}
    for make_optim in (
        lambda: ClippedAdam({"lr": 0.1, "lrd": 0.8}, {"clip_global_norm": 1.0}),
        lambda: ExponentialLR(schedule),
    ):
        expected, _, expected_saved = run(SVI, Y, make_optim)
        actual, state, saved = run(DistributedSVI, shard(Y), make_optim, shard_plate="cells")
        close((actual, saved), (own_rows(expected), expected_saved))
        holders = {n: sum(gathered(bool(s.get("optimizer", s)["state"]))) for n, s in state.items()}
        assert holders == {"AutoDelta.level": td.get_world_size(), "AutoDelta.mean": 1, "wide": 1}


@scenario
def fit_recovers_validates_and_resumes(folder):
    def run(kind, y, **options):
        svi = sharded(
            optim=SGD({"lr": 0.4}), elbo=(elbo := AmpTraceELBO(compile="strict")), kind=kind
        )
        asked = {"recover": True, "validation": (y,), "progress": False}
        with warnings.catch_warnings(action="ignore", category=PyroAmpWarning):
            svi.fit(130, (y,), **asked, **options)
        compiled.append(elbo.compile_status.compiled)
        return svi.report.rate_changes, svi.report.best_step, values()

    def kill(step, loss):
        if step == 70 and td.get_rank() == 1:
            raise KeyError("killed")

    compiled = []
    changes, _, whole = run(SVI, Y)
    y, path = shard(Y), folder / "recovered.pt"
    expected = run(DistributedSVI, y)
    assert expected[0] == changes and changes
    torch.testing.assert_close(expected[2], own_rows(whole), rtol=0, atol=2e-3)
    with pytest.raises((KeyError, RuntimeError), match="killed"):
        run(DistributedSVI, y, checkpoint=path, callback=kill)
    assert torch.load(path)["steps"] == 70
    for _ in range(2):
        torch.testing.assert_close(
            run(DistributedSVI, y, checkpoint=path), expected, rtol=0, atol=0
        )
    assert all(compiled[:-1])  # The last run has no step left to take.


@scenario
def fit_converges_and_resumes(folder):
    def run(steps, **options):
        svi = sharded(optim=Adam({"lr": 0.3}), elbo=(elbo := AmpTraceELBO(compile="strict")))
        svi.fit(steps, (y,), until_converged=True, progress=False, **options)
        assert_compiled(elbo)
        return svi.report.reason, svi.report.steps, values()

    convergence._FIRST_BLOCK = 7  # Short windows: each step takes several collectives.
    y, mean, path = shard(Y), Y.sum() / 15, folder / "converged.pt"
    expected = run(3000)
    exact = {"AutoDelta.mean": mean, "AutoDelta.level": (y + mean) / 2}
    torch.testing.assert_close(expected[2], exact, rtol=0, atol=0.02)
    with pytest.warns(PyroAmpWarning, match="not converged"):
        run(300, checkpoint=path)
    reason, *rest = run(3000, checkpoint=path)
    assert reason == expected[0] == "converged"
    torch.testing.assert_close(rest, expected[1:], rtol=0, atol=0)


@scenario
def schedules_and_schedulers_follow_one_process_and_resume(folder):
    def model(y, weight, shift):
        with pyro.poutine.scale(scale=weight):
            hierarchy(y + shift)

    def run(kind, pick, interval, compile, **options):
        pyro.clear_param_store()
        guide = AutoDelta(model, init_loc_fn=init_to_feasible)
        optim = ExponentialLR(
            {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.05}, "gamma": 0.8}
        )
        svi = kind(model, guide, optim, elbo := AmpTraceELBO(compile=compile))
        losses = svi.fit(
            9,
            kwargs={"shift": 0.5},
            loader=[pick(Y), pick(Y + 1)],
            schedules={"weight": lambda step: 1 / (1 + step)},
            scheduler_interval=interval,
            progress=False,
            **options,
        )
        if compile:
            assert_compiled(elbo)
        return losses, values()

    def kill(step, loss):
        if step == 6 and td.get_rank() == 1:
            raise KeyError("killed")

    ranks = partial(DistributedSVI, shard_plate="cells")
    for interval, compile in (("step", False), ("epoch", "strict")):
        losses, whole = run(SVI, torch.clone, interval, False)
        expected = run(ranks, shard, interval, compile)
        close(expected, (losses, own_rows(whole)))
        again = partial(run, ranks, shard, interval, compile, checkpoint=folder / f"{interval}.pt")
        with pytest.raises((KeyError, RuntimeError), match="killed"):
            again(callback=kill, callback_every=3, checkpoint_every=4)
        torch.testing.assert_close(again(), expected, rtol=0, atol=0)


@scenario
def a_callback_on_one_rank_stops_all(folder):
    svi, stop = sharded(), (lambda step, loss: True) if td.get_rank() == 1 else None
    assert len(svi.fit(9, (shard(Y),), callback=stop, callback_every=3, progress=False)) == 3


@scenario
def a_signal_to_one_rank_stops_and_saves_all(folder):
    def callback(step, loss):
        if step == 2 and td.get_rank() == 1:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        sharded().fit(9, (shard(Y),), callback=callback, checkpoint=folder / "a.pt", progress=False)
    assert torch.load(folder / "a.pt")["steps"] == 2

    class Loader(list):  # Without a callback, the news travels with the next step's gradients.
        def __iter__(self):
            for step, batch in enumerate(super().__iter__()):
                callback(step, None)
                yield batch

    with pytest.raises(KeyboardInterrupt):
        sharded().fit(9, loader=Loader([shard(Y)] * 9), checkpoint=folder / "b.pt", progress=False)
    assert torch.load(folder / "b.pt")["steps"] == 3


@scenario
def minibatches_are_divided_among_replicas_only(folder):
    def rows_seen(steps, data, plate=None, **options):
        seen = []

        class Watched(DistributedSVI):
            def step(self, rows, y):
                seen.append(rows.tolist())
                return super().step(rows, y)

        def model(rows, y):
            with pyro.plate("cells", len(data), subsample=rows):
                pyro.sample("y", dist.Normal(pyro.param("mean", Y[0].clone()), 1.0), obs=y)

        pyro.clear_param_store()
        pyro.set_rng_seed(rank)
        svi = Watched(model, no_guide, Adam({}), AmpTraceELBO(), shard_plate=plate)
        svi.fit(steps, loader=Minibatches(data, batch_size=2), progress=False, **options)
        return seen

    rank, size = td.get_rank(), td.get_world_size()
    steps = math.ceil(13 / size / 2)
    seen = rows_seen(2 * steps, Y)
    for epoch in (seen[:steps], seen[steps:]):
        rows = sum(gathered(sum(epoch, [])), [])
        assert set(rows) == set(range(13)) and len(rows) == size * math.ceil(13 / size)
    first = rows_seen(2, Y, checkpoint=folder / "divided.pt")
    assert first + rows_seen(2 * steps, Y, checkpoint=folder / "divided.pt") == seen
    for own in (rows_seen(3, Y[:6] + rank), rows_seen(3, Y[:6], "cells")):
        assert sorted(sum(own, [])) == list(range(6))


def cell_levels(rows, y, cells, kinds):
    """`level` has its rows along the second axis, and a masked cell has a gradient of zero."""
    with pyro.plate("kinds", 2, dim=-2, subsample=kinds):
        mean = pyro.param("mean", torch.zeros(()))
        with pyro.plate("cells", cells, dim=-1, subsample=rows):
            level = pyro.param("level", torch.ones(2, cells), event_dim=0)
            pyro.factor("fit", (-((level - y) ** 2) - (level - mean) ** 2) * (y < 9))


class OwnELBO(Trace_ELBO):
    def loss_and_grads(self, *args):
        return super().loss_and_grads(*args)


def fit_by_rows(kind, loader, cells, steps=7, kinds=None, how="eager", **options):
    pyro.clear_param_store()
    elbo = AmpTraceELBO(compile=how == "compiled" and "strict")
    if how == "marks":  # Rows are not picked, so the gradient is dense and the plate marks them.
        elbo = OwnELBO()
    adam = Adam({"lr": 0.1}, {"clip_global_norm": 20.0}, row_wise=True)
    svi = kind(cell_levels, no_guide, adam, elbo)
    losses = svi.fit(steps, (cells, kinds), loader=loader, progress=False, **options)
    if how == "compiled":
        assert_compiled(elbo)
    return losses, values()


@scenario
def row_wise_replicas_follow_one_process(folder):
    size, y = td.get_world_size(), Y[:12]
    expected = fit_by_rows(SVI, Minibatches(y, batch_size=2 * size, shuffle=False), 12)
    for how in ("eager", "compiled", "marks"):
        loader = Minibatches(y, batch_size=2, shuffle=False)
        close(fit_by_rows(DistributedSVI, loader, 12, how=how), expected)
        # Row 1 has momentum, and then is in one rank's batch with a gradient of zero.
        rows = torch.arange(size)
        batches = [(rows, y[:size]), (rows, y[:size].where(rows != 1, 10))]
        close(
            fit_by_rows(DistributedSVI, list(map(shard, batches)), 12, 2, how=how),
            fit_by_rows(SVI, batches, 12, 2),
        )

    def shuffled(steps, **options):
        pyro.set_rng_seed(td.get_rank())
        return fit_by_rows(DistributedSVI, Minibatches(y, batch_size=2), 12, steps, **options)

    shuffled(4, checkpoint=(path := folder / "replicas.pt"))
    torch.testing.assert_close(shuffled(7, checkpoint=path), shuffled(7), rtol=0, atol=0)


@scenario
def row_wise_shards_follow_one_process_and_resume(folder):
    ranks, own = partial(DistributedSVI, shard_plate="cells"), shard(torch.arange(12))
    loader = Minibatches(Y[own], batch_size=2, shuffle=False)
    batches = [torch.cat(gathered(own[rows])) for rows, _ in loader]
    batches = [(rows, Y[rows]) for rows in batches]
    for how, kinds in [("compiled", None), ("marks", None), ("eager", torch.tensor([1]))]:
        losses, whole = fit_by_rows(SVI, batches, 12, kinds=kinds)
        run = partial(fit_by_rows, ranks, loader, len(own), kinds=kinds, how=how)
        expected = run()
        close(expected, (losses, {**whole, "level": shard(whole["level"], 1)}))
        run(4, checkpoint=(path := folder / f"{how}.pt"))
        alone = shutil.copy(path, folder / f"alone{td.get_rank()}.pt")
        with warnings.catch_warnings(action="ignore"):  # Of other data.
            close(fit_by_rows(SVI, batches, 12, kinds=kinds, checkpoint=alone)[1], whole)
        torch.testing.assert_close(run(checkpoint=path), expected, rtol=0, atol=0)
    # Only the last shard is larger than a batch.
    y, path = shard(Y), folder / "uneven.pt"
    loader = Minibatches(y, batch_size=13 // td.get_world_size(), shuffle=False)
    fit_by_rows(ranks, loader, len(y), 3, checkpoint=path)
    resumed = fit_by_rows(ranks, loader, len(y), checkpoint=path)
    torch.testing.assert_close(resumed, fit_by_rows(ranks, loader, len(y)), rtol=0, atol=0)


@scenario
def a_dead_rank(folder):
    svi = sharded()
    svi.step(shard(Y))
    if td.get_rank() == 1:
        outcome_file(folder, "a_dead_rank", 1).write_text(PASSED)
        os._exit(0)
    with pytest.raises(RuntimeError, match="lost contact"):
        svi.step(shard(Y))
    outcome_file(folder, "a_dead_rank", td.get_rank()).write_text(PASSED)
    os._exit(0)


def main(rank, folder, size, names):
    from pyro_amp.jit import tiers
    from pyro_amp.jit.backends.replay import REPLAY

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    limit = datetime.timedelta(seconds=120)
    td.init_process_group("gloo", f"file://{folder}/group{size}", limit, size, rank)
    in_c = tiers.C._replace(break_even=lambda graph: 0)
    tiers.BACKENDS = [in_c if os.environ.get("IN_C") else REPLAY]
    warnings.simplefilter("error", UserWarning)
    for name in names:
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        outcome = outcome_file(folder, name, rank)
        outcome.write_text("It started, and did not finish.")
        try:
            SCENARIOS[name](folder)
        except BaseException:
            outcome.write_text(traceback.format_exc())
            raise
        outcome.write_text(PASSED)
        td.barrier()  # So that a failure here is not blamed on the next scenario.
    td.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  Optimizers import it; once here saves once for each rank.

    folder, size = Path(sys.argv[1]), int(sys.argv[2])
    torch.multiprocessing.start_processes(
        main, (folder, size, sys.argv[3:]), size, start_method="fork"
    )
