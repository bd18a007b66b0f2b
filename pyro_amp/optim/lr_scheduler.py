"""Learning-rate schedules for parameters that appear while a model runs."""

from collections.abc import Callable
from typing import Any

import pyro.optim
from torch import Tensor

from pyro_amp.optim.amp_optim import AmpOptim, OptimArgs
from pyro_amp.optim.arguments import check_constructor_keys
from pyro_amp.optim.skips import MAX_CONSECUTIVE_SKIPS
from pyro_amp.optim.state import OptimObj


class PyroLRScheduler(AmpOptim, pyro.optim.PyroLRScheduler):
    """An `AmpOptim` that gives each parameter a torch scheduler.

    `optim_args` holds the torch class under "optimizer", its options under "optim_args", and the
    scheduler's options beside them.
    """

    def __init__(
        self,
        scheduler_constructor: Callable,
        optim_args: dict[str, Any],
        clip_args: OptimArgs | None = None,
        *,
        max_consecutive_skips: int | None = MAX_CONSECUTIVE_SKIPS,
        row_wise: bool = False,
    ) -> None:
        if not isinstance(optim_args, dict) or not {"optimizer", "optim_args"} <= optim_args.keys():
            raise ValueError(
                "A scheduler takes a dict with the keys 'optimizer' and 'optim_args', such as "
                "{'optimizer': torch.optim.Adam, 'optim_args': {'lr': 0.01}, 'gamma': 0.9}."
            )
        self.pt_scheduler_constructor = scheduler_constructor
        self.kwargs = dict(optim_args)
        optimizer, options = self.kwargs.pop("optimizer"), self.kwargs.pop("optim_args")
        if getattr(optimizer, "__module__", "").startswith(
            ("pyro_amp.optim", "pyro.optim.pytorch")
        ):
            raise TypeError("'optimizer' must be a torch class, such as torch.optim.Adam.")
        check_constructor_keys(scheduler_constructor, self.kwargs)
        super().__init__(
            optimizer,
            options,
            clip_args,
            max_consecutive_skips=max_consecutive_skips,
            row_wise=row_wise,
        )

    def _get_optim(self, params: Tensor) -> OptimObj:  # type: ignore[override]
        return self.pt_scheduler_constructor(super()._get_optim(params), **self.kwargs)

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Advance every parameter's schedule. Takes what the torch scheduler's `step` takes."""
        detached = [entry.optim_obj for entry in self.registry.detached.values()]
        for scheduler in [*self.optim_objs.values(), *detached]:
            scheduler.step(*args, **kwargs)
        self.registry.defer_schedule_step(args, kwargs)
