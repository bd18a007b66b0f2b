import re
import runpy
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal
from scipy import sparse, stats

from pyro_amp import SVI, AmpTraceELBO, Minibatches, summarize
from pyro_amp.optim import SGD, Adam
from pyro_amp.train import minibatches
from tests.helpers import ROOT, values

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|BSR|invariant)")
COUNTS = np.random.default_rng(0).poisson(0.4, (22, 6)).astype(np.float32)
COUNTS[[0, 8, 9, 10, 11, 21]] = 0  # Among them a whole batch.
Y = torch.linspace(-2, 5, 22)


def order(size, batch_size=4096):
    return torch.cat([rows for rows, _ in Minibatches(torch.empty(size, 0), batch_size=batch_size)])


def assert_gives(data, expected, device="cpu"):
    for shuffle in (False, True):
        batches = list(loader := Minibatches(data, batch_size=4, shuffle=shuffle))
        assert [len(rows) for rows, _ in batches] == [4] * 5 + [2] and len(loader) == 6
        rows, parts = map(torch.cat, zip(*batches))
        assert (rows.tolist() != list(range(22))) == shuffle and rows.device == parts.device
        expected = torch.as_tensor(expected, device=device)
        torch.testing.assert_close(parts, expected[rows], rtol=0, atol=0)


def small_indices(dense):
    csr = dense.to_sparse_csr()
    parts = csr.crow_indices().int(), csr.col_indices().int(), csr.values()
    return torch.sparse_csr_tensor(*parts, dense.shape, check_invariants=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.bool])
@pytest.mark.parametrize(
    "convert",
    [
        torch.clone,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        torch.Tensor.to_sparse_coo,
        small_indices,
    ],
)
def test_tensors(convert, dtype, device):
    dense = torch.tensor(COUNTS).to(dtype)
    assert_gives(convert(dense), dense, device)


@pytest.mark.parametrize("dtype", [np.float64, np.uint16])
@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, sparse.csr_matrix, sparse.csr_array, sparse.csc_matrix, sparse.coo_array],
)
def test_arrays(convert, dtype):
    assert_gives(convert(COUNTS.astype(dtype)), COUNTS.astype(dtype))


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_a_read_only_memory_map_is_not_copied(dtype, tmp_path):
    np.save(tmp_path / "counts.npy", COUNTS.astype(dtype))
    mapped = np.load(tmp_path / "counts.npy", mmap_mode="r")
    assert_gives(mapped, COUNTS)
    assert np.shares_memory(Minibatches(mapped, batch_size=4).tensors[0], mapped)


@pytest.mark.parametrize(
    "tensors, batch_size, error, message",
    [
        ((Y,), 0, ValueError, "batch_size"),
        ((Y,), 2.5, ValueError, "batch_size"),
        ((), 2, ValueError, "one or more tensors"),
        ((Y[:0],), 2, ValueError, "at least one row"),
        ((Y, Y[1:]), 2, ValueError, r"\[22, 21\]"),
        ((Y[0],), 2, ValueError, "with rows"),
        ((Y.to_sparse(),), 2, ValueError, "two dimensions"),
        ((torch.eye(2).to_sparse(1),), 2, ValueError, "to_dense"),
        (((Y, Y),), 2, TypeError, "not a tuple"),
        ((np.ma.masked_equal(COUNTS, 0),), 2, TypeError, "mask"),
        ((np.array(["a", "b"]),), 2, TypeError, "labels as integers"),
    ],
)
def test_bad_input(tensors, batch_size, error, message):
    with pytest.raises(error, match=message):
        Minibatches(*tensors, batch_size=batch_size)


@pytest.mark.parametrize("size", [1, 2, 2**14, 2**14 + 1, 200**2, 100_003])
def test_an_epoch_has_each_row_once(size):
    assert order(size, 1000).sort().values.equal(torch.arange(size))


def test_the_seed_governs_the_order_and_epochs_differ():
    first, second = order(20_000), order(20_000)
    torch.manual_seed(0)
    assert order(20_000).equal(first) and (first == second).sum() < 10


