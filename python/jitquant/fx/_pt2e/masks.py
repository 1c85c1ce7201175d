"""Finds tensors that mix ordinary values with huge ones, as an attention mask makes them do.

    scores + full_like(scores, -1e9).triu(1) -> softmax

One int8 range that spans -1e9 rounds every score to the same value. A mask's path runs from the node
that brings in the huge value to the op that makes it harmless.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from jitquant.fx._aten import ops
from jitquant.fx._aten.nodes import arguments, dtype_of, first_input, op_name, scalars, value_of
from jitquant.fx._aten.ops import names
from jitquant.fx._pt2e.flow import Edge, Flow

# A histogram observer squares its bin edges, and overflows from here on.
HISTOGRAM_LIMIT = 3.4e15
# Before a softmax even a modest value masks (Swin uses -100); elsewhere it takes a larger one.
_SOFTMAX_MASK, _ANY_MASK = 30.0, 1e3
# The key in an input's meta that holds the largest magnitude in its example.
EXAMPLE_MAGNITUDE = "jitquant_example_magnitude"

_ATTENTION = names("""
    scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
    _native_multi_head_attention _transformer_encoder_layer_fwd
""")
_SOFTMAX = _ATTENTION | names("""
    softmax _softmax _safe_softmax special_softmax log_softmax _log_softmax special_log_softmax
    logsumexp logcumsumexp exp exp2 cross_entropy_loss
""")
# Each ends a mask's path for good...
_SQUASH = (_SOFTMAX - names("log_softmax _log_softmax special_log_softmax logsumexp logcumsumexp")) | names(
    "sigmoid hardsigmoid tanh erf sin cos sign argmax argmin argsort"
)
# ...while these may drop the huge value or pass it on.
_SELECT = names("""
    max min amax amin maximum minimum fmax fmin cummax cummin topk sort kthvalue median logaddexp
    max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    relu relu6 hardtanh clamp clip clamp_min clamp_max softplus elu gelu silu nan_to_num
