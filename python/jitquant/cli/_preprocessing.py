"""The options that say how images and WAV files become inputs."""

from __future__ import annotations

import re
from dataclasses import asdict
from enum import Enum
from fractions import Fraction
from typing import Annotated, Any

import typer

from jitquant._base.errors import QuantizationError
from jitquant.cli._images import PRESETS, ImageDecoder, Size
from jitquant.cli._reading import Decoder
from jitquant.cli._sounds import SoundDecoder
from jitquant.cli._terminal import Terminal


class Preset(str, Enum):
    imagenet = "imagenet"


def _option(flag: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Images and WAV files", **limits)


PresetOption = Annotated[
    Preset | None,
    _option(
        "--preset", "NAME", "imagenet: size 256, crop 224, and its mean and std. Other flags override it."
    ),
]
SizeOption = Annotated[str | None, _option("--size", "N|HxW", "Resize the shorter side, or both sides.")]
CropOption = Annotated[str | None, _option("--crop", "N|HxW", "Then keep this much of the centre.")]
MeanOption = Annotated[
    str | None, _option("--mean", "R,G,B", "Subtract this from pixels of 0 to 1. One value reads grey.")
]
StdOption = Annotated[str | None, _option("--std", "R,G,B", "Then divide by this.")]
SampleRateOption = Annotated[
    int | None, _option("--sample-rate", "HZ", "The model's rate, which each WAV file must have.", min=1)
]
WindowOption = Annotated[
    int | None, _option("--window", "N", "Cut WAV files into inputs of this many samples.", min=1)
]


def decoders(
    term: Terminal,
    preset: Preset | None,
    size: str | None,
    crop: str | None,
    mean: str | None,
    std: str | None,
    rate: int | None,
    window: int | None,
) -> tuple[Decoder, ...]:
    """Those that the flags ask for. Prints what each will do."""
    if window and not rate:
        raise QuantizationError("--window needs --sample-rate")
    asked = _image_decoder(preset, size, crop, mean, std), SoundDecoder(rate, window) if rate else None
    found = tuple(decoder for decoder in asked if decoder)
    for decoder in found:
        term.note(f"Preprocessing of {decoder.noun}", str(decoder))
    return found


def _image_decoder(
    preset: Preset | None, size: str | None, crop: str | None, mean: str | None, std: str | None
) -> ImageDecoder | None:
    flags = {
        "size": _size(size, "--size"),
        "crop": _size(crop, "--crop"),
        "mean": _channels(mean, "--mean"),
        "std": _channels(std, "--std"),
    }
    given = asdict(PRESETS[preset.value]) if preset else {}
    given |= {name: value for name, value in flags.items() if value}
    if not given:
        return None
    if "mean" not in given or "std" not in given:
        raise QuantizationError(
            "images need both --mean and --std, or --preset: for plain pixels of 0 to 1, "
            "pass --mean 0,0,0 --std 1,1,1"
        )
    if len(given["mean"]) != len(given["std"]):
        raise QuantizationError("--mean and --std must both have three values, for RGB, or one, for grey")
    if 0 in given["std"]:
        raise QuantizationError("--std cannot be 0")
    return ImageDecoder(given.get("size"), given.get("crop"), given["mean"], given["std"])


def _size(text: str | None, flag: str) -> Size | None:
    if text is None:
        return None
    if not re.fullmatch(r"[1-9]\d{0,4}(x[1-9]\d{0,4})?", text.lower()):
        raise QuantizationError(
            f"{flag} takes pixels, such as 224, or 480x640 for height and width: not {text!r}"
        )
    return tuple(map(int, text.lower().split("x")))


def _channels(text: str | None, flag: str) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        values = [Fraction(word) for word in re.findall(r"[^\s,()\[\]]+", text)]
    except (ValueError, ZeroDivisionError):
        values = []
    if len(values) not in (1, 3):
        raise QuantizationError(
            f"{flag} takes three numbers for RGB, such as 0.5,0.5,0.5, or one for grey: not {text!r}"
        )
    if not all(0 <= value <= 1 for value in values):
        raise QuantizationError(
            f"{flag} is for pixels of 0 to 1: divide values for 0 to 255 by 255, not {text!r}"
        )
    return tuple(map(float, values))
