"""Turns a torch class into a function such as `Adam(optim_args, clip_args)`."""

from collections.abc import Callable
from typing import TypeVar

from pyro_amp.optim.amp_optim import AmpOptim, OptimArgs
from pyro_amp.optim.skips import MAX_CONSECUTIVE_SKIPS

Wrapper = TypeVar("Wrapper", bound=AmpOptim)


def factory(wrapper: Callable[..., Wrapper], wrapped: type) -> Callable[..., Wrapper]:
    def make(
        optim_args: OptimArgs,
        clip_args: OptimArgs | None = None,
        *,
        max_consecutive_skips: int | None = MAX_CONSECUTIVE_SKIPS,
        row_wise: bool = False,
    ) -> Wrapper:
        return wrapper(
            wrapped,
            optim_args,
            clip_args,
            max_consecutive_skips=max_consecutive_skips,
            row_wise=row_wise,
        )

    make.__module__ = "pyro_amp.optim"
    make.__name__ = make.__qualname__ = wrapped.__name__
    make.__doc__ = f"`{wrapped.__module__}.{wrapped.__name__}` for Pyro. See `{wrapper.__name__}`."
    return make
