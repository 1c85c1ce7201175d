"""Pointwise ops whose plain formula overflows, cancels, or rounds otherwise than torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir

from jitquant.fx._onnx.opset import BOOL, INT64, Translations, constant, like, op

aten = torch.ops.aten


def is_infinite(values: Any) -> Any:
    return op.Equal(op.Abs(values), like(math.inf, values))


def log1p(values: Any) -> Any:
    """The ratio undoes the rounding of 1 + x."""
    one = like(1, values)
    total = values + one
    kept, logarithm = total - one, op.Log(total)
    corrected = op.Where(op.Equal(kept, values), logarithm, logarithm * (values / kept))
    return op.Where(op.Equal(total, one), values, corrected)


def _expm1(values: Any) -> Any:
    power, one = op.Exp(values), like(1, values)
    rounded = power - one
    corrected = op.Where(op.Abs(values) < one, rounded * (values / op.Log(power)), rounded)
    return op.Where(op.Equal(power, one), values, corrected)


def _log_sigmoid(values: Any) -> Any:
    return op.Min(values, like(0, values)) - log1p(op.Exp(-op.Abs(values)))


def logaddexp(a: Any, b: Any, log_of_base: float = 1.0) -> Any:
    gap = op.Where(op.Equal(a, b), like(0, a), op.Abs(a - b))  # Equal infinities have no difference.
    unit = like(log_of_base, a)
    return op.Max(a, b) + log1p(op.Exp(-gap * unit)) / unit


def _logaddexp2(a: Any, b: Any) -> Any:
    return logaddexp(a, b, math.log(2))


def _elu(values: Any, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Any:
    """The exporter's own applies `input_scale` above zero too."""
    if scale == input_scale == 1:
        return op.Elu(values, alpha=float(alpha))
    below = _expm1(values * like(input_scale, values)) * like(alpha, values)
    return op.Where(values > like(0, values), values, below) * like(scale, values)


def _signbit(values: Any) -> Any:
    if not values.dtype.is_floating_point():
        return op.Cast(values, to=INT64) < 0
    zero = like(0, values)
    return op.Or(values < zero, op.Reciprocal(values) < zero)


def _atan2(y: Any, x: Any) -> Any:
    rise, run = op.Abs(y), op.Abs(x)
    slope = op.Where(op.Equal(rise, run), op.Sign(rise), rise / run)  # Also for 0 / 0 and inf / inf.
    acute = op.Atan(slope)
    angle = op.Where(_signbit(x), like(math.pi, x) - acute, acute)
    return op.Where(_signbit(y), -angle, angle)


