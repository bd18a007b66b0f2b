"""Train the real cell2location model with stock Pyro and compiled, and compare abundances.

Under torchrun it instead shards the spots over the ranks, and leaves a checkpoint that the next
plain run compares too. See docs/cell2location.md for the commands.
"""

import argparse
import os
import time

import numpy as np
import pyro
import torch
import torch.distributed as td
from scipy.sparse import issparse

from benchmarks.cell2location_workload import build_model
from pyro_amp import SVI, AmpTraceELBO
from pyro_amp.distributed import DistributedSVI, shard
from pyro_amp.optim import Adam
from pyro_amp.scvi import accelerate


def fresh_model(options):
    pyro.set_rng_seed(0)
    return build_model(spots=options.spots, genes=options.genes, types=options.types, sparse=True)


def train_stock(mod, epochs):
    mod.train(max_epochs=epochs, lr=0.002)


def train_compiled(mod, epochs):
    accelerate(mod)
    mod.train(max_epochs=epochs, lr=0.002)


def counts_and_batch(mod):
    counts = mod.adata.X
    counts = torch.as_tensor(counts.toarray() if issparse(counts) else counts).float()
    batch = torch.tensor(mod.adata.obs["_scvi_batch"].to_numpy()).long()[:, None]
    return counts, batch


def train_sharded(mod, epochs):
    counts, batch = counts_and_batch(mod)
    my_counts, my_batch = shard((counts, batch))
    module = mod.module.to(my_counts.device)
    module.model.n_obs = len(my_counts)
    svi = DistributedSVI(
        module.model,
        module.guide,
        Adam({"lr": 0.002}),
        AmpTraceELBO(compile=True),
        shard_plate="obs_plate",
    )
    svi.fit(epochs, (my_counts, torch.arange(len(my_counts)).to(my_batch), my_batch))
    svi.save("cell2location.pt")


def load_whole(mod):
    counts, batch = counts_and_batch(mod)
    whole = SVI(mod.module.model, mod.module.guide, Adam({}), AmpTraceELBO())
    whole.load("cell2location.pt")
    whole.evaluate_loss(counts, torch.arange(len(counts)), batch)
    mod.is_trained_ = True


def abundances(mod):
    return mod.module.guide.median()["w_sf"].cpu().numpy()


def timed(name, train, options, seed):
    mod = fresh_model(options)
    pyro.set_rng_seed(seed)
    start = time.perf_counter()
    train(mod, options.epochs)
    print(f"{name}: trained in {time.perf_counter() - start:.0f} s")
    return abundances(mod)


def compare(name, found, reference):
    correlation = np.corrcoef(found.ravel(), reference.ravel())[0, 1]
    error = np.linalg.norm(found - reference) / np.linalg.norm(reference)
    print(f"{name}: correlation with stock {correlation:.5f}, relative difference {error:.2g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("spots", 200), ("genes", 500), ("types", 8), ("epochs", 2000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if "RANK" in os.environ:
        # Importing cell2location undoes torchrun's limit, and the ranks would fight over cores.
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        td.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        timed(f"rank {td.get_rank()}", train_sharded, options, seed=1)
        td.destroy_process_group()
        return
    reference = timed("stock", train_stock, options, seed=1)
    for name, train, seed in (("another seed", train_stock, 2), ("compiled", train_compiled, 1)):
        compare(name, timed(name, train, options, seed), reference)
    if os.path.exists("cell2location.pt"):
        load_whole(mod := fresh_model(options))
        compare("sharded", abundances(mod), reference)
        mod.export_posterior(mod.adata, sample_kwargs={"num_samples": 10})


if __name__ == "__main__":
    main()
