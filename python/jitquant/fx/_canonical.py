"""Spells ops the way that quantizers expect, whichever road the graph came by."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from . import _ops
from ._nodes import arguments, op_name, value_of


def canonicalize(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if op_name(node) in ("convolution", "_convolution"):
            _name_convolution(node)
        if op_name(node) in _ops.WEIGHTED:
            # Some quantizers find a layer only by the call that made it, which few exports record.
            node.meta.setdefault(
                "source_fn_stack", [(node.name, getattr(torch.nn.functional, op_name(node)))]
            )
    module.recompile()


def _name_convolution(node: Node) -> None:
    """A traced module has one general op for every convolution."""
    given = arguments(node)
    rank = value_of(given["weight"]).dim() - 2
    order: tuple[str, ...]
    if given["transposed"]:
        op = getattr(torch.ops.aten, f"conv_transpose{rank}d")
        node.target = op.default if rank == 1 else op.input
        order = ("stride", "padding", "output_padding", "groups", "dilation")
    else:
        node.target = getattr(torch.ops.aten, f"conv{rank}d").default
        order = ("stride", "padding", "dilation", "groups")
    node.args = tuple(given[name] for name in ("input", "weight", "bias", *order))
    node.kwargs = {}
