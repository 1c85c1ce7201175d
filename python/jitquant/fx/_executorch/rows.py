"""Turns `per_row` linear layers back into plain dynamic ones, as XNNPACK has a range for each row anyway.

For torch's kernel, which has one range, csrc/quant/rows.cpp writes such a layer as

    low, span = x.amin(-1), (x.amax(-1) - low).clamp(...)
    y = linear(round_dynamically((x - low).div_(span).nan_to_num_()), weight)
    addcmul(bias, low, weight_sums).addcmul_(y, span)
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from jitquant.fx._aten.nodes import op_name
from jitquant.fx._executorch.editing import sole_user, source_of
from jitquant.fx._executorch.layers import is_rounded_dynamically


def unstretch_rows(module: GraphModule) -> None:
    for layer in [node for node in module.graph.nodes if op_name(node) == "linear"]:
        if is_rounded_dynamically(source_of(layer)):
            _unstretch(layer)
    module.graph.eliminate_dead_code()
    module.recompile()


def _unstretch(layer: Node) -> None:
    stretched, result = source_of(source_of(source_of(layer))), sole_user(layer)
    if op_name(stretched) != "nan_to_num" or result is None or op_name(result) != "addcmul":
        return
    divided, offsets = source_of(stretched), source_of(result)
    if op_name(divided) != "div" or op_name(source_of(divided)) != "sub":
        return
    rows, low = source_of(source_of(divided)), source_of(divided).args[1]
    if not isinstance(low, Node) or op_name(low) != "amin" or low.args[0] is not rows:
        return
    if result.args[1:] != (layer, divided.args[1]) or low not in offsets.args:
        return
    if op_name(offsets) not in ("mul", "addcmul"):
        return
    bias = offsets.args[0] if op_name(offsets) == "addcmul" else None
    # The last node becomes the layer, as the program may know an output by its name.
    result.target, result.args, result.kwargs = layer.target, (*layer.args[:2], bias), {}
    stretched.replace_all_uses_with(rows)
    for in_place in (stretched, divided):  # which would not count as dead
        layer.graph.erase_node(in_place)
