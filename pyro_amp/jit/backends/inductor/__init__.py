"""torch's own compiler: slow to start, but it knows GPUs and every dtype."""

from pyro_amp.jit.backends.inductor.compiler import INDUCTOR

__all__ = ["INDUCTOR"]
