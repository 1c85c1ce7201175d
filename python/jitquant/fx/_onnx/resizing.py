"""ONNX for resizing by factors. A fraction can leave a small axis at its size, and there Resize differs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnxscript import ir

from jitquant.fx._onnx.translations import op

_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64


def _with_extent(values: Any, extent: Sequence[Any] | None) -> Any:
    flat = op.Constant(value_ints=[1])
    sizes = [
        op.Constant(value_ints=[size]) if isinstance(size, int) else op.Reshape(size, flat)
        for size in extent or ()
    ]
    return op.Concat(op.Shape(values, end=2), *sizes, axis=0)


def _scaled_shape(values: Any, factors: Sequence[float]) -> Any:
    exact = op.Constant(value=ir.tensor([1.0, 1.0, *map(float, factors)], dtype=ir.DataType.DOUBLE))
    return op.Cast(op.Mul(op.CastLike(op.Shape(values), exact), exact), to=_INT)


def _scales(factors: Sequence[float]) -> Any:
    return op.Constant(value_floats=[1.0, 1.0, *map(float, factors)])


def _nearest(values: Any, output_size: Sequence[Any] | None, scale_factors: Sequence[float] | None) -> Any:
    """torch shifts such an axis, where ONNX Runtime may copy it."""
    resize = partial(op.Resize, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if not scale_factors:
        return resize(values, None, None, _with_extent(values, output_size))
    if all(float(factor).is_integer() for factor in scale_factors):
        return resize(values, None, _scales(scale_factors))
    zero, one = (op.Constant(value_int=number) for number in (0, 1))
    shapes = op.Shape(values), _scaled_shape(values, scale_factors)
    for axis, factor in enumerate(scale_factors, 2):
        size, count = (op.Gather(shape, op.Constant(value_int=axis)) for shape in shapes)
        places = op.Mul(op.Cast(op.Range(zero, count, one), to=_FLOAT), op.Constant(value_float=1 / factor))
        values = op.Gather(values, op.Min(op.Cast(places, to=_INT), op.Sub(size, one)), axis=axis)
    return values


def _linear(
    values: Any, output_size: Sequence[Any] | None, align_corners: bool, scale_factors: Sequence[float] | None
) -> Any:
    """torch copies such an axis, where Resize would shift it."""
    places = "align_corners" if align_corners else "half_pixel"
    resize = partial(op.Resize, mode="linear", coordinate_transformation_mode=places)
    if not scale_factors:
        return resize(values, None, None, _with_extent(values, output_size))
    if all(float(factor).is_integer() for factor in scale_factors):
        return resize(values, None, _scales(scale_factors))
    shape = _scaled_shape(values, scale_factors)
    if align_corners:
        return resize(values, None, None, shape)
    stays = op.Equal(shape, op.Shape(values))
    return resize(values, None, op.Where(stays, op.Constant(value_float=1.0), _scales(scale_factors)))


RESIZINGS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.upsample_nearest1d.vec: _nearest,
    torch.ops.aten.upsample_nearest3d.vec: _nearest,
    torch.ops.aten.upsample_linear1d.vec: _linear,
    torch.ops.aten.upsample_bilinear2d.vec: _linear,
    torch.ops.aten.upsample_trilinear3d.vec: _linear,
}
