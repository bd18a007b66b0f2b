"""Fit a factor model with latents for each of a million cells, from sparse counts.

A step costs what its batch costs: `Minibatches` makes one batch dense at a time, and with
`row_wise=True` only that batch's latents are read and moved.
"""

import argparse
import resource
import sys

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal, init_to_mean
from scipy import sparse

import pyro_amp

GENES, FACTORS = 200, 5


def simulate(cells):
    """Sparse counts, made a block at a time, and the latents behind them."""
    states, loadings = torch.randn(cells, FACTORS), 0.5 * torch.randn(FACTORS, GENES)
    baseline = 0.5 * torch.randn(GENES) - 2.5
    blocks = (torch.poisson((baseline + block @ loadings).exp()) for block in states.split(10_000))
    return sparse.vstack([sparse.csr_matrix(block.numpy()) for block in blocks]), states


def explained(truth, found):
    """The share of variance, allowing for a rotation of the factors, which no fit can know."""
    found = torch.cat([found, torch.ones(len(found), 1)], 1).double()
    fitted = found @ torch.linalg.solve(found.T @ found, found.T @ truth.double())
    return 1 - (truth - fitted).var(0).sum() / truth.var(0).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=1000)
    options = parser.parse_args()
    pyro.set_rng_seed(0)
    all_counts, true_states = simulate(options.cells)
    print(f"{options.cells:,} cells x {GENES} genes, {all_counts.nnz:,} counts not zero")

    def cells(rows, counts):
        return pyro.plate("cells", options.cells, subsample=rows)

    def model(rows, counts):
        baseline = pyro.param("baseline", lambda: torch.full((GENES,), -2.0))
        loadings = pyro.param("loadings", lambda: 0.1 * torch.randn(FACTORS, GENES))
        with cells(rows, counts):
            state = pyro.sample("state", dist.Normal(0.0, 1.0).expand([FACTORS]).to_event(1))
            rate = (baseline + state @ loadings).exp()
            pyro.sample("counts", dist.Poisson(rate).to_event(1), obs=counts)

    def rate_of(name):
        """A cell's latents move once in an epoch, and so need longer strides than the genes."""
        return {"lr": 0.15 if "state" in name else options.batch_size / options.cells}

    guide = AutoNormal(model, init_loc_fn=init_to_mean, init_scale=0.3, create_plates=cells)
    optim = pyro_amp.optim.Adam(rate_of, row_wise=True)
    svi = pyro_amp.SVI(model, guide, optim, pyro_amp.AmpTraceELBO())
    loader = pyro_amp.Minibatches(all_counts, batch_size=options.batch_size)
    svi.fit(options.epochs * len(loader), loader=loader)
    print(svi.report)

    share = explained(true_states, guide.locs.state.detach())
    expected = 1 - guide.scales.state.detach().square().mean()  # The prior's variance is 1.
    print(f"The posterior means explain {share:.0%} of the true latents' variance.")
    print(f"By the posterior's own spread, these counts allow about {expected:.0%}.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Peak memory: {peak * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
