"""The user's say on single layers: `skip` and a recipe."""

from __future__ import annotations

import difflib
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from jitquant._base.errors import QuantizationError
from jitquant._base.notes import Notes
from jitquant._reports.report import Layer

# By layer name: the precision, and the reason if that is float.
Choices = dict[str, tuple[str, str]]


def from_recipe(
    recipe: Mapping[str, str],
    layers: Sequence[Layer],
    aliases: Mapping[str, str],
    paths: Sequence[str],
    notes: Notes,
) -> Choices:
    """A layer takes the entry with its name, or else with its name in forward, or of a submodule above it."""
    spellings = _spellings(layers, aliases)
    names = {name for layer in layers for name in _own_names(layer, spellings)}
    choices, used = {}, set()
    for layer in layers:
        given = {key: recipe[key] for key in spellings[layer.name] if key in recipe}
        if len(set(given.values())) > 1:
            both = " and ".join(map(repr, given))
            raise QuantizationError(f"the recipe gives different precisions to {both}, which are one layer")
        above = [path for path in reversed(_paths_above(layer)) if path not in names]
        covering = [key for key in (*_own_names(layer, spellings), *above) if key in recipe]
        used.update(covering)
        if covering:
            choices[layer.name] = (recipe[covering[0]], "the recipe keeps it in float")
    for key in recipe.keys() - used:
        # An older release may have had a layer there that is now part of another, such as a batch norm.
        if recipe[key] != "float" or re.split("[:#]", key.rpartition("/")[2])[0] not in paths:
            raise QuantizationError(f"the model has no layer {key!r}{_suggestion(key, names)}")
        notes.add(f"the recipe keeps {key!r} in float, but that is no layer of its own")
    return choices


def submodules_called(recipe: Iterable[str], paths: Container[str]) -> list[str]:
    """Those whose own methods have layers in the recipe."""
    owners = (name.rpartition("/")[0].rpartition(".")[0] for name in recipe)
    return [path for path in owners if path and path in paths]


def from_skip(
    skip: Iterable[str], layers: Sequence[Layer], aliases: Mapping[str, str], paths: Sequence[str]
) -> Choices:
    """A pattern covers the layers of that name, and all layers in or below a submodule that it matches."""
    spellings = _spellings(layers, aliases)
    names = {layer.name: [*_own_names(layer, spellings), *_paths_above(layer)] for layer in layers}
    choices = {}
    for pattern in skip:
        if not isinstance(pattern, str):
            raise QuantizationError(f"skip takes module paths or globs, not {pattern!r}")
        covered = [layer for layer in layers if any(_matches(name, pattern) for name in names[layer.name])]
        if not covered and not any(_matches(path, pattern) for path in paths):
            hint = _suggestion(pattern, [*paths, *(layer.name for layer in layers)])
            raise QuantizationError(f"skip pattern {pattern!r} matches no layer or submodule{hint}")
        choices.update({layer.name: ("float", f"it is skipped by {pattern!r}") for layer in covered})
    return choices


def unmet(choices: Choices, layers: Sequence[Layer]) -> list[str]:
    """A warning for each layer that could not get the precision that was asked for."""
    return [
        f"{layer.name!r} is {layer.precision}, not {choices[layer.name][0]} as the recipe asks"
        + (f": {layer.reason}" if layer.reason else "")
        for layer in layers
        if layer.name in choices
        and choices[layer.name][0] != layer.precision
        and (choices[layer.name][0], layer.precision) != ("dynamic", "per_row")  # which is no worse
    ]


def _suggestion(wanted: str, names: Iterable[str]) -> str:
    near = difflib.get_close_matches(wanted, names, n=1)
    return f" (did you mean {near[0]!r}?)" if near else ""


def _spellings(layers: Sequence[Layer], aliases: Mapping[str, str]) -> dict[str, list[str]]:
    """Each layer's name, and then the others that it has in a frozen model."""
    spellings = {layer.name: [layer.name] for layer in layers}
    for alias, name in aliases.items():
        spellings.setdefault(name, []).append(alias)
    return spellings


def _own_names(layer: Layer, spellings: Mapping[str, list[str]]) -> list[str]:
    """Then those that it has in forward. An op of the root's own code is another op in each method."""
    own = spellings[layer.name]
    prefix = f"{layer.method}/" if layer.path or layer.weight_bytes else ""
    return [*own, *(name.removeprefix(prefix) for name in own)]


def _paths_above(layer: Layer) -> list[str]:
    parts = layer.path.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
