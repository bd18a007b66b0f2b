"""Writing files whole or not at all, and reading them without running their code."""

import errno
import glob
import os
import pickle
import shutil
import time
import uuid
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

StrPath = str | os.PathLike[str]
MapLocation = str | torch.device | dict[str, str] | Callable | None
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, Counter)


def plain(value: Any, where: str = "state") -> Any:
    """`value` in types that `torch.load(weights_only=True)` opens."""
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


def prepare_to_save(path: StrPath) -> None:
    """Raise now if a save could not succeed later, and remove what killed saves have left."""
    with _partial_file(path, stale_after=0) as partial:
        partial.touch()


def save_atomically(value: Any, path: StrPath) -> None:
    with _partial_file(path, stale_after=3600) as partial:  # Younger ones may be another writer's.
        with open(partial, "wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            shutil.copymode(path, partial)
        os.replace(partial, os.path.realpath(path))


@contextmanager
def _partial_file(path: StrPath, stale_after: float) -> Iterator[Path]:
    """A name beside `path` to write under. Errors speak of `path`."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: create the folder {target.parent} first.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Name a file in it.")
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
                "are not safe to load. Check the path."
            ) from error
        except Exception as error:
            raise ValueError(
                f"Cannot load {path}: it is cut short, damaged or another kind of file "
                f"({type(error).__name__}: {error}). Use an earlier copy."
            ) from error
