"""`summarize` against kept draws and closed forms."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.infer.reparam import LocScaleReparam
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import workloads
from benchmarks.measure import peak_bytes_of
from pyro_amp import Predictive, summarize


def test_a_reparameterised_site_is_no_data():
    @pyro.poutine.reparam(config={"theta": LocScaleReparam(0.0)})
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(5.0, 3.0)), 1.0), obs=y)

    def guide():
        pyro.sample("theta_decentered", dist.Delta(torch.tensor(2.0)))

    y = torch.tensor(4.0)
    summary = summarize(model, guide, num_samples=2)
    assert list(summary) == ["theta_decentered", "theta"]
    assert summary["theta"].mean == 11
    assert list(Predictive(model, guide=guide, num_samples=2).to_arviz()) == list(summary)


def test_agrees_with_the_same_draws_kept(device):
    model, guide, args = workloads.spatial_counts(spots=6, genes=7, types=3)
    guide(*args)
    pyro.set_rng_seed(1)
    summary = summarize(model, guide, args, num_samples=1500, quantiles=np.array([0.05, 0.5]))
    pyro.set_rng_seed(1)
    draws = Predictive(model, guide=guide, num_samples=1500, return_sites=[*summary])(*args)
    assert list(summary) == ["gain", "noise", "background", "depth", "abundance"]
    for name, found in summary.items():
        kept = draws[name].view(1500, *found.mean.shape)
        expected = kept.mean(0), kept.std(0), kept.quantile(torch.tensor([0.05, 0.5]), 0)
        torch.testing.assert_close(tuple(found), expected)


def wide(locs):
    pyro.sample("small", dist.Normal(-1.0, 2.0))
    pyro.sample("empty", dist.Normal(torch.zeros(0), 1.0).to_event())
    pyro.deterministic("twice", 2 * pyro.sample("z", dist.Normal(locs, 1.0).to_event()))


def test_a_big_site_is_worked_through_in_parts(monkeypatch):
    monkeypatch.setattr("pyro_amp.posterior.summary.PASS_ELEMENTS", 7)
    locs = torch.arange(20.0).view(4, 5)
    summary = summarize(wide, wide, (locs,), num_samples=2000, quantiles=[0.8413])
    close = {"atol": 0.3, "rtol": 0}
    torch.testing.assert_close(summary["twice"].mean, 2 * locs, **close)
    torch.testing.assert_close(summary["twice"].sd, torch.full((4, 5), 2.0), **close)
    torch.testing.assert_close(summary["z"].quantiles, locs[None] + 1, **close)
    assert summary["small"].quantiles.tolist() == pytest.approx([1], abs=0.3)
    assert summary["empty"].quantiles.shape == (1, 0)


@pytest.mark.parametrize("size", [10, 1000])
def test_memory_does_not_follow_the_number_of_draws(size):
    few, many = (
        peak_bytes_of(lambda: summarize(wide, wide, (torch.zeros(size),), num_samples=count))  # noqa: B023
        for count in (1000, 10_000)
    )
    assert many < 1.1 * few and many < 10_000 * 2 * size * 4 / 4


def test_prints_and_converts():
    summary = summarize(wide, wide, (torch.arange(10.0).view(2, 5),), sites=["z", "small"])
    lines = [line.split() for line in str(summary).splitlines()]
    assert lines[0] == ["mean", "sd", "5%", "95%"] and lines[-2] == ["(4", "more)"]
    assert lines[-1][0] == "small" and float(lines[-1][2]) == pytest.approx(2, abs=0.2)
    table = summary.to_pandas()
    assert table.shape == (11, 4) and table.loc["z[1, 2]", "95%"] == summary["z"].quantiles[1, 1, 2]


class TestLoader:
    X = 10 * torch.arange(22.0).view(11, 2)

    @staticmethod
    def program(plate):
        def model(x, rows=None):
            pyro.sample("shared", dist.Normal(5.0, 0.01).expand([4]).to_event(1))
            with plate(x, rows):
                z = pyro.sample("z", dist.Normal(x, 0.01).to_event(1))
                pyro.deterministic("inside", z + 1)
            pyro.deterministic("outside", z.sum(-1))

        return model, model

    def assert_whole(self, summary):
        expected = {"z": self.X, "inside": self.X + 1, "outside": self.X.sum(-1)}
        expected["shared"] = torch.full((4,), 5.0)
        for found in (
            {k: s.mean for k, s in summary.items()},
            {k: s.quantiles[1] for k, s in summary.items()},
        ):
            torch.testing.assert_close(found, expected, atol=0.1, rtol=0)

    def test_shuffled_rows_go_back_to_their_places(self):
        program = self.program(lambda x, rows: pyro.plate("rows", 11, subsample=rows))
        loader = DataLoader(TensorDataset(self.X, torch.arange(11)), 4, shuffle=True)
        self.assert_whole(summarize(*program, loader=loader, num_samples=50))

    @pytest.mark.parametrize(
        "plate",
        [
            lambda x, _: pyro.plate("rows", len(x)),
            lambda x, _: pyro.plate("rows", 11, subsample_size=len(x)),
        ],
    )
    def test_without_indices_batches_follow_one_another(self, plate):
        loader = [self.X[:2], None, self.X[2:10], self.X[10:]]
        self.assert_whole(summarize(*self.program(plate), loader=loader, num_samples=50))

    def test_an_autoguide_a_dict_batch_and_rows_never_seen(self):
        def plate(batch, scale):
            return pyro.plate("rows", 5, subsample=batch["rows"], dim=-2)

        def model(batch, scale):
            with plate(batch, scale), pyro.plate("columns", 2):
                pyro.sample("z", dist.Normal(0.0, scale))

        guide = AutoNormal(model, init_scale=1e-3, create_plates=plate)
        loader = [{"rows": torch.tensor(rows)} for rows in ([4, 0], [1, 3])]
        guide(loader[0], 1.0)
        guide.locs.z = expected = torch.arange(10.0).view(5, 2)
        expected = expected.index_fill(0, torch.tensor(2), torch.nan)
        found = summarize(model, guide, (1.0,), loader=loader, num_samples=50)["z"].mean
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0, equal_nan=True)


def random_rows():
    with pyro.plate("rows", 9, subsample_size=3):
        pyro.sample("z", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    "model, options, message",
    [
        (wide, {"sites": ["zz"]}, "no site 'zz'.*'twice'"),
        (wide, {"quantiles": (5, 95)}, "from 0 to 1"),
        (wide, {"num_samples": 1}, "at least 2"),
        (wide, {"args": (), "loader": []}, "no batches"),
        (lambda x: pyro.deterministic("c", x * 1j), {}, "Complex numbers"),
        (random_rows, {"args": ()}, "other rows in each draw"),
    ],
)
def test_wrong_input(model, options, message):
    with pytest.raises(ValueError, match=message):
        summarize(model, model, **{"args": (torch.zeros(3),), **options})
