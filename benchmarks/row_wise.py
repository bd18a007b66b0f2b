"""A step with ten latents for each cell and a batch of 256, as the cells grow in number."""

import itertools
import math

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks.measure import Contender, Step, duration, peak_bytes_of, race, table, threads
from pyro_amp import SVI, AmpTraceELBO, Minibatches, optim

SIZES, BATCH, LATENTS, FEATURES = (10_000, 100_000, 1_000_000), 256, 10, 20
STEPS_IN_A_FIT = 5000
SHORT_MEMORY = 0.5, 0.9  # By rows, the betas count epochs and not steps.


def _program(data: torch.Tensor, weight: torch.Tensor | None = None) -> tuple:
    """Without `rows`, the plate draws them. Without `weight`, the loadings are learned."""
    start = torch.randn(LATENTS, data.shape[1]) * 0.3

    def cells(rows: torch.Tensor | None = None, batch: torch.Tensor | None = None) -> pyro.plate:
        return pyro.plate("cells", len(data), subsample_size=BATCH if rows is None else None,
                          subsample=rows)  # fmt: skip

    def model(rows: torch.Tensor | None = None, batch: torch.Tensor | None = None) -> None:
        loadings = pyro.param("loadings", start) if weight is None else weight
        with cells(rows) as rows:
            z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([LATENTS]).to_event(1))
            observed = data[rows] if batch is None else batch
            pyro.sample("x", dist.Normal(z @ loadings, 1.0).to_event(1), obs=observed)

    return model, AutoNormal(model, create_plates=cells)


def _stock(data: torch.Tensor) -> Step:
    svi = pyro.infer.SVI(*_program(data), pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    batches = itertools.cycle(list(itertools.islice(Minibatches(data, batch_size=BATCH), 32)))
    return lambda: svi.step(*next(batches))


class _Fitting:
    def __init__(self, data: torch.Tensor, row_wise: bool, has_loader: bool) -> None:
        adam = optim.Adam({"lr": 0.01}, row_wise=row_wise)
        self.svi = SVI(*_program(data), adam, AmpTraceELBO(compile="strict"))
        self.loader = Minibatches(data, batch_size=BATCH) if has_loader else None
        self.steps = STEPS_IN_A_FIT if row_wise else STEPS_IN_A_FIT * 1000 // len(data) + 60

    def __call__(self) -> None:
        self.svi.fit(self.steps, loader=self.loader, progress=False)

    def step_bytes(self) -> int:
        batches = itertools.islice(self.loader or itertools.repeat(()), 8)
        self.svi.loss.__self__.objective._jit.tiers.release_memory()
        return peak_bytes_of(lambda: [self.svi.step(*batch) for batch in batches])


def speed() -> None:
    """Whole calls of `fit`, so the loader, the guards and the periodic checks count."""
    contenders, fits = {}, {}
    ways = {"dense": (False, True), "loader": (True, True), "subsample_size": (True, False)}
    with threads(1):
        for size in SIZES:
            data = torch.randn(size, FEATURES)
            contenders["stock", size] = Contender(lambda data=data: _stock(data))
            for way, options in ways.items():
                fits[way, size] = fit = _Fitting(data, *options)
                contenders[way, size] = Contender(lambda fit=fit: fit)
        times = {}
        for way in ("stock", *ways):  # So that the sizes follow each other closely.
            sizes = {(way, size): contenders[way, size] for size in SIZES}
            times |= race(sizes, rounds=3 if way in ("stock", "dense") else 5)
        rows = []
        for size in SIZES:
            stock, row = times["stock", size], []
            for way in ways:
                step = times[way, size] / fits[way, size].steps
                row.append(f"{duration(step)} ({stock / step:.0f}x)")
            with contenders["loader", size].active():
                memory = fits["loader", size].step_bytes()
            rows.append([f"{size:,}", duration(stock), *row, f"{memory / 1e3:.0f} kB"])
    header = ["cells", "stock", "compiled", "and row_wise", "with subsample_size", "step memory"]
    table("A step in fit, by the number of cells", header, rows)


def _epochs_to_the_posterior(row_wise: bool, rate: float, size: int = 20_000, **options) -> float:
    """Orthogonal loadings make the posterior a product of known normals."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    weight = torch.linalg.qr(torch.randn(FEATURES, LATENTS))[0].T * 2
    data = torch.randn(size, LATENTS) @ weight + torch.randn(size, FEATURES)
    mean, sd = data @ weight.T / 5, 5**-0.5
    model, guide = _program(data, weight)
    adam = optim.Adam({"lr": rate, **options}, row_wise=row_wise)
    svi = SVI(model, guide, adam, AmpTraceELBO(compile=True))
    loader = Minibatches(data, batch_size=BATCH)
    for epoch in range(10, 1001, 10):
        svi.fit(10 * len(loader), loader=loader, progress=False)
        errors = (guide.locs.z - mean) / sd, guide.scales.z / sd - 1
        if max(error.square().mean().sqrt() for error in errors) < 0.2:
            return epoch
    return math.inf


def epochs() -> None:
    rows = []
    with threads(1):
        for rate in (0.001, 0.003, 0.01, 0.02, 0.03, 0.05):
            counts = [_epochs_to_the_posterior(row_wise, rate) for row_wise in (False, True)]
            counts.append(_epochs_to_the_posterior(True, rate, betas=SHORT_MEMORY))
            rows.append([rate, *(n if n < math.inf else "over 1,000" for n in counts)])
    header = ["rate", "dense Adam", "row_wise", f"row_wise, betas={SHORT_MEMORY}"]
    table("Epochs to a known posterior", header, rows)
