"""Building C source into a loaded library, and keeping the result on disk."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from pyro_amp.jit.refusal import Refusal

_LARGEST_CACHE_BYTES = 64 * 2**20
# Never -ffast-math: NaN and infinities must behave as they do in torch.
_FLAGS = "-std=gnu11 -O1 -shared -fPIC -w -fwrapv -fno-strict-aliasing -fno-math-errno"
_FLAGS += " -ffp-contract=fast -fexpensive-optimizations"
# Lanes and flags for each kind of CPU that torch tells apart.
_INSTRUCTIONS = {
    "AVX2": (8, "-mavx2 -mfma"),
    "AVX512": (16, "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"),
}
_loaded: dict[str, ctypes.CDLL] = {}


def instructions() -> tuple[int, str]:
    """How many floats a vector holds on this CPU, and the flags that allow such vectors."""
    return _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), (4, ""))


def _command() -> list[str]:
    try:
        name, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise Refusal(f"CC is not a command ({error})", "Correct or unset it.") from error
    if os.name != "posix":
        raise Refusal("the C back end needs Linux or macOS", "On Windows, use WSL.")
    if (path := shutil.which(name)) is None:
        raise Refusal(
            f"the C compiler {name!r} was not found", "Install gcc or clang, or point CC at one."
        )
    return [path, *options, *_FLAGS.split(), *instructions()[1].split()]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _cache_folder() -> Path | None:
    """None if there can be none, or if others could put code there for us to run."""
    with suppress(OSError, RuntimeError):
        if not (chosen := os.environ.get("PYRO_AMP_CACHE_DIR")):
            chosen = f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/pyro_amp"
        folder = Path(chosen).expanduser().resolve() / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder):
            return folder
    return None


def _from_cache(folder: Path, key: str) -> ctypes.CDLL | None:
    """A file's name ends in the digest of its content, so a damaged one is never loaded."""
    for path in folder.glob(f"{key}-*.so"):
        with suppress(OSError):  # Another process may be clearing the cache.
            if _is_private(path) and path.stem == f"{key}-{_digest(path.read_bytes())}":
                library = ctypes.CDLL(str(path))
                with suppress(OSError):
                    os.utime(path, (time.time(),) * 2)
                return library
    return None


def _keep(built: Path, folder: Path, key: str) -> None:
    """Then drop the files that were used longest ago, down to the limit."""
    content = built.read_bytes()
    handle, partial = tempfile.mkstemp(".partial", dir=folder)
    with open(handle, "wb") as file:
        file.write(content)
    os.replace(partial, folder / f"{key}-{_digest(content)}.so")
    files = [(path.stat(), path) for path in (*folder.glob("*.so"), *folder.glob("*.partial"))]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > _LARGEST_CACHE_BYTES:
            path.unlink()


def _build(command: list[str], source: str, key: str, folder: Path | None) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="pyro_amp-") as scratch:
        built = Path(scratch, f"{key}.so")
        arguments = [*command, "-x", "c", "-", "-o", str(built), "-lm"]
        result = subprocess.run(
            arguments, input=source, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
            reason = next((line for line in lines if "error" in line), lines[-1])
            raise Refusal(
                f"the C compiler {command[0]} failed ({reason[:300]})",
                "Point CC at a working gcc (9 or later) or clang.",
            )
        if folder is not None:
            with suppress(OSError):  # A full or read-only cache only costs the next start time.
                _keep(built, folder, key)
        return (folder and _from_cache(folder, key)) or ctypes.CDLL(str(built))


def load(source: str) -> ctypes.CDLL:
    """The source holds all of our code that the library has, so it stands for our version too."""
    command = _command()
    compiler = os.stat(command[0])
    system = platform.system(), platform.machine(), platform.libc_ver()
    key = _digest(repr((source, command, compiler.st_size, compiler.st_mtime, system)).encode())
    if key not in _loaded:
        folder = _cache_folder()
        try:
            cached = folder and _from_cache(folder, key)
            _loaded[key] = cached or _build(command, source, key, folder)
        except OSError as error:
            raise Refusal(
                f"compiled C code could not be built or loaded ({error})",
                "Check CC, and point TMPDIR at a folder where you may write and run programs.",
            ) from error
    return _loaded[key]
