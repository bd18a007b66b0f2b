"""Selections by a mask, whose length changes from step to step, against stock Pyro."""

import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as transforms
import pytest
import torch

from tests.jit.state.test_changes import follows_stock


def written_back(x, mask):
    result = x.clone()
    result[mask] = x[mask].log() * 2
    return result.square().sum()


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
    "a masked likelihood": masked_likelihood,
}
NEED_ROWS = {
    "mean": lambda x, mask: x[mask].log().mean(),
    "mean of rows": lambda x, mask: torch.outer(x, x[:3])[mask].mean(0).square().sum(),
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
    "the last row": lambda x, mask: x[mask][-1],
    "noise": lambda x, mask: (x[mask] * torch.randn_like(x[mask])).sum(),
    "var of rows": lambda x, mask: torch.outer(x, x[:3])[mask].var(0).sum(),
}


def program_of(statistic, counts):
    def model(data):
        x = data * pyro.param("weight", torch.ones(40)).exp() / 3
        pyro.factor("fit", -statistic(x, data > 0) / 10)

    def program(make):
        def step(index):
            signs = (torch.randperm(40) < counts[index % len(counts)]) * 2 - 1
            return svi.step(signs * (0.5 + torch.rand(40)))

        svi = make(model)
        return step

    return program


@pytest.mark.parametrize("tier", ["no_inductor", "c_backend"])
@pytest.mark.parametrize("name", [*ONE_GRAPH, *NEED_ROWS])
def test_one_graph_serves_every_length(name, tier, request):
    request.getfixturevalue(tier)
    counts = [7, 39, 40, 2, 21, *[0] * (name in ONE_GRAPH)]
    follows_stock(program_of((ONE_GRAPH | NEED_ROWS)[name], counts), steps=7, most_graphs=1)


@pytest.mark.parametrize("name", EXACT_LENGTH)
def test_other_uses_get_a_graph_for_each_length(name, no_inductor):
    assert follows_stock(program_of(EXACT_LENGTH[name], [30, 7, 25]), steps=7).compilations == 3


def test_one_graph_serves_a_few_rows_of_many(no_inductor):
    def program(make):
        svi = make(lambda data: pyro.factor("fit", -(data[data > 0.99] - loc()).square().mean()))
        return lambda _: svi.step(torch.rand(100_000))

    def loc():
        return pyro.param("loc", torch.zeros(()))

    follows_stock(program, most_graphs=1)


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
