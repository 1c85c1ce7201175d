"""Walks what a TorchScript value can be while it is interpreted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jitquant.fx._script.quantized import Quantized
from jitquant.fx._script.sizes import Number


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Copies lists, tuples and dicts, with `function` applied to all else."""
    if isinstance(value, dict):
        return {key: map_items(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_items(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def map_parts(function: Callable[[Any], Any], value: Any) -> Any:
    """Like `map_items`, but also looks inside quantized tensors and numbers."""

    def visit(item: Any) -> Any:
        if isinstance(item, Quantized):
            codes, scale, zero_point = map(function, (item.current_codes(), item.scale, item.zero_point))
            return Quantized(codes, scale, zero_point, item.axis)
        return replace(item, value=function(item.value)) if isinstance(item, Number) else function(item)

    return map_items(visit, value)


def items(value: Any) -> list[Any]:
    found: list[Any] = []
    map_items(found.append, value)
    return found


def parts(value: Any) -> list[Any]:
    found: list[Any] = []
    map_parts(found.append, value)
    return found


def with_parts(value: Any, new_parts: list[Any]) -> Any:
    remaining = iter(new_parts)
    return map_parts(lambda _: next(remaining), value)


def have_one_structure(first: Any, second: Any) -> bool:
    return bool(map_parts(lambda _: None, first) == map_parts(lambda _: None, second))


def plain(value: Any) -> Any:
    """With an ordinary tensor for each quantized tensor and each number."""

    def visit(item: Any) -> Any:
        if isinstance(item, Quantized):
            return item.dequantize()
        return item.tensor() if isinstance(item, Number) else item

    return map_items(visit, value)
