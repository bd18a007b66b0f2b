"""Has a child process call `pyro_amp.install()` once it has imported Pyro, if it ever does.

Any Python that the program starts runs this, so it keeps to old syntax and imports little.
"""

import os
import sys
from importlib.util import find_spec, module_from_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class InstallAfterImport:
    """An import hook that leaves after its first use."""

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        # If pyro_amp comes first it imports Pyro, and must be whole before it is used.
        if name not in ("pyro", "pyro_amp"):
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        try:
            spec = find_spec(name) if find_spec("pyro_amp") else None
        finally:  # Finding is not importing: a program may only ask whether Pyro is there.
            sys.meta_path.insert(place, self)
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_install(module: "ModuleType") -> None:
            del loader.exec_module
            sys.meta_path.remove(self)
            execute(module)
            __import__("pyro_amp").install()

        loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def run_the_hidden_sitecustomize() -> None:
    """Leave `sys.path` as it would be without this folder, and run the file that this one hides."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    spec = find_spec(__name__)
    sys.modules[__name__] = hidden = module_from_spec(spec) if spec else this
    if spec and spec.loader:
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, InstallAfterImport())
    run_the_hidden_sitecustomize()
