"""Whether a result still runs on the oldest torch that its float model ran on."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from jitquant._base.calls import public_methods

OLDEST = "2.1"


def why_newer_torch_is_needed(model: Any, result: Any) -> str:
    """Takes C++ modules. Empty unless the result has a call that the oldest torch and the model lack."""
    calls = _newer_calls(result)
    added = sorted(calls and calls - _newer_calls(model))
    if not added:
        return ""
    return (
        f"the result may need a newer torch than the float model does: it calls {', '.join(added)}, "
        f"which torch {OLDEST} lacks"
    )


@functools.cache
def _argument_counts() -> dict[str, dict[str, int]]:
    """By op and overload. tests/old_torch/list_ops.py writes the file."""
    lines = Path(__file__).with_name("oldest_torch_ops.txt").read_text().splitlines()
    return {
        op: {overload: int(count) for overload, count in (entry.split(":") for entry in entries)}
        for op, *entries in map(str.split, lines)
    }


def _newer_calls(module: Any) -> set[str]:
    namespaces = tuple({op.partition("::")[0] + "::" for op in _argument_counts()})
    return {
        call
        for method in public_methods(module).values()
        for node in _nodes(method.inlined_graph)
        if node.kind().startswith(namespaces)
        for call in _newer_parts(node)
    }


def _newer_parts(node: Any) -> Iterator[str]:
    """The op, if that is new; else each new argument that is given. A file leaves out trailing defaults."""
    schema = _parsed(node.schema())
    if schema is None:
        return
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    count = _argument_counts().get(schema.name, {}).get(schema.overload_name)
    if count is None:
        yield name
        return
    for index, argument in enumerate(schema.arguments[count:], count):
        value = node.inputsAt(index)
        is_default = (
            argument.has_default_value()
            and value.node().kind() == "prim::Constant"
            and value.toIValue() == argument.default_value
        )
        if is_default is not True:
            yield f"{name} with {argument.name}"


@functools.cache
def _parsed(schema: str) -> Any:
    """None for control flow, attributes and the like."""
    return None if schema == "(no schema)" else torch._C.parse_schema(schema)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)
