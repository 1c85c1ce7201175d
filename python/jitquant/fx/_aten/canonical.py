"""Spells ops the way that quantizers expect, whichever road the graph came by."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from jitquant.fx._aten import ops
from jitquant.fx._aten.nodes import arguments, op_name, value_of


def canonicalize(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if op_name(node) in ("convolution", "_convolution"):
            given = arguments(node)
            node.target, node.args = named_convolution(list(given.values()), value_of(given["weight"]).dim())
            node.kwargs = {}
        if op_name(node) in ops.WEIGHTED:
            # Some quantizers find a layer only by the call that made it, which few exports record.
            node.meta.setdefault(
                "source_fn_stack", [(node.name, getattr(torch.nn.functional, op_name(node)))]
            )
    module.recompile()


def named_convolution(args: Sequence[Any], weight_rank: int) -> tuple[Any, tuple[Any, ...]]:
    """A traced module has one general op for every convolution. Returns the specific op and its arguments."""
    source, weight, bias, stride, padding, dilation, is_transposed, output_padding, groups = args[:9]
    rank = weight_rank - 2
    if not is_transposed:
        op = getattr(torch.ops.aten, f"conv{rank}d").default
        return op, (source, weight, bias, stride, padding, dilation, groups)
    packet = getattr(torch.ops.aten, f"conv_transpose{rank}d")
    op = packet.default if rank == 1 else packet.input
    return op, (source, weight, bias, stride, padding, output_padding, groups, dilation)
