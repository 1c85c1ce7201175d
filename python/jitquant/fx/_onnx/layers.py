"""Attention, convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitquant.fx._onnx.indexing import repeat_each
from jitquant.fx._onnx.opset import BOOL, FLOAT, Translations, arange, constant, for_each, like, op, size

aten = torch.ops.aten


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """Of any rank. As in torch, a query whose keys are all masked gives zeros."""
    key_rank, value_rank = len(key.shape), len(value.shape)
    if enable_gqa:
        key, value = (
            repeat_each(each, rank, rank - 3, op.Div(size(query, -3), size(each, -3)))
            for each, rank in ((key, key_rank), (value, value_rank))
        )
    if scale is None:
        scale = op.Reciprocal(op.Sqrt(like(size(query, -1), query)))
    transposed = op.Transpose(key, perm=[*range(key_rank - 2), key_rank - 1, key_rank - 2])
    scores = op.MatMul(query * like(scale, query), transposed)

    zero, never = like(0, query), like(-math.inf, query)
    bias = attn_mask
    if attn_mask is not None:
        bias = op.Where(attn_mask, zero, never) if attn_mask.dtype == BOOL else like(attn_mask, query)
    if is_causal:
        is_past = arange(size(key, -2)) <= op.Unsqueeze(arange(size(query, -2)), [1])
        bias = op.Where(is_past, zero if bias is None else bias, never)
    weights = op.Softmax(scores if bias is None else scores + bias, axis=-1)
    if dropout_p:
        weights, _ = op.Dropout(weights, constant(dropout_p, FLOAT), constant(True, BOOL))
    result = op.MatMul(weights, value)
    if attn_mask is None:
        return result
    has_keys = op.ReduceMax(op.Cast(bias > never, to=FLOAT), [-1]) > 0.0
    return op.Where(has_keys, result, zero)


def _convolution(
    values: Any,
    weight: Any,
    bias: Any = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    """The exporter's own takes no single stride for all axes, and makes up a wrong bias in 3-D."""
    dims = len(weight.shape) - 2
    is_unbatched = len(values.shape) == dims + 1
    batch = op.Unsqueeze(values, op.Constant(value_ints=[0])) if is_unbatched else values
    strides, pads, dilations = (for_each(dims, each) for each in (stride, padding, dilation))
    result = op.Conv(batch, weight, bias, strides=strides, pads=pads * 2, dilations=dilations, group=groups)
    return op.Squeeze(result, op.Constant(value_ints=[0])) if is_unbatched else result


def _added_to(product: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def translate(addend: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
        """With a `beta` of 0, torch does not read the addend, which may hold anything."""
        result = product(a, b) * like(alpha, a)
        return result if beta == 0 else result + addend * like(beta, a)

    return translate


LAYERS: Translations = {
    aten.addbmm.default: _added_to(lambda a, b: op.ReduceSum(op.MatMul(a, b), [0], keepdims=0)),
    aten.addmv.default: _added_to(op.MatMul),
    aten.baddbmm.default: _added_to(op.MatMul),
    aten.conv2d.default: _convolution,
    aten.conv3d.default: _convolution,
    aten.scaled_dot_product_attention.default: _attention,
}