def _on_tensors(translate: Callable[..., Any]) -> Callable[..., Any]:
    """For the overloads that take a number as either operand."""

    def on_any(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
        tensor = a if isinstance(a, ir.Value) else b
        mode = [] if rounding_mode is None else [rounding_mode]
        return translate(like(a, tensor), like(b, tensor), tensor.dtype, *mode)

    return on_any


def _rounded_up(rest: Any, divisor: Any) -> Any:
    """Whether a division that left `rest` went toward zero from below."""
    zero = like(0, divisor)
    return op.And(op.Not(op.Equal(rest, zero)), op.Xor(rest < zero, divisor < zero))


def remainder(a: Any, b: Any, dtype: ir.DataType) -> Any:
    if dtype.is_integer():
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(_rounded_up(rest, b), rest + b, rest)


def floor_divide(a: Any, b: Any, dtype: ir.DataType) -> Any:
    """As in Python, 1 // 0.1 is 9."""
    quotient = op.Div(a, b)
    if dtype.is_integer():
        return quotient - op.Cast(_rounded_up(a - quotient * b, b), to=dtype)
    rest = op.Mod(a, b, fmod=1)
    whole = op.Round((a - rest) / b) - op.Cast(_rounded_up(rest, b), to=dtype)
    return op.Where(op.Equal(b, like(0, b)), quotient, whole)


def _divide(a: Any, b: Any, dtype: ir.DataType, mode: str | None = None) -> Any:
    """The exporter's own divides integers in float32."""
    if mode == "floor":
        return floor_divide(a, b, dtype)
    if mode is None and not dtype.is_floating_point():
        return op.Div(*(op.Cast(each, to=ir.DataType.FLOAT) for each in (a, b)))
    quotient = op.Div(a, b)
    return _truncated(quotient) if mode and dtype.is_floating_point() else quotient


def _truncated(values: Any) -> Any:
    return op.Floor(op.Abs(values)) * op.Sign(values)


def _rounding(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda values: function(values) if values.dtype.is_floating_point() else op.Identity(values)


def _shifted(values: Any, count: Any, direction: str) -> Any:
    unsigned = (op.Cast(each, to=ir.DataType.UINT64) for each in (values, count))
    return op.Cast(op.BitShift(*unsigned, direction=direction), to=INT64)


def _shift_left(values: Any, count: Any, dtype: ir.DataType) -> Any:
    return op.Cast(_shifted(values, count, "LEFT"), to=dtype)


def _shift_right(values: Any, count: Any, dtype: ir.DataType) -> Any:
    """ONNX shifts in zeros, so a negative number is inverted before and after."""
    wide = op.Cast(values, to=INT64)
    signs = -op.Cast(wide < constant(0, INT64), to=INT64)
    return op.Cast(op.BitwiseXor(_shifted(op.BitwiseXor(wide, signs), count, "RIGHT"), signs), to=dtype)


def _hypot(a: Any, b: Any) -> Any:
    """No square may overflow."""
    longer, shorter = op.Max(op.Abs(a), op.Abs(b)), op.Min(op.Abs(a), op.Abs(b))
    ratio = op.Where(op.Equal(longer, shorter), like(1, a), shorter / longer)
    return longer * op.Sqrt(ratio * ratio + like(1, a))


def _clamp(values: Any, min: Any = None, max: Any = None) -> Any:
    """Without a bound, Clip stops at the largest finite number."""
    ends = (-math.inf, math.inf) if values.dtype.is_floating_point() else (None, None)
    bounds = (end if bound is None else bound for bound, end in zip((min, max), ends, strict=True))
    return op.Clip(values, *(None if bound is None else like(bound, values) for bound in bounds))


def _where(condition: Any, then: Any, otherwise: Any) -> Any:
    """ONNX Runtime has no Where for booleans."""
    if then.dtype == BOOL:
        return op.Or(op.And(condition, then), op.And(op.Not(condition), otherwise))
    return op.Where(condition, then, otherwise)


def _masked_fill(values: Any, mask: Any, value: Any) -> Any:
    if values.dtype == BOOL:
        return _where(op.Not(mask), values, like(value, values))
    return op.Where(mask, like(value, values), values)


def _isfinite(values: Any) -> Any:
    numbers = values if values.dtype.is_floating_point() else op.Cast(values, to=ir.DataType.FLOAT)
    return op.Abs(numbers) < like(math.inf, numbers)


def _past_nan(extreme: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda a, b: extreme(op.Where(op.Equal(a, a), a, b), op.Where(op.Equal(b, b), b, a))


def _overloads(packet: Any, names: str, translate: Callable[..., Any]) -> Translations:
    return {getattr(packet, name): _on_tensors(translate) for name in names.split()}


POINTWISE: Translations = {
    aten.atan2.default: _atan2,
    aten.clamp.default: _clamp,
    aten.clamp_min.default: _clamp,
    aten.clamp_max.default: lambda values, max: _clamp(values, None, max),
    aten.fmax.default: _past_nan(op.Max),
    aten.fmin.default: _past_nan(op.Min),
    aten.isfinite.default: _isfinite,
    aten.hypot.default: _hypot,
    aten.masked_fill.Scalar: _masked_fill,
    aten.masked_fill.Tensor: _masked_fill,
    aten.where.self: _where,
    aten.elu.default: _elu,
    aten.expm1.default: _expm1,
    aten.special_expm1.default: _expm1,
    aten.log1p.default: log1p,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: logaddexp,
    aten.logaddexp2.default: _logaddexp2,
    aten.signbit.default: _signbit,
    torch.ops.prims.signbit.default: _signbit,
    aten.ceil.default: _rounding(op.Ceil),
    aten.floor.default: _rounding(op.Floor),
    aten.round.default: _rounding(op.Round),
    aten.trunc.default: _rounding(_truncated),
    **_overloads(aten.div, "Tensor_mode Scalar_mode", _divide),
    **_overloads(aten.mul, "Scalar", lambda a, b, dtype: op.And(a, b) if dtype == BOOL else op.Mul(a, b)),
    **_overloads(aten.floor_divide, "default", floor_divide),
    **_overloads(aten.remainder, "Tensor Scalar Scalar_Tensor", remainder),
    **_overloads(aten.bitwise_left_shift, "Tensor Tensor_Scalar Scalar_Tensor", _shift_left),
    **_overloads(aten.bitwise_right_shift, "Tensor Tensor_Scalar Scalar_Tensor", _shift_right),
    **_overloads(aten.__lshift__, "Tensor Scalar", _shift_left),
    **_overloads(aten.__rshift__, "Tensor Scalar", _shift_right),
}
