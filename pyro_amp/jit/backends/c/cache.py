"""Keeping built libraries on disk, for any process of this user.

A library is `<checksum>-<random>.so`. For each part that it holds, there is an empty file
`<part's key>.<checksum>-<random>`, so one listing of the folder tells where everything is.
No file is ever changed or replaced, so writers need no lock.
"""

import hashlib
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

_LARGEST_BYTES = 64 * 2**20


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def usable_folder() -> Path | None:
    """The cache's folder, or None if there can be none or others could put code there."""
    with suppress(OSError, RuntimeError):
        if not (chosen := os.environ.get("PYRO_AMP_CACHE_DIR")):
            chosen = f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/pyro_amp"
        folder = Path(chosen).expanduser().resolve() / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder):
            return folder
    return None


def _contents(folder: Path) -> dict[str, set[str]]:
    """The keys of each library, by its name without the suffix."""
    contents: dict[str, set[str]] = {}
    for name in os.listdir(folder):
        key, _, stem = name.partition(".")
        if "-" in stem:
            contents.setdefault(stem, set()).add(key)
    return contents


def find(folder: Path, keys: Collection[str]) -> Iterator[tuple[bytes, set[str]]]:
    """Undamaged libraries that hold some of these keys, each with all the keys that it holds."""
    missing = set(keys)
    with suppress(OSError):
        for stem, held in sorted(_contents(folder).items(), key=lambda x: -len(x[1] & missing)):
            path = folder / f"{stem}.so"
            with suppress(OSError):  # Another process may be clearing the cache.
                if held & missing and _is_private(path):
                    content = path.read_bytes()
                    if stem.startswith(digest(content)):
                        missing -= held
                        yield content, held
                        os.utime(path)


def keep(folder: Path, content: bytes, keys: Collection[str]) -> None:
    """Add a library, and drop those that were used longest ago, down to the limit."""
    handle, name = tempfile.mkstemp(".so", f"{digest(content)}-", folder)
    with open(handle, "wb") as file:
        file.write(content)
    for key in keys:
        (folder / f"{key}.{Path(name).stem}").touch(0o600)
    files = [(path.stat(), path) for path in folder.glob("*.so")]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > _LARGEST_BYTES:
            for old in (*folder.glob(f"*.{path.stem}"), path):
                old.unlink()
