"""Makes each convolution and linear layer either one of XNNPACK's int8 patterns, or wholly float."""

from __future__ import annotations

import operator
import warnings
from collections import Counter
from collections.abc import Container
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from jitquant.fx._aten import ops
from jitquant.fx._aten.nodes import arguments, attribute, op_name, set_argument
from jitquant.fx._aten.torch_private import decomposed
from jitquant.fx._executorch.constants import fold, is_stored
from jitquant.fx._executorch.editing import (
    DEQUANTIZE,
    INT8,
    QUANTIZE,
    call_before,
    constant_before,
    is_int8,
    sole_user,
    source_of,
)
from jitquant.fx._executorch.spellings import as_view

aten = torch.ops.aten
_PER_CHANNEL = decomposed.dequantize_per_channel.default
_RECURRENT = ops.names("lstm gru lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
_FUSED = (aten.relu.default, aten.hardtanh.default)


def dynamic_recurrent_weights(program: ExportedProgram) -> set[str]:
    """The paths of the int8 weights of dynamic recurrent layers, which decompose into linear ones."""
    paths = program.graph_signature.inputs_to_buffers
    return {
        paths[source_of(weight).name]
        for node in program.graph.nodes
        if op_name(node) in _RECURRENT and is_rounded_dynamically(source_of(node))
        for weight in node.all_input_nodes
        if weight.target in (_PER_CHANNEL, DEQUANTIZE) and source_of(weight).name in paths
    }


def legalize_layers(module: GraphModule, state: Container[Node], recurrent: Container[str]) -> None:
    layers = [
        node for node in module.graph.nodes if node.target in (aten.convolution.default, aten.linear.default)
    ]
    dynamic = {layer for layer in layers if is_rounded_dynamically(source_of(layer))}
    _remove_dynamic_rounding(module)
    in_float: Counter[str] = Counter()
    for layer in layers:
        weight = arguments(layer)["weight"]
        if _dequantizes_constant(weight, state):
            is_dynamic = layer in dynamic or source_of(weight).target in recurrent
            if reason := _why_not_int8(layer, is_dynamic, state):
                in_float[reason] += 1
            else:
                _spell_int8_layer(layer, is_dynamic)
    module.graph.eliminate_dead_code()
    for node in list(module.graph.nodes):
        if _dequantizes_constant(node, state) and not node.meta.get("is_int8_weight"):
            fold(node)
    for layer in layers:
        _unshare_constants(layer, state)
        if layer.target is aten.convolution.default and arguments(layer)["weight"].op == "get_attr":
            _widen_float_conv1d(layer)
    for reason, count in in_float.items():
        subject = "1 quantized layer is" if count == 1 else f"{count} quantized layers are"
        warnings.warn(
            f"{subject} float in the ExecuTorch file, as XNNPACK has no kernel for {reason}", stacklevel=1
        )


def is_rounded_dynamically(node: Node) -> bool:
    return (
        node.target is decomposed.dequantize_per_tensor.tensor
        and source_of(node).target is decomposed.quantize_per_tensor.tensor
        and _is_chosen(node.args[1])
    )


def _is_chosen(scale: Any) -> bool:
    while op_name(scale) in ops.CAST or scale.target is operator.getitem:
        scale = source_of(scale)
    return scale.target is decomposed.choose_qparams.tensor


def _remove_dynamic_rounding(module: GraphModule) -> None:
    """XNNPACK does it only as part of a linear layer."""
    for node in module.graph.nodes:
        if is_rounded_dynamically(node):
            node.replace_all_uses_with(source_of(source_of(node)))
    module.graph.eliminate_dead_code()


def _dequantizes_constant(node: Node, state: Container[Node]) -> bool:
    return node.target in (_PER_CHANNEL, DEQUANTIZE) and all(
        is_stored(x, state) for x in node.all_input_nodes
    )


def _why_not_int8(layer: Node, is_dynamic: bool, state: Container[Node]) -> str | None:
    given = arguments(layer)
    weight, bias = given["weight"], given["bias"]
    codes, is_per_channel = attribute(source_of(weight)), weight.target is _PER_CHANNEL
    zero_point = attribute(weight.args[2]) if is_per_channel else torch.tensor(weight.args[2])
    if codes.dtype != torch.int8 or zero_point.any():
        return "weights that are not symmetric int8"
    if is_per_channel and (weight.args[3] != 0 or given.get("transposed")):
        return "these weights' axis of channels"
    if bias is not None and not is_stored(bias, state):
        return "a bias that is computed"
    if codes.dim() > 4:
        return "3-D convolutions"
    if is_dynamic:
        return None if layer.target is aten.linear.default else "dynamic convolutions"
    reader = sole_user(layer)
    reader = sole_user(reader) if reader is not None and reader.target in _FUSED else reader
    if not is_int8(source_of(layer), DEQUANTIZE):
        return "int8 weights with float inputs"
    return None if is_int8(reader, QUANTIZE) else "a static layer with a float result"


def _spell_int8_layer(layer: Node, is_dynamic: bool) -> None:
    """The delegate wants Q/DQ nodes that no other op reads."""
    weight = arguments(layer)["weight"]
    op, args = weight.target, list(weight.args)
    if is_dynamic and op is DEQUANTIZE:  # its dynamic kernel needs a scale for each channel
        rows = len(attribute(args[0]))
        scales, zero_points = torch.full([rows], args[1]), torch.zeros(rows, dtype=torch.int64)
        op = _PER_CHANNEL
        args = [args[0], constant_before(layer, scales), constant_before(layer, zero_points), 0, *INT8]
    own = call_before(layer, op, *args)
    own.meta["is_int8_weight"] = True
    set_argument(layer, "weight", own)
    if is_dynamic:
        source, (low, high, dtype) = source_of(layer), INT8
        chosen = call_before(layer, decomposed.choose_qparams.tensor, source, low, high, 2.0**-23, dtype)
        qparams = (*(call_before(layer, operator.getitem, chosen, i) for i in (0, 1)), *INT8)
        codes = call_before(layer, decomposed.quantize_per_tensor.tensor, source, *qparams)
        layer.update_arg(0, call_before(layer, decomposed.dequantize_per_tensor.tensor, codes, *qparams))


def _unshare_constants(layer: Node, state: Container[Node]) -> None:
    """The delegate lays out a convolution's weight, and rounds a bias, for the first layer that reads it.

    Equal bytes are still stored once.
    """
    given = arguments(layer)
    weight = given["weight"]
    holders = [(layer, given["bias"])]
    if layer.target is aten.convolution.default:
        holders.append((weight, source_of(weight)) if "is_int8_weight" in weight.meta else (layer, weight))
    for holder, stored in holders:
        if stored is not None and is_stored(stored, state) and len(stored.users) > 1:
            holder.replace_input_with(stored, constant_before(holder, attribute(stored)))


def _widen_float_conv1d(layer: Node) -> None:
    """The delegate would take a 1-D convolution next to a Q/DQ node for an int8 one."""
    given: dict[str, Any] = arguments(layer)
    weight = attribute(given["weight"])
    is_near_int8 = given["input"].target is DEQUANTIZE or any(user.target is QUANTIZE for user in layer.users)
    if weight.dim() != 3 or not is_near_int8:
        return
    given["input"] = call_before(layer, aten.unsqueeze.default, given["input"], -1)
    given["weight"] = constant_before(layer, weight.unsqueeze(-1))
    for name, neutral in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0)):
        given[name] = [*given[name], neutral]
    columns = call_before(layer, aten.convolution.default, *given.values())
    layer.target, layer.args, layer.kwargs = aten.squeeze.dim, (columns, -1), {}
    as_view(layer)