""")
_ADD_PRODUCT = names("addmm baddbmm addbmm addmv")
_LAYER = ops.WEIGHTED | ops.NORM | _ADD_PRODUCT | names("mm bmm matmul einsum lstm gru rnn_tanh rnn_relu")
_ADD = names("add sub rsub")
_MIX = _ADD | _ADD_PRODUCT | _ATTENTION | ops.JOIN | ops.WRITE | names("addcmul lerp minimum maximum")
_ARITHMETIC = _ADD | names("mul where masked_fill")
_FILL_ARGUMENTS = names("fill_value value s alpha nan neginf posinf")
_UNBOUNDED = names("log log2 log10 log1p logit reciprocal")


class Masks(NamedTuple):
    origins: list[Node]
    tensors: set[Node]  # These hold the huge value.
    feeds: set[Edge]  # These compute a mask, which would magnify their rounding.


def magnitude(tensor: Tensor) -> float:
    if tensor.numel() == 0 or tensor.dtype == torch.bool or tensor.is_meta or tensor.is_quantized:
        return 0.0
    largest = float(tensor.detach().abs().max())
    return math.inf if math.isnan(largest) else largest


def find_masks(flow: Flow) -> Masks:
    def leads_to(is_end: frozenset[str], outputs: bool) -> set[Node]:
        ends = [
            producer
            for node in flow.nodes
            if op_name(node) in is_end or (outputs and node.op == "output")
            for producer in flow.producers[node]
            if _enters(producer, node)
        ]
        return flow.upstream(ends, _passes)

    before_softmax = leads_to(_SOFTMAX, outputs=False)
    before_any_end = leads_to(_SOFTMAX | _SQUASH | _SELECT, outputs=True)
    state = {write.base for write in flow.writes if write.is_state}

    origins, tensors = [], set()
    for node in flow.nodes:
        size = _magnitude_brought_by(node)
        path: set[Node] = set()
        if size >= _ANY_MASK:
            path = _path(flow, node, before_any_end)
        elif size >= _SOFTMAX_MASK or _may_hold_anything(flow, node, state):
            path = _path(flow, node, before_softmax)
        if not _mixes(flow, node, path):
            path = set()
        if size > HISTOGRAM_LIMIT and _is_used_as_value(flow, node):
            path |= flow.downstream([node], lambda p, c: _passes(p, c) and op_name(c) not in _SELECT)
        if path:
            origins.append(node)
            tensors |= path
    return Masks(origins, tensors, _feeds(flow, tensors))


def _magnitude_brought_by(node: Node) -> float:
    if node.op == "get_attr":
        return magnitude(value) if isinstance(value := value_of(node), Tensor) else 0.0
    if node.op == "placeholder":
        return float(node.meta.get(EXAMPLE_MAGNITUDE, 0.0))
    name = op_name(node)
    sizes = [
        math.inf if math.isnan(value) else abs(value)
        for key, value in scalars(node).items()
        if key in _FILL_ARGUMENTS or name in _ARITHMETIC
    ]
    if name == "div" and (divisor := scalars(node).get("other")) is not None:
        sizes.append(1 / abs(divisor) if divisor else math.inf)
    return max(sizes, default=0.0)


def _may_hold_anything(flow: Flow, node: Node, state: set[Node]) -> bool:
    """Whether `node` could be a mask whose values are unknown until the model runs."""
    if op_name(node) in _UNBOUNDED:
        return True
    is_input = node.op == "placeholder" and node.graph is flow.model.graph
    if not (is_input or node in state) or dtype_of(node) in (None, torch.bool):
        return False
    # What goes straight into a layer is data.
    return not any(
        op_name(consumer) in _LAYER | _ATTENTION and not _enters(moved, consumer)
        for moved in flow.downstream([node], lambda p, c: _passes(p, c) and op_name(c) not in _MIX)
        for consumer in flow.consumers[moved]
    )


def _path(flow: Flow, origin: Node, allowed: set[Node]) -> set[Node]:
    if origin not in allowed:
        return set()
    return flow.downstream([origin], lambda p, c: c in allowed and _passes(p, c))


def _mixes(flow: Flow, origin: Node, path: set[Node]) -> bool:
    """A tensor that is large throughout, like `x * 32768`, quantizes as well as any."""
    if op_name(origin) in ops.WRITE | names("where pad constant_pad_nd threshold nan_to_num"):
        return True
    if op_name(origin) in _ADD and "alpha" in origin.kwargs:
        return True
    if origin.op == "placeholder" and origin.meta.get(EXAMPLE_MAGNITUDE, 0.0) >= _ANY_MASK:
        return any(op_name(c) in _SOFTMAX | _MIX for node in path for c in flow.consumers[node])
    return any(
        op_name(consumer) in _MIX | {"copy", "fill"}
        and len(consumer.all_input_nodes) > 1
        and _enters(node, consumer)
        for node in path
        for consumer in flow.consumers[node]
    )


def _is_used_as_value(flow: Flow, node: Node) -> bool:
    return node.op == "call_function" or any(_enters(node, consumer) for consumer in flow.consumers[node])


def _enters(producer: Node, consumer: Node) -> bool:
    """Whether `consumer` takes the huge elements of `producer` as they are."""
    name, given = op_name(consumer), arguments(consumer)
    if dtype_of(producer) == torch.bool:
        return False
    if name in _ATTENTION:
        return producer is given.get("attn_mask", given.get("mask"))
    if name in _ADD_PRODUCT or name in names("div pow clamp clip clamp_min clamp_max"):
        return producer is first_input(consumer)
    if name in _LAYER:
        return False
    dtype = dtype_of(producer)
    if name and dtype is not None and not dtype.is_floating_point:  # Else it is an index.
        return name in _ARITHMETIC or producer is first_input(consumer)
    return True


def _passes(producer: Node, consumer: Node) -> bool:
    """Whether huge elements of `producer` can come out of `consumer`."""
    if consumer.op == "output" or op_name(consumer) in _SQUASH or dtype_of(consumer) == torch.bool:
        return False
    if op_name(consumer) == "getitem" and (dtype := dtype_of(consumer)) and not dtype.is_floating_point:
        return False
    return _enters(producer, consumer)


def _feeds(flow: Flow, tensors: set[Node]) -> set[Edge]:
    """In `(1 - keep) * -1e9`, a `keep` rounded to 0.996 would mask everything."""
    layers = [node for node in flow.nodes if op_name(node) in _LAYER | _ATTENTION]
    activations = flow.downstream(layers, lambda _, consumer: dtype_of(consumer) != torch.bool)
    starts = [node for node in tensors if op_name(node) not in _LAYER]
    feeding = flow.upstream(starts, lambda producer, _: producer not in activations)
    return {
        flow.edge(producer, node)
        for node in feeding
        for producer in flow.producers[node]
        if producer not in activations
    }
