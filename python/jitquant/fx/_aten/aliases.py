"""In-place writes, and who else sees them."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from torch.fx import GraphModule, Node

from jitquant.fx._aten.nodes import first_input, op_name, value_of, value_users, written_inputs
from jitquant.fx._aten.torch_private import schema_of


class Write(NamedTuple):
    writer: Node
    base: Node  # The node that owns the written memory.
    aliases: list[Node]  # The base and its views, as far as they precede the write.
    late_reads: list[tuple[Node, Node]]  # Edges on which an alias is read after the write.

    @property
    def is_state(self) -> bool:
        return self.base.op in ("placeholder", "get_attr")


def viewed_input(node: Node) -> Node | None:
    """The input whose memory `node` may return."""
    if written := written_inputs(node):
        return written[0]
    source = first_input(node)
    if op_name(node) == "getitem":
        return source if source is not None and viewed_input(source) is not None else None
    schema = schema_of(node)
    is_view = schema is not None and any(result.alias_info for result in schema.returns)
    return source if is_view or op_name(node) == "dropout" else None


def find_writes(module: GraphModule) -> list[Write]:
    position = {node: i for i, node in enumerate(module.graph.nodes)}
    base_of: dict[Node, Node] = {}
    aliases: dict[Node, list[Node]] = defaultdict(list)
    writes = []
    for node in module.graph.nodes:
        for written in written_inputs(node):
            base = base_of[written]
            late_reads = [
                (alias, user)
                for alias in aliases[base]
                for user in value_users(alias)
                if position[user] > position[node]
            ]
            writes.append(Write(node, base, list(aliases[base]), late_reads))
        viewed = viewed_input(node)
        base_of[node] = node if viewed is None else base_of[viewed]
        aliases[base_of[node]].append(node)
    return writes


def find_state(module: GraphModule) -> set[Node]:
    """The inputs and attributes that a call changes, under each of their names."""
    bases = {write.base for write in find_writes(module) if write.is_state}
    stored = {id(value_of(base)) for base in bases if base.op == "get_attr"}
    return bases | {node for node in module.graph.find_nodes(op="get_attr") if id(value_of(node)) in stored}
