"""All that a step reads and does is guarded or repeated; or the step is marked, and eager."""

import bdb
import cProfile
import ctypes
import functools
import io
import itertools
import logging
import math
import os
import sys
import threading
import time
import types
import warnings

import numpy as np
import pandas
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

from pyro_amp import SVI, AmpTraceELBO, CompileError, PyroAmpWarning, optim
from tests.helpers import no_guide
from tests.jit.state.test_changes import follows_stock, observe, stepping
from tests.zoo import regression, regression_data

pytestmark = pytest.mark.usefixtures("no_inductor")


def _environment(patch):
    return lambda: float(os.getenv("NOISE")), lambda value: patch.setenv("NOISE", str(value))


def _absent_variable(patch):
    def change(value):
        patch.setenv("LATER", str(value)) if value > 1 else patch.delenv("LATER", raising=False)

    return lambda: float(os.environ.get("LATER", 0.5)), change


def _on_a_tensor(patch):
    x = torch.ones(4)
    return lambda: x.noise, functools.partial(setattr, x, "noise")


def _later_on_a_tensor(patch):
    x = torch.ones(4)
    return lambda: getattr(x, "noise", 0.5), lambda value: value > 1 and setattr(x, "noise", value)


def _later_in_a_module(patch):
    config = types.ModuleType("config")

    def change(value):
        if value > 1:
            config.noise = value

    return lambda: config.noise if hasattr(config, "noise") else 0.5, change


def _setting_of_pyro(patch):
    def read():
        return -dist.Binomial(20, 0.3).log_prob(torch.tensor(3.0))

    return read, lambda value: patch.setattr(dist.Binomial, "approx_log_prob_tol", value - 1)


def _replaced_method(patch):
    def change(value):
        patch.setattr(torch.distributions.Laplace, "entropy", lambda self: value * self.scale)
        if value == 1:
            patch.undo()

    return lambda: dist.Laplace(0.0, 1.0).entropy(), change


def _replaced_function(patch):
    def change(value):
        patch.undo() if value == 1 else patch.setattr(nn.functional, "softplus", lambda *_: value)

    net = nn.Softplus()
    return lambda: net(torch.ones(())), change


def _global_hook(patch):
    net, hooks = nn.Identity(), nn.modules.module._global_forward_hooks

    def change(value):
        if value == 1:
            patch.undo()
        else:
            patch.setitem(hooks, value, lambda module, args, output: output * value)

    return lambda: net(torch.ones(())), change


def _alias(patch):
    def change(value):
        pair[1] = pair[0] if value == 8 else torch.ones(2)

    pair = [torch.ones(2), None]
    return lambda: 1.0 if pair[0] is pair[1] else 3.0, change


def _shadowed_builtin(patch):
    def change(value):
        scope.pop("abs", None) if value == 1 else scope.update(abs=lambda _: value)

    scope = {"__name__": "program"}
    return eval("lambda: abs(-0.5)", scope), change


def _closure_that_a_library_holds(patch):
    class Mine(dist.Normal):
        pass

    @torch.distributions.register_kl(Mine, Mine)
    def divergence(first, second):
        return first.scale * factor

    def change(value):
        nonlocal factor
        factor = value

    factor = 1.0
    return lambda: torch.distributions.kl_divergence(Mine(0.0, 1.0), Mine(0.0, 1.0)), change


GUARDED = [_environment, _absent_variable, _on_a_tensor, _later_on_a_tensor, _later_in_a_module]
GUARDED += [_setting_of_pyro, _replaced_method, _replaced_function, _global_hook, _alias]
GUARDED += [_shadowed_builtin, _closure_that_a_library_holds]


@pytest.mark.parametrize("place", GUARDED)
def test_a_change_shows_in_the_very_next_step(place, monkeypatch):
    def program(make):
        read, change = place(monkeypatch)
        svi = make(lambda: observe(read()))
        return lambda index: svi.step() if index % 7 else (change(1.0 + index), svi.step())[1]

    assert follows_stock(program).fully_understood


def test_arguments_that_come_to_share_memory_with_what_is_written():
    def model(written, read):
        written += 1
        observe(read.sum())

    def program(make):
        svi, first, second = make(model), torch.ones(2), torch.ones(2)
        return lambda index: svi.step(first, first[:] if index > 9 else second)

    with pytest.warns(PyroAmpWarning, match="share memory"):
        follows_stock(program, compile=True)


class Table:
    """As with AnnData's `X`, its property gives a new `fget` whenever it is asked."""

    class Column(property):
        fget = property(lambda self: lambda table: table.stored)

        def __get__(self, table, kind=None):
            return self if table is None else table.stored

    values, stored = Column(), torch.ones(())
    generator, log = np.random.default_rng(0), print  # It never uses these.


HARMLESS = {
    "a property with a fresh getter": lambda: Table().values,
    "loaded modules": lambda: (
        types.SimpleNamespace(choice=1.0).choice + (sys.modules.get("numpy") is not None)
    ),
    "a disabled logger": lambda: logging.getLogger("quiet").debug("step") or 1.0,
    "a print that is not reached": lambda: print("x") if Table.stored is None else 1.0,
    "pure modules": lambda: sum(itertools.accumulate([math.pi, np.exp(0.5)])),
    "an import": lambda: _imports(),
}


def _imports():
    from math import e

    return e


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_harmless_marks_nothing(name):
    assert follows_stock(stepping(lambda: observe(HARMLESS[name]())), most_graphs=1).compiled


def _returned_module():
    return time


