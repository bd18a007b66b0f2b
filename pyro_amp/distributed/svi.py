"""`DistributedSVI`."""

from collections.abc import Callable, Collection

import torch
from pyro.infer import ELBO
from pyro.optim import PyroOptim

from pyro_amp.distributed.stepper import DistributedStepper
from pyro_amp.train.group import Group
from pyro_amp.train.svi import SVI


class DistributedSVI(SVI):
    """`pyro_amp.SVI` over the ranks of a process group. Every rank must make every call.

    Each loss is that of the whole data. In `step_chunked` with `shard_plate`, a rank's chunks cover
    its own rows; without, the ranks may divide the chunks among them, or each go through all.

    Args:
        shard_plate: None for data-parallel training, in which each rank passes a minibatch of the
            whole data. Otherwise the plate of which each rank holds only its own rows, and their
            parameters.
        local_params: Names of parameters with an entry for each row of that plate, where Pyro
            cannot tell from `event_dim`.
        group: The process group, by default the whole world.
    """

    def __init__(
        self,
        model: Callable,
        guide: Callable,
        optim: PyroOptim,
        loss: ELBO | Callable,
        *,
        shard_plate: str | None = None,
        local_params: Collection[str] = (),
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(model, guide, optim, loss)
        names = (local_params,) if isinstance(local_params, str) else tuple(local_params)
        self._stepper = DistributedStepper(self._stepper.state, Group.of(group), shard_plate, names)
