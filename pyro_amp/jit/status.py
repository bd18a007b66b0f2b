"""Telling the user how a call ran, and why not from a graph."""

import os
from dataclasses import dataclass, field

from pyro_amp._internal.warnings import warn
from pyro_amp.jit.budget import Mode
from pyro_amp.jit.refusal import CompileError, Refusal

SWITCH = "PYRO_AMP_COMPILE"


@dataclass(frozen=True)
class CompileStatus:
    """How the last step ran.

    Attributes:
        compiled: Whether it ran from a graph.
        reason: If not, why.
        compilations: How many different graphs have been recorded.
        backend: What ran the graph: "replay", "c" or "inductor", perhaps with "+cuda_graphs".
        fully_understood: Whether all that the step reads and does is accounted for, without which
            it is never compiled. None if that has not been looked at yet.
    """

    compiled: bool
    reason: str | None
    compilations: int
    backend: str | None = field(default=None, kw_only=True)
    fully_understood: bool | None = field(default=None, kw_only=True)


def check_mode(mode: Mode) -> None:
    if mode not in (False, True, "auto", "strict"):
        raise ValueError(f"compile must be 'auto', False, True or 'strict', not {mode!r}.")


def is_switched_off(mode: Mode) -> bool:
    """Whether the environment forbids compiling. It has a say only over the default."""
    return mode == "auto" and os.environ.get(SWITCH) == "0"


class Reporter:
    """Keeps the status of one function, and warns or raises as `mode` asks."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.reason: str | None = "no step has run yet"  # Why the last call was not compiled.
        self.backend: str | None = None  # That of the last call that was.
        self.backend_failure: str | None = None  # Why a faster one was last given up.
        self.is_understood: bool | None = None
        self.digests: set[str] = set()
        self.warned: set[str] = set()
        self.may_raise = True

    @property
    def status(self) -> CompileStatus:
        is_compiled = self.reason is None
        return CompileStatus(
            is_compiled,
            self.reason,
            len(self.digests),
            backend=self.backend if is_compiled else None,
            fully_understood=is_compiled or self.is_understood,
        )

    def refuse(self, refusal: Refusal) -> None:
        """Report why this call runs eagerly."""
        self.reason = str(refusal)
        if self.mode == "strict" and self.may_raise:
            raise CompileError(f"The step cannot be compiled: {refusal}") from refusal.__cause__
        self.warn_once(f"Running uncompiled, which is slower: {refusal}")

    def refuse_backend(self, refusal: Refusal) -> None:
        """Report why a graph goes on with a slower back end."""
        self.backend_failure = str(refusal)
        self.warn_once(f"Using a slower back end: {refusal}")

    def warn_once(self, message: str) -> None:
        """The default says nothing, as nobody asked it to compile."""
        if self.mode != "auto" and message not in self.warned:
            self.warned.add(message)
            warn(message)
