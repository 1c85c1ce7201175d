"""Finds tensors whose elements have not all been written yet."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jitquant.fx._aten import ops
from jitquant.fx._aten.nodes import first_input, inherit_origin, op_name, owner, value_of
from jitquant.fx._pt2e.flow import Flow

aten = torch.ops.aten

_MOVES = ops.RESHAPE | ops.COPY | ops.CAST | {"getitem"}


def find_empties(flow: Flow) -> list[Node]:
    return [
        node
        for node in flow.nodes
        if op_name(node) in ops.EMPTY
        and not ("val" in node.meta and statically_known_true(value_of(node).numel() == 0))
    ]


def find_garbage(flow: Flow) -> set[Node]:
    """Uninitialized tensors and all that is computed from them."""
    return flow.downstream(find_empties(flow), lambda _, consumer: consumer.op != "output")


def find_partly_filled(flow: Flow) -> set[Node]:
    """Each state of a new tensor before the last write to it."""

    def same_tensor(producer: Node, consumer: Node) -> bool:
        if op_name(consumer) in ops.WRITE:
            return producer is first_input(consumer)
        return consumer.op == "placeholder" or op_name(consumer) in _MOVES

    fresh = [node for node in flow.nodes if op_name(node) in ops.EMPTY | ops.EXACT]
    states = flow.downstream(fresh, same_tensor)
    overwritten = [
        producer
        for node in states
        if op_name(node) in ops.WRITE
        for producer in flow.producers[node]
        if producer in states
    ]
    return flow.upstream(overwritten, lambda producer, _: producer in states)


def zero_empties_that_get_filled(model: GraphModule) -> None:
    """Nothing proves that the writes cover the tensor at every shape, so garbage must not be left in it."""
    flow = Flow(model)
    written = {write.base for write in flow.writes}
    for empty in find_empties(flow):
        reached = flow.downstream([empty], lambda _, consumer: consumer.op != "output")
        if empty in written or any(op_name(node) in ops.WRITE | ops.JOIN for node in reached):
            _zero(empty)


def _zero(empty: Node) -> None:
    in_kind: dict[Any, Any] = {
        aten.empty_like.default: aten.zeros_like.default,
        aten.new_empty.default: aten.new_zeros.default,
    }
    if empty.target in in_kind:
        empty.target = in_kind[empty.target]
    else:
        with empty.graph.inserting_after(empty):
            zeros = empty.graph.call_function(aten.zeros_like.default, (empty,))
        zeros.meta["val"] = empty.meta.get("val")
        inherit_origin(zeros, empty)
        empty.replace_all_uses_with(zeros, lambda user: user is not zeros)
    owner(empty).recompile()
