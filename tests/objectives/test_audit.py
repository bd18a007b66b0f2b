import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from benchmarks import workloads
from pyro_amp import audit, keep_float32, materialize
from tests.helpers import LOW, no_guide, store, values
from tests.train.runs import network
from tests.zoo import ZOO


def test_passes_the_vae():
    report = audit(*workloads.vae())
    assert report.ok and len(report.low_layers) == 6 and report.speedup > 0
    assert "is safe" in str(report)


@pytest.mark.parametrize("dtype", LOW)
def test_flags_a_coarse_output_until_its_advice_is_followed(dtype, device):
    net, x = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)), torch.randn(256, 64)
    nn.init.constant_(net[2].bias, 300.0)
    y = net(x).detach() + 0.05 * torch.randn(256, 64)

    def model():
        pyro.module("net", net)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(net(x), 0.05).to_event(1), obs=y)

    report = audit(model, no_guide, dtype=dtype)
    assert not report.ok and report.sites_at_risk == ["y"]
    assert "site 'y'" in str(report) and "keep_float32: model.net.2" in str(report)
    assert report.layers_to_keep == ["model.net.2"]
    keep_float32(net[2])
    assert audit(model, no_guide, dtype=dtype).ok


def test_flags_an_input_that_float16_cannot_hold():
    model, guide, _ = network()
    report = audit(model, guide, (torch.randn(128, 64) * 1e5,), dtype=torch.float16)
    assert not report.ok and report.layers_to_keep[0].endswith("net.0")


@pytest.mark.parametrize("name", ["eight_schools", "enumerated_mixture", "messenger_guide"])
def test_models_without_big_layers(name):
    report = audit(*ZOO[name]()[:3])
    assert report.ok and "changes nothing" in str(report)


def test_changes_nothing():
    model, guide, net = network()
    args = (torch.randn(128, 64),)
    materialize(model, guide, args)
    net[0].weight.grad = torch.ones(64, 64)

    def everything():
        grads = {name: p.grad for name, p in store().items()}
        return values(), [b.clone() for b in net.buffers()], torch.get_rng_state(), grads

    before = everything()
    audit(model, guide, args)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert (net[0].weight.grad == 1).all()
