"""A compiler for functions of tensors. It knows nothing of Pyro. See docs/architecture.md."""

from pyro_amp.jit.function import CompileStatus, Jit
from pyro_amp.jit.recording import Host, is_recording
from pyro_amp.jit.refusal import CompileError, Refusal

__all__ = ["CompileError", "CompileStatus", "Host", "Jit", "Refusal", "is_recording"]
