"""Random small Pyro programs, edited between steps: compiled, they follow stock Pyro or warn.

`PROGRAMS=2000 make test ARGS="-s -k random_programs"` searches longer.
"""

import os
import warnings
from collections import Counter

import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_amp
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.replay import REPLAY
from tests.conftest import use_backend
from tests.helpers import values

STEPS = 12
SETUP = """
import contextvars, dataclasses, functools, math, sys, types, weakref
import numpy as np, pyro, pyro.distributions as dist, torch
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
]


@st.composite
def programs(draw):
    def pick(options):
        return draw(st.sampled_from(options))

    setup = SETUP.replace("{norm}", pick(["Identity()", "BatchNorm1d(4)", "LayerNorm(4)"]))
    setup = setup.replace("{dropout}", pick(["0.0", "0.5"])).replace("{zero_head}", pick("01"))
    count = draw(st.integers(1, 4))
    body = [pick(STATEMENTS).format(i=i, read=f"({pick(READS)})") for i in range(count)]
    model = MODEL.format(
        body="\n    ".join(body),
        read=pick(READS),
        rows=pick([None, 5]),
        mask=pick(["True", "keep[rows]"]),
        guide=pick(["AutoNormal", "AutoDelta", "AutoNormalMessenger", "AutoDiagonalNormal"]),
    )
    edits = [
        (pick(range(1, STEPS)), pick([1, 2, STEPS]), pick(EDITS).format(v=pick([0.6, 1.4, 2.5])))
        for _ in range(draw(st.integers(0, 5)))
    ]
    return setup, model, edits


def train(program, library, runner, elbo):
    setup, model, edits = program
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    scope = {"__name__": "program"}
    exec(setup + model, scope)
    sgd = library.SGD({"lr": 0.004}, {"clip_norm": 50.0})
    svi, losses = runner(scope["model"], scope["guide"], sgd, elbo), []
    for step in range(STEPS):
        for first, every, edit in edits:
            if step >= first and (step - first) % every == 0:
                exec(edit, scope)
        losses.append(svi.step(scope["x"], scope["y"], scope["weight"], **scope["extra"]))
    config = scope["config"]
    state = [config.count, len(scope["calls"]), config.cached, list(scope["net"].buffers())]
    return torch.tensor(losses), values(), state, torch.rand(())


def test_random_programs():
    tally = Counter()

    @settings(max_examples=int(os.environ.get("PROGRAMS", 15)))
    @given(programs(), st.sampled_from([REPLAY] * 7 + [C]), st.booleans())
    def agree_or_warn(program, backend, is_our_svi):
        with warnings.catch_warnings(action="ignore"):
            expected = train(program, pyro.optim, pyro.infer.SVI, pyro.infer.Trace_ELBO())
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            use_backend(patch, backend)
            runner = pyro_amp.SVI if is_our_svi else pyro.infer.SVI
            found = train(program, pyro_amp.optim, runner, pyro_amp.AmpTraceELBO(compile=True))
        ours = [str(w.message) for w in caught if w.category is pyro_amp.PyroAmpWarning]
        tally[ours[0][:90] if ours else "compiled"] += 1
        # Every other warning comes with eager steps, which must be right too.
        if not any("no guard can see" in message for message in ours):
            torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-4)

    agree_or_warn()
    print(tally)
    assert tally["compiled"] > 0.7 * tally.total()
