"""Turns image files into a model's inputs, as torchvision's Resize, CenterCrop and Normalize would."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from jitquant._base.errors import QuantizationError

Size = tuple[int, ...]  # one side, or height and width

# Pillow goes by content, and would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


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

    def read(self, path: Path) -> Tensor:
        """One row, of channels, height and width."""
        image = _decode(path).convert("RGB" if len(self.mean) == 3 else "L")
        if self.size:
            image = image.resize(_resized(image, self.size), Image.Resampling.BILINEAR)
        if self.crop:
            image = _cropped(image, self.crop, path)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))) / 255
        return ((pixels - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(2, 0, 1)[None]


PRESETS = {"imagenet": ImageDecoder((256,), (224,), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}


def _decode(path: Path) -> Image.Image:
    """Upright and opaque, with 8 bits a channel."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode in ("I", "F"):
            raise ValueError("its pixels have 32 bits, and so no known range")
        if image.mode.startswith("I;16"):  # which Pillow would clip, not scale
            return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        if image.has_transparency_data:
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image
    except UnidentifiedImageError:
        raise QuantizationError(f"{path} is not an image in any of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder has its own types for a malformed file
        raise QuantizationError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _resized(image: Image.Image, size: Size) -> tuple[int, int]:
    if len(size) == 2:
        return size[1], size[0]
    return image.width * size[0] // min(image.size), image.height * size[0] // min(image.size)


def _cropped(image: Image.Image, crop: Size, path: Path) -> Image.Image:
    height, width = crop[0], crop[-1]
    if height > image.height or width > image.width:
        raise QuantizationError(
            f"{path} is {image.height}x{image.width}, too small to crop to {height}x{width}: "
            "pass a --size that is at least the crop"
        )
    top, left = round((image.height - height) / 2), round((image.width - width) / 2)
    return image.crop((left, top, left + width, top + height))
