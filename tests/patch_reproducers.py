"""One check for each patch, using Pyro alone. As a script, tries each on a list of Pyro trees."""

import gc
import math
import os
import pickle
import sys
import warnings
import weakref

import torch
from torch.distributions.constraints import positive


def leaf(pyro, name, grad=1.0):
    param = pyro.param(name, lambda: torch.zeros(1)).unconstrained()
    param.grad = None if grad is None else torch.full((1,), grad)
    return param


def ordered_params(pyro):
    names, seen = [f"p{index:02}" for index in range(30)], []

    def model():
        pyro.factor("f", sum(pyro.param(name, torch.zeros(())) for name in reversed(names)))

    optim = pyro.optim.SGD(lambda name: seen.append(name) or {})
    pyro.infer.SVI(model, lambda: None, optim, pyro.infer.Trace_ELBO()).step()
    assert seen == names


def scheduler_keeps_args(pyro):
    options = {"optimizer": torch.optim.SGD, "optim_args": {}, "gamma": 0.5}
    pyro.optim.ExponentialLR(options)
    assert len(options) == 3


def clip_missing_and_sparse(pyro):
    sparse = leaf(pyro, "sparse", 5.0)
    sparse.grad = sparse.grad.to_sparse()
    pyro.optim.SGD({"lr": 1.0}, {"clip_norm": 2.0, "clip_value": 3.0})(
        [leaf(pyro, "none", None), sparse]
    )
    assert abs(sparse.item() + 2) < 1e-5


def frozen_params_stop(pyro):
    optim, param = pyro.optim.SGD({"lr": 1.0, "momentum": 0.5}), leaf(pyro, "p")
    optim([param])
    optim([param.requires_grad_(False)])
    assert param == -1


def state_round_trips(pyro):
    optim = pyro.optim.Adam({}, {"clip_norm": 1.0})
    optim([leaf(pyro, "p")])
    twin = pickle.loads(pickle.dumps(optim))
    optim([leaf(pyro, "p")])
    optim.set_state(twin.get_state())
    optim([leaf(pyro, "p")])
    assert optim.get_state()["p"]["state"][0]["step"] == 2


def scaled_module(pyro):
    class Scaled(pyro.nn.PyroModule):
        def forward(self):
            return self.scale * self.gain * self.inner(torch.ones(1))[0]

    module = Scaled()
    module.scale = pyro.nn.PyroParam(torch.ones(()), positive)
    module.gain, module.inner = (
        torch.nn.Parameter(torch.ones(())),
        torch.nn.Linear(1, 1, bias=False),
    )
    return module


def name_local_params(pyro):
    with pyro.settings.context(module_local_params=True):
        module, optim = scaled_module(pyro), pyro.optim.Adam({})
        module().backward()
        optim(module.parameters())
    assert set(optim.get_state()) == {"scale", "gain", "inner$$$weight"}


def release_dead_params(pyro):
    optim = pyro.optim.Adam({})
    optim([leaf(pyro, "p")])
    dead = weakref.ref(leaf(pyro, "p"))
    pyro.clear_param_store()
    optim([leaf(pyro, "q")])
    gc.collect()
    assert dead() is None


def new_param_hooks(pyro):
    optim, seen = pyro.optim.SGD({"lr": 1.0}), []
    optim([leaf(pyro, "z")])
    handle = optim.register_param_hook(lambda name, param: seen.append((name, param.item())))
    optim.set_state(optim.get_state())
    optim([leaf(pyro, name) for name in "zba"])
    handle.remove()
    optim([leaf(pyro, "c")])
    assert seen == [("z", -1), ("a", 0), ("b", 0)]


def grad_scaler(pyro):
    optim, scaler = pyro.optim.SGD({"lr": 1.0}, {"clip_value": 2.0}), torch.amp.GradScaler("cpu")
    for slope in (math.inf, 3.0):
        good, bad, unused = (leaf(pyro, name, None) for name in ("good", "bad", "unused"))
        scaler.scale(good + bad * slope).backward()
        optim([good, bad, unused], grad_scaler=scaler)
        scaler.update()
    assert (good, bad) == (-1, -2)


def stateless_overrides(pyro):
    module = scaled_module(pyro)
    for _ in range(2):  # Before the module has run, and after.
        gain = torch.nn.Parameter(torch.tensor(2.0))
        params = {
            "scale_unconstrained": torch.tensor(3.0).log(),
            "gain": gain,
            "inner.weight": torch.ones(1, 1),
        }
        assert abs(torch.func.functional_call(module, params) - 6) < 1e-5
        grads = torch.func.grad(lambda p: torch.func.functional_call(module, p))(params)
        assert abs(grads["scale_unconstrained"] - 6) < 1e-5
        module()
        assert {p for _, p in pyro.get_param_store().named_parameters()} == set(module.parameters())


def passes(tree, name):
    """In a child, since each tree needs its own import of Pyro."""
    if not (child := os.fork()):
        sys.path.insert(0, tree)
        import pyro

        try:
            assert pyro.__file__.startswith(tree)
            warnings.simplefilter("ignore")
            globals()[name](pyro)
        except Exception:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  Optimizers import it; do so once for all children.

    for pair in sys.argv[1:]:
        print(passes(*pair.rsplit(":", 1)))
