"""Ops that make a tensor from numbers alone, or at random."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir

from jitquant.fx._onnx.opset import (
    DOUBLE,
    FLOAT,
    INT64,
    Translations,
    arange,
    as_dtype,
    constant,
    integer,
    like,
    op,
)

aten = torch.ops.aten


def _cosine_window(length: Any, periodic: bool, weights: list[float], dtype: int) -> Any:
    """ONNX's own Hamming window has other weights than torch's."""
    period = op.Cast(integer(length) - int(not periodic), to=FLOAT)
    phase = op.Cast(arange(length), to=FLOAT) * (2 * math.pi) / period
    window = functools.reduce(op.Add, (op.Cos(phase * float(k)) * weight for k, weight in enumerate(weights)))
    return as_dtype(op.Where(op.Equal(integer(length), 1), op.Constant(value_float=1.0), window), dtype)


def _window(*weights: float) -> Callable[..., Any]:
    def translate(length: Any, periodic: bool = True, dtype: int = -1, **placement: Any) -> Any:
        return _cosine_window(length, periodic, list(weights), dtype)

    return translate


def _hamming(
    length: Any,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    dtype: int = -1,
    **placement: Any,
) -> Any:
    return _cosine_window(length, periodic, [alpha, -beta], dtype)


def _scalar_tensor(number: Any, dtype: int = -1, **placement: Any) -> Any:
    """The exporter's own rounds the number to float32 first."""
    if isinstance(number, ir.Value):
        number = number.meta.get("double", number)
    else:
        number = constant(number, DOUBLE if isinstance(number, float) else INT64)
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        real = op.Cast(number, to=FLOAT if dtype == ir.DataType.COMPLEX64 else DOUBLE)
        return op.Pad(op.Reshape(real, [1]), [0, 1])
    return op.Cast(number, to=FLOAT if dtype in (None, -1) else dtype)


def _bernoulli(chances: Any) -> Any:
    """ONNX's own Bernoulli gives 1 with the chance of 0."""
    return op.CastLike(op.RandomUniformLike(chances) < chances, chances)


def _uniform(values: Any, low: float = 0.0, high: float = 1.0) -> Any:
    return op.RandomUniformLike(values, low=float(low), high=float(high))


def _normal_around(mean: float, deviations: Any) -> Any:
    """The exporter's own draws one number for all elements."""
    return op.RandomNormalLike(deviations) * deviations + like(mean, deviations)


FACTORIES: Translations = {
    aten.bernoulli.default: _bernoulli,
    aten.normal.float_Tensor: _normal_around,
    aten.uniform.default: _uniform,
    aten.scalar_tensor.default: _scalar_tensor,
    aten.blackman_window.default: _window(0.42, -0.5, 0.08),
    aten.blackman_window.periodic: _window(0.42, -0.5, 0.08),
    aten.hann_window.default: _window(0.5, -0.5),
    aten.hann_window.periodic: _window(0.5, -0.5),
    aten.hamming_window.default: _hamming,
    aten.hamming_window.periodic: _hamming,
    aten.hamming_window.periodic_alpha: _hamming,
    aten.hamming_window.periodic_alpha_beta: _hamming,
}
