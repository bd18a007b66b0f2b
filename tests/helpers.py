import os
import subprocess
import sys
from pathlib import Path

import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO

from pyro_amp import materialize

ROOT = Path(__file__).parent.parent
LOW = [torch.bfloat16, torch.float16]
OLD_PYRO = pyro.__version__.startswith("1.9.1")


def exhaustive(*values):
    """A case of a parametrized test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def store():
    return dict(pyro.get_param_store().named_parameters())


def values():
    return {name: param.detach().clone() for name, param in store().items()}


def loss_and_grads(elbo, model, guide, *args, seed=1, **kwargs):
    """One step's loss and gradients by name, on the noise of `seed`."""
    for param in store().values():
        param.grad = None
    pyro.set_rng_seed(seed)
    loss = elbo.loss_and_grads(model, guide, *args, **kwargs)
    return loss, {name: p.grad.clone() for name, p in store().items() if p.grad is not None}


def relative_error(actual, expected):
    """Over all tensors together."""
    assert actual.keys() == expected.keys()
    assert expected
    difference = torch.cat([(actual[k] - expected[k]).flatten().double() for k in expected])
    size = torch.cat([v.flatten().double() for v in expected.values()]).norm()
    return (difference.norm() / size).item()


def assert_matches_stock(elbo, model, guide, *args, stock=None, tolerance=1e-5, seed=1, **kwargs):
    stock = stock or Trace_ELBO()
    materialize(model, guide, args, kwargs)
    expected_loss, expected = loss_and_grads(stock, model, guide, *args, seed=seed, **kwargs)
    loss, grads = loss_and_grads(elbo, model, guide, *args, seed=seed, **kwargs)
    assert abs(loss - expected_loss) <= tolerance * max(abs(expected_loss), 1)
    assert relative_error(grads, expected) <= tolerance
    return grads, expected


def no_guide(*args, **kwargs):
    pass


def environment(**extra):
    path = os.pathsep.join(
        filter(None, [extra.pop("first", None), str(ROOT), os.getenv("PYTHONPATH")])
    )
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **extra}


def run_python(*arguments, cwd=ROOT, timeout=500, **extra):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**extra),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    return result.stdout
