"""Where Pyro silently trains the wrong thing, our ELBOs say so once."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule
from torch import nn

from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning, materialize, optim


def train(model, guide, *args, compile=False):
    svi = SVI(model, guide, optim.Adam({"lr": 0.1}), AmpTraceELBO(2, compile=compile))
    for _ in range(3):
        svi.step(*args)


def around(layer):
    def model(x):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        pyro.sample("y", dist.Normal(layer(x), noise).to_event(2), obs=x[:, :1])

    return model, AutoNormal(model), torch.randn(8, 2)


@pytest.mark.parametrize("compile", [False, "strict"])
def test_a_frozen_weight_of_a_pyro_module(compile, no_inductor):
    layer = PyroModule[nn.Linear](2, 1)
    layer.weight.requires_grad_(False)
    with pytest.warns(PyroAmpWarning, match="frozen 'model.layer.weight':") as caught:
        train(*around(layer), compile=compile)
    assert len(caught) == 1


@pytest.mark.parametrize("kind", [nn.Linear, PyroModule[nn.Linear]])
def test_the_advice_keeps_the_weight_frozen(kind):
    model, guide, x = around(layer := kind(2, 1))
    if isinstance(layer, PyroModule):
        materialize(model, guide, (x,))
    before = layer.weight.requires_grad_(False).clone()
    train(model, guide, x)
    assert layer.weight.equal(before)


def cells(rows, x):
    with pyro.plate("cells", 100, subsample=rows):
        pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=x)


def guide_of(plate):
    def guide(rows, x):
        with plate(rows) as drawn:
            pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(100))[drawn], 1.0))

    return guide


@pytest.mark.parametrize("is_auto", [False, True])
def test_a_guide_that_draws_its_own_rows(is_auto):
    own = guide_of(lambda rows: pyro.plate("cells", 100, subsample_size=10))
    with pytest.warns(PyroAmpWarning, match="plate 'cells' has other rows") as caught:
        train(cells, AutoNormal(cells) if is_auto else own, torch.arange(10), torch.randn(10))
    assert len(caught) == 1


def test_equal_rows_and_rows_left_to_the_guide_are_fine(recwarn):
    same = guide_of(lambda rows: pyro.plate("cells", 100, subsample=rows.clone()))
    train(cells, same, torch.arange(10), torch.randn(10))
    own = guide_of(lambda rows: pyro.plate("cells", 100, subsample_size=10))
    train(cells, own, None, torch.randn(10))
    assert not recwarn
