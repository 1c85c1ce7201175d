"""Decodes an image file with Pillow, and refuses those that Pillow would misread."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from jitquant._base.errors import QuantizationError

MAX_PIXELS = 250_000_000  # the largest phone cameras take 201 million
TOO_MANY_PIXELS = f"more than the limit of {MAX_PIXELS // 10**6} megapixels"
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow checks this before it allocates
# Pillow's own reader of uncompressed TIFFs scrambles some that are rotated or stored in separate planes.
TiffImagePlugin.READ_LIBTIFF = True

# Pillow goes by content, and would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_Tag = ExifTags.Base
_WHITE_IS_ZERO = 0  # a PhotometricInterpretation
_SIGNED = 2  # a SampleFormat
_PLANAR = 2  # a PlanarConfiguration


@dataclass(frozen=True)
class DecodedImage:
    """The first frame, in the mode and orientation that Pillow decoded it to."""

    image: Image.Image
    size: tuple[int, int]  # in the file: width, height
    reduction: int  # a JPEG may have been decoded this many times smaller
    orientation: int  # EXIF's, from 1 to 8
    levels: tuple[int, int] | None  # black and white, for grey of more than 8 bits

    def part(self, box: tuple[int, int, int, int], mode: str) -> Image.Image:
        """Opaque, from 0 to 255, in `mode`. Grey of more than 8 bits keeps its precision, in mode F."""
        part = self.image.crop(box)
        if self.levels:  # Pillow's own conversion would clip, not scale
            black, white = self.levels
            values = np.array(part, np.float32)
            if "transparency" in part.info:
                values[values == part.info["transparency"]] = white
            return Image.fromarray((values - black) * 255 / (white - black))
        if part.has_transparency_data:
            straight = part.convert("LA") if part.mode == "La" else part
            part = Image.alpha_composite(Image.new("RGBA", part.size, "white"), straight.convert("RGBA"))
        return (part.convert("RGB") if part.mode == "LAB" else part).convert(mode)


def decode_image(path: Path, min_side: int | None) -> DecodedImage:
    """A JPEG is decoded at down to an eighth of its size, if that leaves each side `min_side` pixels."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            decoded, has_orientation = _decode(file, min_side)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise QuantizationError(f"{path} has {TOO_MANY_PIXELS}: scale it down") from None
    except UnidentifiedImageError:
        raise QuantizationError(
            f"{path} is not an image in any of {', '.join(_FORMATS)}, or has a header, tags or a kind of "
            "pixel that Pillow cannot read"
        ) from None
    except Exception as error:  # each decoder has its own types for a malformed file
        raise QuantizationError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if complaints and not has_orientation:
        warnings.warn(f"{path} has damaged metadata, so it may not be read upright", stacklevel=1)
    return decoded


def _decode(file: BinaryIO, min_side: int | None) -> tuple[DecodedImage, bool]:
    """Also says whether an orientation was found."""
    image = Image.open(file, formats=_FORMATS)
    if flaw := _unsupported(image):
        raise ValueError(f"{flaw}; convert it to a plain PNG, or save tensors")
    size = image.size
    draft = image.draft(None, (min_side, min_side)) if min_side else None
    try:
        image.load()
    except OSError as error:  # libtiff's has only a number
        raise ValueError(f"its pixel data is truncated, damaged or not supported ({error})") from None
    reduction = round(size[0] / draft[1][2]) if draft else 1
    orientation = _orientation(image)
    decoded = DecodedImage(image, size if draft else image.size, reduction, orientation or 1, _levels(image))
    return decoded, orientation is not None


def _orientation(image: Image.Image) -> int | None:
    """What is left to apply after loading, which turns a TIFF upright.

    ImageOps.exif_transpose would copy the whole image, and write every tag anew, which fails on an odd one.
    """
    try:
        value = image.getexif().get(_Tag.Orientation)
        return None if value in (None, 0) else range(1, 9).index(value) + 1
    except Exception as error:  # the pixels are sound, whatever the metadata holds
        warnings.warn(str(error), stacklevel=1)
        return None


def _levels(image: Image.Image) -> tuple[int, int] | None:
    if not image.mode.startswith("I"):
        return None
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return 0, 2**16 - 1  # Pillow scales a PGM from its own maximum to this
    # Past 8 bits, Pillow gives a TIFF's values as they are stored.
    highest = 2 ** image.tag_v2[_Tag.BitsPerSample][0] - 1
    return (highest, 0) if image.tag_v2[_Tag.PhotometricInterpretation] == _WHITE_IS_ZERO else (0, highest)


def _unsupported(image: ImageFile.ImageFile) -> str | None:
    if image.mode == "F":
        return "its pixels are floats, and so have no known range"
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _unsupported_tiff(image)
    # Pillow scales these pixels to 8 bits, but not the colour that it compares them with.
    is_scaled = image.format == "PNG" and image.tile[0][3] in ("L;2", "L;4", "RGB;16B")
    if is_scaled and np.any(image.info.get("transparency", 0)):
        return "Pillow misreads a transparent colour at this bit depth"
    return None


def _unsupported_tiff(image: TiffImagePlugin.TiffImageFile) -> str | None:
    tags = image.tag_v2
    bits, photometric = tags.get(_Tag.BitsPerSample, (1,))[0], tags.get(_Tag.PhotometricInterpretation)
    if bits > 16 or _SIGNED in tags.get(_Tag.SampleFormat, ()):
        return "its pixels are signed or have 32 bits, and so have no known range"
    if photometric is None:
        return "it does not say whether 0 is black or white"
    if tags.get(_Tag.PlanarConfiguration) == _PLANAR and image.mode in ("LA", "La", "PA", "LAB"):
        return f"Pillow misreads a TIFF whose {image.mode} channels are in separate planes"
    if tags.get(_Tag.NewSubfileType, 0) & 1:
        return "its first frame is only a preview"
    if image.mode in ("P", "PA") and 0 < max(tags[_Tag.ColorMap]) < 256:
        return "its palette has 8 bits, where TIFF asks for 16"
    return None
