"""Writing files whole or not at all, and reading them without running their code."""

import os
import pickle
import shutil
import uuid
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

StrPath = str | os.PathLike[str]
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


def save_atomically(value: Any, path: StrPath) -> None:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: create the folder {target.parent} first.")
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def load_safely(path: StrPath, map_location: Any = None, weights_only: bool = True) -> Any:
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
