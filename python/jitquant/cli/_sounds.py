"""Turns WAV files into a model's inputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError

_BLOCK_FRAMES = 2**16  # read at a time, before their channels are averaged


@dataclass(frozen=True)
class SoundDecoder:
    suffixes: ClassVar = (".wav",)
    noun: ClassVar = "WAV files"
    flags: ClassVar = "--sample-rate, with any --window"

    rate: int
    window: int | None

    def __str__(self) -> str:
        cut = f"in windows of {self.window} samples" if self.window else "each file whole"
        return f"{self.rate} Hz, channels averaged, scaled to -1..1, {cut}"

    def count(self, path: Path) -> int:
        """How many rows `read` gives, from the header alone."""
        with self._open(path) as sound:
            return self._windows(sound.frames)

    def read(self, path: Path) -> Iterator[Tensor]:
        """A row for each whole window, read when it is asked for. A shorter file is padded with silence."""
        with self._open(path) as sound:
            for _ in range(self._windows(sound.frames)):
                row = torch.zeros(self.window or sound.frames)
                for block in row.split(_BLOCK_FRAMES):
                    frames = sound.read(len(block), dtype="float32", always_2d=True)
                    block[: len(frames)] = torch.from_numpy(frames).mean(1)
                yield row

    def _windows(self, frames: int) -> int:
        return max(frames // (self.window or frames), 1)

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        import soundfile  # it loads a shared library, which nothing else needs

        try:
            with path.open("rb") as file, soundfile.SoundFile(file) as sound:
                if sound.samplerate != self.rate:
                    raise QuantizationError(
                        f"{path} has a rate of {sound.samplerate} Hz, but --sample-rate is {self.rate}: "
                        "resample the file"
                    )
                if not sound.frames:
                    raise QuantizationError(f"{path} holds no sound")
                yield sound
        except OSError as error:
            raise QuantizationError(f"cannot read {path}: {error.strerror}") from None
        except soundfile.LibsndfileError as error:
            raise QuantizationError(f"{path} is not a valid WAV file: {error.error_string}") from None