def uniformity(size=20_011, epochs=40):
    """The p-values of pairs that are independent and uniform under a perfect shuffle."""
    rows = np.stack([order(size).numpy() for _ in range(epochs)])
    places, side = np.broadcast_to(np.arange(size), rows.shape), 142
    pairs = [(places, rows), (rows[::2], rows[1::2])]
    pairs += [(rows[:, :-lag], rows[:, lag:]) for lag in (1, side)]  # Neighbours in the square.
    found = []
    for a, b in pairs:
        for cells in (a * 20 // size * 20 + b * 20 // size, (b - a) % side, (b - a) % size // side):
            counts = np.bincount(cells.ravel())[:140]
            found.append(stats.chisquare(counts).pvalue)
    return np.array(found)


def test_a_large_shuffle_is_uniform_by_a_test_that_a_weak_one_fails(monkeypatch):
    assert uniformity().min() > 1e-3
    monkeypatch.setattr(minibatches, "_ROUNDS", 2)
    assert uniformity().min() < 1e-9


def test_batch_means_vary_as_those_of_a_random_sample():
    size, count = 2**18, 256
    for column in (torch.arange(size), torch.arange(size) % 512):
        loader = Minibatches(column := column.double(), batch_size=count)
        means = torch.stack([part.mean() for _, part in loader])
        assert means.var() / (column.var() / count) == pytest.approx(1, abs=0.15)


def test_a_huge_epoch_needs_no_permutation():
    loader = Minibatches(torch.zeros(1).expand(10**10), batch_size=8)
    ((rows, _),) = loader.epoch(skip=len(loader) - 1)
    assert len(rows.unique()) == 8 and 2**31 < rows.max() < 10**10


def cells(rows, y):
    return pyro.plate("cells", len(Y), subsample=rows)


def model(rows, y):
    with cells(rows, y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


@pytest.mark.parametrize("batch_size", [5, 22, 100])
def test_local_parameters_meet_their_own_rows(batch_size):
    guide, loader = AutoDelta(model, create_plates=cells), Minibatches(Y, batch_size=batch_size)
    svi = SVI(model, guide, SGD({"lr": 0.4 * min(batch_size, 22) / 22}), AmpTraceELBO())
    svi.fit(12 * len(loader), loader=loader, progress=False)
    found = summarize(model, guide, loader=loader, num_samples=2)["z"].mean
    torch.testing.assert_close(found, Y / 2, atol=0.05, rtol=0)


def fit(steps, data=Y, compile=False, **options):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    guide, elbo = AutoNormal(model, create_plates=cells), AmpTraceELBO(compile=compile)
    loader = Minibatches(data, batch_size=5)
    svi = SVI(model, guide, Adam({"lr": 0.1}), elbo)
    return svi.fit(steps, loader=loader, progress=False, **options), values()


@pytest.mark.parametrize("stop, compile", [(3, False), (5, False), (8, "strict")])
def test_a_resume_is_exact_and_reads_one_earlier_batch(
    stop, compile, tmp_path, monkeypatch, no_inductor
):
    expected = fit(12, compile=compile)
    fit(stop, compile=compile, checkpoint=tmp_path / "run.pt")
    reads = []
    monkeypatch.setattr(minibatches, "_gather", lambda y, rows: reads.append(rows) or y[rows])
    found = fit(12, compile=compile, checkpoint=tmp_path / "run.pt")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(reads) == 1 + 12 - stop


def test_skipping_agrees_across_blocks():
    loader = Minibatches(torch.empty(40_000, 0), batch_size=300)
    whole = torch.cat([rows for rows, _ in loader])
    torch.manual_seed(0)
    assert torch.cat([rows for rows, _ in loader.epoch(7)]).equal(whole[2100:])


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.to_sparse_csr, sparse.csr_matrix])
def test_a_checkpoint_of_other_data_is_refused(convert, tmp_path):
    def fit(steps, counts):
        pyro.clear_param_store()
        svi = SVI(lambda rows, y: model(rows, y[:, 0]), guide, Adam({}), AmpTraceELBO())
        loader = Minibatches(convert(counts), batch_size=5)
        svi.fit(steps, loader=loader, checkpoint=tmp_path / "run.pt", progress=False)

    def guide(rows, y):
        with cells(rows, y):
            pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0))

    for steps in (1, 2):
        fit(steps, torch.tensor(COUNTS))
    with pytest.raises(ValueError, match="other data"):
        fit(3, 2 * torch.tensor(COUNTS))


@pytest.mark.slow
def test_the_example_recovers_the_latents(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--cells=2000", "--batch-size=200"])
    runpy.run_path(str(ROOT / "examples" / "million_cells.py"), run_name="__main__")
    found, expected = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert found > 70 and abs(found - expected) < 10
