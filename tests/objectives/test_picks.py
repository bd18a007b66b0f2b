"""Gradients of picked rows, against stock Pyro's dense ones."""

import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from pyro.distributions import constraints
from pyro.infer import JitTrace_ELBO, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from pyro.nn import PyroModule, PyroParam
from torch import nn
from torch.utils.checkpoint import checkpoint

from pyro_amp import SVI, AmpLoss, AmpTraceELBO, PyroAmpWarning, optim
from pyro_amp.objectives.picks import draw_rows
from tests.helpers import exhaustive, no_guide, store, values

SIZE = 101  # No other length in these programs.


def table(*shape, constraint=constraints.real, **options):
    def start():
        return torch.distributions.transform_to(constraint)(torch.randn(shape or (SIZE, 3)))

    return pyro.param("table", start, constraint, **options)


def in_plate(rows, *shape, dim=-1, **options):
    with pyro.plate("rows", SIZE, subsample=rows, dim=dim):
        return table(*shape, **options)


def embedded(**options):
    layer = nn.Embedding(SIZE, 3, **options)
    return lambda rows: pyro.module("table", layer)(rows.view(2, -1)).mul_(2)


class Scales(PyroModule):
    def __init__(self):
        super().__init__()
        self.scale = PyroParam(torch.rand(SIZE, 3) + 0.5, constraints.softplus_positive)

    def forward(self, rows):
        return self.scale[rows]


def written_to(rows):
    whole = table() * 2
    whole[::2] += 1
    return whole[rows]


def hooked(rows):
    whole = table().exp()
    whole.register_hook(lambda grad: grad * 3)
    return whole[rows]


def projected(rows):
    shifted = table() + 1
    table().data.clamp_(max=0.5)
    return shifted[rows]


def hooked_earlier(rows):
    whole = table().exp()
    shifted = whole + 1
    assert whole.isfinite().all()
    whole.register_hook(lambda grad: grad * 3)
    return shifted[rows]


POSITIVE = {"constraint": constraints.positive}
BY_ROWS = {
    "plate": lambda: lambda rows: in_plate(rows, event_dim=1, **POSITIVE),
    "plate, last": lambda: lambda rows: in_plate(rows, 3, SIZE, event_dim=0),
    "simplex": lambda: lambda rows: in_plate(rows, constraint=constraints.simplex, event_dim=1),
    "cholesky": lambda: lambda rows: table(SIZE, 2, 2, constraint=constraints.lower_cholesky)[rows],
    "correlations": lambda: (
        lambda rows: in_plate(rows, constraint=constraints.corr_cholesky, event_dim=2)
    ),
    "reflected": lambda: lambda rows: (1 - 2 / (2 ** table()).log1p().add(1))[rows],
    "index": lambda: lambda rows: table(**POSITIVE)[rows],
    "negative": lambda: lambda rows: table()[rows - SIZE, 1:],
    "ellipsis": lambda: lambda rows: table(2, SIZE, 3)[None, ..., rows.int(), 0],
    "two tensors": lambda: lambda rows: table()[rows[:, None], torch.tensor([2, 0])],
    "twice": lambda: lambda rows: table()[rows] * table()[rows.flip(0)],
    "elementwise": lambda: lambda rows: torch.index_select(F.softplus(table()) + 0.1, 0, rows),
    "embedding": embedded,
    "padded, sparse": lambda: embedded(padding_idx=7, sparse=True),
    "module": Scales,
}
WHOLE = {
    "also whole": lambda rows: table()[rows] + table().mean(),
    "two dimensions": lambda rows: table()[rows].mean() * table()[:, rows % 3],
    "across a simplex": lambda rows: table(3, SIZE, constraint=constraints.simplex)[:, rows],
    "own bounds": lambda rows: table(
        constraint=constraints.greater_than(torch.arange(SIZE)[:, None])
    )[rows].log(),
    "written to": written_to,
    "projected": projected,
    "hooked": hooked,
    "hooked earlier": hooked_earlier,
    "checkpoint": lambda rows: checkpoint(lambda t: t[rows].sin(), table(), use_reentrant=False),
}


def as_model(pick):
    def model(rows):
        picked = pick(rows)
        pyro.factor("f", (picked + pyro.param("shift", torch.tensor(0.3))).sin().sum())

    return model


