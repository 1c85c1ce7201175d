"""Looks into the zip archives that torch writes, without running anything in them."""

from __future__ import annotations

import os
import pickletools
import zipfile
from pathlib import Path

from jitquant import _text
from jitquant._errors import QuantizationError

_BEST_DEFLATE_RATIO = 1032


def open_archive(path: Path) -> zipfile.ZipFile:
    """Opens a zip file whose directory makes believable claims; readers allocate what it claims."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise QuantizationError(f"{path} is truncated or damaged: copy or download it again") from None
    actual = path.stat().st_size
    entries = archive.infolist()
    claimed = sum(entry.file_size for entry in entries)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if claimed > max(memory, actual) or any(entry.file_size > _most(entry, actual) for entry in entries):
        archive.close()
        raise QuantizationError(
            f"{path} has {_text.size(actual)} but claims to hold {_text.size(claimed)}: "
            "it is damaged, or too large for this machine"
        )
    return archive


def records(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The files, by their names under the one folder that torch puts them in."""
    return {entry.filename.partition("/")[2]: entry for entry in archive.infolist() if not entry.is_dir()}


def pickles_a_module(pickled: bytes) -> bool:
    """Whether a pickle holds an nn.Module, judged by the names of its fields."""
    try:
        return any(argument == "_modules" for _, argument, _ in pickletools.genops(pickled))
    except ValueError:
        return False


def _most(entry: zipfile.ZipInfo, archive_size: int) -> int:
    ratio = 1 if entry.compress_type == zipfile.ZIP_STORED else _BEST_DEFLATE_RATIO
    return ratio * min(entry.compress_size, archive_size)
