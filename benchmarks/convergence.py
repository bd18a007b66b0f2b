"""`until_converged`: how often it stops, how near, and in how many steps. Nothing here is timed."""

import itertools
import math
import statistics
import warnings

import numpy as np
import pyro
import torch

from benchmarks.measure import table
from benchmarks.posteriors import GUIDES, HELD_ASIDE, TUNED, Regression, best_guide, guide_moments
from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning
from pyro_amp.optim import Adam

CEILING, RATES, SEEDS = 600_000, (0.01, 0.1), range(5)
CONSTANT_RATES = (0.01, 0.003, 0.001, 0.0003, 0.0001, 0.00003)
PATIENCE = 2.5  # A constant rate gets this many times the steps that `until_converged` took.


class Problem:
    def __init__(self, model: Regression, guide: str) -> None:
        self.model, self.guide = model, guide
        self.mean, self.sd = best_guide(model, guide == "full-rank")
        self.posterior_sd = best_guide(model, True)[1]

    def start(self, rate: float, seed: int) -> SVI:
        pyro.clear_param_store()
        pyro.set_rng_seed(seed)
        guide = GUIDES[self.guide](self.model)
        return SVI(self.model, guide, Adam({"lr": rate}), AmpTraceELBO(compile=True))

    def errors(self, svi: SVI) -> tuple[float, float]:
        """The worst mean's, in posterior sds, and the worst sd's, as a fraction."""
        mean, sd = guide_moments(self.model, svi.guide)
        offsets = (mean - self.mean) / self.posterior_sd
        return offsets.abs().max().item(), (sd / self.sd - 1).abs().max().item()

    def converge(self, rate: float, seed: int) -> tuple[bool, int, float, float]:
        svi = self.start(rate, seed)
        svi.fit(CEILING, until_converged=True, progress=False)
        return svi.report.reason == "converged", svi.report.steps, *self.errors(svi)

    def steps_at_best_constant_rate(self, limit: float) -> float:
        """Until nine of ten checks in a row, each 5% later than the last, are within 0.1."""
        best = math.inf
        for rate in CONSTANT_RATES:
            svi, checks = self.start(rate, seed=0), []
            for steps in (round(500 * 1.05**power) for power in itertools.count()):
                hopeful = [at for at, is_near in checks[-9:] if is_near]
                if min([*hopeful, steps]) > min(best, limit):
                    break
                svi.fit(steps - svi.steps_taken, progress=False)
                checks.append((steps, max(self.errors(svi)) < 0.1))
                if len(checks) >= 10 and sum(is_near for _, is_near in checks[-10:]) >= 9:
                    best = min(best, next(at for at, is_near in checks[-10:] if is_near))
                    break
        return best


def _section(title: str, models: dict[str, Regression]) -> None:
    rows, everything, ratios = [], [], []
    for (name, model), guide in itertools.product(models.items(), GUIDES):
        problem = Problem(model, guide)
        runs = [problem.converge(rate, seed) for rate in RATES for seed in SEEDS]
        stopped = [run for run in runs if run[0]]
        steps = statistics.median(run[1] for run in runs)
        constant = problem.steps_at_best_constant_rate(limit := PATIENCE * steps)
        worst = [f"{max((run[i] for run in stopped), default=math.nan):.3f}" for i in (2, 3)]
        needed = f"{constant:,}" if constant <= limit else f"over {limit:,.0f}"
        rows.append([name, guide, f"{len(stopped)}/{len(runs)}", *worst, f"{steps:,.0f}", needed])
        everything += runs
        ratios.append(steps / min(constant, limit))
    header = "Model", "Guide", "Stopped", "Worst mean", "Worst sd", "Steps", "Best constant rate"
    table(title, header, rows)
    stopped = [run for run in everything if run[0]]
    print(
        f"\n{len(stopped)} of {len(everything)} runs stopped, and "
        f"{sum(max(run[2:]) > 0.1 for run in stopped)} of those were off by more than 0.1. The "
        f"median ratio of steps is at most {statistics.median(ratios):.2f}."
    )


def regressions() -> None:
    with warnings.catch_warnings(action="ignore", category=PyroAmpWarning):
        _section("until_converged, on the models that it was tuned on", TUNED)
        _section("until_converged, on models held aside", HELD_ASIDE)


def cell2location(spots: int = 50, genes: int = 100, types: int = 5, epochs: int = 30_000) -> None:
    """Against cell2location's own advice: 30,000 epochs of Adam at 0.002."""
    try:
        from benchmarks.cell2location_workload import workload
    except ImportError:
        print("\ncell2location is not installed here: run `make bench-cell2location`.")
        return
    torch.set_num_threads(1)

    def run(rate: float, seed: int, steps: int, **options: bool) -> tuple:
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        model, guide, args = workload(spots=spots, genes=genes, types=types)
        pyro.set_rng_seed(seed)
        svi = SVI(model, guide, Adam({"lr": rate}), AmpTraceELBO(compile=True))
        with warnings.catch_warnings(action="ignore", category=PyroAmpWarning):
            svi.fit(steps, args, progress=False, **options)
        pyro.set_rng_seed(0)
        loss = statistics.mean(svi.evaluate_loss(*args) for _ in range(100))
        return svi, guide.median()["w_sf"].cpu().numpy().ravel(), loss

    rows, reference = [], None
    for label, rate, seed, steps, options in (
        ("constant", 0.002, 1, epochs, {}),
        ("constant, another seed", 0.002, 2, epochs, {}),
        ("until_converged", 0.002, 1, epochs, {"until_converged": True}),
        ("until_converged", 0.02, 1, epochs, {"until_converged": True}),
        ("until_converged", 0.02, 1, epochs // 5, {"until_converged": True}),
    ):
        svi, found, loss = run(rate, seed, steps, **options)
        reference = found if reference is None else reference
        report, difference = svi.report, np.linalg.norm(found - reference)
        end = f"{report.steps:,}", report.reason, f"{loss:,.1f}"
        agreement = np.corrcoef(found, reference)[0, 1], difference / np.linalg.norm(reference)
        rows.append([label, rate, *end, f"{agreement[0]:.5f}", f"{agreement[1]:.3f}"])
    header = "Run", "Rate", "Steps", "Ended by", "Loss", "Correlation", "Relative difference"
    table(f"Abundances of cell2location, {spots} spots and {genes} genes", header, rows)
