"""Python's arithmetic on sizes. The exporter rounds `//` toward zero, and has floats in float32."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir

from jitquant.fx._onnx.opset import DOUBLE, FLOAT, INT64, Translations, constant, integer, op
from jitquant.fx._onnx.pointwise import floor_divide, remainder


def _is_float(number: Any) -> bool:
    if isinstance(number, ir.Value):
        return number.dtype is not None and number.dtype.is_floating_point()
    return isinstance(number, float)


def _double(number: Any) -> Any:
    if not isinstance(number, ir.Value):
        return constant(float(number), DOUBLE)
    return number.meta["double"] if "double" in number.meta else op.Cast(number, to=DOUBLE)


def _in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    """The exporter declares the result float32. The next step finds its exact value in `meta`."""

    def translate(a: Any, b: Any = None) -> Any:
        exact = function(*(_double(number) for number in (a, b) if number is not None))
        result = op.Cast(exact, to=FLOAT)
        result.meta["double"] = exact
        return result

    return translate


def _arithmetic(function: Callable[[Any, Any, ir.DataType], Any]) -> Callable[..., Any]:
    def translate(a: Any, b: Any) -> Any:
        if _is_float(a) or _is_float(b):
            return _in_double(lambda a, b: function(a, b, DOUBLE))(a, b)
        return function(integer(a), integer(b), INT64)

    return translate


def _to_integer(rounding: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda number: op.Cast(rounding(_double(number)), to=INT64)


SIZES: Translations = {
    operator.add: _arithmetic(lambda a, b, _: op.Add(a, b)),
    operator.sub: _arithmetic(lambda a, b, _: op.Sub(a, b)),
    operator.mul: _arithmetic(lambda a, b, _: op.Mul(a, b)),
    operator.pow: _arithmetic(lambda a, b, _: op.Pow(a, b)),
    operator.floordiv: _arithmetic(floor_divide),
    operator.mod: _arithmetic(remainder),
    torch.sym_max: _arithmetic(lambda a, b, _: op.Max(a, b)),
    torch.sym_min: _arithmetic(lambda a, b, _: op.Min(a, b)),
    operator.truediv: _in_double(op.Div),
    torch.sym_float: _in_double(op.Identity),
    torch.sym_sqrt: _in_double(op.Sqrt),
    math.floor: _to_integer(op.Floor),
    math.ceil: _to_integer(op.Ceil),
    math.trunc: _to_integer(op.Identity),
}
