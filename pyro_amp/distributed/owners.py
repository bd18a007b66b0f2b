"""Dividing the optimizer state of global parameters among the ranks."""

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_amp.distributed.layout import Layout
from pyro_amp.optim import AmpOptim
from pyro_amp.optim.state import moments_of
from pyro_amp.train.group import Group

_WORTH_DIVIDING = 2**24  # Bytes of global parameters. Sending them costs a second collective.


class Owners:
    """Gives global parameters an owner: the one rank that keeps their state and updates them.

    Unless `may_divide`, only parameters whose optimizer state some ranks lack get one.
    """

    def __init__(self, group: Group, layout: Layout, may_divide: bool) -> None:
        self._group, self._layout, self._may_divide = group, layout, may_divide
        self.by_name: dict[str, int] = {}
        self.elsewhere: frozenset[int] = frozenset()  # The ids of those that others own.

    def assign(self, optim: PyroOptim) -> None:
        """Find owners for new parameters, largest first, so that the ranks' loads are even."""
        group, layout = self._group, self._layout
        if group.size == 1 or not isinstance(optim, AmpOptim):
            return
        shared = {name: p for name, p in layout.params.items() if name not in layout.local_axes}
        self.by_name = {name: rank for name, rank in self.by_name.items() if name in shared}
        is_large = sum(param.nbytes for param in shared.values()) >= _WORTH_DIVIDING
        divides = self._may_divide and is_large and not optim.row_wise  # Owners send every row.
        loads = [0] * group.size
        for name, rank in self.by_name.items():
            loads[rank] += shared[name].nbytes
        # An optimizer that served an earlier run has its state divided already.
        states = optim.registry.get_state()
        held = group.exchange({name for name, state in states.items() if moments_of(state)})
        for name in sorted(shared.keys() - self.by_name, key=lambda n: (-shared[n].nbytes, n)):
            holders = [rank for rank in range(group.size) if name in held[rank]]
            if divides or 0 < len(holders) < group.size:
                owner = self.by_name[name] = min(
                    holders or range(group.size), key=loads.__getitem__
                )
                loads[owner] += shared[name].nbytes
        self.elsewhere = frozenset(
            id(shared[name]) for name, rank in self.by_name.items() if rank != group.rank
        )

    def own_names(self) -> set[str]:
        return {name for name, rank in self.by_name.items() if rank == self._group.rank}

    def share_values(self, updated: dict[str, Tensor]) -> None:
        """Send each updated parameter from its owner to the other ranks."""
        params = [param for name, param in updated.items() if name in self.by_name]
        # Adding zeros is exact, and takes one collective where broadcasts take one for each rank.
        for dtype in dict.fromkeys(param.dtype for param in params):
            alike, device = [p for p in params if p.dtype is dtype], self._group.device
            parts = [torch.zeros_like(p) if id(p) in self.elsewhere else p.data for p in alike]
            flat = self._group.sum(torch.cat([part.to(device).reshape(-1) for part in parts]))
            for param, value in zip(alike, flat.split([p.numel() for p in alike])):
                param.detach().copy_(value.view(param.shape))
