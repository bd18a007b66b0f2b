"""Regressions that are hard for SVI in different ways, and the best that a guide can do on each."""

import functools
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from torch import Tensor

GUIDES = {"mean-field": AutoNormal, "full-rank": AutoMultivariateNormal}


@dataclass(eq=False)
class Regression:
    """A Pyro model. Its latents are weights, the log of the noise, and effects of groups."""

    x: Tensor
    y: Tensor
    family: str = "normal"
    prior_sd: float = 10.0
    batch_size: int | None = None
    groups: Tensor | None = None

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"weight": self.x.shape[1], "log_noise": int(self.family == "normal")}
        if self.groups is not None:
            sizes.update(log_spread=1, effect=int(self.groups.max()) + 1)
        return {name: size for name, size in sizes.items() if size}

    def __call__(self) -> None:
        def latent(name: str, sd: Tensor | float) -> Tensor:
            zeros = self.x.new_zeros(self.sizes[name])
            return pyro.sample(name, dist.Normal(zeros, sd).to_event(1))

        weight = latent("weight", self.prior_sd)
        noise = latent("log_noise", 2.0).exp() if self.family == "normal" else None
        if self.groups is not None:
            effect = latent("effect", latent("log_spread", 1.0).exp())
        with pyro.plate("rows", len(self.y), self.batch_size, dim=-1) as rows:
            mean = (weight * self.x[rows]).sum(-1)
            if self.groups is not None:
                mean = mean + effect[..., self.groups[rows]].reshape(mean.shape)
            if noise is not None:
                likelihood = dist.Normal(mean, noise[..., 0])
            elif self.family == "logistic":
                likelihood = dist.Bernoulli(logits=mean)
            else:
                likelihood = dist.Poisson(mean.exp())
            pyro.sample("y", likelihood, obs=self.y[rows])

    def log_density(self, z: Tensor) -> Tensor:
        """Of all rows in float64, summed over a batch of flat latents."""
        whole = Regression(
            self.x.double(), self.y.double(), self.family, self.prior_sd, None, self.groups
        )
        values = dict(zip(self.sizes, z[:, None].split(list(self.sizes.values()), -1)))
        return poutine.trace(poutine.condition(whole, values)).get_trace().log_prob_sum()


@functools.cache
def best_guide(model: Regression, is_full_rank: bool, draws: int = 2048) -> tuple[Tensor, Tensor]:
    """The means and sds of the best Normal guide, by Newton's method on fixed draws."""
    size = sum(model.sizes.values())
    noise = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(draws // 2)
    noise = torch.special.ndtri(noise.double().clamp(1e-9, 1 - 1e-9))
    noise = torch.cat([noise, -noise])
    noise = noise @ torch.linalg.inv(torch.linalg.cholesky(noise.T @ noise / draws)).T
    mean = torch.zeros(size, dtype=torch.float64)
    mean[: model.x.shape[1]] = _rough_weights(model)
    if model.family == "normal":
        residuals = model.y - model.x.double() @ mean[: model.x.shape[1]]
        mean[model.x.shape[1]] = residuals.std().log()
    precision = torch.full_like(mean, 10.0)
    precision[: model.x.shape[1]] = 100 * model.x.square().sum(0)
    precision = precision.diag()
    for _ in range(500):
        used = precision if is_full_rank else precision.diag().diag()
        root = torch.linalg.cholesky(torch.linalg.inv(used))
        z = (mean + noise @ root.T).requires_grad_()
        (slopes,) = torch.autograd.grad(-model.log_density(z), z)
        curvature = slopes.T @ noise / draws @ torch.linalg.inv(root)  # Stein's identity.
        values, vectors = torch.linalg.eigh((curvature + curvature.T) / 2)
        curvature = vectors * values.abs() @ vectors.T
        move = torch.linalg.solve(curvature, slopes.mean(0))
        change = (curvature.diag() / precision.diag()).log().abs().max()
        length = (move @ curvature @ move).sqrt()
        if max(length, change) < 1e-3:
            return mean, root.square().sum(1).sqrt()
        mean, precision = mean - move * min(0.5, 3 / length), (precision + curvature) / 2
    raise RuntimeError("The reference did not converge.")


def _rough_weights(model: Regression) -> Tensor:
    y = (model.y + 0.5).log() if model.family == "poisson" else model.y
    return torch.linalg.lstsq(model.x.double(), y.double()[:, None]).solution[:, 0]


def guide_moments(model: Regression, guide: torch.nn.Module) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        if isinstance(guide, AutoNormal):
            parts = guide.locs, guide.scales
            return tuple(torch.cat([getattr(part, name) for name in model.sizes]) for part in parts)
        posterior = guide.get_posterior()
        return posterior.mean, posterior.stddev


def _make(
    rows, weights, family="normal", scale=1.0, centre=0.0, correlation=0.0, noise=1.0, **options
):
    """The first weight is an intercept."""
    weights = torch.tensor(weights)
    own, shared = torch.randn(rows, len(weights) - 1), torch.randn(rows, 1)
    x = (1 - correlation) ** 0.5 * own + correlation**0.5 * shared
    x = torch.cat([torch.ones(rows, 1), x * torch.tensor(scale) + torch.tensor(centre)], 1)
    mean = x @ weights
    if count := options.pop("groups", None):
        options["groups"] = torch.arange(rows) % count
        mean = mean + torch.randn(count)[options["groups"]]
    if family == "normal":
        y = mean + noise * torch.randn(rows)
    else:
        y = torch.bernoulli(mean.sigmoid()) if family == "logistic" else torch.poisson(mean.exp())
    return Regression(x, y, family, **options)


def _build(**recipes) -> dict[str, Regression]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return {name: recipe() for name, recipe in recipes.items()}


# The rule behind `until_converged` was tuned on these,
TUNED = _build(
    standard=lambda: _make(100, [1.0, 2.0, -1.0, 0.5]),
    correlated=lambda: _make(100, [1.0, 2.0, -1.0, 0.5], correlation=0.98),
    badly_scaled=lambda: _make(100, [5.0, 10.0, -1.0, 0.03], scale=[0.1, 1.0, 100.0]),
    uncentred=lambda: _make(200, [26.0, 0.6], scale=15.0, centre=100.0, noise=18.0, prior_sd=100.0),
    subsampled=lambda: _make(1000, [1.0, 2.0, -1.0, 0.5], batch_size=50),
    logistic=lambda: _make(200, [0.5, 2.0, -1.0, 0.5, 0.0], "logistic", correlation=0.5),
    poisson=lambda: _make(100, [3.0, 0.5, -0.3], "poisson"),
    groups=lambda: _make(96, [1.0, 0.5], groups=12),
)
# and not on these.
HELD_ASIDE = _build(
    precise=lambda: _make(150, [-3.0, 8.0, 1.0], centre=[3.0, 0.0], noise=0.05),
    subsampled_logistic=lambda: _make(
        800, [-1.0, 1.0, -0.5, 0.1], "logistic", [1.0, 1.0, 10.0], correlation=0.8, batch_size=80
    ),
    poisson_groups=lambda: _make(120, [1.0, 0.3, -0.2], "poisson", groups=20),
    wide=lambda: _make(120, [0.3 * k - 2 for k in range(16)], correlation=0.9, noise=2.0),
)
