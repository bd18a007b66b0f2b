"""Noticing when a trusted library's settings change, or one of its functions is replaced."""

from gc import get_referents
from types import ModuleType

import numpy as np

from pyro_amp._internal.dict_versions import versions_of
from pyro_amp.jit.state import trust
from pyro_amp.jit.state.links import same_value
from pyro_amp.jit.state.observer import Observer

_IMMUTABLE_TYPE = 1 << 8


def _is_upstream(module_name: str | None) -> bool:
    package = str(module_name).partition(".")[0]
    return package in trust.LIBRARIES and package != "pyro_amp"


class LibraryState:
    """The modules and classes of the trusted code that ran, as far as the call may use them.

    While `versions().tobytes()` is `known`, nothing has changed. Otherwise ask `is_unchanged`.
    """

    def __init__(self, observer: Observer) -> None:
        self._names = {name for code in observer.watched_code.values() for name in code.co_names}
        found: dict[int, dict] = {}
        for code, namespace in observer.trusted_code.values():
            if not _is_upstream(namespace.get("__name__")):
                continue
            self._names.update(code.co_names, [code.co_name])
            found[id(namespace)] = namespace
            for value in map(namespace.get, code.co_names):
                if type(value) is ModuleType and _is_upstream(value.__name__):
                    found[id(vars(value))] = vars(value)
        for kind in {base for each in observer.trusted_receivers for base in each.__mro__}:
            if _is_upstream(kind.__module__) and not kind.__flags__ & _IMMUTABLE_TYPE:
                (namespace,) = get_referents(vars(kind))  # The dict behind the read-only view.
                found[id(namespace)] = namespace
                self._names.update(namespace)  # Python calls some methods without naming them.
        self._namespaces = list(found.values())
        self._parts = list(map(self._named_part, self._namespaces))
        self.versions = versions_of(self._namespaces)
        self.known = self.versions().tobytes()

    def _named_part(self, namespace: dict) -> dict[str, object]:
        return {name: namespace[name] for name in self._names.intersection(namespace)}

    def _changed_names(self) -> set[str]:
        changed = set()
        for index in np.flatnonzero(self.versions() != np.frombuffer(self.known, np.uint64)):
            now, part = self._named_part(self._namespaces[index]), self._parts[index]
            changed |= {k for k in (*now, *part) if not same_value(now.get(k), part.get(k))}
        return changed & self._names

    def ignore_changes(self) -> None:
        """Stop watching what has changed by now. Those are counters, which a call moves itself."""
        self._names -= self._changed_names()

    def is_unchanged(self) -> bool:
        if self._changed_names():
            return False
        self.known = self.versions().tobytes()
        return True
