"""Choosing the back end for a graph, and compiling for it once."""

import logging
import sys
import time

from pyro_amp.jit.backends.base import Executable
from pyro_amp.jit.backends.inductor import INDUCTOR
from pyro_amp.jit.graph import Graph

BACKEND = INDUCTOR
logger = logging.getLogger("pyro_amp")


def _tell(message: str) -> None:
    """Through logging where that would be seen; a silent minute looks like a hang."""
    if logger.level or logger.isEnabledFor(logging.INFO):
        logger.info(message)
    else:
        print(f"pyro_amp: {message}", file=sys.stderr, flush=True)


def compile_graph(graph: Graph) -> Executable:
    _tell("compiling the step, which can take a minute...")
    start = time.perf_counter()
    executable = BACKEND.compile(graph)
    _tell(f"compiled in {time.perf_counter() - start:.1f} s")
    return executable
