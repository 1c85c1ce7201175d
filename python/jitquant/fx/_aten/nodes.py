"""Questions about one node, and the few ways in which this package edits a graph."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from jitquant.fx._aten import ops
from jitquant.fx._aten.torch_private import INPUT_GUARDS, fake_like, schema_of


def op_name(node: Node) -> str:
    """The name by which `ops` knows the node's op, or "" if it is no ATen op."""
    if node.target is operator.getitem:
        return "getitem"
    schema = schema_of(node)
    if schema is None or not schema.name.startswith("aten::"):
        return ""
    name = schema.name.removeprefix("aten::")
    if not name.endswith("__"):
        name = name.removesuffix("_")
    view = name.removesuffix("_copy")
    return view if view in ops.RESHAPE or view in ops.COPY else name


def arguments(node: Node) -> dict[str, Any]:
    """The arguments of an op by their names in its schema, defaults included."""
    schema = schema_of(node)
    if schema is None:
        return {}
    return {
        formal.name: node.args[i]
        if i < len(node.args)
        else node.kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(schema.arguments)
    }


def all_nodes(model: torch.nn.Module) -> Iterator[Node]:
    for module in model.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def nodes_in(argument: Any) -> list[Node]:
    found: dict[Node, None] = {}
    map_arg(argument, found.setdefault)
    return list(found)


def first_input(node: Node) -> Node | None:
    return node.args[0] if node.args and isinstance(node.args[0], Node) else None


def scalars(node: Node) -> dict[str, float]:
    """The Python numbers that an op computes with, which leaves out sizes and indices."""
    schema = schema_of(node)
    if schema is None:
        return {}
    given = arguments(node)
    return {
        formal.name: float(given[formal.name])
        for formal in schema.arguments
        if isinstance(given[formal.name], int | float)
        and any(kind in str(formal.type) for kind in ("number", "float", "Tensor"))
    }


def owner(node: Node) -> GraphModule:
    module: GraphModule | None = node.graph.owning_module
    assert module is not None
    return module


def attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(owner(node))


def value_of(node: Node) -> Any:
    """The stored value of an attribute, or the example value of any other node."""
    return attribute(node) if node.op == "get_attr" else node.meta.get("val")


def dtype_of(node: Node) -> torch.dtype | None:
    value = value_of(node)
    if value is None and "val" not in node.meta and schema_of(node) is not None:
        # A quantizer's own rewrite may add an op without an example value.
        return next((dtype_of(source) for source in node.all_input_nodes), None)
    return value.dtype if isinstance(value, Tensor) else None


def is_float32(node: Node) -> bool:
    return dtype_of(node) == torch.float32


def shape_only_inputs(node: Node) -> list[Node]:
    """The inputs whose elements `node` never reads."""
    if node.op == "call_module" and node.target == INPUT_GUARDS:
        return node.all_input_nodes
    name, given = op_name(node), arguments(node)
    if name in ops.SHAPE_OF_SELF or (name == "bernoulli" and "p" in given):
        unread = given.pop(next(iter(given)))
    elif name in ops.SHAPE_OF_OTHER:
        unread = given.pop("other", None)
    else:
        unread = given.pop("out", None)
    return [source for source in nodes_in(unread) if source not in nodes_in(given)]


def value_inputs(node: Node) -> list[Node]:
    unread = shape_only_inputs(node)
    return [source for source in node.all_input_nodes if source not in unread]


def value_users(node: Node) -> list[Node]:
    return [user for user in node.users if node not in shape_only_inputs(user)]


def written_inputs(node: Node) -> list[Node]:
    schema = schema_of(node)
    # detach_ has a write in its schema, but changes no element.
    if schema is None or not schema.is_mutable or op_name(node) == "detach":
        return []
    given = arguments(node)
    return nodes_in([given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write])


def unused_name(module: torch.nn.Module, stem: str) -> str:
    name, count = stem, 0
    while hasattr(module, name):
        count += 1
        name = f"{stem}_{count}"
    return name


def inherit_origin(new: Node, old: Node) -> None:
    for key in ("stack_trace", "nn_module_stack"):
        if key in old.meta:
            new.meta[key] = old.meta[key]


def store(tensor: Tensor, stem: str, user: Node) -> Node:
    """Stores `tensor` under an unused name, and returns a node that reads it just before `user`."""
    module = owner(user)
    name = unused_name(module, stem)
    if isinstance(tensor, torch.nn.Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)
    with user.graph.inserting_before(user):
        node = user.graph.get_attr(name)
    node.meta["val"] = fake_like(tensor, user)
    inherit_origin(node, user)
    return node


def set_argument(node: Node, name: str, value: Any) -> None:
    """Sets an argument positionally, since quantizers look for weights and biases by position."""
    given = arguments(node) | {name: value}
    count = max(len(node.args), list(given).index(name) + 1)
    node.args = tuple(given.values())[:count]
    node.kwargs = {key: item for key, item in node.kwargs.items() if key not in list(given)[:count]}
