"""The per-layer decisions as versioned JSON, which a user can edit and pass back."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jitquant._base.errors import QuantizationError

PRECISIONS = ("static", "dynamic", "per_row", "int4", "weight_only", "float16", "table8", "table4", "float")
_FORMAT, _VERSION = "jitquant-recipe", 1


def make_recipe(layers: Mapping[str, str]) -> dict[str, Any]:
    return {"format": _FORMAT, "version": _VERSION, "layers": dict(layers)}


def read_recipe(recipe: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, str]:
    """The precision of each layer, from a recipe given as a dict, as JSON text or as a path."""
    document: object = recipe
    what = "the recipe"
    if isinstance(recipe, str) and recipe.lstrip("\ufeff \t\r\n").startswith("{"):
        document = _parse(recipe.removeprefix("\ufeff"), what)
    elif isinstance(recipe, str | os.PathLike):
        what = f"the recipe {os.fspath(recipe)}"
        try:
            document = _parse(Path(recipe).read_bytes(), what)
        except OSError as error:
            raise QuantizationError(f"cannot read {what}: {error.strerror}") from None

    layers = check_format(document, _FORMAT, _VERSION, what).get("layers")
    if not isinstance(layers, Mapping) or not all(isinstance(name, str) for name in layers):
        raise QuantizationError(f'{what} needs "layers", an object that maps layer names to precisions')
    for name, precision in layers.items():
        if precision not in PRECISIONS:
            raise QuantizationError(
                f"{what} gives layer {name!r} the unknown precision {precision!r}: "
                f"use one of {', '.join(PRECISIONS)}"
            )
    return dict(layers)


def check_format(document: object, name: str, version: int, what: str) -> Mapping[str, Any]:
    """The document, if it declares the format `name` in a version that can be read."""
    if not isinstance(document, Mapping) or "format" not in document:
        raise QuantizationError(f'{what} must be a JSON object with "format": "{name}"')
    if document["format"] != name:
        raise QuantizationError(f"{what} has the format {document['format']!r}, not {name!r}")
    found = document.get("version")
    if type(found) is not int or found < 1:
        raise QuantizationError(f'{what} needs "version": {version}, not {found!r}')
    if found > version:
        raise QuantizationError(
            f"{what} has version {found}, and this jitquant reads up to {version}: upgrade jitquant"
        )
    return document


def _parse(text: str | bytes, what: str) -> object:
    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # json would keep the last value, and silently drop an edit made further up.
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) != value:
                raise QuantizationError(f"{what} gives {key!r} twice, with different values")
        return result

    try:
        # Given bytes, json recognizes UTF-8 and UTF-16, with or without a byte order mark.
        return json.loads(text, object_pairs_hook=without_conflicts)
    except UnicodeDecodeError:
        raise QuantizationError(f"{what} is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise QuantizationError(f"{what} is not valid JSON: {error}") from None
