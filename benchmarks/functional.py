"""What `functional_call` adds to a plain call."""

import torch
from torch import nn

import pyro_amp
from benchmarks.measure import Contender, duration, race, table, threads


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *_convolution(inputs, width, 1, 1),
            nn.ReLU(),
            *_convolution(width, width, 3, stride),
            nn.ReLU(),
            *_convolution(width, 4 * width, 1, 1),
        )
        self.skip = nn.Sequential(
            *(_convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else ())
        )

    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def _resnet50() -> nn.Module:
    layers, inputs = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)
    ).eval()


def _row(net: nn.Module, x: torch.Tensor, percent: int) -> list[str]:
    named = list(net.named_parameters())
    params = {name: p.detach().requires_grad_() for name, p in named[: len(named) * percent // 100]}
    steps = {
        "plain": lambda: net(x),
        "torch": lambda: torch.func.functional_call(net, params, (x,)),
        "ours": lambda: pyro_amp.functional_call(net, params, (x,)),
    }
    field = {name: Contender(lambda step=step: step) for name, step in steps.items()}
    plain, theirs, ours = race(field, rounds=41, seconds=0.02).values()
    return [
        f"{percent}%",
        duration(plain),
        *(f"{(t - plain) * 1e3:+.2f} ms" for t in (theirs, ours)),
        f"{(ours - plain) / (theirs - plain):.2f}",
    ]


def overhead() -> None:
    networks = {
        "ResNet-50": (_resnet50(), torch.randn(1, 3, 32, 32)),
        "80 x `Linear(8, 8)`": (
            nn.Sequential(*(nn.Linear(8, 8) for _ in range(80))),
            torch.randn(1, 8),
        ),
    }
    with threads(1):
        rows = [
            [name, *_row(*pair, percent)]
            for name, pair in networks.items()
            for percent in range(0, 101, 25)
        ]
    table(
        "`functional_call`, one thread",
        ["network", "passed", "plain call", "torch's adds", "ours adds", "ratio"],
        rows,
    )
