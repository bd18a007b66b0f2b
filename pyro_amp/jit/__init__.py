"""A compiler for functions of tensors. It knows nothing of Pyro. See docs/architecture.md."""

from pyro_amp.jit.budget import Mode
from pyro_amp.jit.callers import accesses_grad
from pyro_amp.jit.devices import as_on_the_cpu
from pyro_amp.jit.effects import Effect
from pyro_amp.jit.function import Jit
from pyro_amp.jit.host import Host
from pyro_amp.jit.program import Feed
from pyro_amp.jit.recorder import is_recording
from pyro_amp.jit.refusal import CompileError, Refusal
from pyro_amp.jit.status import CompileStatus, check_mode, is_switched_off

__all__ = [
    "CompileError",
    "CompileStatus",
    "Effect",
    "Feed",
    "Host",
    "Jit",
    "Mode",
    "Refusal",
    "accesses_grad",
    "as_on_the_cpu",
    "check_mode",
    "is_recording",
    "is_switched_off",
]
