"""Our optimizers among Horovod, torch's hooks and the rest of `pyro.optim`."""

import math
import pkgutil
import sys
from importlib import import_module
from types import SimpleNamespace

import pyro
import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pyro_amp import AmpOptim, PyroAmpWarning, optim
from tests.helpers import run_python
from tests.optim.test_optim import params


@pytest.mark.parametrize("name", [m.name for m in pkgutil.iter_modules(pyro.optim.__path__)])
def test_each_submodule_of_pyros_imports_with_its_names(name):
    theirs, ours = import_module(f"pyro.optim.{name}"), import_module(f"pyro_amp.optim.{name}")
    defined = [
        k for k, v in vars(theirs).items() if getattr(v, "__module__", "") == theirs.__name__
    ]
    assert getattr(optim, name) is ours
    assert {k for k in defined if not k.startswith("_")} <= vars(ours).keys()


def test_submodules_give_our_optimizers():
    from pyro_amp.optim.multi import PyroMultiOptimizer
    from pyro_amp.optim.pytorch_optimizers import SGD

    a = pyro.param("a", torch.zeros(2)).unconstrained()
    PyroMultiOptimizer(sgd := SGD({"lr": 0.5})).step(a.sum(), {"a": a})
    assert isinstance(sgd, AmpOptim) and a.tolist() == [-0.5, -0.5]


@pytest.mark.parametrize("when", ["pre", "post", "own"])
def test_a_step_hook_added_in_mid_run_fires_as_in_pyro(when):
    def calls(library):
        pyro.clear_param_store()
        sgd, leaves, seen = library.SGD({"lr": 1.0}), params("a", "b"), []
        sgd(leaves), sgd(leaves)
        register = {
            "pre": register_optimizer_step_pre_hook,
            "post": register_optimizer_step_post_hook,
            "own": sgd.optim_objs[leaves[1]].register_step_post_hook,
        }[when]

        def note(optimizer, *_):
            seen.append(optimizer.param_groups[0]["params"][0][0].item())

        with register(note):
            sgd(leaves), sgd(leaves)
        sgd(leaves)
        return seen, torch.cat(leaves).tolist()

    assert calls(optim) == calls(pyro.optim) and calls(optim)[0]


def test_lbfgs_asks_for_a_closure_and_takes_one():
    lbfgs, (a,) = AmpOptim(torch.optim.LBFGS, {}), params("a")
    with pytest.raises(TypeError, match="LBFGS must evaluate the loss.*materialize"):
        lbfgs([a])
    assert not a.any()

    def closure():
        a.grad = 2 * (a.detach() - 3)
        return (a - 3).square().sum().item()

    lbfgs([a], closure)
    assert a.tolist() == pytest.approx([3, 3])


@pytest.mark.slow
def test_training_and_saving_do_not_import_dynamo():
    script = """
import sys, pyro, torch, pyro_amp
def model():
    pyro.param("unused", torch.ones(()))
    pyro.factor("f", -pyro.param("p", torch.ones(())).square())
for name in ("Adam", "AdamW", "SGD", "ClippedAdam"):
    optim = getattr(pyro_amp.optim, name)({"lr": 0.1}, {"clip_norm": 5.0})
    svi = pyro_amp.SVI(model, lambda: None, optim, pyro_amp.AmpTraceELBO())
    assert svi.step() > svi.step() > svi.step()
    optim.set_state(optim.get_state())
    assert {type(o) for o in optim.optim_objs.values()} == {optim.pt_optim_constructor}
print("torch._dynamo" in sys.modules)
next(iter(optim.optim_objs.values())).add_param_group({"params": [torch.ones(1)]})
print("torch._dynamo" in sys.modules)
"""
    assert run_python("-c", script).split() == ["False", "True"]


class TestHorovod:
    @pytest.fixture
    def peer(self, monkeypatch):
        """Stands in for Horovod and for one other worker, whose gradients are given by name."""
        other = SimpleNamespace(grads={}, order=[])

        def distributed(optimizer, named_parameters, op="average"):
            ((name, param),) = named_parameters

            def synchronize():
                other.order.append(name)
                param.grad.add_(other.grads[name]).div_(2)

            return SimpleNamespace(synchronize=synchronize)

        module = SimpleNamespace(DistributedOptimizer=distributed, Adasum="adasum")
        monkeypatch.setitem(sys.modules, "horovod", SimpleNamespace(torch=module))
        monkeypatch.setitem(sys.modules, "horovod.torch", module)
        return other

    def test_the_average_is_clipped_and_applied(self, peer):
        sgd = optim.HorovodOptimizer(optim.SGD({"lr": 1.0}, {"clip_global_norm": 50**0.5 / 2}))
        peer.grads = {"a": 5.0, "b": 7.0}
        b, a = params("b", "a")
        sgd(iter([b, a]))
        assert (a[0].item(), b[0].item()) == pytest.approx((-1.5, -2)) and peer.order == ["a", "b"]

    @pytest.mark.parametrize("own, others", [(math.nan, 1.0), (1.0, math.nan)])
    def test_a_nan_on_either_worker_skips_the_step(self, peer, own, others):
        adam = optim.HorovodOptimizer(optim.Adam({}))
        peer.grads = {"a": 1.0, "b": others}
        leaves = params("a") + params("b", grad=own)
        with pytest.warns(PyroAmpWarning, match="Skipped an update.*'b'"):
            adam(leaves)
        assert not torch.cat(leaves).any() and peer.order == ["a", "b"]

    def test_adasum_is_refused(self, peer):
        with pytest.raises(ValueError, match="pyro.optim.HorovodOptimizer"):
            optim.HorovodOptimizer(optim.Adam({}), op="adasum")(params("a"))