UNKNOWN = {
    "the clock": lambda state: time.time() * 0 + 1,
    "a partial": lambda state: state.clock() * 0 + 1,
    "a module that a call returns": lambda state: _returned_module().time() * 0 + 1,
    "map": lambda state: sum(status.st_size for status in map(os.stat, [state.path])),
    "a file": lambda state: float(state.path.read_text()),
    "NumPy's reader": lambda state: float(np.loadtxt(state.path)),
    "an item of a C object": lambda state: state.array[0],
    "a data frame": lambda state: float(state.frame["noise"].sum()),
    "a new generator": lambda state: 1 + 0 * np.random.default_rng().random(),
    "eval": lambda state: eval("state.array")[0],
    "a hook in C": lambda state: state.net(torch.ones(())),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_read_marks_the_step_and_names_the_line(name, tmp_path):
    state = types.SimpleNamespace(
        clock=functools.partial(time.time),
        path=tmp_path / "noise",
        array=(ctypes.c_double * 1)(),
        frame=pandas.DataFrame({"noise": [1.0], "group": "a"}),
        net=nn.Identity(),
    )
    state.net.register_forward_pre_hook(functools.partial(print, file=io.StringIO()))

    def program(make):
        def step(index):
            state.array[0] = state.frame.loc[0, "noise"] = 1.0 + index
            state.path.write_text("1" + "0" * (index // 7))
            return svi.step()

        svi = make(lambda: observe(UNKNOWN[name](state)))
        return step

    with pytest.warns(PyroAmpWarning, match=r"test_account.py:\d+") as caught:
        assert follows_stock(program, compile=True).fully_understood is False
    assert len(caught) == 1
    with pytest.raises(CompileError):
        follows_stock(program)


@pytest.mark.parametrize("compile", [True, "auto"])
@pytest.mark.parametrize("every", [1, 20])
def test_output_comes_on_each_step_and_only_once(every, compile, capsys):
    def run(elbo):
        def model():
            nonlocal count
            count += 1
            if count % every == 0:
                print(count)
                log.info("loc=%s", pyro.param("loc", torch.tensor(0.0)).detach().round())
            observe(1.0)

        pyro.clear_param_store()
        count, svi = 0, SVI(model, no_guide, optim.SGD({"lr": 0.01}), elbo)
        with warnings.catch_warnings(action="error" if compile == "auto" else "ignore"):
            svi.fit(99, progress=False)
        return capsys.readouterr()

    (log := logging.Logger("model")).addHandler(logging.StreamHandler(sys.stdout))
    assert run(elbo := AmpTraceELBO(compile=compile)) == run(Trace_ELBO())
    assert elbo.compile_status.compiled is (every > 1) is elbo.compile_status.fully_understood


@pytest.mark.parametrize("kind", ["distribution", "trace"])
def test_an_object_left_behind_is_never_stale(kind):
    def program(make):
        def model():
            last.fn = dist.Normal(pyro.param("loc", torch.tensor(0.0)) * 1, 1.0)
            observe(1.0)

        last, traced = types.SimpleNamespace(), poutine.trace(lambda: observe(1.0))
        svi = make(model if kind == "distribution" else traced)
        if kind == "distribution":
            return lambda _: (svi.step(), last.fn.mean)
        return lambda _: (svi.step(), traced.trace.nodes["x"]["fn"].mean.clone())

    with pytest.warns(PyroAmpWarning, match="cannot renew"):
        assert follows_stock(program, compile=True).fully_understood is False


def test_a_debugger_stops_in_every_step():
    class Debugger(bdb.Bdb):
        def user_call(self, frame, arguments):
            stops.extend([frame.f_code] * (frame.f_code is observe.__code__))

    stops, elbo = [], AmpTraceELBO()
    svi = SVI(observe, no_guide, optim.SGD({"lr": 0.01}), elbo)
    svi.fit(10, (1.0,), progress=False)
    assert elbo.compile_status.compiled
    Debugger().runcall(svi.fit, 5, (1.0,), progress=False)
    assert len(stops) == 5 and "debugger" in elbo.compile_status.reason
    svi.step(1.0)
    assert elbo.compile_status.compiled


def test_a_profiler_goes_on_through_a_recording():
    with cProfile.Profile() as profile:
        follows_stock(stepping(lambda: observe(1.0)), steps=3)
        _imports()
    assert _imports.__code__ in [entry.code for entry in profile.getstats()]


@pytest.mark.parametrize("draw", [np.random.rand, lambda: torch.rand((), dtype=float).item()])
def test_another_threads_random_numbers_are_not_rewound(draw):
    def prefetch():
        while not stop.wait(0.0001):
            seen.append(draw())

    seen, stop, data = [], threading.Event(), regression_data()
    svi = SVI(regression, AutoNormal(regression), optim.Adam({}), elbo := AmpTraceELBO())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=prefetch)).start()
    try:
        svi.fit(40, data, progress=False, validation=data if draw is np.random.rand else None)
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert len(seen) == len(set(seen)) > 5
    status = elbo.compile_status
    assert status.compiled if draw is np.random.rand else "another thread" in status.reason


@pytest.mark.parametrize("function", [np.sqrt, math.sqrt, lambda n: math.exp(-n / np.float64(9))])
def test_a_changing_number_may_go_through_math_and_numpy(function):
    follows_stock(lambda make: make(lambda step: observe(function(step + 1.0))).step, most_graphs=2)


def test_arguments_that_hold_themselves():
    options = {"scale": 2.0}
    options["self"] = options
    follows_stock(stepping(lambda options: observe(options["scale"]), lambda _: (options,)))
