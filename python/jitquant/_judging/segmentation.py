"""The mean IoU of a segmentation with float's."""

from __future__ import annotations

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._judging.intervals import GROUPS, SampleCount, with_interval
from jitquant._reports.scores import Score

_MOST_CLASSES = 4096


class Masks:
    """Areas are summed over all samples, and the mean is over the classes that either side has."""

    def __init__(self) -> None:
        # Intersections, then the sums of both sides' areas, for each group and class.
        self._areas = torch.zeros(2, GROUPS, 0, dtype=torch.float64)
        self._samples = SampleCount()

    def add(self, want: Tensor, got: Tensor, samples: Tensor) -> None:
        """Takes the class of each pixel."""
        want, got = want.long(), got.long()
        low, high = int(min(want.min(), got.min())), int(max(want.max(), got.max()))
        if low < 0 or high >= _MOST_CLASSES:
            raise QuantizationError(
                f"a mask holds classes from 0 to {_MOST_CLASSES - 1}, and this has {low if low < 0 else high}"
            )
        classes = max(high + 1, self._areas.size(2))
        self._areas = torch.nn.functional.pad(self._areas, (0, classes - self._areas.size(2)))

        def areas(cells: Tensor) -> Tensor:
            return torch.bincount(cells.flatten(), minlength=GROUPS * classes).view(GROUPS, classes)

        ours, theirs = (samples % GROUPS * classes + side for side in (want, got))
        self._areas += torch.stack([areas(ours[ours == theirs]), areas(ours) + areas(theirs)])
        self._samples.add(samples.flatten())

    def scores(self) -> dict[str, Score]:
        shared, both = self._areas[:, self._areas[1].sum(1) > 0]
        if not (groups := len(shared)):
            return {}
        union = both - shared
        mean = float((shared.sum(0) / union.sum(0)).nanmean())
        # The jackknife, as a mean of ratios is no ratio of sums.
        without_one = ((shared.sum(0) - shared) / (union.sum(0) - union)).nanmean(1)
        variance = float(without_one.var(correction=0)) * (groups - 1) if groups > 1 else 0.0
        misses = (union - shared).sum(1)
        pixels = float(both.sum()) / 2
        return {"mean_iou": with_interval(mean, variance, pixels, self._samples.count, misses)}
