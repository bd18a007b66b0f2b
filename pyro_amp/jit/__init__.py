"""A compiler for functions of tensors. It knows nothing of Pyro. See docs/architecture.md."""

from pyro_amp.jit.devices import as_on_the_cpu
from pyro_amp.jit.effects import Applied, Effect
from pyro_amp.jit.function import CompileStatus, Jit, Then
from pyro_amp.jit.recording import Host, is_recording
from pyro_amp.jit.refusal import CompileError, Refusal

__all__ = [
    "Applied",
    "Effect",
    "Then",
    "CompileError",
    "CompileStatus",
    "Host",
    "Jit",
    "Refusal",
    "as_on_the_cpu",
    "is_recording",
]
