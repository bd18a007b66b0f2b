"""Diagnose a fit, try a better guide, and compare both with NUTS. Needs `pyro_amp[nuts]`."""

import argparse

import arviz
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

import pyro_amp


def model(x, y):
    with pyro.plate("predictors", x.shape[1]):
        weight = pyro.sample("weight", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weight, 1.0), obs=y)


def fit(guide_type, data):
    guide = guide_type(model)
    adam = pyro_amp.optim.ClippedAdam({"lr": 0.05, "lrd": 0.999})
    pyro_amp.SVI(model, guide, adam, pyro_amp.AmpTraceELBO()).fit(5000, data)
    return guide


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="trust.png", help="where to save the comparison")
    path = parser.parse_args().plot
    pyro.set_rng_seed(0)
    x = torch.randn(100, 1) + 0.3 * torch.randn(100, 3)  # Three correlated predictors.
    data = x, x @ torch.tensor([1.0, -1.0, 0.5]) + torch.randn(100)

    results = {}
    for guide_type in AutoNormal, AutoMultivariateNormal:
        guide = fit(guide_type, data)
        print(f"{guide_type.__name__}:\n{pyro_amp.diagnose(model, guide, data)}\n")
        results[guide_type.__name__] = pyro_amp.to_arviz(model, guide, data)
    results["NUTS"] = pyro_amp.nuts(model, data, guide=guide)

    for name, result in results.items():
        sds = result.posterior["weight"].std(("chain", "draw")).values
        print(f"{name:>22}: the weights' sds are {', '.join(f'{sd:.2f}' for sd in sds)}")
    axes = arviz.plot_forest(list(results.values()), model_names=list(results), combined=True)
    axes[0].figure.savefig(path, bbox_inches="tight")
    print(f"The intervals are in {path}.")


if __name__ == "__main__":
    main()
