"""The real cell2location model, on simulated counts."""

import anndata
import cell2location
import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_matrix

from benchmarks import workloads


def simulate(spots: int = 1000, genes: int = 2000, types: int = 20, sparse: bool = False) -> tuple:
    """The spots as an AnnData, and the signature of each cell type."""
    counts, signatures = (t.cpu().numpy() for t in workloads.spatial_counts(spots, genes, types)[2])
    names = [f"gene{i}" for i in range(genes)]
    counts = counts.astype(np.float32)
    data = anndata.AnnData(csr_matrix(counts) if sparse else counts, var=pd.DataFrame(index=names))
    return data, pd.DataFrame(signatures.T, index=names, columns=[f"type{i}" for i in range(types)])


def build_model(amortised: bool = False, **sizes: int) -> cell2location.models.Cell2location:
    data, signatures = simulate(**sizes)
    cell2location.models.Cell2location.setup_anndata(data)
    return cell2location.models.Cell2location(
        data, signatures, N_cells_per_location=10, detection_alpha=20, amortised=amortised
    )


def reference_cells(signatures: pd.DataFrame, cells: int) -> anndata.AnnData:
    """Single cells of known type, as sparse counts."""
    kinds = np.arange(cells) % signatures.shape[1]
    counts = torch.poisson(torch.tensor(signatures.to_numpy().T[kinds])).cpu().numpy()
    labels = pd.DataFrame({"type": signatures.columns[kinds]}, index=map(str, range(cells)))
    return anndata.AnnData(csr_matrix(counts), labels, pd.DataFrame(index=signatures.index))


def build_reference(cells: int, genes: int, types: int) -> cell2location.models.RegressionModel:
    data = reference_cells(simulate(1, genes, types)[1], cells)
    cell2location.models.RegressionModel.setup_anndata(data, labels_key="type")
    return cell2location.models.RegressionModel(data)


def workload(**sizes: int) -> workloads.Workload:
    wrapper = build_model(**sizes)
    counts = torch.as_tensor(wrapper.adata.X)
    args = counts, torch.arange(len(counts)), torch.zeros(len(counts), 1, dtype=torch.long)
    module = wrapper.module.to(counts.device)
    return module.model, module.guide, args
