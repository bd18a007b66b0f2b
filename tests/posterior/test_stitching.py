"""Which rows of a loader's batches go where, and what is refused."""

from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import config_enumerate
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from pyro_amp import Minibatches, summarize
from tests.helpers import no_guide

DATA = torch.arange(10.0)


def means(model, loader=None, guide=no_guide, **options):
    summary = summarize(model, guide, num_samples=2, loader=loader or DATA.split(4), **options)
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
        (lambda x: genes(x, x[:1].long()), "'u' cannot be joined"),
        (loop, "is a `for` loop"),
    ],
)
def test_rows_that_cannot_be_placed(model, message):
    with pytest.raises(ValueError, match=message):
        means(model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Minibatches(DATA, batch_size=4),
        lambda: Minibatches(DATA.numpy(), batch_size=3),
        lambda: DataLoader(DATA, 4, shuffle=True),
        lambda: DataLoader(DATA, 1, shuffle=True),
        lambda: DataLoader(DATA, 10, shuffle=True),
        lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 3, False)),
    ],
)
def test_a_shuffling_loader_gives_the_datas_order(make):
    assert means(lambda *batch: rows(batch[-1]), make())["y"].equal(DATA)


def test_rows_that_a_shuffling_loader_drops_are_nan():
    found = means(rows, DataLoader(DATA, 4, shuffle=True, drop_last=True))["y"]
    assert found.isnan().sum() == 2 and (found.isnan() | (found == DATA)).all()


@dataclass(frozen=True)
class Fields:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: {"x": x, "id": [str(i) for i in x], "k": torch.ones(7)}, lambda b: b["x"]),
        (lambda x: {"a": {"b": [x, None]}}, lambda b: b["a"]["b"][0]),
        (lambda x: {"x": x, "padded": torch.ones(len(x), int(x[0]) + 1)}, lambda b: b["x"]),
        (lambda x: {"x": x, "by_time": x.expand(3, -1)}, lambda b: b["by_time"][0]),
        (Fields, lambda b: b.x),
        (lambda x: x.double().numpy(), lambda b: torch.tensor(b).float()),
    ],
)
def test_batches_of_any_structure(pack, unpack):
    assert means(lambda batch: rows(unpack(batch)), map(pack, DATA.split(4)))["y"].equal(DATA)


def test_lengths_that_agree_by_chance_decide_nothing():
    def model(x):
        pyro.deterministic("global", torch.arange(5.0))
        pyro.deterministic("across", torch.arange(5.0)[:, None] * x)
        with pyro.plate("kinds", 5, dim=-2), pyro.plate("rows", len(x), dim=-1):
            pyro.sample("both", dist.Delta(x))

    found = means(model, DATA.split(5))
    assert found["global"].equal(torch.arange(5.0)) and found["both"].equal(DATA.expand(5, 10))
    assert found["across"].equal(torch.arange(5.0)[:, None] * DATA)


def ones(x):
    return torch.ones(len(x))


ROW_WISE = {
    "dropout": lambda x: nn.functional.dropout(x, 0.5),
    "raw noise": lambda x: x + torch.randn(()) + torch.randn_like(x),
    "counts": lambda x: pyro.sample("n", dist.NegativeBinomial(x + 1, 0.5)),
    "choices": lambda x: pyro.sample("n", dist.Categorical(torch.ones(3, len(x), 4)))[0],
    "rejection": lambda x: pyro.sample("n", dist.VonMises(x, 1.0)) + torch.randn(()),
    "product": lambda x: (x[:, None] + torch.rand(50)) @ torch.randn(50),
}
ACROSS_ROWS = {
    "sum": lambda x: x.sum(),
    "centred": lambda x: x - x.mean(),
    "largest": lambda x: x / (1 + x.max()),
    "running": lambda x: x.cumsum(0),
    "position": lambda x: ones(x).cumsum(0),
    "length": lambda x: x / len(x),
    "pairs": lambda x: x[:, None] - x,
    "python": lambda x: x + float(np.median(x.numpy())),
    "noise": lambda x: pyro.sample("n", dist.Normal(0 * x, 1.0)).mean(),
    "coin": lambda x: 2 * pyro.sample("n", dist.Bernoulli((90 + x.mean()) / 100)),
    "rate": lambda x: pyro.sample("n", dist.Poisson(ones(x) * (1 + x.mean()) / 1000)),
    "rejection": lambda x: pyro.sample("n", dist.VonMises(x.mean(), ones(x))),
    "batch norm": lambda x: nn.BatchNorm1d(1)(x[:, None]),
}


@pytest.mark.parametrize("kind", ROW_WISE)
def test_noise_is_not_taken_for_dependence(kind):
    assert means(lambda x: pyro.deterministic("d", ROW_WISE[kind](x)))["d"].shape == (10,)


