"""The ways to take a step on a workload."""

from collections.abc import Callable

import pyro
import torch
from pyro.infer import JitTrace_ELBO, Trace_ELBO

import pyro_amp
from benchmarks.measure import Contender
from benchmarks.workloads import Workload

Builder = Callable[[], Workload]


def _contender(workload: Builder, runner: type, library: object, elbo: object) -> Contender:
    def build():
        model, guide, args = workload()
        svi = runner(model, guide, library.Adam({"lr": 1e-3}), elbo)
        return lambda: svi.step(*args)

    return Contender(build)


def stock(workload: Builder) -> Contender:
    return _contender(workload, pyro.infer.SVI, pyro.optim, Trace_ELBO())


def jit(workload: Builder) -> Contender:
    return _contender(workload, pyro.infer.SVI, pyro.optim, JitTrace_ELBO(ignore_jit_warnings=True))


class _Autocast(Trace_ELBO):
    def _get_trace(self, *args):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            return super()._get_trace(*args)


def plain_autocast(workload: Builder) -> Contender:
    """Unsafe, and with our optimizer: the speed to approach."""
    return _contender(workload, pyro.infer.SVI, pyro_amp.optim, _Autocast())


def ours(workload: Builder, runner: type = pyro.infer.SVI, **options) -> Contender:
    return _contender(workload, runner, pyro_amp.optim, pyro_amp.AmpTraceELBO(**options))


def compiled(workload: Builder, runner: type = pyro_amp.SVI, **options) -> Contender:
    """On the back end that a long run gets."""
    elbo = pyro_amp.AmpTraceELBO(compile="strict", **options)
    elbo.objective.expect(10**6)
    return _contender(workload, runner, pyro_amp.optim, elbo)
