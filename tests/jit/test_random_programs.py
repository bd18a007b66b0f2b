"""Random small Pyro programs, edited between steps, have stock Pyro's losses, output and state.

`PROGRAMS=10000 SEED=1 make test ARGS="-s --timeout 0 -k random_programs"` searches longer.
"""

import contextlib
import io
import os
import warnings
from collections import Counter
from unittest import mock

import pyro
import pytest
import torch
from hypothesis import given, reject, seed, settings
from hypothesis import strategies as st

import pyro_amp
from pyro_amp.jit import budget
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.replay import REPLAY
from tests.conftest import use_backend
from tests.helpers import values

STEPS = 14
SETUP = """
import contextvars, copy, ctypes, dataclasses, functools, logging, math, operator, os, random
import sys, types, weakref
import numpy as np, pandas, pyro, pyro.distributions as dist, torch
from pyro import poutine
from pyro.infer import autoguide
from torch import nn
from torch.utils.checkpoint import checkpoint

@dataclasses.dataclass
class Config:
    value: float = 1.0
    count: int = 0
    cached: object = None
    @property
    def twice(self):
        return 2 * self.value

number, epoch, flag = 1.0, 0, False
config, table, items, array = Config(), {"a": 1.0, 3: 2.0}, [1.0, 0.5], np.ones(2, "float32")
tensor, reference = torch.ones(()), weakref.ref(config)
hidden = contextvars.ContextVar("v", default=1.0)
sys.modules["random_program_settings"] = settings = types.ModuleType("random_program_settings")
settings.value, config.cached, calls = 1.0, torch.ones(()), []
cached = functools.lru_cache(lambda: Config(number))
def helper(): return 1.0
def imported():
    from random_program_settings import value
    return value
def counter():
    count = 0
    def advance():
        nonlocal count
        count += 1
        return count
    return advance
advance, log = counter(), logging.Logger("program", logging.WARNING)
log.addHandler(logging.StreamHandler(sys.stdout))
os.environ["RANDOM_PROGRAM"], tensor.note, other = "1", 1.0, torch.ones(())
frame, cell, generator = pandas.DataFrame({"v": [1.0]}), ctypes.c_double(1), random.Random(0)
path.write_text("1")
tracer = poutine.trace(lambda name: pyro.sample(name, dist.Normal(0.0, 1.0)))
net = nn.Sequential(nn.Linear(3, 4), nn.{norm}, nn.Dropout({dropout}), nn.Tanh())
head = nn.Linear(4, 1)
if {zero_head}: nn.init.zeros_(head.weight)
x, y, keep, weight = torch.randn(8, 3), torch.randn(8), torch.rand(8) < 0.7, 1.0
"""
# Positive numbers or tensors.
READS = [
    *[
        "1.5",
        "number",
        "config.value",
        "config.twice",
        "table['a']",
        "items[-1]",
        "sum(items)",
        "tensor",
    ],
    *[
        "float(array[0])",
        "len(items)",
        "reference().value",
        "cached().value",
        "helper()",
        "imported()",
    ],
    *["hidden.get()", "weight", "kw.get('extra',1.0)", "config.cached", "getattr(config,'value')"],
    "table.get(epoch, 1.0)",
    "1 + 2 ** -(epoch // 3)",
    "min(1.0, (epoch + 1) / 5)",
    "math.sqrt(number)",
    "(2.0 if flag else 0.5)",
    "(2.0 if isinstance(number, int) else 0.7)",
    "(2.0 if type(weight) is float else 0.7)",
    "torch.tensor(number).sqrt()",
    "torch.tensor([weight, tensor]).sum()",
    "torch.full((), weight * 0.5)",
    "tensor.item() * 0.5",
    "y.clamp(min=number).mean()",
    "1 + int(keep.sum()) / 8",
    "1 + y[keep].square().sum() / 8",
    "(1.3 if y.mean() > 0 else 0.6)",
    "[v.value for v in [config]][0]",
    "1 + config.count / 10",
    "float(os.getenv('RANDOM_PROGRAM'))",
    "float(os.environ.get('RANDOM_PROGRAM_TOO', 1))",
    "getattr(tensor, 'note', 0.8)",
    "getattr(y, 'note', 0.8)",
    "getattr(settings, 'optional', 0.8)",
    "(1.5 if other is tensor else 0.5)",
    "(1.5 if shift.grad is None else 0.5)",
    "math.exp(-epoch / 9) * np.sqrt(number)",
    "copy.copy(config).value",
    "dataclasses.replace(config, count=0).value",
    "operator.attrgetter('value')(config)",
    "sys.modules.get('random_program_settings').value",
    "1 + advance() / 20",
    "1 + y[y > mean.detach()].abs().sum() / 8",
    "1 + (mean[keep | (y == y.max())]).abs().mean()",
    "1 + (mean + y)[y >= y.median()].median().abs()",
    "1 + len(y[keep]) / 8",
    "1 + dist.Binomial(20, 0.3).log_prob(torch.tensor(3.0)).abs()",
]
# What no graph can follow.
UNKNOWN_READS = [
    "float(frame['v'].sum())",
    "float(path.read_text())",
    "sum(map(float, map(type(path).read_text, [path])))",
    "cell.value",
    "1 + generator.random()",
    "1 + np.random.rand()",
    "functools.partial(random.uniform, 1, 2)()",
    "eval('number')",
    "globals()['number']",
]
STATEMENTS = [
    "mean = mean + pyro.sample('n{i}', dist.Normal(0.0, {read}))",
    "mean = mean + pyro.sample('g{i}', dist.Gamma(2.0, {read})).log()",
    "with poutine.scale(scale={read}): mean = mean + pyro.sample('s{i}', dist.Laplace(0.0, 1.0))",
    "mean = mean * {read} + pyro.param('p{i}', torch.zeros(()))",
    "mean = mean + pyro.param('q{i}', torch.ones(()), dist.constraints.positive) / {read}",
    "p = pyro.param('c{i}', torch.ones(())); p.data = p.data.clamp(min=0.99); mean = mean + p",
    "p = pyro.param('d{i}', torch.ones(())); p.data.clamp_(max=1.005); mean = mean - p",
    "mean = mean + head(net(x))[:, 0]",
    "mean = mean + head(checkpoint(net, x, use_reentrant=False))[:, 0]",
    "mean = mean + head(checkpoint(net, x * shift, use_reentrant=True))[:, 0]",
    "with torch.random.fork_rng(): mean = mean + 0.1 * torch.randn(8)",
    "mean = mean + shift; mean.register_hook(lambda grad: grad * 0.5)",
    "mean = mean + shift; mean *= {read}",
    "config.count += 1",
    "if flag: config.cached = 1 + shift.detach().abs()",
    "config.cached = 0.9 * config.cached + 0.1 * mean.detach().abs().mean() + 0.01",
    "config.last = mean",
    "if mean.sum() > 0: mean = mean * 0.5",
    "mean = mean / (1 + mean.abs().mean().item())",
    "mean = mean.clone(); mean[keep] = 0.5 * mean[keep] + y[keep]",
    "pyro.factor('f{i}', dist.Normal(mean[y > 0], {read}).log_prob(y[y > 0]).sum())",
    "log.info('mean %s', mean.shape)",
    "if flag: print('epoch', epoch)",
    "config.count += 1\n    if config.count % 5 == 0: print(config.count)",
    "tensor.note = 0.5 * getattr(tensor, 'note', 1.0) + 0.6",
    "other.mul_(0.9).add_(0.2); mean = mean * other.clone()",
    "c = pyro.param('r{i}', lambda: torch.tensor(np.random.rand())); mean = mean + c.float()",
    "if flag: config.left = dist.Normal(mean.detach() + 1, 1.0)",
    "if flag: calls.append(1)",
    "mean = mean + tracer('t{i}')",
]
MODEL = """
def model(x, y, weight, **kw):
    pyro.module("net", net), pyro.module("head", head)
    shift = pyro.param("shift", torch.zeros(()))
    mean = torch.zeros(8) + pyro.sample("level", dist.Normal(0.0, 1.0))
    {body}
    with pyro.plate("rows", 8, subsample_size={rows}) as rows, poutine.mask(mask={mask}):
        pyro.sample("y", dist.Normal((mean + shift)[rows], {read}), obs=y[rows])
guide, extra = autoguide.{guide}(model), {{}}
restart = lambda: (pyro.clear_param_store(), autoguide.{guide}(model))[1]
"""
EDITS = [
    *(
        f"{place} = {{v}}"
        for place in ["number", "weight", "config.value", "table['a']", "items[-1]"]
    ),
    *(f"{place} = {{v}}" for place in ["array[0]", "settings.value", "extra['extra']"]),
    "epoch += 1; weight = 1 + epoch / 7; number = 1 + epoch / 9",
    "flag = not flag",
    "number = 2",
    "items.append({v})",
    "table[epoch] = {v}",
    "tensor.fill_({v})",
    "tensor = torch.tensor({v})",
    "config = Config({v}, cached=torch.ones(())); reference = weakref.ref(config)",
    "number = {v}; cached.cache_clear()",
    "helper.__code__ = (lambda: {v}).__code__",
    "Config.twice = property(lambda self: {v})",
    "hidden.set({v})",
    "config.count = 0",
    "y = y.flip(0) * -{v}",
    "x, keep = x + {v}, ~keep | keep.roll(1)",
    "net.train(not net.training)",
    "net[2].p = {v} / 4",
    "head.bias.register_hook(lambda grad: calls.append(1) or grad * {v})",
    "head.register_forward_hook(lambda module, args, output: output * {v})",
    "head.weight.data = head.weight.data + 0.1",
    *(f"{place} = {{v}}" for place in ["tensor.note", "y.note", "settings.optional", "cell.value"]),
    "os.environ['RANDOM_PROGRAM'] = os.environ['RANDOM_PROGRAM_TOO'] = '{v}'",
    "frame.loc[0, 'v'] = {v}; path.write_text('{v}')",
    "other = tensor if other is not tensor else tensor.clone()",
    "log.setLevel(logging.INFO + logging.WARNING - log.level); log._cache.clear()",
    "dist.Binomial.approx_log_prob_tol = 10 * {v}",
    "dist.Laplace.log_prob = lambda self, value: -{v} * (value - self.loc).abs()",
    "len = lambda sized: 3",
    "pyro.clear_param_store()",
    "svi.guide = restart()",
]


