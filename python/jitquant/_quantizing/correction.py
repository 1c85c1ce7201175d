"""Predicts a plan's load after conversion from its load in the trial."""

from __future__ import annotations

import math

from jitquant._quantizing.trial import Plan

_MOST_MISMATCH = _MOST_CHANCE = 2


class Correction:
    """The trial lacks the fusions between layers, so the two loads can differ for a reason.

    They also differ by chance in a model whose outputs any noise can tip over. That shows in the trial as a
    plan that does worse than one with only some of its steps. `chance` is the largest such ratio so far.
    """

    def __init__(self) -> None:
        self.chance = 1.0
        self._mismatch = 1.0
        self._tried: list[tuple[Plan, float]] = []

    @property
    def factor(self) -> float:
        """The part of the last mismatch that chance does not explain."""
        return self._mismatch / min(max(self._mismatch, 1 / self.chance), self.chance)

    def add_trial(self, plan: Plan, load: float) -> None:
        for other, other_load in self._tried:
            better, worse = (plan, other) if load < other_load else (other, plan)
            low, high = sorted((load, other_load))
            if (
                low > 0
                and high < math.inf
                and all(rung <= worse.get(unit, 0) for unit, rung in better.items())
            ):
                self.chance = max(self.chance, min(high / low, _MOST_CHANCE))
        self._tried.append((plan, load))

    def add_conversion(self, predicted: float, load: float) -> None:
        if predicted > 0 and 0 < (ratio := load / predicted) < math.inf:
            self._mismatch = self.factor * min(max(ratio, 1 / _MOST_MISMATCH), _MOST_MISMATCH)
