"""Matches the file names in a column of a table with the files of the inputs."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jitquant._base.errors import QuantizationError
from jitquant.cli._arrays import ARRAY_SUFFIXES
from jitquant.cli._images import ImageDecoder
from jitquant.cli._sounds import SoundDecoder

_SUFFIXES = (*ImageDecoder.suffixes, *SoundDecoder.suffixes, *ARRAY_SUFFIXES)


def is_file_name(cell: str) -> bool:
    return cell.lower().endswith(_SUFFIXES)


class NameIndex:
    """A file belongs to the name that shares the longest end of its path, with or without the suffix."""

    def __init__(self, names: Sequence[str], files: Sequence[Path]) -> None:
        by_end = defaultdict(list)
        for row, name in enumerate(names):
            for end in _ends(name):
                by_end[end].append(row)
        self._files = files
        self._matches = {
            file: next((by_end[end] for end in _ends(os.path.abspath(file)) if end in by_end), [])
            for file in dict.fromkeys(files)
        }
        self.found = sum(map(bool, self._matches.values()))

        # A file of arrays may hold many samples, and the names may be of the images that they came from.
        are_arrays = all(file.suffix.lower() in ARRAY_SUFFIXES for file in self._matches)
        names_most = 2 * self.found > len(self._matches) > are_arrays
        if any(map(is_file_name, names)):
            self.names_inputs = names_most or not are_arrays
        else:
            self.names_inputs = names_most and len(set(names)) == len(names)

    def rows(self, table: Path, lines: Sequence[int]) -> list[int]:
        """The row of each input. `lines` has each row's line number, for the messages."""
        taken: dict[int, Path] = {}
        for file, rows in self._matches.items():
            if not rows:
                raise QuantizationError(f"{table} lists files by name, but has no row for {file}")
            if len(rows) > 1:
                raise QuantizationError(
                    f"lines {lines[rows[0]]} and {lines[rows[1]]} of {table} could both be for {file}"
                )
            if (other := taken.setdefault(rows[0], file)) != file:
                raise QuantizationError(
                    f"line {lines[rows[0]]} of {table} could be for {other} or {file}: give each a row, "
                    "with its subfolder and suffix"
                )
        return [self._matches[file][0] for file in self._files]


def _ends(name: str) -> list[tuple[str, ...]]:
    """Longest first. For a/b.png they are a/b.png, a/b, b.png and b."""
    *folders, last = re.split(r"[/\\]", unicodedata.normalize("NFC", name))  # macOS decomposes accents
    spellings = [last, last.rpartition(".")[0]] if is_file_name(last) else [last]
    return [(*folders[start:], spelling) for start in range(len(folders) + 1) for spelling in spellings]
