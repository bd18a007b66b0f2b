"""Draws and summaries of random models, with every autoguide.

For a long search, set the number of examples: `POSTERIOR_EXAMPLES=2000 pytest <this file>`.
"""

import os

import pyro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import autoguide
from torch.utils.data import DataLoader, TensorDataset

from pyro_amp import Minibatches, Predictive, summarize
from tests.posterior.comparing import smallest_p_value
from tests.posterior.random_models import GUIDES, programs

examples = settings(max_examples=int(os.environ.get("POSTERIOR_EXAMPLES", 12)))
COUNT = 500


def test_every_autoguide_is_among_them():
    bases = {"AutoGuide", "AutoContinuous", "AutoMessenger"}
    assert {name for name in autoguide.__all__ if name.startswith("Auto")} == {*GUIDES, *bases}


def arguments(program, predicts):
    """A Messenger guide would take a missing `y` for a new latent, in Pyro too."""
    rows, x, y = program.data()
    return rows, x, None if predicts and "Messenger" not in program.guide_kind else y


def stock_draws(program, guide, args):
    """By Pyro's `Predictive` on all rows, with Bayes' rule for an enumerated site."""

    def padded_guide(*args):
        guide(*args)
        with pyro.plate("room", 1):  # Or the draws would take the dimension of the model's rows.
            pyro.deterministic("padding", args[0][:1], event_dim=0)

    latents = pyro.infer.Predictive(padded_guide, num_samples=COUNT, parallel=True)(*args)
    latents = {k: v for k, v in latents.items() if k not in ("mean", "across", "y", "padding")}
    model = program.model(by_bayes_rule=True)
    return pyro.infer.Predictive(model, latents, return_sites=None, parallel=True)(*args)


@examples
@given(programs(), st.booleans())
def test_draws_have_the_distribution_of_pyros(program, predicts):
    (model, guide), args = program.fitted(), arguments(program, predicts)
    ours = Predictive(model, guide=guide, num_samples=COUNT, compile="strict")(*args)
    theirs = stock_draws(program, guide, args)
    assert {k: (v.numel(), v.dtype) for k, v in ours.items()} == {
        k: (v.numel(), v.dtype) for k, v in theirs.items()
    }
    assert smallest_p_value(ours, theirs) > 1e-8


LOADERS = {
    "in order": lambda data, size: list(zip(*(part.split(size) for part in data))),
    "minibatches": lambda data, size: Minibatches(*data[1:], batch_size=size),
    "shuffled": lambda data, size: DataLoader(TensorDataset(*data), size, shuffle=True),
}


@examples
@given(programs(in_batches=True), st.booleans(), st.sampled_from(list(LOADERS)))
def test_a_summary_by_batches_equals_the_whole(program, predicts, loader_kind):
    (model, guide), args = program.fitted(), arguments(program, predicts)
    loader = LOADERS[loader_kind]([arg for arg in args if arg is not None], -(-program.size // 2))
    whole = stock_draws(program, guide, args)
    names = [name for name in whole if name != "across" and (name != "y" or args[2] is None)]
    if program.across_rows:
        with pytest.raises(ValueError, match="'across' cannot be joined"):
            summarize(model, guide, loader=loader, num_samples=2)
    joined = summarize(model, guide, loader=loader, sites=names, num_samples=COUNT, quantiles=0.5)
    for name in names:
        mean, sd, (median,) = joined[name]
        draws, rounding = whole[name].reshape(COUNT, *mean.shape), 1e-4
        error = sd.hypot(draws.std(0)) / COUNT**0.5
        assert ((mean - draws.mean(0)).abs() <= 7 * error + rounding).all(), name
        for beyond in (draws < median - rounding, draws > median + rounding):
            assert beyond.float().mean(0).max() < 0.7, name
