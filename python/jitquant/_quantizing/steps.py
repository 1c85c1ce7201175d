"""Orders the steps down, and the steps back up, by the harm that they remove for their price."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jitquant._quantizing.prices import Prices
from jitquant._quantizing.trial import Plan, Unit

# For each rung of a unit, the share of the allowed error that it is expected to use there.
Harms = Mapping[Unit, Sequence[float]]


@dataclass(frozen=True)
class Step:
    """A move to `rung`. Down, it removes `harm` and costs `price`; back up, it adds and saves them."""

    unit: Unit
    rung: int
    harm: float
    price: float

    @property
    def worth(self) -> float:
        return self.harm / self.price


def with_steps(plan: Plan, steps: Iterable[Step]) -> dict[Unit, int]:
    moved = {**plan, **{step.unit: step.rung for step in steps}}
    return {unit: rung for unit, rung in moved.items() if rung}


def steps_down(start: Plan, harms: Harms, prices: Prices) -> list[Step]:
    """All steps from `start` to float, each time the one that is worth the most."""
    plan, order = dict(start), {unit: index for index, unit in enumerate(harms)}
    offers: dict[Unit, Step] = {}
    queue: list[tuple[float, float, int]] = []

    def offer(unit: Unit) -> None:
        now, harm = plan.get(unit, 0), harms[unit]
        steps = [
            Step(unit, rung, max(harm[now] - harm[rung], 0), prices.of_step(plan, unit, now, rung))
            for rung in range(now + 1, len(unit.rungs))
        ]
        if steps:
            best = offers[unit] = min(steps, key=_rank)
            heapq.heappush(queue, (*_rank(best), order[unit]))

    units, taken = list(harms), []
    for unit in units:
        offer(unit)
    while queue:
        *rank, index = heapq.heappop(queue)
        unit = units[index]
        if unit not in offers or tuple(rank) != _rank(offers[unit]):
            continue  # a neighbour's step has changed its price since
        taken.append(offers.pop(unit))
        plan[unit] = taken[-1].rung
        for changed in (unit, *prices.neighbours(unit)):
            offer(changed)
    return taken


def steps_back(plan: Plan, harms: Harms, prices: Prices, refused: Container[tuple[Unit, int]]) -> list[Step]:
    """One for each unit that has stepped down, those that are worth the least first."""
    steps = []
    for unit, now in plan.items():
        offers = [
            Step(
                unit,
                rung,
                max(harms[unit][rung] - harms[unit][now], 0),
                prices.of_step(plan, unit, rung, now),
            )
            for rung in range(now)
            if not any((unit, lower) in refused for lower in range(rung, now))
        ]
        if offers:
            steps.append(max(offers, key=_rank))
    return sorted(steps, key=_rank, reverse=True)


def _rank(step: Step) -> tuple[float, float]:
    return -step.worth, step.price
