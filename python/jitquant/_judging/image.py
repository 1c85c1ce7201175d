"""The PSNR of a picture against float's, and whether its smooth gradients turn into bands."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._judging.batches import Batch
from jitquant._judging.outputs import outline
from jitquant._judging.tasks import Task
from jitquant._reports.scores import Score

_LEVELS = 255  # of a display with 8 bits
_OVERSHOOT = 0.5  # of its range, by which an unclamped picture may leave that
_LEAST_PIXELS = 8  # on a level, for its absence to be no chance
_LEAST_LEVELS, _LEAST_PAIRS = 16, 256
_MOST_CHANNELS = 4


class Pictures:
    def __init__(self, task: Task) -> None:
        self._given_peak = task.peak
        self._low, self._high = math.inf, -math.inf
        self._noise = self._steps = 0.0
        self._values = self._pictures = 0

    def add(self, want: Tensor, got: Tensor, batch: Batch) -> None:
        if want.ndim < 2:
            raise QuantizationError(f"{outline(want)} is no picture")
        finite = want.isfinite()
        want, got = want.where(finite, 0), got.where(finite, 0)
        self._low, self._high = min(self._low, float(want.min())), max(self._high, float(want.max()))
        self._noise += float((want - got).square().sum().nan_to_num(math.inf))
        self._values += int(finite.sum())
        ours, theirs = (_planes(side.nan_to_num(0, 0, 0)) * (_LEVELS / self.peak) for side in (want, got))
        self._steps += batch.size * max(_step_between_levels(ours, theirs), _step_between_flats(ours, theirs))
        self._pictures += batch.size

    @property
    def peak(self) -> float:
        """0 to 1, -1 to 1 or 0 to 255 if float's values fit one of these, and else their own range."""
        if self._given_peak:
            return self._given_peak
        for low, high in ((0, 1), (-1, 1), (0, _LEVELS)):
            room = _OVERSHOOT * (high - low) if low == 0 else _OVERSHOOT
            is_filled = high == 1 or self._high > _LEVELS / 8
            if is_filled and low - room <= self._low and self._high <= high + room:
                return high - low
        return self._high - self._low or 1.0

    @property
    def banding(self) -> float | None:
        """The mean height of the steps in gradients that float has smooth, in levels of 255."""
        return self._steps / self._pictures if self._pictures else None

    def scores(self) -> dict[str, Score]:
        if not self._values:
            return {}
        noise = self._noise / self._values
        psnr = 20 * math.log10(self.peak) - 10 * math.log10(noise) if noise else math.inf
        return {"psnr": Score(psnr, None, self._values, self._pictures)}


def _planes(picture: Tensor) -> Tensor:
    """As [channels of all pictures, height, width]."""
    if picture.ndim > 2 and picture.size(-1) <= _MOST_CHANNELS < picture.size(-3):
        picture = picture.movedim(-1, -3)
    return picture.reshape(-1, *picture.shape[-2:])


def _step_between_levels(want: Tensor, got: Tensor) -> float:
    """A quantized output leaves out some of the levels that float uses."""
    used = kept = 0
    for ours, theirs in zip(want.round().long(), got.round().long(), strict=True):
        levels, counts = ours.unique(return_counts=True)
        common = levels[counts >= _LEAST_PIXELS]
        used, kept = used + len(common), kept + int(torch.isin(common, theirs.unique()).sum())
    return used / max(kept, 1) if used >= _LEAST_LEVELS else 1.0


def _step_between_flats(want: Tensor, got: Tensor) -> float:
    """A quantized input or hidden layer makes a gentle slope flat, with jumps in between."""
    slopes, changes = (
        torch.cat([side.diff(dim=1).flatten(), side.diff(dim=2).flatten()]).abs() for side in (want, got)
    )
    changes = changes[(slopes > 0.01) & (slopes < 1)]
    if len(changes) < _LEAST_PAIRS or not changes.any() or changes.median() > 0.001:
        return 1.0
    return float(changes.square().sum() / changes.sum())
