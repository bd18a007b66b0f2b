"""Which rows of a loader's batches go where, and what is refused."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_amp import summarize

DATA = torch.arange(10.0)


def means(model):
    summary = summarize(model, lambda x: None, num_samples=2, loader=DATA.split(4))
    return {name: site.mean for name, site in summary.items()}


def rows(x, size=None, subsample=None):
    with pyro.plate("rows", size or len(x), subsample=subsample):
        pyro.sample("y", dist.Delta(x))


def genes(x, indices):
    with pyro.plate("genes", 20, subsample=indices):
        pyro.sample("u", dist.Delta(indices.float()))
    rows(x)


def loop(x):
    for i in pyro.plate("rows", len(x)):
        pyro.sample(f"y{i}", dist.Delta(x[i]))


def test_another_subsampled_plate_is_not_the_batch():
    found = means(lambda x: genes(x, torch.tensor([0, 2, 5])))
    assert found["y"].equal(DATA) and found["u"].tolist() == [0, 2, 5]


def test_a_short_batch_shows_which_deterministic_sites_are_global():
    def model(x):
        pyro.deterministic("global", torch.arange(4.0))
        pyro.deterministic("local", 2 * x)
        rows(x)

    found = means(model)
    assert found["global"].equal(torch.arange(4.0)) and found["local"].equal(2 * DATA)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: rows(x, 10, torch.arange(len(x))), "Two batches give row 0"),
        (lambda x: rows(x, 10, x), "float32 values as `subsample=`"),
        (lambda x: genes(x, x[:1].long()), "Both 'rows' and 'genes' change"),
        (loop, "is a `for` loop"),
    ],
)
def test_rows_that_cannot_be_placed(model, message):
    with pytest.raises(ValueError, match=message):
        means(model)
