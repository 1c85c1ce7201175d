"""Puts the Q/DQ nodes of activations into the form that the XNNPACK delegate takes."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from jitquant.fx._aten.nodes import arguments
from jitquant.fx._executorch.editing import (
    DEQUANTIZE,
    INT8,
    QUANTIZE,
    call_before,
    is_int8,
    rounded_before,
    sole_user,
    source_of,
)

aten = torch.ops.aten
# On int8 tensors, XNNPACK runs these without requantizing.
_KEEP_QPARAMS = (
    aten.cat.default,
    aten.clamp.default,
    aten.hardtanh.default,
    aten.max_pool2d.default,
    aten.permute.default,
    aten.relu.default,
    aten.slice.Tensor,
    aten.unsqueeze.default,
    aten.view.default,
)


def make_signed(module: GraphModule) -> None:
    """TorchScript's activations are uint8 and XNNPACK's int8: the same values, with a lower zero point."""
    for node in module.graph.find_nodes(op="call_function", target=QUANTIZE):
        readers = [user for user in node.users if user.target is not aten.sym_size.int]
        if node.args[3:] == (0, 255, torch.uint8) and all(user.target is DEQUANTIZE for user in readers):
            for each in (node, *readers):
                args: Any = each.args
                each.args = (args[0], args[1], args[2] - 128, *INT8)


def legalize_activations(module: GraphModule) -> None:
    _remove_idle_rounding(module)
    _dequantize_for_each_reader(module)
    for node in list(module.graph.nodes):
        if node.target in _KEEP_QPARAMS:
            _give_inputs_the_output_qparams(node)
        elif node.target is aten.constant_pad_nd.default:
            _pad_in_int8(node)
    module.graph.eliminate_dead_code()


def _remove_idle_rounding(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=QUANTIZE):
        source = source_of(node)
        if source.target is DEQUANTIZE and source.args[1:] == node.args[1:]:
            node.replace_all_uses_with(source_of(source))
    module.graph.eliminate_dead_code()


def _dequantize_for_each_reader(module: GraphModule) -> None:
    """An int8 op absorbs its dequantize, which a float op would then lack."""
    for node in module.graph.find_nodes(op="call_function", target=DEQUANTIZE):
        for user in list(node.users)[1:]:
            user.replace_input_with(node, call_before(user, DEQUANTIZE, *node.args))


def _give_inputs_the_output_qparams(node: Node) -> None:
    """These ops are monotonic, so rounding before them gives the same result as rounding after."""
    reader = sole_user(node)
    if reader is None or not is_int8(reader, QUANTIZE):
        return
    if not all(is_int8(source, DEQUANTIZE) for source in node.all_input_nodes):
        return
    qparams = reader.args[1:]
    for source in node.all_input_nodes:
        if source.args[1:] == qparams:
            continue
        quantize = source_of(source)
        can_round_once = (
            is_int8(quantize, QUANTIZE)
            and sole_user(quantize) is source
            and not _keeps_int8(source_of(quantize))
        )
        if can_round_once:
            for each in (quantize, source):
                each.args = (each.args[0], *qparams)
        else:
            node.replace_input_with(source, rounded_before(node, source, qparams))


def _keeps_int8(node: Node) -> bool:
    return node.target in _KEEP_QPARAMS and all(x.target is DEQUANTIZE for x in node.all_input_nodes)


def _pad_in_int8(pad: Node) -> None:
    """The delegate pads an int8 tensor only as part of the convolution that reads it."""
    source, margins, value = arguments(pad).values()
    if (
        not is_int8(source, DEQUANTIZE)
        or value != 0
        or not all(isinstance(n, int) and n >= 0 for n in margins)
    ):
        return
    if not any(user.target is QUANTIZE for user in pad.users):
        # Without a quantize after it, the delegate would add one that is not run.
        readers = list(pad.users)
        rounded = rounded_before(pad.next, pad, source.args[1:])
        for i, reader in enumerate(readers):
            reader.replace_input_with(pad, call_before(reader, DEQUANTIZE, *rounded.args) if i else rounded)
    quantize = sole_user(pad)
    if quantize is None or quantize.args[1:] != source.args[1:]:
        return
    dequantize = sole_user(quantize)
    conv = dequantize and sole_user(dequantize)
    if dequantize and conv and _is_int8_convolution(conv):
        given = arguments(conv)
        if not given["transposed"] and len(margins) <= 2 * len(given["stride"]):
            conv.replace_input_with(dequantize, pad)


def _is_int8_convolution(node: Node) -> bool:
    return node.target is aten.convolution.default and "is_int8_weight" in arguments(node)["weight"].meta
