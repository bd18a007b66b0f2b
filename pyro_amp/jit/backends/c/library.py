"""Finding a C compiler, and turning source into loaded libraries."""

import ctypes
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from pyro_amp.jit.backends.c import cache
from pyro_amp.jit.refusal import Refusal

_FLAGS = "-std=c11 -O1 -shared -fPIC -w -fwrapv -fno-strict-aliasing"
_FLAGS += " -g0 -pipe -fno-asynchronous-unwind-tables"  # These only save time.
# Arithmetic must be torch's. These come after the user's flags, and so undo any that loosen it.
_FLAGS += " -fno-fast-math -fno-unsafe-math-optimizations -fno-finite-math-only"
_FLAGS += " -fno-single-precision-constant -ffp-contract=off -fno-math-errno"
# Lanes and flags for each kind of CPU that torch tells apart.
_INSTRUCTIONS = {
    "AVX2": (8, "-mavx2 -mfma"),
    "AVX512": (16, "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"),
}
_USE_PIP = 'run `pip install "pyro_amp[compiler]"`'
_loaded: dict[str, ctypes.CDLL] = {}  # By the key of each part in them.


class Part(NamedTuple):
    """Some C source. Its name stands for all in `code` and `prelude` that could change it."""

    name: str
    code: str
    prelude: str = ""


def instructions() -> tuple[int, str]:
    """How many floats a vector holds on this CPU, and the flags that allow such vectors."""
    return _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), (4, ""))


def zig() -> list[str] | None:
    """The command of the compiler that `pyro_amp[compiler]` installs, if that is installed."""
    package = importlib.util.find_spec("ziglang")
    path = package and package.origin and shutil.which(Path(package.origin).with_name("zig"))
    # Left to itself, it would build for this very CPU, and another may share the cache.
    return [str(path), "cc", "-mcpu=baseline"] if path else None


def _compilers() -> list[list[str]]:
    """The commands to try: CC alone if it is set, or else the system's compiler and then pip's."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise Refusal(f"CC is not a command ({error})", "Correct or unset it.") from error
    if os.name != "posix":
        raise Refusal("the C back end needs Linux or macOS", "On Windows, use WSL.")
    name, *options = chosen or ["cc"]
    commands = [[path, *options]] if (path := shutil.which(name)) else []
    if not chosen and (from_pip := zig()):
        commands.append(from_pip)
    if not commands:
        fix = f"Install gcc or clang and point CC at it, or leave CC unset and {_USE_PIP}."
        raise Refusal(f"the C compiler {name!r} was not found", fix)
    return commands


def _was_killed(result: subprocess.CompletedProcess[str]) -> bool:
    """Whether a signal ended the compiler, or a program that a shell, gcc or clang ran for it."""
    reports = ("signal terminated program", "terminated with signal", "failed due to signal")
    by_shell = result.returncode - 128 in signal.valid_signals()
    return result.returncode < 0 or by_shell or any(text in result.stderr for text in reports)


def build(command: Sequence[str], parts: Iterable[Part]) -> bytes:
    """The content of a shared library of these parts. `command` is the compiler, with any flags."""
    sources: dict[str, list[str]] = {}
    for part in parts:
        sources.setdefault(part.prelude, [part.prelude]).append(part.code)
    with tempfile.TemporaryDirectory(prefix="pyro_amp-") as scratch:
        built = Path(scratch, "kernels.so")
        files = [Path(scratch, f"kernels{number}.c") for number in range(len(sources))]
        for file, source in zip(files, sources.values()):
            file.write_text("\n".join(source))
        arguments = [*command, *_FLAGS.split(), *map(str, files), "-o", str(built), "-lm"]
        result = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if not result.returncode:
            return built.read_bytes()
    if _was_killed(result):
        cause = f"the C compiler {command[0]} was stopped by a signal"
        raise Refusal(cause, "It will be tried again.", is_transient=True)
    lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    reason = next((line for line in lines if "error" in line), lines[-1])
    raise Refusal(
        f"the C compiler {command[0]} failed ({reason[:300]})",
        f"Point CC at a working gcc (9 or later) or clang, or leave it unset and {_USE_PIP}.",
    )


def _open_copy(content: bytes, folder: Path | None) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="pyro_amp-", dir=folder) as file:
        file.write(content)
        file.flush()
        return ctypes.CDLL(file.name)


def _open(content: bytes, cache_folder: Path | None) -> ctypes.CDLL:
    """Load a copy of our own. On NFS, a mapped file that another host deletes is a SIGBUS."""
    with suppress(OSError):  # The temporary folder may not allow programs to run.
        return _open_copy(content, None)
    return _open_copy(content, cache_folder)


def load(parts: Sequence[Part], optional: Collection[str] = ()) -> dict[str, ctypes.CDLL]:
    """The library of each part, by the part's name.

    What neither this process nor the cache has is built in one go, or left out if it is `optional`.
    """
    first, *others = _compilers()
    try:
        return _load(first, parts, optional)
    except Refusal as refusal:  # On a Mac without Apple's tools, `cc` is there and only fails.
        if refusal.is_transient or not others:
            raise
    return _load(others[0], parts, optional)


def _load(
    command: list[str], parts: Sequence[Part], optional: Collection[str]
) -> dict[str, ctypes.CDLL]:
    command = [*command, *instructions()[1].split()]
    compiler = os.stat(command[0])
    system = platform.system(), platform.machine(), platform.libc_ver()
    setting = repr((command, _FLAGS, compiler.st_size, compiler.st_mtime, system))
    keys = [cache.digest(f"{setting}{part.name}".encode()) for part in parts]
    missing = {key: part for key, part in zip(keys, parts) if key not in _loaded}
    try:
        folder = cache.usable_folder() if missing else None
        for content, held in cache.find(folder, missing) if folder else ():
            _loaded.update(dict.fromkeys(held, _open(content, folder)))
        missing = {k: p for k, p in missing.items() if k not in _loaded and p.name not in optional}
        if missing:
            content = build(command, missing.values())
            _loaded.update(dict.fromkeys(missing, _open(content, folder)))
            if folder:
                with suppress(OSError):  # A full or read-only cache only costs the next start time.
                    cache.keep(folder, content, missing)
    except OSError as error:
        raise Refusal(
            f"compiled C code could not be built or loaded ({error})",
            "Check CC, and point TMPDIR at a folder where you may write and run programs.",
        ) from error
    return {part.name: _loaded[key] for key, part in zip(keys, parts) if key in _loaded}
