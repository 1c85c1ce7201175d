"""Walks nested tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(tree, found.append)
    return found


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Unlike fx's `map_aggregate`, keeps each container's type, which export records."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return type(tree)({key: map_tensors(function, item) for key, item in tree.items()})
    if isinstance(tree, list | tuple):
        items = [map_tensors(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree
