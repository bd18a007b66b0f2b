"""Models whose posteriors have a closed form."""

import pyro
import pyro.distributions as dist
import torch


def regression(x, y):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weight, 1.0), obs=y)


def regression_data(rows=60):
    x = torch.randn(rows, 1) + 0.15 * torch.randn(rows, 3)
    return x, x @ torch.tensor([1.0, -1.0, 0.5]) + torch.randn(rows)


def regression_posterior(x, y):
    covariance = torch.linalg.inv(x.T @ x + torch.eye(x.shape[1]))
    return dist.MultivariateNormal(covariance @ x.T @ y, covariance)


def exact_loo(x, y):
    """Each point's log-density given the others."""
    precision = torch.linalg.inv((x @ x.T + torch.eye(len(x))).double())
    variance = 1 / precision.diag()
    return dist.Normal(0.0, variance.sqrt()).log_prob(precision @ y.double() * variance)


def guide_of(**sites):
    def guide(*args):
        for name, fn in sites.items():
            pyro.sample(name, fn)

    return guide


def mixture(y, means=(-2.0, 2.0), infer=None):
    share = pyro.sample("share", dist.Beta(2.0, 2.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(share), infer=dict(infer or {}))
        pyro.sample("y", dist.Normal(torch.tensor(means)[z.long()], 1.0), obs=y)


def marked_mixture(y):
    mixture(y, infer={"enumerate": "parallel"})


def mixture_likelihood(share, y):
    """A row for each share."""
    low, high = (dist.Normal(mean, 1.0).log_prob(y).exp() for mean in (-2.0, 2.0))
    return ((1 - share[:, None]) * low + share[:, None] * high).log()
