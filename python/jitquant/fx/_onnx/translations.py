"""ONNX for the ops that torch's exporter lacks, gets wrong, or leaves to float kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnxscript import ir, opset18

from jitquant.fx._aten.torch_private import decomposed

OPSET = 18
op: Any = opset18  # Its annotations are those of eager mode, where the exporter passes graph values.
_FLOAT = ir.DataType.FLOAT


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
    scale = _narrowed(scale, _FLOAT)
    chooser = _made_by(scale, "DynamicQuantizeLinear")
    if chooser is not None and chooser.inputs[0] is values and dtype == ir.DataType.UINT8:
        return chooser.outputs[0]
    return op.QuantizeLinear(values, scale, _zero_point(zero_point, dtype))


def _dequantize(
    codes: Any, scale: Any, zero_point: Any, quant_min: int, quant_max: int, dtype: int, out_dtype: int = -1
) -> Any:
    return op.DequantizeLinear(codes, _narrowed(scale, _FLOAT), _zero_point(zero_point, dtype))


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
        product = op.Mul(op.Cast(sums, to=_FLOAT), op.Mul(scale, weight_scale))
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


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    """The exporter's own does not broadcast, as `x[:, :2] = 1` needs."""
    return op.Expand(op.CastLike(source, target), op.Shape(target))


def _elu(values: Any, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Any:
    """The exporter's own applies `input_scale` above zero too."""
    if scale == input_scale == 1:
        return op.Elu(values, alpha=float(alpha))
    zero, one, depth, gain, rate = (
        op.CastLike(op.Constant(value_float=float(number)), values)
        for number in (0, 1, alpha, scale, input_scale)
    )
    below = op.Mul(op.Sub(op.Exp(op.Mul(values, rate)), one), depth)
    return op.Mul(op.Where(op.Greater(values, zero), values, below), gain)


def for_each(dims: int, values: Sequence[int] | int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * (dims // len(listed))


def _conv3d(
    values: Any,
    weight: Any,
    bias: Any = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    """The exporter's own makes up a bias of the wrong shape where there is none."""
    is_unbatched = len(values.shape) == 4
    batch = op.Unsqueeze(values, op.Constant(value_ints=[0])) if is_unbatched else values
    strides, pads, dilations = (for_each(3, each) for each in (stride, padding, dilation))
    result = op.Conv(batch, weight, bias, strides=strides, pads=pads * 2, dilations=dilations, group=groups)
    return op.Squeeze(result, op.Constant(value_ints=[0])) if is_unbatched else result


def _average_pool(dims: int) -> Callable[..., Any]:
    each = partial(for_each, dims)

    def translate(
        values: Any,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        """ONNX Runtime's int8 pool counts what overhangs in `ceil_mode` as padding, so it is not asked to."""

        def pool(tensor: Any, counts_padding: bool) -> Any:
            return op.AveragePool(
                tensor,
                kernel_shape=each(kernel_size),
                strides=each(stride or kernel_size),
                pads=each(padding) * 2,
                ceil_mode=ceil_mode,
                count_include_pad=counts_padding,
            )

        is_unbatched = len(values.shape) == dims + 1
        batch = op.Unsqueeze(values, op.Constant(value_ints=[0])) if is_unbatched else values
        result = pool(batch, count_include_pad and not ceil_mode)
        if count_include_pad and ceil_mode and any(each(padding)):
            size = op.Concat(op.Constant(value_ints=[1, 1]), op.Shape(batch, start=2), axis=0)
            ones = op.Expand(op.CastLike(op.Constant(value_float=1.0), batch), size)
            result = op.Mul(result, pool(ones, True))
        return op.Squeeze(result, op.Constant(value_ints=[0])) if is_unbatched else result

    return translate


def _adaptive_average_pool(values: Any, output_size: Sequence[int]) -> Any:
    """The exporter's own keeps the windows of the example, whatever size the input has."""
    zero, one = (op.Constant(value_int=number) for number in (0, 1))
    rank = len(values.shape)
    for axis, count in enumerate(output_size, rank - len(output_size)):
        size = op.Squeeze(op.Shape(values, start=axis, end=axis + 1))
        count = op.Constant(value_int=count) if isinstance(count, int) else op.Squeeze(count)
        # In units of 1 / (size * count), a window takes each element that it overlaps.
        windows = op.Mul(op.Range(zero, count, one), size)
        elements = op.Unsqueeze(op.Mul(op.Range(zero, size, one), count), op.Constant(value_ints=[1]))
        overlaps = op.And(op.Less(elements, op.Add(windows, size)), op.Less(windows, op.Add(elements, count)))
        taken = op.CastLike(overlaps, values)
        shares = op.Div(taken, op.ReduceSum(taken, op.Constant(value_ints=[0])))
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        values = op.Transpose(op.MatMul(op.Transpose(values, perm=swap), shares), perm=swap)
    return values


def _made_by(value: Any, op_type: str) -> Any:
    node = value.producer()
    return node if node is not None and node.op_type == op_type else None


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    decomposed.choose_qparams.tensor: _choose_qparams,
    decomposed.quantize_per_tensor.tensor: _quantize,
    decomposed.dequantize_per_tensor.tensor: _dequantize,
    decomposed.dequantize_per_channel.default: _dequantize_per_channel,
    torch.ops.aten._adaptive_avg_pool2d.default: _adaptive_average_pool,
    torch.ops.aten._adaptive_avg_pool3d.default: _adaptive_average_pool,
    torch.ops.aten.avg_pool1d.default: _average_pool(1),
    torch.ops.aten.avg_pool2d.default: _average_pool(2),
    torch.ops.aten.avg_pool3d.default: _average_pool(3),
    torch.ops.aten.conv3d.default: _conv3d,
    torch.ops.aten.copy.default: _copy,
    torch.ops.aten.elu.default: _elu,
    torch.ops.aten.linear.default: _linear,
}
