"""Averaging gradients with Horovod, before an update that is whole or absent."""

from collections.abc import Iterable
from typing import Any

import pyro.optim
import torch
from torch import Tensor

from pyro_amp.optim.amp_optim import AmpOptim
from pyro_amp.optim.skips import MAX_CONSECUTIVE_SKIPS


class HorovodOptimizer(AmpOptim, pyro.optim.HorovodOptimizer):
    """Averages gradients over Horovod's workers, then updates as `pyro_optim` would.

    The average is what is checked and clipped, so a NaN on one worker makes all skip the step.
    `horovod_kwargs` go to `horovod.torch.DistributedOptimizer`.
    """

    def __init__(self, pyro_optim: pyro.optim.PyroOptim, **horovod_kwargs: Any) -> None:
        ours = pyro_optim if isinstance(pyro_optim, AmpOptim) else None
        if ours and ours.row_wise:
            raise ValueError("Horovod averages whole gradients. Turn row_wise off.")
        super().__init__(
            pyro_optim.pt_optim_constructor,  # type: ignore[arg-type]
            pyro_optim.pt_optim_args,
            pyro_optim.pt_clip_args,
            max_consecutive_skips=ours.skips.limit if ours else MAX_CONSECUTIVE_SKIPS,
        )
        self._horovod_kwargs = horovod_kwargs
        self._averagers: dict[Tensor, torch.optim.Optimizer] = {}

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        params = self._cache_for(params).params  # In name order, the same on every worker.
        for param in params:
            if param.requires_grad:
                if param not in self._averagers:
                    self._averagers[param] = self._averager(param)
                self._averagers[param].synchronize()  # type: ignore[attr-defined]
        super().__call__(params, *args, **kwargs)

    def _averager(self, param: Tensor) -> torch.optim.Optimizer:
        """Horovod averages only through an optimizer, so it gets one that is never stepped."""
        import horovod.torch as hvd

        if self._horovod_kwargs.get("op") == hvd.Adasum:
            raise ValueError(
                "op=Adasum combines updates, so there is no gradient to check before one. "
                "Use pyro.optim.HorovodOptimizer for it."
            )
        named = [(self.registry.names[param], param)]
        unused = torch.optim.SGD([param])
        return hvd.DistributedOptimizer(unused, named_parameters=named, **self._horovod_kwargs)

    def __getstate__(self) -> dict:
        return {**super().__getstate__(), "_averagers": {}}
