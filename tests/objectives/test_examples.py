"""Programs as people write them compile as they stand, and follow stock Pyro's run."""

import pyro
import pytest
import torch

import pyro_amp
from tests.helpers import exhaustive, relative_error, values
from tests.zoo import EXAMPLES

QUICK_IN_C = {"ragged_hmm", "topic_model", "mixture_with_baselines", "sparse_gp", "custom_loss"}


def run(name, is_ours):
    """The losses, how far the parameters have moved since the first step, and the loss object."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    program = EXAMPLES[name]()
    loss = program.our_loss(compile="strict") if is_ours else program.loss()
    runner, library = (pyro_amp.SVI, pyro_amp.optim) if is_ours else (pyro.infer.SVI, pyro.optim)
    svi = runner(program.model, program.guide, library.SGD({"lr": 1e-3}), loss)
    losses, start = [svi.step(*program.args)], values()
    losses += [svi.step(*program.args) for _ in range(5)]
    moved = {key: value - start[key] for key, value in values().items()}
    averages = {key: moved.pop(key) for key in list(moved) if "baseline" in key}
    return losses, moved, averages, loss


def follows_stock(name, backend):
    expected_losses, expected, expected_averages, _ = run(name, is_ours=False)
    losses, moved, averages, loss = run(name, is_ours=True)
    assert max(step.abs().max() for step in expected.values()) > 1e-3
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert relative_error(moved, expected) < 1e-3
    torch.testing.assert_close(averages, expected_averages, rtol=1e-3, atol=1e-4)
    assert (loss.compile_status.backend, loss.compile_status.compilations) == (backend, 1)


@pytest.mark.parametrize("name", [exhaustive(n) if n in QUICK_IN_C else n for n in EXAMPLES])
def test_in_replay(name, no_inductor):
    follows_stock(name, "replay")


@pytest.mark.parametrize("name", [n if n in QUICK_IN_C else exhaustive(n) for n in EXAMPLES])
def test_in_c(name, c_backend):
    follows_stock(name, "c")
