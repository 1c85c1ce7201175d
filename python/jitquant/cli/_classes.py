"""The classes that the subfolders of a folder of images or WAV files stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jitquant._base.calls import Sample
from jitquant._reports import text
from jitquant.cli._folders import entries


@dataclass(frozen=True)
class LabelledSample(Sample):
    labels: tuple[int, ...] = ()  # one a row


class Classes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = sorted(path.name for path in entries(folder) if path.is_dir())
        self._are_numbered = all(name.isdecimal() for name in names)
        # Otherwise in the order of torchvision's ImageFolder, with which most such models were trained.
        self._labels = {name: int(name) if self._are_numbered else place for place, name in enumerate(names)}

    @classmethod
    def of(cls, path: Path, files: Sequence[Path]) -> Classes | None:
        """If each file is in a subfolder."""
        return cls(path) if all(len(file.relative_to(path).parts) > 1 for file in files) else None

    def __str__(self) -> str:
        if self._are_numbered:
            return f"each subfolder of {self._folder} is named by its class number"
        pairs = [f"{name} is {label}" for name, label in self._labels.items()]
        return f"the subfolders of {self._folder} in sorted order: {text.some(pairs, 3)}"

    def label(self, file: Path) -> int:
        return self._labels[file.relative_to(self._folder).parts[0]]

    def misfit(self, count: int | None) -> str | None:
        """Why these cannot be the classes of a model that has `count`, where that is known."""
        if self._are_numbered:
            if count is not None and (highest := max(self._labels.values())) >= count:
                return f"{self._folder} has a subfolder {highest}, but the model's classes end at {count - 1}"
        elif count != len(self._labels):
            return (
                f"{self._folder} has {len(self._labels)} subfolders, and the model has "
                f"{count or 'an unknown number of'} classes: name each by its class number, or pass --labels"
            )
        return None
