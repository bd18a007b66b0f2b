"""The command line: find the program, and run it as Python would have."""

import argparse
import builtins
import os
import shutil
import sys
import sysconfig
import zipfile
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from pyro_amp.launcher._upstream import run_as_main
from pyro_amp.launcher.patches import install
from pyro_amp.launcher.report import QUIET, VERIFY


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m pyro_amp",
        usage="%(prog)s [--quiet] [--verify] (script.py | -m module | command) [its arguments]",
        description="Run a program with Pyro's training steps on the fast path.",
        allow_abbrev=False,
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print no report at exit")
    parser.add_argument(
        "--verify",
        action="store_true",
        help="compare compiled steps with stock Pyro often, and report the largest difference",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    return parser


def main() -> None:
    parser, words = _parser(), sys.argv[1:]
    # Ours end at the program's name. All that follows is the program's, whatever it looks like.
    start = next((i for i, word in enumerate(words) if not word.startswith("-")), len(words))
    options, sys.argv = parser.parse_args(words[:start]), words[start:]
    if not sys.argv:
        parser.error("name a script, a module or an installed command to run")
    for variable, is_set in ((QUIET, options.quiet), (VERIFY, options.verify)):
        if is_set:
            os.environ[variable] = "1"
    install()
    name = sys.argv[0]
    if options.is_module:
        _new_main()
        run_as_main(name)
    elif Path(name, "__main__.py").is_file() or zipfile.is_zipfile(name):
        _new_main()
        _look_first_in(os.path.abspath(name))
        run_as_main("__main__", alter_argv=False)
    elif os.path.exists(name) and not os.path.isdir(name):
        _run_script(os.path.abspath(name))
    elif not _run_command(name):
        parser.error(f"{name!r} is neither a file nor an installed command. For a module, use -m.")


def _new_main() -> dict[str, object]:
    """An empty `__main__`. It stays to the end, for threads and exit handlers that pickle."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    return vars(module)


def _look_first_in(folder: str) -> None:
    """`-m` has put the working directory where Python puts a script's."""
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]


def _run_script(path: str) -> None:
    if not sys.flags.safe_path:
        _look_first_in(os.path.dirname(os.path.realpath(path)))
    loader, scope = SourceFileLoader("__main__", path), _new_main()
    scope.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), scope)


def _run_command(name: str) -> bool:
    """Run a command of this environment, or else any on `PATH`. Says whether there is one."""
    scripts = sysconfig.get_path("scripts")
    path = shutil.which(name, path=os.pathsep.join([scripts, *os.get_exec_path()]))
    for entry in entry_points(group="console_scripts", name=name):
        sys.argv[0] = path or name
        if not sys.flags.safe_path:
            _look_first_in(scripts)
        sys.exit(entry.load()())
    if path is not None:  # Any Python that it starts inherits the choice.
        os.execv(path, sys.argv)
    return False
