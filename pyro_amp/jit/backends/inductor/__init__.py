"""torch's own compiler: slow to start, and the best there is for heavy graphs."""

from pyro_amp.jit.backends.inductor.compiler import INDUCTOR

__all__ = ["INDUCTOR"]
