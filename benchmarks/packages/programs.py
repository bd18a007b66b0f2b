"""A use of each package as its manual has it, on simulated data.

Each function imports and simulates, and gives the part to time, which gives that run's answer.
Run as a module, it takes a name and a file for the result.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch

Job = Callable[[], object]
rng = np.random.default_rng(0)


def py_irt() -> Job:
    from py_irt.config import IrtConfig
    from py_irt.training import IrtModelTrainer

    ability, difficulty = rng.normal(size=(100, 1)), rng.normal(size=50)
    right = rng.random((100, 50)) < 1 / (1 + np.exp(difficulty - ability))
    rows = [
        {"subject_id": f"s{i}", "responses": {f"q{j}": int(x) for j, x in enumerate(row)}}
        for i, row in enumerate(right)
    ]
    (path := Path("responses.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    config = IrtConfig(model_type="2pl", priors="hierarchical")
    trainer = IrtModelTrainer(data_path=path, config=config, verbose=False)

    def job():
        trainer.train()
        return trainer.last_params["ability"]

    return job


def pylineagt() -> Job:
    import pandas
    from pylineaGT.mvnmm import MVNMixtureModel

    centres = rng.uniform(20, 400, (4, 6))
    coverage = rng.normal(centres[rng.integers(4, size=400)], 8).clip(0).round()
    data = pandas.DataFrame(coverage, columns=[f"cov.t{i}.l1" for i in range(6)])

    def job():
        model = MVNMixtureModel(4, data=data, lineages=["l1"], IS=list(map(str, range(400))))
        model.fit(steps=500, check_conv=False, show_progr=False)
        return model.params["mean"].detach()

    return job


def cellbender() -> Job:
    import anndata
    from cellbender.base_cli import main
    from cellbender.remove_background import run
    from scipy.sparse import csr_matrix

    profiles = rng.dirichlet(np.full(300, 0.3), 4)
    rates = rng.lognormal(4.5, 0.3, (6000, 1)) * profiles.mean(0)
    rates[:500] += rng.lognormal(8, 0.3, (500, 1)) * profiles[rng.integers(4, size=500)]
    anndata.AnnData(csr_matrix(rng.poisson(rates))).write_h5ad("raw.h5ad")
    run.run_notebook_make_html = lambda **_: None  # A report, made by Jupyter in a second process.
    options = "--expected-cells 500 --total-droplets-included 1500 --epochs 50 --cpu-threads 1"
    sys.argv = f"cellbender remove-background --input raw.h5ad --output out.h5 {options}".split()

    def job():
        import tables

        main()
        with tables.open_file("out.h5") as file:
            return file.root.droplet_latents.cell_size.read()

    return job


def cell2location() -> Job:
    from benchmarks.cell2location_workload import build_model

    model = build_model()

    def job():
        model.train(max_epochs=2000, enable_progress_bar=False)
        return model.module.guide.median()["w_sf"].detach()

    return job


def muvi() -> Job:
    from muvi import MuVI

    factors = rng.normal(size=(200, 5))
    views = [rng.normal(factors @ rng.normal(size=(5, width))) for width in (100, 60, 40)]
    model = MuVI(views, n_factors=5, device="cpu")

    def job():
        model.fit(n_epochs=1000, n_particles=1, early_stopping=False, verbose=False, seed=0)
        return model.get_factor_scores()

    return job


def mobsterm() -> Job:
    from MOBSTERm import fit

    depth = rng.poisson(120, (400, 2))
    frequency = np.array([[0.5, 0.5], [0.25, 0.1], [0.08, 0.25]])[rng.integers(3, size=400)]
    reads, depth = torch.tensor(rng.binomial(depth, frequency)), torch.tensor(depth)
    names = list(map(str, range(400)))

    def job():  # It trains in a spawned process.
        options = {"num_iter": 500, "K": [3], "purity": [1.0, 1.0], "kr": ["1:1", "1:1"]}
        best = fit(reads, depth, names, seed_list=[1], quiet=True, **options)["best_fit"]
        return best["model_parameters"]["phi_beta_param"]

    return job


def congas() -> Job:
    from congas import Interface
    from congas.models import LatentCategorical

    copies = rng.integers(1, 4, (2, 8))[rng.integers(2, size=400)].T
    counts = torch.tensor(rng.poisson(30.0 * copies)).float()
    interface = Interface(LatentCategorical, pyro.optim.ClippedAdam, pyro.infer.TraceGraph_ELBO)
    data = {"data_rna": counts, "norm_factor_rna": torch.ones(400), "pld": torch.full((8,), 2.0)}
    interface.initialize_model({**data, "segments": 8})
    priors = {"theta_shape_rna": 60.0, "theta_rate_rna": 2.0, "nb_size_init_rna": 100.0}
    priors = {name: torch.full((8,), value) for name, value in priors.items()}
    interface.set_model_params({**priors, "lambda": 1, "latent_type": "G", "init_probs": 0.6})
    return lambda: interface.run(500, e=0)[0]


def tyxe() -> Job:
    import tyxe

    x = torch.rand(256, 1) * 4 - 2
    data = torch.utils.data.TensorDataset(x, x.mul(3).sin() + torch.randn_like(x) / 10)
    network = torch.nn.Sequential(torch.nn.Linear(1, 50), torch.nn.Tanh(), torch.nn.Linear(50, 1))
    prior = tyxe.priors.IIDPrior(dist.Normal(0.0, 1.0))
    likelihood = tyxe.likelihoods.HomoskedasticGaussian(len(x), scale=0.1)
    bnn = tyxe.VariationalBNN(network, prior, likelihood, pyro.infer.autoguide.AutoNormal)

    def job():
        bnn.fit(torch.utils.data.DataLoader(data, 64), pyro.optim.Adam({"lr": 1e-2}), 500)
        return bnn.predict(x, num_predictions=20)[0].detach()

    return job


def forecaster() -> Job:
    from pyro.contrib.forecast import Forecaster

    from benchmarks.programs.contrib import WeeklyDemand

    days = torch.arange(140.0).unsqueeze(-1)
    demand = torch.sin(days * 2 * torch.pi / 7) + torch.randn_like(days) / 3
    covariates = torch.randn(len(days), 2)
    return lambda: Forecaster(WeeklyDemand(), demand, covariates, num_steps=2000).losses


def gp_train() -> Job:
    from pyro.contrib import gp

    x = torch.rand(300) * 5
    y, inducing = torch.sin(3 * x) + torch.randn_like(x) / 5, torch.linspace(0, 5, 12)
    process = gp.models.SparseGPRegression(x, y, gp.kernels.Matern52(1), inducing, jitter=1e-4)
    return lambda: gp.util.train(process, num_steps=2000)


PROGRAMS = {
    "py-irt": py_irt,
    "pylineaGT": pylineagt,
    "CellBender": cellbender,
    "cell2location": cell2location,
    "MuVI": muvi,
    "MOBSTERm": mobsterm,
    "CONGAS": congas,
    "TyXe": tyxe,
    "Forecaster": forecaster,
    "gp.util.train": gp_train,
}


def cpu_seconds() -> float:
    """Those of this process and of its children, such as the C compiler."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def main(name: str, result: str) -> None:
    import torch._dynamo  # Stock Pyro imports it in its first step, and imports are not timed.

    pyro.set_rng_seed(0)
    job = PROGRAMS[name]()
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    start = cpu_seconds()
    answer = job()
    seconds = cpu_seconds() - start
    Path(result).write_text(json.dumps([seconds, np.asarray(answer, float).ravel().tolist()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