@pytest.mark.parametrize("kind", ACROSS_ROWS)
def test_a_site_that_mixes_rows_is_refused_and_the_others_are_not(kind):
    def model(x):
        pyro.deterministic("mixed", ACROSS_ROWS[kind](x))
        rows(x)

    with pytest.raises(ValueError, match="'mixed' cannot be joined.*other rows"):
        means(model, sites=["mixed", "y"])
    assert means(model, sites=["y"])["y"].equal(DATA)


def test_dependence_that_no_single_batch_shows():
    loader = [torch.zeros(3), torch.zeros(3), torch.ones(3)]
    with pytest.raises(ValueError, match="'y' cannot be joined"):
        means(lambda x: rows(x - x.mean()), loader)


def test_a_global_site_whose_guide_looks_at_the_batch():
    with pytest.raises(ValueError, match="'g' cannot be joined"):
        means(
            lambda x: pyro.sample("g", dist.Normal(0.0, 1.0)),
            guide=lambda x: pyro.sample("g", dist.Normal(x.mean(), 1.0)),
        )


def test_an_enumerated_site_is_joined_only_if_it_is_local():
    @config_enumerate
    def model(x):
        shared = pyro.sample("shared", dist.Bernoulli(0.5))
        with pyro.plate("rows", len(x)):
            pyro.sample("a", dist.Normal(shared, 0.01), obs=0 * x)
            local = pyro.sample("local", dist.Bernoulli(0.5))
            pyro.sample("b", dist.Normal(local, 0.01), obs=x % 2)

    assert means(model, sites=["local"])["local"].equal(DATA % 2)
    with pytest.raises(ValueError, match="'shared' cannot be joined"):
        means(model)


def test_local_parameters_of_two_shuffled_batches():
    def plate(indices, x):
        return pyro.plate("rows", 10, subsample=indices)

    def model(indices, x):
        with plate(indices, x):
            pyro.sample("z", dist.Normal(x, 1.0))

    guide = AutoNormal(model, init_scale=1e-6, create_plates=plate)
    guide(torch.arange(10), DATA)
    guide.locs.z = DATA.clone()
    found = means(model, Minibatches(DATA, batch_size=5), guide)["z"]
    torch.testing.assert_close(found, DATA, atol=1e-4, rtol=0)


def test_batches_that_cannot_be_cut_give_only_global_sites():
    def model(span):
        pyro.sample("g", dist.Delta(torch.ones(5)))
        rows(DATA[span])

    loader = [slice(0, 5), slice(5, 10)]
    assert means(model, loader, sites=["g"])["g"].shape == (5,)
    with pytest.raises(ValueError, match="'y' cannot be joined.*no tensor"):
        means(model, loader)
    with pytest.raises(ValueError, match="'y' cannot be joined.*another size"):
        means(lambda x: rows(x.view(5)), DATA.split(5))


def sorting(items):
    """As for `pack_padded_sequence`."""
    return torch.stack(sorted(items, key=lambda item: -item.sum()))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("collate", [sorting, lambda items: torch.stack(items[::-1])])
def test_rows_that_a_collate_function_reorders_are_refused(collate, shuffle):
    def model(x):
        pyro.deterministic("global", torch.ones(()))
        rows(x)

    loader = DataLoader(DATA, 5, shuffle=shuffle, collate_fn=collate)
    with pytest.raises(ValueError, match="collate_fn"):
        means(model, loader)
    assert means(model, loader, sites=["global"])["global"] == 1


def test_reordered_rows_go_to_their_plates_indices():
    loader = DataLoader(DATA, 4, shuffle=True, collate_fn=sorting)
    assert means(lambda x: rows(x, 10, x.long()), loader)["y"].equal(DATA)


def test_a_collate_function_may_pad_and_draw():
    def padding(items):
        padded = nn.utils.rnn.pad_sequence(items, batch_first=True, padding_value=torch.nan)
        return padded, [f"{len(item)} long" for item in items], torch.rand(())

    loader = DataLoader([torch.ones(n) for n in range(1, 8)], 3, shuffle=True, collate_fn=padding)
    assert means(lambda x, *rest: rows(x.nansum(1)), loader)["y"].equal(DATA[1:8])


def test_packed_sequences_give_global_sites():
    def packing(items):
        return {"x": nn.utils.rnn.pack_sequence([i.pop("x") for i in items], enforce_sorted=False)}

    loader = DataLoader([{"x": torch.ones(n)} for n in (3, 1, 2, 5, 4, 2)], 3, collate_fn=packing)
    assert means(lambda batch: pyro.deterministic("one", torch.ones(())), loader)["one"] == 1


@pytest.mark.parametrize("trained_on", [4, 25])
@pytest.mark.parametrize(
    "loader",
    [
        Minibatches(DATA, batch_size=3),
        DataLoader(list(enumerate(DATA)), 3),
        DataLoader(list(enumerate(DATA)), 3, shuffle=True),
    ],
)
def test_new_rows_need_not_be_as_many_as_the_plate_has(loader, trained_on):
    assert means(lambda indices, x: rows(x, trained_on, indices), loader)["y"].equal(DATA)
