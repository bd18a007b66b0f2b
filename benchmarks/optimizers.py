"""One update of many 10x10 tensors."""

import time

import pyro
import torch

import pyro_amp
from benchmarks.measure import Contender, duration, race, table, threads


def _params(count: int) -> list[torch.Tensor]:
    params = [pyro.param(f"p{i}", torch.randn(10, 10)).unconstrained() for i in range(count)]
    for param in params:
        param.grad = torch.randn(10, 10)
    return params


def _pyro_style(library: object, name: str, options: dict, count: int = 1000) -> Contender:
    def build():
        params, optim = _params(count), getattr(library, name)(options)
        return lambda: optim(params)

    return Contender(build)


def _fused(count: int) -> Contender:
    return Contender(lambda: torch.optim.Adam(_params(count), fused=True).step)


def speed() -> None:
    rows = []
    with threads(1):
        for name, options in [
            ("Adam", {}),
            ("SGD", {"momentum": 0.9}),
            ("ClippedAdam", {"lrd": 0.9999}),
        ]:
            field = {
                lib.__name__: _pyro_style(lib, name, options)
                for lib in (pyro.optim, pyro_amp.optim)
            }
            stock, ours = race(field).values()
            rows.append([f"`{name}({options})`", duration(stock), f"{stock / ours:.1f}x"])
        header = ["optimizer", "Pyro", "speed-up"]
        table("Optimizers, 1,000 tensors, one thread", header, rows)
        sizes = (100, 1000, 10_000)
        makers = {
            "ours": lambda n: _pyro_style(pyro_amp.optim, "Adam", {}, n),
            "torch's `fused=True`": _fused,
        }
        times = race({(name, n): make(n) for name, make in makers.items() for n in sizes})
        table(
            "Adam's time for each tensor, as tensors grow",
            ["tensors", *(f"{n:,}" for n in sizes)],
            [[name, *(f"{times[name, n] / n * 1e6:.1f} µs" for n in sizes)] for name in makers],
        )


def against_torch_compile() -> None:
    with threads(1), torch._inductor.utils.fresh_cache():
        start = time.perf_counter()
        compiled = Contender(lambda: torch.compile(torch.optim.Adam(_params(200)).step))
        waited = time.perf_counter() - start
        times = race({"compiled": compiled, "ours": _pyro_style(pyro_amp.optim, "Adam", {}, 200)})
    rows = [
        ["`torch.compile`", duration(times["compiled"]), duration(waited)],
        ["ours", duration(times["ours"]), "none"],
    ]
    table("Adam, 200 tensors, one thread", ["optimizer", "step", "compile time"], rows)
