"""Q/DQ ops and linear layers, in the patterns that ONNX Runtime fuses into int8 kernels."""

from __future__ import annotations

from typing import Any

import torch
from onnxscript import ir

from jitquant.fx._aten.torch_private import decomposed
from jitquant.fx._onnx.opset import FLOAT, Translations, op


def _choose_qparams(values: Any, quant_min: int, quant_max: int, eps: float, dtype: int) -> tuple[Any, Any]:
    if (quant_min, quant_max) == (0, 255):
        _, scale, zero_point = op.DynamicQuantizeLinear(values)
    else:
        zero = op.Constant(value_float=0.0)
        low = op.Min(op.ReduceMin(values, keepdims=0), zero)
        high = op.Max(op.ReduceMax(values, keepdims=0), zero)
        steps = op.Constant(value_float=float(quant_max - quant_min))
        scale = op.Max(op.Div(op.Sub(high, low), steps), op.Constant(value_float=eps))
        zero_point = op.Sub(op.Constant(value_float=float(quant_min)), op.Round(op.Div(low, scale)))
        zero_point = op.Cast(zero_point, to=dtype)
    return _widened(scale, ir.DataType.DOUBLE), _widened(zero_point, ir.DataType.INT64)


def _widened(scalar: Any, dtype: int) -> Any:
    """A qparam in the shape and dtype that torch gives it."""
    result = op.Unsqueeze(op.Cast(scalar, to=dtype), op.Constant(value_ints=[0]))
    result.meta["narrow"] = scalar
    return result


def _narrowed(qparam: Any, dtype: int) -> Any:
    return qparam.meta["narrow"] if "narrow" in qparam.meta else op.Squeeze(op.Cast(qparam, to=dtype))


def _quantize(values: Any, scale: Any, zero_point: Any, quant_min: int, quant_max: int, dtype: int) -> Any:
    scale = _narrowed(scale, FLOAT)
    chooser = _made_by(scale, "DynamicQuantizeLinear")
    if chooser is not None and chooser.inputs[0] is values and dtype == ir.DataType.UINT8:
        return chooser.outputs[0]
    return op.QuantizeLinear(values, scale, _zero_point(zero_point, dtype))


def _dequantize(
    codes: Any, scale: Any, zero_point: Any, quant_min: int, quant_max: int, dtype: int, out_dtype: int = -1
) -> Any:
    return op.DequantizeLinear(codes, _narrowed(scale, FLOAT), _zero_point(zero_point, dtype))


def _dequantize_per_channel(
    codes: Any,
    scales: Any,
    zero_points: Any,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: int,
    out_dtype: int = -1,
) -> Any:
    result = op.DequantizeLinear(codes, scales, op.Cast(zero_points, to=dtype), axis=axis)
    result.producer().meta["axis"] = axis  # The attribute is there for one scale too.
    return result


def _zero_point(qparam: Any, dtype: int) -> Any:
    narrow = _narrowed(qparam, dtype)
    return narrow if dtype == ir.DataType.UINT8 else op.Cast(narrow, to=dtype)


def _linear(values: Any, weight: Any, bias: Any = None) -> Any:
    source, stored = _made_by(values, "DequantizeLinear"), _made_by(weight, "DequantizeLinear")
    is_matrix = len(values.shape) == len(weight.shape) == 2
    is_static = source is not None and _made_by(source.inputs[1], "Constant") is not None
    # ONNX Runtime fuses Q/DQ around a Gemm only if the qparams are constants, and has no batched Gemm.
    if _suit_integer_matmul(source, stored) and not (is_matrix and is_static):
        (codes, scale, zero_point), (weight_codes, weight_scale, weight_zero_point) = (
            source.inputs,
            stored.inputs,
        )
        sums = op.MatMulInteger(codes, op.Transpose(weight_codes), zero_point, weight_zero_point)
        product = op.Mul(op.Cast(sums, to=FLOAT), op.Mul(scale, weight_scale))
    elif is_matrix:
        return op.Gemm(values, weight, bias, transB=1)
    else:
        product = op.MatMul(values, op.Transpose(weight))
    return product if bias is None else op.Add(product, bias)


def _suit_integer_matmul(source: Any, weight: Any) -> bool:
    return (
        source is not None
        and weight is not None
        and all(node.inputs[0].dtype.bitwidth == 8 for node in (source, weight))
        and "axis" not in source.meta
        and weight.meta.get("axis", 0) == 0
    )


def _made_by(value: Any, op_type: str) -> Any:
    node = value.producer()
    return node if node is not None and node.op_type == op_type else None


QUANTIZED: Translations = {
    decomposed.choose_qparams.tensor: _choose_qparams,
    decomposed.quantize_per_tensor.tensor: _quantize,
    decomposed.dequantize_per_tensor.tensor: _dequantize,
    decomposed.dequantize_per_channel.default: _dequantize_per_channel,
    torch.ops.aten.linear.default: _linear,
}
