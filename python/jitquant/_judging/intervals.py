"""95% confidence intervals for shares and means whose items come in samples, such as a text's tokens.

The items of one sample go together, so the variance is estimated between samples. It gives the number of
independent items that would be as informative (the effective sample size), and that gives a Wilson interval.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from jitquant._reports.scores import Interval, Score

# Samples are summed into so many groups, which bounds the memory. A prime, so that no stride misses any.
GROUPS = 127
_Z = 1.959964
_STUDENT = {1: 12.706, 2: 4.303, 3: 3.182}
_FEW_EVENTS = 3


class SampleCount:
    """Counts distinct sample numbers, which never fall except within one call or sequence."""

    def __init__(self) -> None:
        self.count, self._highest = 0, -1

    def add(self, samples: Tensor) -> None:
        if len(new := samples[samples > self._highest]):
            self.count += len(new.unique_consecutive().unique())
            self._highest = int(new.max())


class Ratio:
    """Streaming sums of a numerator and a denominator for each group of samples."""

    def __init__(self) -> None:
        self.hits, self.totals = torch.zeros(2, GROUPS, dtype=torch.float64)
        self.samples = SampleCount()

    def add(self, samples: Tensor | int, hits: Tensor | float, totals: Tensor | float = 1.0) -> None:
        """`samples` has the number of each item's sample. The three broadcast."""
        given = (torch.as_tensor(part, dtype=torch.float64) for part in (samples, hits, totals))
        numbers, numerators, denominators = (part.flatten() for part in torch.broadcast_tensors(*given))
        numbers = numbers.long()
        self.hits += torch.bincount(numbers % GROUPS, numerators, GROUPS)
        self.totals += torch.bincount(numbers % GROUPS, denominators, GROUPS)
        self.samples.add(numbers[denominators > 0])

    def share(self) -> Score | None:
        return share_of(self.hits, self.totals, self.samples.count)

    def mean(self) -> Score | None:
        """Of values from -1 to 1, with Student's interval."""
        if not (groups := int((self.totals > 0).sum())):
            return None
        mean, variance = _ratio(self.hits, self.totals)
        reach = _student(groups - 1) * math.sqrt(variance) if groups > 1 else math.inf
        interval = max(mean - reach, -1), min(mean + reach, 1)
        return Score(mean, interval, round(float(self.totals.sum())), self.samples.count)


def share_of(hits: Tensor, totals: Tensor, samples: int) -> Score | None:
    """From the sums of each group. None if there are no items."""
    if not totals.any():
        return None
    share, variance = _ratio(hits, totals)
    rarer = totals - hits if share > 0.5 else hits
    return with_interval(share, variance, float(totals.sum()), samples, rarer[totals > 0])


def with_interval(share: float, variance: float, items: float, samples: int, events: Tensor) -> Score:
    """`events` counts the rarer of hits and misses, in each group that `variance` comes from."""
    groups = len(events)
    size = float(samples)
    if groups > 1 and items > samples:
        observed = min(share * (1 - share) / variance, items) if variance > 0 else items
        # The variance rests on the groups that hold the misses. With none, nothing shows how misses cluster,
        # and each sample counts as one item. The weight was chosen by the simulation in test_intervals.py.
        eventful = float(events.sum() ** 2 / events.square().sum()) if events.any() else 0
        weight = 1 / (1 + eventful) ** 2
        size = observed ** (1 - weight) * min(samples, observed) ** weight
        freedom = max(min(round(eventful), groups - 1), 1)
        size = max(size * (_Z / _student(freedom)) ** 2, min(size, samples))
    return Score(share, _wilson(share, size), math.ceil(items), samples)


def samples_needed(score: Score, target: float, is_share: bool) -> int | None:
    """How many in all would lift the interval above the target, if the value held. None if none would."""
    if score.interval is None or score.value <= target:
        return None
    low = score.interval[0]
    factor = ((score.value - low) / (score.value - target)) ** 2
    if is_share:  # Wilson's bound has the variance of the bound itself
        factor *= target * (1 - target) / max(low * (1 - low), 1e-12)
    elif score.samples < 2:  # there is no variance yet
        return _FEW_EVENTS
    else:
        factor *= (_Z / _student(min(score.samples, GROUPS) - 1)) ** 2
    return max(math.ceil(score.samples * factor), score.samples + 1)


def _ratio(hits: Tensor, totals: Tensor) -> tuple[float, float]:
    """The ratio of the sums, and its variance."""
    total, groups = float(totals.sum()), int((totals > 0).sum())
    ratio = float(hits.sum()) / total
    return ratio, float((hits - ratio * totals).square().sum()) / total**2 * groups / max(groups - 1, 1)


def _wilson(share: float, size: float) -> Interval:
    def lower(share: float) -> float:
        if share * size < _FEW_EVENTS:  # here the bound is too tight without a continuity correction
            share = max(share - 0.5 / size, 0)
        reach = _Z * math.sqrt(share * (1 - share) / size + (_Z / size / 2) ** 2)
        return max((share + _Z**2 / size / 2 - reach) / (1 + _Z**2 / size), 0) if share else 0.0

    return lower(share), 1 - lower(1 - share)


def _student(freedom: int) -> float:
    """The 97.5% quantile of Student's t, by its Cornish-Fisher expansion."""
    series = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    return _STUDENT.get(freedom, series)
