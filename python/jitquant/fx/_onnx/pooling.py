"""Pools, at every input size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from jitquant.fx._onnx.opset import Translations, arange, for_each, integer, op, size

aten = torch.ops.aten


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


def _adaptive_max_pool(values: Any, output_size: Sequence[Any]) -> tuple[Any, Any]:
    """The exporter's own keeps the example's windows too. The last axis goes first, for torch's ties."""
    first = len(values.shape) - len(output_size)
    extent = op.Shape(values, start=first)
    places = op.Expand(op.Reshape(arange(op.ReduceProd(extent, keepdims=0)), extent), op.Shape(values))
    for axis, count in reversed(list(enumerate(map(integer, output_size), first))):
        length = size(values, axis)
        scaled = op.Unsqueeze(arange(count) * length, [1])
        starts, lasts = op.Div(scaled, count), op.Div(scaled + length - 1, count)
        # A window that is narrower than the widest repeats its last element.
        windows = op.Min(starts + arange(op.ReduceMax(lasts - starts, keepdims=0) + 1), lasts)
        candidates = op.Gather(values, windows, axis=axis)
        best = op.ArgMax(candidates, axis=axis + 1)
        places = op.GatherElements(op.Gather(places, windows, axis=axis), best, axis=axis + 1)
        values, places = op.ReduceMax(candidates, [axis + 1], keepdims=0), op.Squeeze(places, [axis + 1])
    return values, places


POOLING: Translations = {
    aten._adaptive_avg_pool2d.default: _adaptive_average_pool,
    aten._adaptive_avg_pool3d.default: _adaptive_average_pool,
    aten.adaptive_max_pool1d.default: _adaptive_max_pool,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.adaptive_max_pool3d.default: _adaptive_max_pool,
    aten.avg_pool1d.default: _average_pool(1),
    aten.avg_pool2d.default: _average_pool(2),
    aten.avg_pool3d.default: _average_pool(3),
}
