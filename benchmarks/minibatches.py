"""The time to get a batch from `Minibatches`, and from a `DataLoader` over a `TensorDataset`."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measure import Contender, duration, race, table, threads
from pyro_amp import Minibatches

GENES, BATCH = 200, 256


def _contender(loader) -> Contender:
    def endless():
        while True:
            yield from loader

    return Contender(lambda: partial(next, endless()))


def _row(cells: int, folder: str) -> list[str]:
    from scipy.sparse import csr_matrix

    counts = torch.empty(cells, GENES).bernoulli_(0.1)
    np.save(path := Path(folder, f"{cells}.npy"), counts.cpu().numpy())
    with warnings.catch_warnings(action="ignore"):  # That CSR tensors are in beta.
        sources = {
            "tensor": counts,
            "memory map": np.load(path, mmap_mode="r"),
            "torch CSR": counts.to_sparse_csr(),
            "SciPy CSR": csr_matrix(counts.cpu().numpy()),
        }
    sources["memory map"].sum()  # Or the disk would be timed.
    dataset, generator = TensorDataset(torch.arange(cells), counts), torch.Generator(counts.device)
    loaders = {"stock": DataLoader(dataset, BATCH, shuffle=True, generator=generator)}
    loaders |= {name: Minibatches(data, batch_size=BATCH) for name, data in sources.items()}
    stock, *ours = race({name: _contender(loader) for name, loader in loaders.items()}).values()
    return [f"{cells:,}", duration(stock), *(f"{stock / seconds:.1f}x" for seconds in ours)]


def speed() -> None:
    with threads(1), tempfile.TemporaryDirectory() as folder:
        rows = [_row(cells, folder) for cells in (10_000, 1_000_000)]
    header = ["cells", "`DataLoader`", "tensor", "memory map", "torch CSR", "SciPy CSR"]
    table(f"A shuffled batch of {BATCH} cells x {GENES} genes, a tenth not zero", header, rows)
