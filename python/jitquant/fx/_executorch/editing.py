"""The edits that the passes share. New nodes have no example value, as the graph is exported again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from jitquant.fx._aten.nodes import owner, unused_name
from jitquant.fx._aten.torch_private import decomposed

QUANTIZE = decomposed.quantize_per_tensor.default
DEQUANTIZE = decomposed.dequantize_per_tensor.default
INT8 = (-128, 127, torch.int8)  # the last arguments of a Q/DQ node


def call_before(user: Node, op: Any, *args: Any) -> Node:
    with user.graph.inserting_before(user):
        return user.graph.call_function(op, args)


def constant_before(user: Node, tensor: Tensor) -> Node:
    module = owner(user)
    name = unused_name(module, f"{user.name}_constant")
    module.register_buffer(name, tensor.detach().clone(memory_format=torch.contiguous_format))
    with user.graph.inserting_before(user):
        return user.graph.get_attr(name)


def rounded_before(user: Node, source: Node, qparams: tuple[Any, ...]) -> Node:
    return call_before(user, DEQUANTIZE, call_before(user, QUANTIZE, source, *qparams), *qparams)


def source_of(node: Node) -> Node:
    source = node.args[0]
    assert isinstance(source, Node)
    return source


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_int8(node: Node | None, op: Any) -> bool:
    """Whether `node` is a quantize or a dequantize that the delegate takes."""
    return node is not None and node.target is op and node.args[3:] == INT8
