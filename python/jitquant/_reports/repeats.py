"""Layers that a module has again, because a submodule that holds them stays callable."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from jitquant._reports.report import Layer

# The tracer gives a submodule another method for each call of it: forward1, forward2 and so on.
_SUBMODULE_FORWARD = re.compile(r".+\.forward\d*")
_TRACERS_COPY = re.compile(r".+\.forward\d+")


def is_tracers_copy(method: str) -> bool:
    return bool(_TRACERS_COPY.fullmatch(method))


def split_repeats(layers: Sequence[Layer], called: Container[str] = ()) -> tuple[list[Layer], list[Layer]]:
    """The layers to list, and those of a submodule's uncalled forward that another method has too."""

    def rank(method: str) -> tuple[int, bool]:
        may_repeat = _SUBMODULE_FORWARD.fullmatch(method) and method not in called
        return method.count(".") if may_repeat else 0, is_tracers_copy(method)

    first: dict[tuple[str, str], str] = {}
    for layer in sorted(layers, key=lambda layer: rank(layer.method)):
        first.setdefault((layer.path, layer.op), layer.method)
    listed: list[Layer] = []
    repeated: list[Layer] = []
    for layer in layers:
        repeats = rank(layer.method)[0] > 0 and first[layer.path, layer.op] != layer.method
        (repeated if repeats else listed).append(layer)
    return listed, repeated
