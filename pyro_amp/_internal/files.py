"""Writing files whole or not at all, and reading them without running their code."""

import errno
import glob
import os
import pickle
import shutil
import sys
import time
import uuid
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

if sys.platform != "win32":
    import fcntl

StrPath = str | os.PathLike[str]
MapLocation = str | torch.device | dict[str, str] | Callable | None
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, Counter)
_RESERVED: set[tuple[int, Path]] = set()  # Each with the process that holds it, for forks' sake.


def plain(value: Any, where: str = "state") -> Any:
    """Convert `value` to types that `torch.load(weights_only=True)` opens."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        return {plain(k): plain(v, f"{where}[{k!r}]") for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item, where) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise TypeError(
        f"Cannot save {where}: a {type(value).__name__} could not be loaded safely. "
        "Use tensors, numbers, strings, lists and dicts there."
    )


@contextmanager
def reserved(path: StrPath) -> Iterator[None]:
    """Keep other processes from saving to `path`, and raise now if a save could not succeed.

    What killed saves have left is removed.
    """
    key = os.getpid(), _target(path)
    if key in _RESERVED:
        raise _in_use(path)
    with _locked(path, is_exclusive=True):
        with _partial_file(path, stale_after=0) as partial:
            partial.touch()
        _RESERVED.add(key)
        try:
            yield
        finally:
            _RESERVED.discard(key)


def save_atomically(value: object, path: StrPath) -> None:
    """Write `value` with `torch.save`. If that fails, an earlier file stays whole."""
    is_reserved = (os.getpid(), _target(path)) in _RESERVED
    with (
        nullcontext() if is_reserved else _locked(path, is_exclusive=False),
        _partial_file(path, stale_after=3600) as partial,  # Younger ones may be another writer's.
    ):
        with open(partial, "wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            shutil.copymode(path, partial)
        os.replace(partial, os.path.realpath(path))


def _target(path: StrPath) -> Path:
    """The real path of a file that may be written. Raises for any other."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: create the folder {target.parent} first.")
    if os.path.isdir(path):
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Name a file in it.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(
            f"Cannot save to {path}: it is a pipe, a socket or a device, which saving would "
            "replace. Name a regular file."
        )
    return target


def _in_use(path: StrPath) -> ValueError:
    return ValueError(
        f"Cannot save to {path}: another run is saving to it. Wait for that one, or give each run "
        "a path of its own. For ranks that train together, use DistributedSVI."
    )


@contextmanager
def _locked(path: StrPath, is_exclusive: bool) -> Iterator[None]:
    """Hold a lock on a file beside `path`, where the file system has locks.

    It is a POSIX record lock, which ends with its process and which forked workers do not inherit.
    """
    name = (target := _target(path)).with_name(f".{target.name}.lock")
    while sys.platform != "win32":
        try:
            file = open(name, "a+b")  # noqa: SIM115
        except OSError:  # If saving fails too, it will say why.
            break
        with file:
            try:
                fcntl.lockf(
                    file, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
                )
                if not os.path.samestat(os.fstat(file.fileno()), os.stat(name)):
                    continue
            except (BlockingIOError, PermissionError):
                raise _in_use(path) from None
            except FileNotFoundError:  # Its last holder has just removed it.
                continue
            except OSError:
                name.unlink(missing_ok=True)
                break
            try:
                yield
            finally:
                with suppress(OSError):  # Others still hold it.
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    name.unlink()
            return
    yield


@contextmanager
def _partial_file(path: StrPath, stale_after: float) -> Iterator[Path]:
    """Give a name beside `path` to write under. Errors speak of `path`."""
    target = _target(path)
    for left in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if not stale_after or time.time() - left.stat().st_mtime > stale_after:
                left.unlink()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
    except (OSError, RuntimeError) as error:
        # torch answers a failed write with an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            problem = "the disk or its quota is full. An earlier file is whole. Free some space"
        else:
            problem = f"{cause.strerror}. Make the folder writable"
        raise OSError(
            cause.errno, f"Cannot save to {path}: {problem}, or save elsewhere."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def load_safely(path: StrPath, map_location: MapLocation = None, weights_only: bool = True) -> Any:
    """Read what `torch.save` wrote, and name the cause if the file is damaged or foreign."""
    with open(path, "rb") as file:
        try:
            if zipfile.is_zipfile(file):  # torch.load does not look at the checksums.
                with zipfile.ZipFile(file) as archive:
                    if damaged := archive.testzip():
                        raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
            file.seek(0)
            return torch.load(file, map_location=map_location, weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"Cannot load {path}: it is another kind of file, or holds Python objects that "
                "are not safe to load. Check the path. A file of Pyro's param store needs that "
                "store's own `load`."
            ) from error
        except Exception as error:
            raise ValueError(
                f"Cannot load {path}: it is cut short, damaged or another kind of file "
                f"({type(error).__name__}: {error}). Use an earlier copy."
            ) from error