def run(make, svi_class, loss, row_wise):
    """Plain SGD leaves other rows alone anyway, and hides no error in a gradient."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    sgd = optim.SGD({"lr": 0.01}, row_wise=True) if row_wise else pyro.optim.SGD({"lr": 0.01})
    svi = svi_class(as_model(make()), no_guide, sgd, loss)
    batches = torch.randint(12, (6, 8), generator=torch.Generator().manual_seed(1))
    return [svi.step(rows) for rows in batches], values(), sgd


def assert_same_run(make, loss, stock=None):
    *expected, _ = run(make, pyro.infer.SVI, stock or Trace_ELBO(), False)
    *found, sgd = run(make, SVI, loss, True)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    states = [optimizer.state.get(p, {}) for p, optimizer in sgd.optim_objs.items()]
    return any("row_steps" in state for state in states)


def touches_all_rows(elbo):
    (program,) = elbo.objective._jit._programs.kept.recorded
    computed = [op for op in program.graph.operations if not op.is_view]
    return any(SIZE in value.shape for op in computed for value in op.results)


@pytest.mark.parametrize("name", BY_ROWS)
def test_picked_rows_get_pyros_gradients(name, c_backend):
    assert assert_same_run(BY_ROWS[name], AmpTraceELBO())
    assert assert_same_run(BY_ROWS[name], elbo := AmpTraceELBO(compile="strict"))
    assert not touches_all_rows(elbo)


def test_module_local_parameters(local_params, no_inductor):
    with warnings.catch_warnings(action="ignore"):
        assert assert_same_run(Scales, elbo := AmpTraceELBO(compile="strict"))
    assert not touches_all_rows(elbo)


@pytest.mark.filterwarnings("ignore:Few rows")
@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_gets_the_whole_gradient(name):
    assert not assert_same_run(lambda: WHOLE[name], AmpTraceELBO())


def test_a_pick_that_cannot_be_followed_is_told():
    with pytest.warns(PyroAmpWarning, match="Few rows of 'table'"):
        run(lambda: lambda rows: table().t()[:, rows], SVI, AmpTraceELBO(), True)


@pytest.mark.parametrize(
    "loss",
    [
        lambda: Trace_ELBO(3),
        lambda: Trace_ELBO(3).differentiable_loss,
        lambda: AmpTraceELBO(3, compile="strict"),
        lambda: AmpLoss(Trace_ELBO(3), compile="strict"),
        lambda: AmpTraceELBO(3, dtype=torch.float16),
        exhaustive(lambda: JitTrace_ELBO(3, ignore_jit_warnings=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_any_loss(loss, no_inductor):
    assert assert_same_run(BY_ROWS["plate"], loss(), Trace_ELBO(3))


def test_autograd_cannot_silently_miss_a_parameter():
    def pick(rows):
        return torch.autograd.grad(table()[rows].sum(), table(), allow_unused=True)[0]

    with pytest.raises(RuntimeError, match="turn row_wise off"):
        run(lambda: pick, SVI, AmpTraceELBO(), True)


def test_a_hook_cannot_silently_miss_picked_rows():
    def pick(rows):
        picked = (whole := table().exp())[rows]
        whole.register_hook(torch.zeros_like)
        return picked

    with pytest.raises(RuntimeError, match="hook before indexing"):
        run(lambda: pick, SVI, AmpTraceELBO(), True)


def cells(data, rows=None, count=None):
    with plates(data, rows, count) as rows:
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(z, 0.5), obs=data[rows])


def plates(data, rows=None, count=None):
    return pyro.plate("cells", len(data), subsample_size=count, subsample=rows)


@pytest.mark.parametrize("kind", [AutoNormal, AutoDelta])
def test_the_whole_data_as_the_batch_follows_dense_adam(kind, c_backend):
    data, results = torch.randn(SIZE), []
    for svi_class, adam, loss in (
        (pyro.infer.SVI, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO()),
        (SVI, optim.Adam({"lr": 0.05}, row_wise=True), AmpTraceELBO(compile="strict")),
    ):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        svi = svi_class(cells, kind(cells, create_plates=plates), adam, loss)
        results.append(([svi.step(data, torch.arange(SIZE)) for _ in range(30)], values()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_subsample_size_reaches_the_closed_form_without_a_shuffle(c_backend):
    data, elbo = torch.randn(SIZE), AmpTraceELBO(compile="strict")
    adam = optim.ClippedAdam({"lr": 0.1, "lrd": 0.9998, "clip_norm": 1e9}, row_wise=True)
    svi = SVI(cells, AutoNormal(cells, create_plates=plates), adam, elbo)
    svi.fit(25_000, (data, None, 20), progress=False)
    assert not touches_all_rows(elbo)
    sd = 5**-0.5
    assert (store()["AutoNormal.locs.z"] - 0.8 * data).square().mean().sqrt() < 0.1 * sd
    assert (pyro.param("AutoNormal.scales.z") / sd - 1).square().mean().sqrt() < 0.1


@pytest.mark.parametrize(("size", "count"), [(10, 3), (7, 6), (9, 1)])
def test_drawn_rows_are_distinct_and_equally_likely_in_each_place(size, count, device):
    draws = torch.stack([draw_rows(size, count, device) for _ in range(2000)])
    assert (draws.sort().values.diff() > 0).all()
    shares = F.one_hot(draws, size).float().mean(0)
    assert (shares - 1 / size).abs().max() < 4 * (1 / size / len(draws)) ** 0.5
