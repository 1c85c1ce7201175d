"""Which files a path of inputs stands for, and what they hold."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._reports import text
from jitquant.cli._arrays import ARRAY_SUFFIXES
from jitquant.cli._folders import files_at
from jitquant.cli._images import ImageDecoder
from jitquant.cli._layout import Layout
from jitquant.cli._sounds import SoundDecoder

Decoder = ImageDecoder | SoundDecoder
_FORMS = (
    "a .npy, .npz, .safetensors or .pt file, an image such as JPEG or PNG, a WAV file, or a folder of them"
)


@dataclass(frozen=True)
class Reading:
    """How files are decoded and cut into calls."""

    layout: Layout = Layout.auto
    batch_size: int | None = None
    keys: str | None = None
    decoders: tuple[Decoder, ...] = ()

    def find(self, path: Path) -> tuple[list[Path], Decoder | None]:
        """The files that a decoder was set up for, or else those of arrays."""
        files = files_at(path)
        for decoder in self.decoders:
            if found := _with_suffix(files, decoder.suffixes):
                if others := [file.name for file in files if file.suffix.lower() not in decoder.suffixes]:
                    warnings.warn(
                        f"only the {decoder.noun} in {path} are read, not {text.some(others)}", stacklevel=1
                    )
                return found, decoder
        if found := _with_suffix(files, ARRAY_SUFFIXES):
            return found, None
        for kind in (ImageDecoder, SoundDecoder):
            if _with_suffix(files, kind.suffixes):
                raise QuantizationError(
                    f"{path}: {kind.noun} need the preprocessing that the model expects: pass {kind.flags}"
                )
        raise QuantizationError(f"no inputs in {path}: expected {_FORMS}")

    def files_read(self, paths: Sequence[Path | None]) -> list[Path]:
        """Those of all paths. Raises if the flags for a kind of file apply to none."""
        found = [self.find(path) for path in paths if path and str(path) != "-"]
        for decoder in self.decoders:
            if all(used is not decoder for _, used in found):
                raise QuantizationError(f"there are flags for {decoder.noun}, but the inputs have none")
        return [file for files, _ in found for file in files]

    def file_of_each_input(self, path: Path) -> list[Path]:
        """A WAV file is listed once for each window, and a file of arrays once, whatever it holds."""
        files, decoder = self.find(path)
        return [file for file in files for _ in range(decoder.count(file))] if decoder else files


def decoded_batches(
    decoder: Decoder, files: Sequence[Path], size: int
) -> Iterator[tuple[Tensor, list[Path]]]:
    """Each batch, and the file of each of its rows. The last may be short."""
    rows = ((row, file) for file in files for row in decoder.read(file))
    while batch := list(itertools.islice(rows, size)):
        first, first_file = batch[0]
        for row, file in batch:
            if row.shape != first.shape:
                flag = "--crop" if isinstance(decoder, ImageDecoder) else "--window"
                raise QuantizationError(
                    f"{first_file} and {file} differ in size, so they make no batch: pass {flag}"
                )
        yield torch.stack([row for row, _ in batch]), [file for _, file in batch]


def _with_suffix(files: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]
