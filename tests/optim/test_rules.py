"""Each update rule is the optimizer's own `step`, and each fused kernel is its rule."""

import copy

import numpy as np
import pytest
import torch
from pyro.optim.clipped_adam import ClippedAdam
from torch.optim import SGD, Adam, AdamW

from pyro_amp.optim.kernels import KERNELS, StepCounts
from pyro_amp.optim.rules import RULES

CASES = [
    (Adam, {}),
    (Adam, {"weight_decay": 0.3, "amsgrad": True, "eps": 0.1}),
    (Adam, {"maximize": True, "betas": (0.5, 0.7)}),
    (AdamW, {"weight_decay": 0.3}),
    (ClippedAdam, {"clip_norm": 0.5, "lrd": 0.9, "weight_decay": 0.3, "eps": 0.1}),
    (SGD, {"weight_decay": 0.3, "maximize": True}),
    (SGD, {"momentum": 0.8, "dampening": 0.2}),
    (SGD, {"momentum": 0.8, "nesterov": True}),
]


def by_the_rule(optimizer, param, state):
    rule, group = RULES[type(optimizer)], optimizer.param_groups[0]
    (row,) = torch.from_numpy(rule.table(group, np.array([float(state.get("step", 0)) + 1])))
    moments = [state[name] for name in rule.moments(group)]
    rule.apply(group, rule.coefficients(*row), param, param.grad, moments)


def by_the_kernel(optimizer, param, state):
    kernel = KERNELS[type(optimizer)]
    assert kernel(optimizer.param_groups[0], [param], [param.grad], [state], StepCounts())


def by_its_own_step(optimizer, param, state):
    optimizer.step()


@pytest.mark.parametrize("other_way", [by_its_own_step, by_the_kernel])
@pytest.mark.parametrize("kind, options", CASES)
@torch.no_grad()
def test_an_update_follows_the_rule(kind, options, other_way):
    def updated(way):
        own = copy.deepcopy(optimizer)
        (param,) = own.param_groups[0]["params"]
        param.grad, state = gradient.clone(), own.state[param]
        way(own, param, state)
        return param, [state[name] for name in RULES[kind].moments(own.param_groups[0])]

    start = torch.randn(40, dtype=torch.float64)
    optimizer = kind([start], lr=0.1, **options)
    for _ in range(3):
        start.grad = torch.randn_like(start)
        optimizer.step()
    gradient = torch.randn_like(start)
    expected = updated(by_the_rule)
    assert not expected[0].equal(start)
    torch.testing.assert_close(updated(other_way), expected)


def test_every_rule_and_kernel_is_covered():
    assert RULES.keys() == KERNELS.keys() == {kind for kind, _ in CASES}
