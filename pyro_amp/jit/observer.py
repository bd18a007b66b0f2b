"""Watching which Python code a step runs, to learn what state it may read."""

import dis
import gc
import sys
from types import CodeType, FrameType
from typing import Any, Self

from pyro_amp._internal.warnings import is_library

_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter"}


class Observer:
    """Notes the functions called inside it."""

    def __init__(self) -> None:
        self._code: dict[int, tuple[CodeType, dict[str, Any]]] = {}

    def __enter__(self) -> Self:
        self._previous: Any = sys.getprofile()
        self._collects = gc.isenabled()
        gc.disable()  # Finalisers and collection callbacks are not part of the step.
        sys.setprofile(self._notice)
        return self

    def __exit__(self, *exception: object) -> None:
        if hasattr(self._previous, "enable"):  # cProfile installs itself from C.
            sys.setprofile(None)
            self._previous.enable()
        else:
            sys.setprofile(self._previous)
        if self._collects:
            gc.enable()

    def _notice(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            self._code[id(frame.f_code)] = frame.f_code, frame.f_globals

    def user_code(self) -> list[tuple[CodeType, dict[str, Any]]]:
        return [
            (code, namespace)
            for code, namespace in self._code.values()
            # Lazy imports run module bodies, which the next step will not.
            if not is_library(namespace.get("__name__")) and code.co_name != "<module>"
        ]

    def attribute_names(self) -> set[str] | None:
        """Every attribute that the code can have read, or None if it may compute their names."""
        if any(_REFLECTION.intersection(code.co_names) for code, _ in self.user_code()):
            return None
        names: set[str] = set()
        for code, _ in self._code.values():
            names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        return names

    def line_naming(self, name: str) -> str | None:
        """The first line of the user's that mentions `name`."""
        for code, _ in self.user_code():
            for op in dis.get_instructions(code):
                if op.argval == name and op.positions and op.positions.lineno:
                    return f"{code.co_filename}:{op.positions.lineno}"
        return None
