"""ONNX for resizing. By a fraction, Resize rounds sizes its own way, and differs where a size stays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnxscript import ir

from jitquant.fx._onnx.opset import op

aten = torch.ops.aten
_FLOAT, _DOUBLE, _INT = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64
_ROUNDING = 3e-7  # A few steps of float32

Sizes = Sequence[Any] | None
Factors = Sequence[float] | None


def _with_extent(values: Any, extent: Sizes) -> Any:
    flat = op.Constant(value_ints=[1])
    sizes = [
        op.Constant(value_ints=[size]) if isinstance(size, int) else op.Reshape(size, flat)
        for size in extent or ()
    ]
    return op.Concat(op.Shape(values, end=2), *sizes, axis=0)


def _scaled_shape(values: Any, factors: Sequence[float]) -> Any:
    exact = op.Constant(value=ir.tensor([1.0, 1.0, *map(float, factors)], dtype=_DOUBLE))
    return op.Cast(op.Mul(op.CastLike(op.Shape(values), exact), exact), to=_INT)


def _scales(factors: Sequence[float]) -> Any:
    return op.Constant(value_floats=[1.0, 1.0, *map(float, factors)])


def _are_whole(factors: Sequence[float]) -> bool:
    return all(float(factor).is_integer() for factor in factors)


def _scales_that_give(shape: Any, values: Any, factors: Sequence[float]) -> Any:
    """Resize multiplies sizes in float32, where 30 times 2.1 is under 63."""
    before, after = (op.Cast(sizes, to=_FLOAT) for sizes in (op.Shape(values), shape))
    one, up, down = (op.Constant(value_float=number) for number in (1.0, 1 + _ROUNDING, 1 - _ROUNDING))
    least, most = op.Mul(op.Div(after, before), up), op.Mul(op.Div(op.Add(after, one), before), down)
    return op.Where(op.Equal(before, after), one, op.Min(op.Max(_scales(factors), least), most))


def _picked(values: Any, axis: int, count: Any, step: Any, offset: float) -> Any:
    zero, one = (op.Constant(value_int=number) for number in (0, 1))
    outputs = op.Add(op.Cast(op.Range(zero, count, one), to=_FLOAT), op.Constant(value_float=offset))
    last = op.Sub(_size(op.Shape(values), axis), one)
    return op.Gather(values, op.Min(op.Cast(op.Mul(outputs, step), to=_INT), last), axis=axis)


def _size(shape: Any, axis: int) -> Any:
    return op.Gather(shape, op.Constant(value_int=axis))


def _repeated(values: Any, scales: Any = None, shape: Any = None) -> Any:
    return op.Resize(
        values, None, scales, shape, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _nearest(values: Any, output_size: Sizes, scale_factors: Factors) -> Any:
    if not scale_factors:
        return _repeated(values, shape=_with_extent(values, output_size))
    if _are_whole(scale_factors):
        return _repeated(values, _scales(scale_factors))
    before, after = op.Shape(values), _scaled_shape(values, scale_factors)
    for axis, factor in enumerate(scale_factors, 2):
        count, step = _size(after, axis), op.Constant(value_float=1 / factor)
        # In an image, torch ignores the fraction for an axis that stays or just doubles.
        if len(scale_factors) == 2 and (whole := int(factor)) in (1, 2):
            is_whole = op.Equal(count, op.Mul(_size(before, axis), op.Constant(value_int=whole)))
            step = op.Where(is_whole, op.Constant(value_float=1 / whole), step)
        values = _picked(values, axis, count, step, 0.0)
    return values


def _nearest_exact(values: Any, output_size: Sizes, scale_factors: Factors) -> Any:
    if scale_factors and _are_whole(scale_factors):
        return _repeated(values, _scales(scale_factors))
    before = op.Cast(op.Shape(values), to=_FLOAT)
    if scale_factors:
        after, steps = _scaled_shape(values, scale_factors), _scales([1 / each for each in scale_factors])
    else:
        after = _with_extent(values, output_size)
        steps = op.Div(before, op.Cast(after, to=_FLOAT))
    for axis in range(2, len(values.shape)):
        values = _picked(values, axis, _size(after, axis), _size(steps, axis), 0.5)
    return values


def _nearest_exact_to_size(values: Any, output_size: Sizes, *scales: float | None) -> Any:
    return _nearest_exact(values, output_size, None)


def _interpolation(**attributes: Any) -> Callable[..., Any]:
    def translate(values: Any, output_size: Sizes, align_corners: bool, scale_factors: Factors) -> Any:
        places = "align_corners" if align_corners else "half_pixel"
        resize = partial(op.Resize, coordinate_transformation_mode=places, **attributes)
        if not scale_factors:
            return resize(values, None, None, _with_extent(values, output_size))
        if _are_whole(scale_factors):
            return resize(values, None, _scales(scale_factors))
        shape = _scaled_shape(values, scale_factors)
        if align_corners:
            return resize(values, None, None, shape)
        return resize(values, None, _scales_that_give(shape, values, scale_factors))

    return translate


def _bicubic(values: Any, output_size: Sizes, align_corners: bool, scale_factors: Factors) -> Any:
    """Unlike the other modes, it shifts an axis that stays. So the input gets more of its edge, and grows."""
    resize = _interpolation(mode="cubic")
    margins = [math.ceil(1 / (each - 1)) + 1 if 1 < each < 1.5 else 0 for each in scale_factors or ()]
    if align_corners or not scale_factors or not any(margins):
        return resize(values, output_size, align_corners, scale_factors)
    wider = op.Pad(values, op.Constant(value_ints=[0] * 6 + margins), mode="edge")
    start, stop = op.Constant(value_ints=[0] * 4), _scaled_shape(values, scale_factors)
    return op.Slice(resize(wider, None, False, scale_factors), start, stop)


RESIZINGS: dict[Any, Callable[..., Any]] = {
    aten.upsample_nearest1d.vec: _nearest,
    aten.upsample_nearest2d.vec: _nearest,
    aten.upsample_nearest3d.vec: _nearest,
    aten._upsample_nearest_exact1d.default: _nearest_exact_to_size,
    aten._upsample_nearest_exact2d.default: _nearest_exact_to_size,
    aten._upsample_nearest_exact3d.default: _nearest_exact_to_size,
    aten._upsample_nearest_exact1d.vec: _nearest_exact,
    aten._upsample_nearest_exact2d.vec: _nearest_exact,
    aten._upsample_nearest_exact3d.vec: _nearest_exact,
    aten.upsample_linear1d.vec: _interpolation(mode="linear"),
    aten.upsample_bilinear2d.vec: _interpolation(mode="linear"),
    aten.upsample_trilinear3d.vec: _interpolation(mode="linear"),
    aten.upsample_bicubic2d.vec: _bicubic,
    aten._upsample_bilinear2d_aa.vec: _interpolation(mode="linear", antialias=1, exclude_outside=1),
    aten._upsample_bicubic2d_aa.vec: _interpolation(
        mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5
    ),
}
