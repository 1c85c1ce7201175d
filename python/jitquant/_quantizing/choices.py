"""The user's say on single layers: `skip` and a recipe."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from jitquant._base.errors import QuantizationError
from jitquant._reports.report import Layer

# By layer name: the precision, and the reason if that is float.
Choices = dict[str, tuple[str, str]]


def from_recipe(recipe: Mapping[str, str]) -> Choices:
    return {name: (precision, "the recipe keeps it in float") for name, precision in recipe.items()}


def from_skip(skip: str | Iterable[str], layers: Sequence[Layer], paths: Sequence[str]) -> Choices:
    """A pattern covers the layers of that name, and all layers in or below a submodule that it matches."""
    choices = {}
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise QuantizationError(f"skip takes module paths or globs, not {pattern!r}")
        covered = [layer for layer in layers if any(_matches(name, pattern) for name in _names(layer))]
        if not covered and not any(_matches(path, pattern) for path in paths):
            near = difflib.get_close_matches(pattern, [*paths, *(layer.name for layer in layers)], n=1)
            hint = f" (did you mean {near[0]!r}?)" if near else ""
            raise QuantizationError(f"skip pattern {pattern!r} matches no layer or submodule{hint}")
        choices.update({layer.name: ("float", f"it is skipped by {pattern!r}") for layer in covered})
    return choices


def unmet(choices: Choices, layers: Sequence[Layer]) -> list[str]:
    """A warning for each layer that could not get the precision that was asked for."""
    return [
        f"{layer.name!r} is {layer.precision}, not {choices[layer.name][0]} as the recipe asks"
        + (f": {layer.reason}" if layer.reason else "")
        for layer in layers
        if layer.name in choices and choices[layer.name][0] != layer.precision
    ]


def _names(layer: Layer) -> list[str]:
    parts = layer.path.split(".")
    return [layer.name, *(".".join(parts[:depth]) for depth in range(1, len(parts) + 1))]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
