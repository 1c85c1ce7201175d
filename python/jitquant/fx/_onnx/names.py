"""Names an ONNX model's inputs, outputs and dimensions after the module that it came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, OutputFixPass
from torch.utils._pytree import MappingKey, SequenceKey, tree_leaves_with_path


def leaf_names(tree: Any, root: str = "") -> list[tuple[str, Any]]:
    """Each leaf under its keys, fields and places, joined by "_". `root` leads if there is no other name."""
    named = []
    for path, leaf in tree_leaves_with_path(tree):
        lead = [root] if not path or isinstance(path[0], SequenceKey) else []
        named.append(("_".join([*lead, *map(_word, path)]), leaf))
    return named


def _word(key: Any) -> str:
    if isinstance(key, SequenceKey):
        return str(key.idx)
    return str(key.key if isinstance(key, MappingKey) else key.name)


def name_values(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    OutputFixPass()(model)  # so that each output is a value of its own
    graph, taken = model.graph, set[str]()
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        while name in taken or not name:
            name += "_"
        taken.add(name)
        value.name = name
    NameFixPass()(model)  # inner values give way


def name_dimensions(model: ir.Model) -> None:
    """A free size is named for the first input that has it, as `ids_dim1`."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim) and str(size).isidentifier():
                names.setdefault(str(size), re.sub(r"\W", "_", f"{value.name}_dim{axis}"))

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        # The exporter names a size that the code fixed, as "8", and a runtime takes any size for a name.
        if size.value.isdigit():
            return int(size.value)
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)

    computed = [value for node in model.graph.all_nodes() for value in node.outputs]
    for value in (*model.graph.inputs, *computed):
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))
