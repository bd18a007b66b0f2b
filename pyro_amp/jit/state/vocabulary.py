"""The names that occur in the code that a call ran, which bound what a library may have read."""

import builtins
import dis
from collections import defaultdict
from functools import lru_cache
from types import CodeType

_BUILTIN_NAMES = frozenset(name for name in vars(builtins) if name[0] != "_")


class Vocabulary:
    """Of one call, given the code of the trusted and of the watched functions that ran.

    `trusted` has each one's qualified name too, since code of different classes can be equal.
    """

    def __init__(
        self, trusted: tuple[tuple[str, CodeType], ...], watched: tuple[CodeType, ...]
    ) -> None:
        self._codes = *(code for _, code in trusted), *watched
        self._spelled_out = {name for code in self._codes for name in _spelled_out(code)}
        self._names = {code.co_name for code in watched}
        self._names_by_class: dict[str, set[str]] = defaultdict(set)
        for qualified_name, code in trusted:
            names = [*code.co_names, *_strings(code)]
            self._names.update(names)
            self._names_by_class[qualified_name.partition(".")[0]].update(names)

    def may_have_read(self, name: str) -> bool:
        """Whether a library may have asked some object for an attribute of this name."""
        if name not in self._names:
            return False
        if name not in _BUILTIN_NAMES or name in self._spelled_out:
            return True
        # `iter(x)` does not read `self.iter`.
        return any(name in _attributes(code) for code in self._codes if name in code.co_names)

    def is_named_by(self, name: str, classes: tuple[type, ...]) -> bool:
        """Whether a trusted method of one of these classes has the name."""
        return any(name in self._names_by_class.get(kind.__name__, ()) for kind in classes)


vocabulary_of = lru_cache(maxsize=8)(Vocabulary)  # One recording asks twice, and so may each fit.


def _strings(code: CodeType) -> list[str]:
    return [constant for constant in code.co_consts if isinstance(constant, str)]


def _spelled_out(code: CodeType) -> list[str]:
    return [*_strings(code), code.co_name]


@lru_cache(maxsize=4096)
def _attributes(code: CodeType) -> frozenset[str]:
    """The names that this code has other than as those of globals."""
    named = (op for op in dis.get_instructions(code) if op.opcode in dis.hasname)
    return frozenset(op.argval for op in named if op.opname != "LOAD_GLOBAL")
