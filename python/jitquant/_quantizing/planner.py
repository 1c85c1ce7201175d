"""Finds a cheap plan that meets the target, by trying plans on a trial."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from jitquant._quantizing.correction import Correction
from jitquant._quantizing.prices import Prices
from jitquant._quantizing.progress import Progress
from jitquant._quantizing.sensitivity import Sensitivity
from jitquant._quantizing.steps import Step, steps_back, steps_down, with_steps
from jitquant._quantizing.trial import Plan, Trial, Unit

MARGIN = 0.8  # of the allowed error, about 1 dB, so that the target holds on other inputs
_WORTH_OF_MARGIN = 0.4  # as a price: the most time or size that is given for it
_MISJUDGED, _MOST_RANKINGS = 2.5, 3  # a load so many times its estimate calls for another ranking
_PRICE_AFTER_MISS = 0.15  # doubles with each miss that chance does not explain
_LEAST_SAVING = 0.01  # steps that save less are tried together
# Attempts to take steps back, by the multiply-adds that they take.
_WORK_OF_TAKING_BACK, _LEAST_ATTEMPTS, _MOST_ATTEMPTS = 2e12, 4, 10


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    load: float


def penalty(load: float) -> float:
    """What a load costs, on the scale of prices: nothing within the margin, and too much past the target."""
    return _WORTH_OF_MARGIN * max(load - MARGIN, 0) / (1 - MARGIN) if load <= 1 else math.inf


class Planner:
    def __init__(self, trial: Trial, sensitivity: Sensitivity, prices: Prices, progress: Progress) -> None:
        self._trial, self._sensitivity, self._prices, self._progress = trial, sensitivity, prices, progress
        affordable = int(_WORK_OF_TAKING_BACK / max(trial.work_of_load, 1))
        self._attempts_back = max(_LEAST_ATTEMPTS, min(_MOST_ATTEMPTS, affordable))
        self._rankings = 0
        self._correction = Correction()

    def is_exhausted(self, plan: Plan) -> bool:
        return all(plan.get(unit, 0) + 1 == len(unit.rungs) for unit in self._trial.units)

    def correct(self, tried: Candidate, converted_load: float) -> None:
        """Scales the trial's loads from now on by what the same plan had when it was converted."""
        self._correction.add_conversion(tried.load, converted_load)

    def descend(self, start: Candidate, least: int) -> Candidate:
        """A plan with at least `least` more steps than `start`, which needs more accuracy."""
        self._progress.expect(attempt=3 + self._attempts_back // 2)
        if not self._rankings:
            self._progress.expect(run=self._sensitivity.runs)
            self.correct(self._try(start.plan, ""), start.load)
            self._rank(start)
        steps = steps_down(start.plan, self._sensitivity.harms, self._prices)
        # The first steps from a plan that failed when converted stay, so that the search cannot return to it.
        floor = with_steps(start.plan, steps[:least]) if start.plan else {}
        now, tried = start, list[Candidate]()
        # A miss may be one sample's bad luck, so the steps after it start small. A start with steps missed.
        budget = _PRICE_AFTER_MISS if start.plan else math.inf
        for misses in itertools.count():
            taken, expected = _enough(steps, now.load, least * 2 ** max(misses - 1, 0), budget)
            if tried and sum(step.price for step in taken) > penalty(now.load):
                break
            now = self._try(with_steps(now.plan, taken), "Stepping layers down")
            tried.append(now)
            if now.load <= MARGIN or self.is_exhausted(now.plan) or self._progress.is_late():
                break
            if budget == math.inf:
                budget = _PRICE_AFTER_MISS
            elif now.load > self._correction.chance:
                budget *= 2
            if now.load > _MISJUDGED * max(expected, 1) and self._rankings < _MOST_RANKINGS:
                self._rank(now)
            steps = steps_down(now.plan, self._sensitivity.harms, self._prices)
        best = min(reversed(tried), key=lambda one: self._prices.of_plan(one.plan) + penalty(one.load))
        return self.take_back(best, floor) if best.load <= 1 else best

    def take_back(self, best: Candidate, floor: Plan) -> Candidate:
        """Undoes the steps that turn out not to be needed: several at a time, and fewer after a miss."""
        refused = {(unit, rung - 1) for unit, rung in floor.items()}
        fewest, most = 1, math.inf
        for attempts in range(self._attempts_back, 0, -1):
            steps = self._batch_back(best, refused, fewest, most)
            if not steps or self._progress.is_late():
                break
            self._progress.expect(attempt=attempts)
            saving, plan = sum(step.price for step in steps), with_steps(best.plan, steps)
            fewer = self._try(plan, "Taking back steps") if plan else Candidate(plan, math.inf)
            if penalty(fewer.load) - penalty(best.load) < saving:
                best, fewest, most = fewer, 2 * len(steps) if most == math.inf else 1, most
            elif len(steps) == 1 or saving < 2 * _LEAST_SAVING:
                refused |= {(step.unit, step.rung) for step in steps}
                fewest, most = 1, math.inf
            else:
                fewest, most = 1, len(steps) // 2
        self._progress.expect(attempt=0)
        return best

    def _batch_back(
        self, now: Candidate, refused: set[tuple[Unit, int]], fewest: int, most: float
    ) -> list[Step]:
        """The steps back that the estimates allow, or else the `fewest` that are likeliest to pass."""
        batch, load, saving = list[Step](), now.load, 0.0
        for step in steps_back(now.plan, self._sensitivity.harms, self._prices, refused):
            pays = penalty(load + step.harm) - penalty(load) < step.price
            if saving >= _LEAST_SAVING and (len(batch) >= most or (len(batch) >= fewest and not pays)):
                break
            batch.append(step)
            load, saving = load + step.harm, saving + step.price
        return batch

    def _rank(self, now: Candidate) -> None:
        self._rankings += 1
        self._sensitivity.measure(now.plan, now.load)

    def _try(self, plan: Plan, phase: str) -> Candidate:
        with self._progress.timing("attempt"):
            load = self._trial.load(plan)
        self._correction.add_trial(plan, load)
        load *= self._correction.factor
        if plan:
            layers = sum(len(unit.names) for unit in plan)
            self._progress.show(phase, f": with {layers}, the error is {load:.0%} of what is allowed")
        return Candidate(plan, load)


def _enough(steps: list[Step], load: float, least: int, budget: float) -> tuple[list[Step], float]:
    """The first steps that should reach the margin or use up `budget`, and the load expected then."""
    total = left = sum(step.harm for step in steps)
    for count, step in enumerate(steps, 1):
        left, budget = left - step.harm, budget - step.price
        expected = load * (left / total) if left > 1e-9 * total else 0
        if count >= least and (expected <= 0.9 * MARGIN or budget <= 0):
            return steps[:count], expected
    return steps, 0
