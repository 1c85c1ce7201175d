"""Turns WAV files into a model's inputs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError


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

    def read(self, path: Path) -> Tensor:
        """A row for each whole window. A file that is shorter than one is padded with silence."""
        import soundfile  # it loads a shared library, which nothing else needs

        try:
            with path.open("rb") as file:
                frames, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except OSError as error:
            raise QuantizationError(f"cannot read {path}: {error.strerror}") from None
        except soundfile.LibsndfileError as error:
            raise QuantizationError(f"{path} is not a valid WAV file: {error.error_string}") from None
        if rate != self.rate:
            raise QuantizationError(
                f"{path} has a rate of {rate} Hz, but --sample-rate is {self.rate}: resample the file"
            )
        if not len(frames):
            raise QuantizationError(f"{path} holds no sound")
        wave, window = torch.from_numpy(frames).mean(1), self.window or len(frames)
        return torch.nn.functional.pad(wave, (0, max(window - len(wave), 0))).unfold(0, window, window)
