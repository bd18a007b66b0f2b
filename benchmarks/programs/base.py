from collections.abc import Callable
from typing import Any, NamedTuple

from pyro.infer import Trace_ELBO


class Program(NamedTuple):
    model: Callable
    guide: Callable
    args: tuple
    loss: Callable[[], Any] = Trace_ELBO  # Makes what stock Pyro's `SVI` is given.
