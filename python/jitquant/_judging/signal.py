"""The SQNR of one output, in which only what varies counts as signal."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_LEAST_ROWS = 8  # to tell a column's offset from its signal
_SCALE_GAP = 8  # columns this much smaller than all others are judged apart
_MASK_LEVEL, _MASK_RATIO = 5e3, 100


def unmasked(want: Tensor, got: Tensor) -> Tensor:
    """False where float has NaN, and where both are infinite, or hugely negative as masks are."""
    finite = want[want.isfinite()] if not want.isfinite().all() else want
    level = -max(_MASK_LEVEL, _MASK_RATIO * abs(float(finite.max()))) if finite.numel() else -math.inf
    masked = ((want <= level) & (got <= level)) | (want.isinf() & (want == got))
    return ~(want.isnan() | masked)


class Signal:
    """Streaming sums for each column, where columns may lie along the second or the last axis."""

    def __init__(self) -> None:
        self._whole = torch.zeros(5, 1, dtype=torch.float64)
        self._by_axis: dict[int, Tensor | None] = {}  # None once its size has changed
        self._broken = False

    def add(self, want: Tensor, got: Tensor, valid: Tensor) -> None:
        """Takes doubles of one shape."""
        error = want - got
        if not valid.all():
            want, error = want.where(valid, 0), error.where(valid, 0)
        if not error.isfinite().all():
            self._broken = True
            return
        terms = (valid, want, want.square(), error.square(), (want == 0) & valid)
        for axis in {-1, 1} if want.ndim > 2 else {-1}:
            others = [dim for dim in range(max(want.ndim, 1) + 1) if dim != axis % max(want.ndim, 1) + 1]
            sums = torch.stack(
                [torch.atleast_1d(term)[None].sum(others, dtype=torch.float64) for term in terms]
            )
            seen = self._by_axis.get(axis, torch.zeros_like(sums))
            self._by_axis[axis] = seen + sums if seen is not None and seen.shape == sums.shape else None
        self._whole += sums.sum(1, keepdim=True)

    def add_mismatch(self) -> None:
        self._broken = True

    @property
    def count(self) -> int:
        return int(self._whole[0])

    @property
    def sqnr(self) -> float | None:
        """In dB, for the worst group of columns. None if nothing was compared."""
        if self._broken or not self.count:
            return -math.inf if self._broken else None
        tables = [table for table in self._by_axis.values() if table is not None]
        return min(ratio for table in [self._whole, *tables] for ratio in _ratios(table))


def _ratios(table: Tensor) -> list[float]:
    count, total, squares, noise, zeros = table[:, table[0] > 0]
    variation = (squares - total.square() / count).clamp(min=0)
    varies = variation.sum() > 1e-12 * squares.sum()
    signal = variation if varies and count.median() >= _LEAST_ROWS else squares
    if count.median() < 2:
        return [_decibels(float(signal.sum()), float(noise.sum()))]

    # A column that is constant or mostly zero has no scale of its own, and goes with the largest.
    scales = torch.where((signal > 1e-12 * squares) & (2 * zeros < count), signal / count, math.inf)
    scales, order = scales.sort()
    ends = (scales[1:] > _SCALE_GAP**2 * scales[:-1]) & scales[1:].isfinite()
    cuts = [end + 1 for end in ends.nonzero().flatten().tolist() if end + 1 >= len(order) // 100]
    return [
        _decibels(float(signal[band].sum()), float(noise[band].sum())) for band in order.tensor_split(cuts)
    ]


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal > 0 else -math.inf
