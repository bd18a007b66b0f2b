"""Selections by a mask, whose length changes from step to step, against stock Pyro."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as transforms
import pytest
import torch
import torch.nn.functional as F

from pyro_amp.jit import Jit
from tests.jit.state.test_changes import follows_stock


def written_back(x, mask):
    result = x.clone()
    result[mask] = x[mask].log() * 2
    return result.square().sum()


def with_a_hook(x, mask):
    x.register_hook(lambda grad: grad / len(grad))
    return x[mask].sum()


def masked_likelihood(x, mask):
    with pyro.plate("rows"):
        pyro.sample("y", dist.LogNormal(x.mean(), x[mask]), obs=x.detach()[mask])
    return x.sum() * 0


# Rows that the mask leaves out are negative, so a logarithm of them would spoil the gradient.
ONE_GRAPH = {
    "sum": lambda x, mask: x[mask].log().sum(),
    "rows of a matrix": lambda x, mask: (torch.outer(x, x[:3])[mask] @ x[3:6]).square().sum(),
    "softmax along rows": lambda x, mask: torch.outer(x, x[:3])[mask].softmax(-1)[:, 0].sum(),
    "two masks": lambda x, mask: x[mask].sum() * x[~mask].sum(),
    "a mask of a selection": lambda x, mask: x[mask][x[mask] > 1].sum(),
    "masked_select": lambda x, mask: x.masked_select(mask).sqrt().sum(),
    "nonzero": lambda x, mask: x[mask.nonzero()[:, 0]].sqrt().sum(),
    "written back": written_back,
    "a hook on all rows": with_a_hook,
    "a masked likelihood": masked_likelihood,
}
NEED_ROWS = {
    "mean": lambda x, mask: x[mask].log().mean(),
    "mean of rows": lambda x, mask: torch.outer(x, x[:3])[mask].mean(0).square().sum(),
    "a share": lambda x, mask: (x[mask] > 0.3).mean(dtype=torch.float32) * x.sum(),
    "median": lambda x, mask: x[mask].median(),
    "std": lambda x, mask: x[mask].std(),
    "max": lambda x, mask: x[mask].max() - x[mask].amin(),
    "logsumexp": lambda x, mask: x[mask].logsumexp(0),
}
EXACT_LENGTH = {
    "len": lambda x, mask: x[mask].sum() / len(x[mask]),
    "a branch on the length": lambda x, mask: x[mask].sum() * (1 + (x[mask].shape[0] > 20)),
    "cumsum": lambda x, mask: x[mask].cumsum(0).square().sum() / 100,
    "flip": lambda x, mask: (x[mask] * x[mask].flip(0)).sum(),
    "a shift": lambda x, mask: (F.pad(x[mask], (1, -1)) - x[mask]).amin(),
    "the last row": lambda x, mask: x[mask][-1],
    "noise": lambda x, mask: (x[mask] * torch.randn_like(x[mask])).sum(),
    "var of rows": lambda x, mask: torch.outer(x, x[:3])[mask].var(0).sum(),
}


def program_of(statistic, counts, rows=40):
    def model(data):
        x = data * pyro.param("weight", torch.ones(rows)).exp() / 3
        pyro.factor("fit", -statistic(x, data > 0) / 10)

    def program(make):
        def step(index):
            signs = (torch.randperm(rows) < counts[index % len(counts)]) * 2 - 1
            return svi.step(signs * (0.5 + torch.rand(rows)))

        svi = make(model)
        return step

    return program


@pytest.mark.parametrize("tier", ["no_inductor", "c_backend"])
@pytest.mark.parametrize("name", [*ONE_GRAPH, *NEED_ROWS])
def test_one_graph_serves_every_length(name, tier, request):
    request.getfixturevalue(tier)
    counts = [7, 39, 40, 2, 21, *[0] * (name in ONE_GRAPH)]
    follows_stock(program_of((ONE_GRAPH | NEED_ROWS)[name], counts), steps=7, most_graphs=1)


@pytest.mark.parametrize("name", [*ONE_GRAPH, *NEED_ROWS])
def test_a_selection_that_outgrows_its_padding_gets_another_graph(name, no_inductor):
    def statistic(x, mask):
        return (ONE_GRAPH | NEED_ROWS)[name](x, mask) / 1000

    follows_stock(program_of(statistic, [30, 31, 3990, 900, 300, 2], rows=4000), 7, most_graphs=6)


@pytest.mark.parametrize("statistic", [torch.max, torch.amin])
def test_an_extreme_of_no_rows_raises_as_in_torch(statistic, no_inductor):
    jit = Jit(lambda x: statistic(x[x > 0]), mode="strict")
    assert jit(torch.ones(5)) == 1
    with pytest.raises((RuntimeError, IndexError), match="Expected reduction dim"):
        jit(-torch.ones(5))


@pytest.mark.parametrize("later", [[-1.0, -1, -1], [1.0, math.nan, 2]], ids=["no rows", "a NaN"])
def test_a_median_that_is_nan_in_torch(later, no_inductor):
    jit = Jit(lambda x: x[~(x < 0)].median(), mode=True)
    assert [jit(torch.ones(3)) for _ in range(4)] == [1] * 4 and jit.reporter.status.compiled
    assert jit(torch.tensor(later)).isnan()


def repeated_targets(x, mask):
    result = torch.zeros(8)
    result[x[mask][:, 0].abs().long()] = x[mask][:, 1]
    return result


def summed_targets(x, mask):
    result = torch.zeros(30)
    result[x[mask].abs().long().sum(1)] = x[mask][:, 1]
    return result


def perhaps_a_view(x, mask):
    rows = x[mask]
    rows.t().contiguous().add_(1)
    return rows.sum()


def counts(x, mask):
    groups = x[mask][:, 0].abs().long()
    counted = torch.zeros(8, dtype=torch.long).index_add(0, groups, torch.ones_like(groups))
    return counted * (x[0, 0] < 0)


# Padding gives the first call's result, and must not change a later one.
RIGHT_AT_FIRST = {
    "repeated targets": repeated_targets,
    "summed targets": summed_targets,
    "the largest sum": lambda x, mask: x[mask].sum(1).max(),
    "squeeze": lambda x, mask: x[mask].squeeze().sum(0),
    "squeeze of the rows": lambda x, mask: x[mask].squeeze(0).sum(0),
    "perhaps a view": perhaps_a_view,
    "counts": counts,
    "a view across rows": lambda x, mask: x[mask].view(3, -1)[1].sum() * (x[0, 0] < 0),
}


@pytest.mark.parametrize("function", RIGHT_AT_FIRST.values(), ids=RIGHT_AT_FIRST)
def test_padding_never_shows(function, no_inductor):
    jit, x = Jit(function, mode="strict"), torch.arange(18.0).view(6, 3) / 3
    later = -1 - torch.rand(6, 3) / 2
    for data, rows in (x, 6), (later, 5), (later, 1), (later, 1), (x, 2):
        mask = torch.arange(6) < rows
        torch.testing.assert_close(jit(data, mask), function(data, mask))


@pytest.mark.parametrize("name", EXACT_LENGTH)
def test_other_uses_get_a_graph_for_each_length(name, no_inductor):
    assert follows_stock(program_of(EXACT_LENGTH[name], [30, 7, 25]), steps=7).compilations == 3


def by_threshold(length_of):
    return lambda x, mask: x[mask].sum() * (1 if length_of(x[mask]) >= 5 else -1)


class Threshold(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        ctx.save_for_backward(rows)
        return rows.sum()

    @staticmethod
    def backward(ctx, grad):
        (rows,) = ctx.saved_tensors
        return grad * torch.ones_like(rows) * (1 if len(rows) >= 5 else -1)


def hooked(x, mask):
    rows = x[mask]
    rows.register_hook(lambda grad: grad / min(len(grad) + 1, 10))
    return rows.sum()


class SignedByLength(dist.Normal):
    def expand(self, batch_shape, _instance=None):
        return dist.Normal(self.loc * (1 if batch_shape[0] >= 5 else -1), 1.0).expand(batch_shape)


def expanded_by_pyro(x, mask):
    fn = SignedByLength(x[:1].square(), 1.0).mask(x[mask] > 0)
    return fn.log_prob(x[mask]).sum()


def added_in_place(x, mask):
    rows = x[mask][:, None]
    return rows.clone().addmm_(rows, torch.ones(1, 1)).sum()


def pairs(x, mask):
    return torch.stack([x, 2 * x], 1)[mask]


def filled_columns(x, mask):
    rows = pairs(x, mask)
    return rows.index_fill(1, (rows > 0).sum(1).clamp(max=1), 1.0).sum()


def scattered_by_pairs(x, mask):
    ranks = (x[mask][:, None] >= x[mask]).long()
    return (
        pairs(x, mask).scatter_add(1, ranks, torch.ones_like(ranks, dtype=x.dtype)).square().sum()
    )


# The length can decide something unseen, or padding can reach a result, but not at every length.
RIGHT_AT_SOME_LENGTHS = {
    "batch_shape": by_threshold(lambda rows: dist.Normal(rows, 1.0).batch_shape[0]),
    "_batch_shape": by_threshold(lambda rows: dist.Normal(rows, 1.0)._batch_shape[0]),
    "getattr": by_threshold(lambda rows: getattr(dist.Normal(rows, 1.0), "_batch_shape")[0]),  # noqa: B009
    "np.shape": by_threshold(lambda rows: np.shape(rows)[0]),
    "nbytes": by_threshold(lambda rows: rows.nbytes // 4),
    "a keyword": by_threshold(lambda rows: torch.numel(input=rows)),
    "stride": by_threshold(lambda rows: torch.stack([rows, rows]).stride(0)),
    "is_contiguous": lambda x, mask: x[mask].sum() * (1 + pairs(x, mask).t().is_contiguous()),
    "custom backward": lambda x, mask: Threshold.apply(x[mask]),
    "a hook": hooked,
    "an argument from Pyro": expanded_by_pyro,
    "a slice of a square": lambda x, mask: torch.outer(x[mask], x[mask])[:5].sum() / 10,
    "addmm_": added_in_place,
    "index_fill": filled_columns,
    "scatter_add": scattered_by_pairs,
    "a mean in float16": lambda x, mask: 1e4 / (x * 5000).half()[mask].mean().float().nan_to_num(1),
}


@pytest.mark.parametrize("counts", [[16, 3, 1, 40], [0, 3, 20]], ids=str)
@pytest.mark.parametrize("name", RIGHT_AT_SOME_LENGTHS)
def test_what_one_length_hides_is_right_at_the_others(name, counts, no_inductor):
    follows_stock(program_of(RIGHT_AT_SOME_LENGTHS[name], counts), steps=5, most_graphs=4)


def test_one_graph_serves_a_few_rows_of_many(no_inductor):
    def program(make):
        svi = make(lambda data: pyro.factor("fit", -(data[data > 0.99] - loc()).square().mean()))
        return lambda _: svi.step(torch.rand(100_000))

    def loc():
        return pyro.param("loc", torch.zeros(()))

    follows_stock(program, most_graphs=1)


def subsampled(x, mask):
    with pyro.plate("rows", len(x), subsample=mask.nonzero()[:, 0]) as rows:
        pyro.factor("fit", -x[rows].square())


def batch_mean(x, mask):
    rows = torch.stack([x, -x], 1)[mask].log_softmax(1)
    pyro.factor("fit", -F.kl_div(rows, torch.full_like(rows, 0.5), reduction="batchmean"))


def soft_labels(x, mask):
    rows = torch.stack([x, -x], 1)[mask]
    pyro.factor("fit", -F.cross_entropy(rows, torch.full_like(rows, 0.5)))


@pytest.mark.parametrize("term", [subsampled, batch_mean, soft_labels])
@pytest.mark.parametrize("weight_type", [float, torch.tensor])
def test_a_librarys_use_of_the_length_is_noticed_while_its_weight_is_zero(term, weight_type):
    def model(data, weight):
        x = data * pyro.param("loc", torch.ones(()))
        with pyro.poutine.scale(scale=weight + 1e-12):
            term(x, data > 0)
        pyro.factor("prior", -x.square().mean())

    def program(make):
        svi = make(model)
        return lambda step: svi.step(torch.arange(40.0) / 40 - step / 9, weight_type(step / 5))

    follows_stock(program, steps=4, most_graphs=4)


def test_pyros_spline(no_inductor):
    def program(make):
        def model():
            pyro.module("spline", spline)
            fn = dist.TransformedDistribution(dist.Normal(torch.zeros(9), 2.5), [spline])
            pyro.factor("fit", -fn.rsample().square().sum() / 10)
            spline.clear_cache()

        spline, svi = transforms.Spline(9), make(model)
        return lambda _: svi.step()

    follows_stock(program, most_graphs=1)
