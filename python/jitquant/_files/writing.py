"""Writes files without ever damaging one."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jitquant._base.errors import QuantizationError


def check_destination(path: Path, *, force: bool) -> None:
    """Raises unless `path` can be written. Worth calling before long work."""
    folder = Path(os.path.realpath(path)).parent
    if path.exists() and not path.is_file():
        raise QuantizationError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a file'}")
    if path.exists() and not force:
        raise QuantizationError(f"{path} exists: pass --force to replace it")
    if not folder.is_dir():
        raise QuantizationError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise QuantizationError(f"cannot write {path}: no permission to write in {folder}")


def check_destinations(written: Iterable[Path], read: Sequence[Path], *, force: bool) -> None:
    """Also raises if one is named twice or is among the files that are read, by whatever name."""
    seen = set()
    for path in written:
        if path.exists() and any(source.exists() and path.samefile(source) for source in read):
            raise QuantizationError(f"{path} is also read by this command: write to another file")
        if (real := os.path.realpath(path)) in seen:
            raise QuantizationError(f"{path} is named for two outputs")
        seen.add(real)
        check_destination(path, force=force)


@contextmanager
def staged(path: Path, *, force: bool) -> Iterator[Path]:
    """Yields a temporary path, whose file becomes `path` if the block succeeds."""
    check_destination(path, force=force)
    target = Path(os.path.realpath(path))
    try:
        # Beside the target, since a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(prefix=".jitquant-", dir=target.parent) as folder:
            temporary = Path(folder, path.name)
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            check_destination(path, force=force)
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:
        raise QuantizationError(f"cannot write {path}: {error.strerror or error}") from None
