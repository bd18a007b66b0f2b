"""Arguments that differ between the steps of a block."""

from collections.abc import Mapping

from pyro_amp.jit import Feed


def first_arguments(args: tuple, kwargs: Mapping) -> tuple[tuple, Mapping]:
    """Those of the block's first step, with each `Feed` replaced by its value there."""
    values = [x.first if type(x) is Feed else x for x in (*args, *kwargs.values())]
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :]))
