"""Quantized tensors as plain integers with their qparams beside them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from jitquant.fx._aten.torch_private import decomposed

CODES = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
# The least scale that ATen's dynamic quantization chooses.
_LEAST_DYNAMIC_SCALE = 6.1e-5


@dataclass
class Quantized:
    codes: Tensor
    scale: Any  # Numbers, or tensors: one a channel, or one that is known only at run time.
    zero_point: Any
    axis: int | None = None
    # A write replaces `codes`, which views do not see. This lists the writes, and views share it.
    writes: list[None] = field(default_factory=list, compare=False)
    writes_seen: int = field(default=0, compare=False)

    @staticmethod
    def of(tensor: Tensor) -> Quantized:
        codes = tensor.int_repr() if tensor.dtype in CODES else _unpacked(tensor)
        if tensor.qscheme() == torch.per_tensor_affine:
            return Quantized(codes, tensor.q_scale(), tensor.q_zero_point())
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return Quantized(codes, scales.float(), _widened(zero_points), tensor.q_per_channel_axis())

    def current_codes(self) -> Tensor:
        if self.writes_seen != len(self.writes):
            raise ValueError("a quantized tensor is read after an in-place op changed a view of it")
        return self.codes

    def dequantize(self) -> Tensor:
        codes = self.current_codes()
        if self.axis is None:
            op = _overload(decomposed.dequantize_per_tensor, self.scale)
            result: Tensor = op(codes, self.scale, self.zero_point, *_format(codes.dtype))
        elif self.zero_point.is_floating_point():
            # Backends take the zero points of the decomposed ops for integers.
            shape = [-1 if axis == self.axis else 1 for axis in range(codes.dim())]
            result = (codes.float() - self.zero_point.view(shape)) * self.scale.view(shape)
        else:
            op = decomposed.dequantize_per_channel.default
            result = op(codes, self.scale, self.zero_point, self.axis, *_format(codes.dtype))
        return result

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of a table that has float zero points, without dequantizing the rest."""
        codes, scale, zero_point = (
            torch.embedding(table, indices)
            for table in (self.current_codes(), self.scale.unsqueeze(1), self.zero_point.unsqueeze(1))
        )
        return torch.mul(codes.float() - zero_point, scale)

    def holding(self, values: Tensor, *, is_view: bool) -> Quantized:
        """`values` under the same qparams."""
        if self.axis is not None:
            raise ValueError("the op takes no tensor that is quantized per channel")
        result = _per_tensor(values, self.scale, self.zero_point, self.codes.dtype)
        return replace(self, codes=result.codes) if is_view else result

    def write(self, values: Tensor) -> None:
        self.codes = self.holding(values, is_view=False).codes
        self.writes.append(None)
        self.writes_seen += 1


def quantize_per_tensor(values: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Quantized:
    if isinstance(scale, Tensor) or isinstance(zero_point, Tensor):
        scale, zero_point = torch.as_tensor(scale), torch.as_tensor(zero_point)
    return _per_tensor(values, scale, zero_point, _codes_for(dtype))


def quantize_per_channel(
    values: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype
) -> Quantized:
    if zero_points.is_floating_point():
        raise ValueError("only a stored tensor can be quantized with float zero points")
    scales, zero_points = scales.float(), _widened(zero_points)
    op = decomposed.quantize_per_channel.default
    return Quantized(
        op(values, scales, zero_points, axis, *_format(_codes_for(dtype))), scales, zero_points, axis
    )


def choose_qparams(values: Tensor, reduce_range: bool) -> Any:
    high = 127 if reduce_range else 255
    return decomposed.choose_qparams.tensor(values, 0, high, _LEAST_DYNAMIC_SCALE, torch.uint8)


def _per_tensor(values: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Quantized:
    op = _overload(decomposed.quantize_per_tensor, scale)
    return Quantized(op(values, scale, zero_point, *_format(dtype)), scale, zero_point)


def _overload(op: Any, scale: Any) -> Any:
    return op.tensor if isinstance(scale, Tensor) else op.default


def _format(dtype: torch.dtype) -> tuple[int, int, torch.dtype]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype


def _codes_for(dtype: torch.dtype) -> torch.dtype:
    if dtype not in CODES:
        raise ValueError(f"only a stored tensor can be quantized to {dtype}")
    return CODES[dtype]


def _widened(zero_points: Tensor) -> Tensor:
    return zero_points if zero_points.is_floating_point() else zero_points.long()


def _unpacked(tensor: Tensor) -> Tensor:
    """One byte a code, for the dtypes that pack several into one, lowest bits first."""
    bits = {torch.quint4x2: 4, torch.quint2x4: 2}[tensor.dtype]
    shifted = tensor.int_repr().reshape(-1, 1) >> torch.arange(0, 8, bits, dtype=torch.uint8)
    return shifted.bitwise_and(2**bits - 1).flatten()[: tensor.numel()].reshape(tensor.shape)
