"""Turns image files into a model's inputs, as torchvision's Resize, CenterCrop and Normalize would."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant.cli._image_files import MAX_PIXELS, TOO_MANY_PIXELS, DecodedImage, decode_image

Size = tuple[int, ...]  # one side, or height and width

# A JPEG is decoded at no less than this many times the size that it is resized to. Pillow documents that
# factor as indistinguishable from resizing in one step.
_REDUCING_GAP = 3
_BAND_PIXELS = 2**20  # converted and resized at a time

# The EXIF orientations in which the stored rows are reversed, the columns are, and the two are then swapped.
_ROWS_REVERSED, _COLUMNS_REVERSED, _TRANSPOSED = (3, 4, 6, 7), (2, 3, 7, 8), (5, 6, 7, 8)


@dataclass(frozen=True)
class ImageDecoder:
    """`mean` and `std` have one value for grey, and three for RGB."""

    suffixes: ClassVar = (
        ".jpg",
        ".jpeg",
        ".jfif",
        ".png",
        ".bmp",
        ".gif",
        ".webp",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
    )
    noun: ClassVar = "images"
    flags: ClassVar = "--preset imagenet, or --mean and --std with any --size and --crop"

    size: Size | None
    crop: Size | None
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __str__(self) -> str:
        steps = ["turned upright", f"as {'RGB' if len(self.mean) == 3 else 'grey'} on white"]
        if self.size is None:
            steps.append("not resized")
        else:
            subject = "shorter side " if len(self.size) == 1 else ""
            steps.append(f"{subject}resized to {'x'.join(map(str, self.size))} (bilinear)")
        if self.crop:
            steps.append(f"centre cropped to {self.crop[0]}x{self.crop[-1]}")
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return ", ".join([*steps, f"scaled to 0..1, then mean {mean} and std {std}"])

    def count(self, path: Path) -> int:
        """How many rows `read` gives."""
        return 1

    def read(self, path: Path) -> Tensor:
        """One row, of channels, height and width."""
        file = decode_image(path, _REDUCING_GAP * max(self.size) if self.size else None)
        transposed = file.orientation in _TRANSPOSED
        width, height = file.size[::-1] if transposed else file.size
        rows, columns = self._centre(height, width, path)
        if transposed:
            rows, columns = columns, rows
        down = -1 if file.orientation in _ROWS_REVERSED else 1
        across = -1 if file.orientation in _COLUMNS_REVERSED else 1
        stored = _resample(file, rows.towards(down), columns.towards(across), len(self.mean))
        upright = stored[::down, ::across].transpose((1, 0, 2) if transposed else (0, 1, 2))
        pixels = torch.from_numpy(upright.copy()).div_(255)
        return pixels.sub_(torch.tensor(self.mean)).div_(torch.tensor(self.std)).permute(2, 0, 1)[None]

    def _centre(self, height: int, width: int, path: Path) -> tuple[_Span, _Span]:
        """The rows and the columns that the model gets of an upright image, once that is resized."""
        if self.size and len(self.size) == 2:
            height, width = self.size
        elif self.size:
            height, width = (side * self.size[0] // min(height, width) for side in (height, width))
        rows, columns = (self.crop[0], self.crop[-1]) if self.crop else (height, width)
        if rows > height or columns > width:
            raise QuantizationError(
                f"{path} is {height}x{width}, too small to crop to {rows}x{columns}: "
                "pass a --size that is at least the crop"
            )
        if rows * columns > MAX_PIXELS:
            raise QuantizationError(
                f"{path} would become {rows}x{columns}, {TOO_MANY_PIXELS}: pass a smaller --size or --crop"
            )
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        return _Span(top, rows, height), _Span(left, columns, width)


PRESETS = {"imagenet": ImageDecoder((256,), (224,), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}


class _Span(NamedTuple):
    """Some of the rows, or of the columns, of a resized image that has `total`."""

    start: int
    length: int
    total: int

    def towards(self, direction: int) -> _Span:
        return self if direction > 0 else self._replace(start=self.total - self.start - self.length)

    def source(self, extent: float) -> tuple[int, int, float, float]:
        """The range of pixels that the filter reads of a side of `extent`, and the span's ends within it."""
        low, high = self.start * extent / self.total, (self.start + self.length) * extent / self.total
        support = max(extent / self.total, 1)
        first, end = max(math.floor(low - support), 0), math.ceil(min(high + support, extent))
        return first, end, low - first, high - first


def _resample(file: DecodedImage, rows: _Span, columns: _Span, channels: int) -> NDArray[np.float32]:
    """Resizes only what the crop keeps, in bands of rows, so that no step copies the whole image."""
    width, height = (side / file.reduction for side in file.size)
    left, right, x0, x1 = columns.source(width)
    source_pixels_per_row = max(right - left, columns.length) * height / rows.total
    step = math.ceil(_BAND_PIXELS / max(source_pixels_per_row, columns.length))
    pixels = np.empty((rows.length, columns.length, channels), np.float32)
    for row in range(0, rows.length, step):
        band = _Span(rows.start + row, min(step, rows.length - row), rows.total)
        top, bottom, y0, y1 = band.source(height)
        part = file.part((left, top, right, bottom), "RGB" if channels == 3 else "L")
        resized = part.resize((columns.length, band.length), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
        pixels[row : row + step] = np.atleast_3d(np.asarray(resized))
    return pixels
