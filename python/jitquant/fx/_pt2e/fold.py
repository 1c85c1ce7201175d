"""Folds computed weights and batch norms, so that a layer's weight is one stored tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from jitquant.fx._aten import ops
from jitquant.fx._aten.aliases import find_state
from jitquant.fx._aten.control_flow import is_stored_tensor
from jitquant.fx._aten.nodes import (
    arguments,
    attribute,
    first_input,
    inherit_origin,
    op_name,
    set_argument,
    store,
    value_of,
    value_users,
    written_inputs,
)
from jitquant.fx._aten.torch_private import is_random


def find_static(module: GraphModule) -> set[Node]:
    """The nodes that have the same value at every call."""
    state = find_state(module)
    static: set[Node] = set()
    for node in module.graph.nodes:
        name = op_name(node)
        is_pure = name and name not in ops.EMPTY and not is_random(node) and not written_inputs(node)
        if node not in state and (
            is_stored_tensor(node) or (is_pure and static.issuperset(node.all_input_nodes))
        ):
            static.add(node)
    return static


def is_transposed(layer: Node) -> bool:
    return op_name(layer) in ops.TRANSPOSED_CONV or bool(arguments(layer).get("transposed"))


def fold_weights(module: GraphModule) -> None:
    static = find_static(module)
    folded: dict[Node, Node] = {}
    for layer in module.graph.nodes:
        if op_name(layer) not in ops.WEIGHTED:
            continue
        for role in ("weight", "bias"):
            source = arguments(layer)[role]
            if source in static and source.op != "get_attr":
                if source not in folded:
                    folded[source] = _store_weight(_evaluate(source, {}), f"{layer.name}_{role}", layer)
                    inherit_origin(folded[source], source)
                set_argument(layer, role, folded[source])

    static = find_static(module)
    for norm in list(module.graph.nodes):
        layer = layer_before(norm)
        if layer is not None and _can_fold(layer, norm, static):
            static.update(_fold_batch_norm(layer, norm))
    module.graph.eliminate_dead_code()
    module.recompile()


def layer_before(norm: Node) -> Node | None:
    """The conv or linear layer that feeds `norm`, if that is a batch norm."""
    layer = first_input(norm) if op_name(norm) in ops.BATCH_NORM else None
    return layer if layer is not None and op_name(layer) in ops.WEIGHTED else None


def _can_fold(layer: Node, norm: Node, static: set[Node]) -> bool:
    given = arguments(norm)
    is_tuple = op_name(norm) != "batch_norm"
    return (
        not given.get("training")
        and given.get("running_mean") is not None
        and value_users(layer) == [norm]
        and static.issuperset(layer.all_input_nodes[1:] + norm.all_input_nodes[1:])
        and arguments(layer)["weight"] in static
        # Otherwise dimension 1 of the output is not the layer's channel.
        and value_of(layer).dim() == value_of(arguments(layer)["weight"]).dim()
        and not (is_tuple and any(item.args[1] != 0 and item.users for item in norm.users))
    )


def _fold_batch_norm(layer: Node, norm: Node) -> list[Node]:
    def tensor(node: Node, role: str, default: float) -> Tensor:
        source = arguments(node)[role]
        return (
            torch.tensor(default, device=weight.device) if source is None else _evaluate(source, {}).double()
        )

    weight = _evaluate(arguments(layer)["weight"], {})
    gain = tensor(norm, "weight", 1) / (tensor(norm, "running_var", 1) + arguments(norm)["eps"]).sqrt()
    bias = (tensor(layer, "bias", 0) - tensor(norm, "running_mean", 0)) * gain + tensor(norm, "bias", 0)
    if is_transposed(layer):
        groups = arguments(layer)["groups"]
        scaled = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1) * gain.view(
            groups, 1, -1, 1
        )
    else:
        scaled = weight.flatten(1) * gain[:, None]

    stored = []
    for role, value in (("weight", scaled.reshape(weight.shape)), ("bias", bias)):
        stored.append(_store_weight(value.to(weight.dtype), f"{layer.name}_{role}", layer))
        set_argument(layer, role, stored[-1])
    for result in [norm] if op_name(norm) == "batch_norm" else list(norm.users):
        result.replace_all_uses_with(layer)
        layer.graph.erase_node(result)
    if op_name(norm) != "batch_norm":
        layer.graph.erase_node(norm)
    return stored


def _store_weight(value: Tensor, stem: str, layer: Node) -> Node:
    return store(torch.nn.Parameter(value.detach().clone(), requires_grad=False), stem, layer)


def _evaluate(node: Node, known: dict[Node, Any]) -> Any:
    if node.op == "get_attr":
        return attribute(node)
    if node not in known:
        args = map_arg(node.args, lambda source: _evaluate(source, known))
        kwargs = map_arg(node.kwargs, lambda source: _evaluate(source, known))
        known[node] = cast(Callable[..., Any], node.target)(*args, **kwargs)
    return known[node]
