"""Computes ahead what depends only on stored tensors. The delegate takes no weight that is computed."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from jitquant.fx._aten.nodes import attribute
from jitquant.fx._aten.torch_private import is_random, schema_of
from jitquant.fx._executorch.editing import constant_before

aten = torch.ops.aten
_SMALL_BYTES = 1 << 14
_ARITHMETIC = {
    overload: op.Tensor
    for op in (aten.add, aten.sub, aten.mul, aten.div)
    for overload in (op.Tensor, op.Scalar)
}


def is_stored(node: Node, state: Container[Node]) -> bool:
    return node.op == "get_attr" and node not in state and isinstance(attribute(node), Tensor)


def fold_constants(module: GraphModule, state: Container[Node]) -> None:
    """Leaves the ops that would make the file larger, and weights that are dequantized."""
    for node in list(module.graph.nodes):
        schema, result = schema_of(node), node.meta.get("val")
        if schema is None or schema.is_mutable or not schema.name.startswith("aten::") or is_random(node):
            continue
        sources = node.all_input_nodes
        if not isinstance(result, Tensor) or not all(is_stored(source, state) for source in sources):
            continue
        size = result.numel() * result.element_size()
        freed = sum(attribute(source).nbytes for source in sources if len(source.users) == 1)
        if size <= max(freed, _SMALL_BYTES) and not any(user.op == "output" for user in node.users):
            fold(node)


def store_numbers(module: GraphModule, state: Container[Node]) -> None:
    """The delegate's arithmetic takes only float32 tensors. One of another rank would undo an NHWC layout."""
    for node in module.graph.nodes:
        result = node.meta.get("val")
        if node.target not in _ARITHMETIC or result.dtype != torch.float32 or len(node.args) != 2:
            continue
        for index, operand in enumerate(node.args):
            if isinstance(operand, Node) and is_stored(operand, state) and attribute(operand).dim() == 0:
                operand = attribute(operand).item()
            if isinstance(operand, int | float):
                number = torch.tensor(float(operand)).reshape([1] * result.dim())
                node.update_arg(index, constant_before(node, number))
                node.target = _ARITHMETIC[node.target]


def fold(node: Node) -> None:
    """Replaces an op on stored tensors by its result."""
    args, kwargs = map_arg((node.args, node.kwargs), attribute)
    with torch.no_grad():
        constant = constant_before(node, node.target(*args, **kwargs))  # type: ignore[operator]
    constant.meta["val"] = node.meta.get("val")
    node.replace_all_uses_with(constant)
    node.graph.erase_node(node)