@st.composite
def programs(draw):
    def pick(options):
        return draw(st.sampled_from(options))

    setup = SETUP.replace("{norm}", pick(["Identity()", "BatchNorm1d(4)", "LayerNorm(4)"]))
    setup = setup.replace("{dropout}", pick(["0.0", "0.5"])).replace("{zero_head}", pick("01"))

    def read():
        return pick(UNKNOWN_READS if draw(st.integers(0, 24)) == 13 else READS)

    count = draw(st.integers(1, 4))
    body = [pick(STATEMENTS).format(i=i, read=f"({read()})") for i in range(count)]
    model = MODEL.format(
        body="\n    ".join(body),
        read=read(),
        rows=pick([None, 5]),
        mask=pick(["True", "keep[rows]"]),
        guide=pick(["AutoNormal", "AutoDelta", "AutoNormalMessenger", "AutoDiagonalNormal"]),
    )
    edits = [
        (pick(range(1, STEPS)), pick([1, 2, STEPS]), pick(EDITS).format(v=pick([0.6, 1.4, 2.5])))
        for _ in range(draw(st.integers(0, 5)))
    ]
    return setup, model, edits


@contextlib.contextmanager
def isolated():
    """Takes back what a program does to the process, and gives its output."""
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(pyro.distributions.Binomial, "approx_log_prob_tol", 0.0),
        mock.patch.object(pyro.distributions.Laplace, "log_prob", LAPLACE_LOG_PROB),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        yield output


