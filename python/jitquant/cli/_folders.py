"""Finds the files of a folder of inputs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jitquant._base.errors import QuantizationError


def files_at(path: Path) -> list[Path]:
    """The file itself, or those under a folder, through links too, with 2.npy before 10.npy."""
    try:
        path.stat()
        return sorted(_walk(path, ()), key=lambda file: natural_order(str(file)))
    except OSError as error:
        raise QuantizationError(f"cannot read {error.filename}: {error.strerror}") from None


def entries(folder: Path) -> list[Path]:
    """Without what is hidden, and what macOS adds to a zip file."""
    return [path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX"]


def natural_order(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _walk(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:  # a link may lead back up
        for entry in entries(path):
            yield from _walk(entry, (*above, real))
