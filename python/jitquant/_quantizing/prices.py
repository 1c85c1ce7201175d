"""The time and the size of a plan, as the backend estimates them from shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from jitquant._quantizing.trial import Plan, Trial, Unit

_LEAST_SLOWING = 0.1  # of a layer's time: the estimates are too rough to call any step free
_LEAST_PRICE = 1e-6
# The estimates cover only the layers, which take part of a result's time but nearly all of its size.
_WEIGHT_OF_TIME = 0.5


class Prices:
    """A price is the time and the bytes that are added, each as a share of those without any step."""

    def __init__(self, trial: Trial) -> None:
        self._units, self._links = trial.units, trial.links
        self._unit_at = {row: unit for unit in trial.units for row in unit.rows}
        self._links_at: dict[Unit, set[int]] = defaultdict(set)
        for index in range(len(self._links)):
            for unit in self._units_on(index):
                self._links_at[unit].add(index)
        fixed = [rungs[0] for row, rungs in enumerate(trial.rungs) if row not in self._unit_at]
        self._fixed_time, self._fixed_size = sum(r.time for r in fixed), sum(r.size for r in fixed)
        fixed_floats = [rungs[-1] for row, rungs in enumerate(trial.rungs) if row not in self._unit_at]
        floats = [*fixed_floats, *(unit.rungs[-1] for unit in trial.units)]
        self.float_time, self.float_size = sum(r.time for r in floats), sum(r.size for r in floats)
        self._least_time, self._least_size = self.time({}), self.size({})

    def time(self, plan: Plan) -> float:
        layers = sum(unit.rungs[plan.get(unit, 0)].time for unit in self._units)
        return max(self._fixed_time + layers + self._time_of_links(range(len(self._links)), plan), 1)

    def size(self, plan: Plan) -> float:
        return max(self._fixed_size + sum(unit.rungs[plan.get(unit, 0)].size for unit in self._units), 1)

    def of_plan(self, plan: Plan) -> float:
        slowing = max(
            self.time(plan) - self._least_time, _LEAST_SLOWING * sum(unit.rungs[0].time for unit in plan)
        )
        return self._price(slowing, self.size(plan) - self._least_size) + _LEAST_PRICE * len(plan)

    def of_step(self, plan: Plan, unit: Unit, upper: int, lower: int) -> float:
        """Of one unit's step between two rungs, with what it does to its neighbours in `plan`."""
        before, after = unit.rungs[upper], unit.rungs[lower]
        around = {other: plan.get(other, 0) for other in self.neighbours(unit)}
        links = [self._time_of_links(self._links_at[unit], around | {unit: rung}) for rung in (upper, lower)]
        slowing = max(after.time + links[1] - before.time - links[0], _LEAST_SLOWING * before.time)
        return self._price(slowing, after.size - before.size) + _LEAST_PRICE

    def _price(self, time: float, size: float) -> float:
        return _WEIGHT_OF_TIME * time / self._least_time + size / self._least_size

    def neighbours(self, unit: Unit) -> list[Unit]:
        others = (other for index in sorted(self._links_at[unit]) for other in self._units_on(index))
        return [other for other in dict.fromkeys(others) if other is not unit]

    def _units_on(self, link: int) -> list[Unit]:
        writer, readers, _ = self._links[link]
        return [self._unit_at[row] for row in (writer, *readers) if row is not None and row in self._unit_at]

    def _time_of_links(self, links: Iterable[int], plan: Plan) -> float:
        """Links join layers that are planned as static, so a layer is static until it steps down."""

        def is_static(row: int | None) -> bool:
            return row is not None and not (row in self._unit_at and plan.get(self._unit_at[row]))

        total = 0.0
        for index in links:
            writer, readers, times = self._links[index]
            static = sum(map(is_static, readers))
            total += times[is_static(writer)][0 if not static else 1 if static < len(readers) else 2]
        return total
