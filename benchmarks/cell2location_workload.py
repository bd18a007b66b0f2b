"""The real cell2location model, on simulated counts."""

import anndata
import cell2location
import numpy as np
import pandas as pd
import torch

from benchmarks import workloads


def simulate(spots: int = 1000, genes: int = 2000, types: int = 20) -> tuple:
    """The spots as an AnnData, and the signature of each cell type."""
    counts, signatures = (t.cpu().numpy() for t in workloads.spatial_counts(spots, genes, types)[2])
    names = [f"gene{i}" for i in range(genes)]
    data = anndata.AnnData(counts.astype(np.float32), var=pd.DataFrame(index=names))
    return data, pd.DataFrame(signatures.T, index=names, columns=[f"type{i}" for i in range(types)])


def build_model(**sizes: int) -> cell2location.models.Cell2location:
    data, signatures = simulate(**sizes)
    cell2location.models.Cell2location.setup_anndata(data)
    return cell2location.models.Cell2location(
        data, signatures, N_cells_per_location=10, detection_alpha=20
    )


def workload(**sizes: int) -> workloads.Workload:
    wrapper = build_model(**sizes)
    counts = torch.as_tensor(wrapper.adata.X)
    args = counts, torch.arange(len(counts)), torch.zeros(len(counts), 1, dtype=torch.long)
    module = wrapper.module.to(counts.device)
    return module.model, module.guide, args