LAPLACE_LOG_PROB = pyro.distributions.Laplace.log_prob


def train(program, path, library, runner, elbo, after_step=lambda: None):
    setup, model, edits = program
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    scope, losses = {"__name__": "program", "path": path}, []
    with isolated() as output:
        exec(setup + model, scope)
        sgd = library.SGD({"lr": 0.004}, {"clip_norm": 50.0})
        svi = scope["svi"] = runner(scope["model"], scope["guide"], sgd, elbo)
        for step in range(STEPS):
            for first, every, edit in edits:
                if step >= first and (step - first) % every == 0:
                    exec(edit, scope)
            losses.append(svi.step(scope["x"], scope["y"], scope["weight"], **scope["extra"]))
            print("step")
            after_step()
    config, traced = scope["config"], getattr(scope["tracer"].msngr, "trace", None)
    state = [config.count, len(scope["calls"]), config.cached, list(scope["net"].buffers())]
    state += [scope["advance"](), scope["other"], getattr(scope["tensor"], "note", 0)]
    state += [config.left.mean if hasattr(config, "left") else 0]
    state += [traced.nodes["_RETURN"]["value"] if traced else 0]
    return output.getvalue(), (torch.tensor(losses), values(), state, torch.rand(()))


def test_random_programs(tmp_path):
    tally = Counter()

    @seed(int(os.environ.get("SEED", 0)))
    @settings(max_examples=int(os.environ.get("PROGRAMS", 25)))
    @given(
        programs(),
        st.sampled_from([REPLAY] * 15 + [C]),
        st.booleans(),
        st.sampled_from(["at once", "at once", True, "auto"]),
    )
    def follows_stock(program, backend, is_our_svi, mode):
        path, statuses = tmp_path / "number", []
        runner = pyro_amp.SVI if is_our_svi else pyro.infer.SVI
        if "shift.grad" in program[1]:  # Pyro's SVI leaves zeros in `.grad`, and ours None.
            runner = pyro.infer.SVI
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = train(program, path, pyro.optim, pyro.infer.SVI, pyro.infer.Trace_ELBO())
            except ValueError:  # It has diverged.
                reject()
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            use_backend(patch, backend)
            if mode == "at once":  # So that nearly every step tests the compiler.
                patch.setattr(budget.Account, "wait", lambda account, mode: account.unpaid // 4)
            elbo = pyro_amp.AmpTraceELBO(compile="auto" if mode == "auto" else True)
            found = train(
                program,
                path,
                pyro_amp.optim,
                runner,
                elbo,
                lambda: statuses.append(elbo.compile_status),
            )
        ours = [str(w.message) for w in caught if w.category is pyro_amp.PyroAmpWarning]
        assert not [message for message in ours if mode == "auto" or "no guard can see" in message]
        assert found[0] == expected[0]
        torch.testing.assert_close(found[1], expected[1], rtol=2e-3, atol=2e-4)
        understood = {status.fully_understood for status in statuses} - {None}
        kind = "marked" if False in understood else "understood" if understood else "never recorded"
        tally.update(["programs", kind, *(message[36:100] for message in ours[:1])])
        tally["compiled steps"] += sum(status.compiled for status in statuses)

    follows_stock()
    print(*(f"{count:7} {what}" for what, count in tally.most_common(30)), sep="\n")
    assert tally["understood"] > 0.5 * tally["programs"]
    assert tally["compiled steps"] > 3 * tally["programs"]
