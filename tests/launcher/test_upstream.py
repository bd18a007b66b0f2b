"""What the launcher assumes of Pyro's private names. test_command.py covers Python's."""

import pyro
import pytest
import torch
from pyro.optim import SGD, StepLR

from pyro_amp.launcher import _upstream as upstream
from pyro_amp.launcher.patches import TESTED_PYRO
from pyro_amp.optim.batches import new_optimizer


def test_this_pyro_is_among_the_tested():
    assert pyro.__version__ in TESTED_PYRO


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_parameter_is_admitted_as_pyro_admits_it(is_scheduled):
    def make():
        schedule = {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.1}, "step_size": 2}
        clip_args = {"clip_norm": 2, "clip_value": None}
        return StepLR(schedule, clip_args) if is_scheduled else SGD({"lr": 0.1}, clip_args)

    param, stock, ours = pyro.param("x", torch.ones(2)), make(), make()
    stock([param])
    upstream.admit_to_optim(ours, param, new_optimizer)
    assert ours.get_state() == stock.get_state()
    assert upstream.clip_limits(ours, param) == {"clip_norm": 2.0}
    ours.grad_clip[param] = lambda param: param.grad.zero_()
    assert upstream.clip_limits(ours, param) is None
