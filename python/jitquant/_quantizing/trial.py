"""Runs a trial: one module in which each layer can be switched between its precisions."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.jit._fuser import optimized_execution

from jitquant._base.extension import core
from jitquant._base.modules import wrap
from jitquant._judging.judge import Judge

_WORK_OF_SWITCH = 1e7  # what a layer costs in a trial, however small it is
_MOST_HARM = 1e12


class Rung(NamedTuple):
    precision: str
    time: float
    size: float


@dataclass(eq=False)
class Unit:
    """The layers that share one weight, in any method, and so step down together."""

    op: str
    names: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # in the trial
    rungs: list[Rung] = field(default_factory=list)  # from the planned precision to float


# The index of a rung for each unit that has stepped down.
Plan = Mapping[Unit, int]


class Trial:
    def __init__(self, trial: core.Trial, judge: Judge, fixed: Container[str]) -> None:
        self._trial, self._judge, self._module = trial, judge, wrap(trial.module)
        ladders = trial.ladders()
        self.names = [name for name, *_ in ladders]
        self.rungs = [[Rung(*rung) for rung in rungs] for *_, rungs in ladders]
        self.links = trial.links()
        units: dict[int, Unit] = {}
        for row, (name, op, weight, _) in enumerate(ladders):
            if name not in fixed:
                self._join(units.setdefault(weight, Unit("conv" if "conv" in op else op)), row)
        self.units = list(units.values())

    def _join(self, unit: Unit, row: int) -> None:
        unit.names.append(self.names[row])
        unit.rows.append(row)
        unit.rungs = [
            rung._replace(time=rung.time + self.rungs[row][self._rung_of(row, rung.precision)].time)
            for rung in unit.rungs
        ] or self.rungs[row]

    @property
    def work(self) -> float:
        """Of one call of each method that is judged, in multiply-adds."""
        methods = {sample.method for sample in self._judge.samples}
        return sum(
            rungs[-1].time + _WORK_OF_SWITCH
            for name, rungs in zip(self.names, self.rungs, strict=True)
            if (name.rpartition("/")[0] or "forward") in methods
        )

    @property
    def work_of_load(self) -> float:
        samples = self._judge.samples
        return self.work * len(samples) / max(len({sample.method for sample in samples}), 1)

    def load(self, plan: Plan) -> float:
        """The share of the allowed error that the plan uses, on all samples."""
        self._select(plan, others=0)
        with optimized_execution(False):
            return self._judge.verdict(self._module).load

    def error(self, plan: Plan, picks: Sequence[int]) -> float:
        """Like `load`, but on these samples only, and by a measure that changes smoothly."""
        self._select(plan, others=0)
        return self._run(picks)

    def harm(self, alone: Plan, picks: Sequence[int]) -> float:
        """Like `error`, with all other layers in float."""
        self._select(alone, others=-1)
        return min(self._run(picks), _MOST_HARM)

    def layer_errors(self, picks: Sequence[int], precision: str = "") -> dict[str, float]:
        """The SQNR of each layer that is reached, against the same layer in float on the same input.

        With a `precision`, it is that of the layers that can step down to it.
        """
        rungs = [
            next((index for index, rung in enumerate(rungs) if rung.precision == precision), 0)
            for rungs in self.rungs
        ]
        if precision and not any(rungs):
            return {}
        self._trial.select(rungs, True)
        self._run(picks)
        return {
            name: 10 * math.log10(signal / noise) if noise else math.inf
            for name, rung, (signal, noise) in zip(self.names, rungs, self._trial.energies(), strict=True)
            if signal > 0 and (rung or not precision)
        }

    def _run(self, picks: Sequence[int]) -> float:
        with optimized_execution(False):  # or the last record, which nothing reads, counts as dead code
            return self._judge.strain(self._module, picks)

    def _select(self, plan: Plan, others: int) -> None:
        rungs = [others % len(rungs) for rungs in self.rungs]
        for unit, rung in plan.items():
            for row in unit.rows:
                rungs[row] = self._rung_of(row, unit.rungs[rung].precision) if rung else 0
        self._trial.select(rungs, False)

    def _rung_of(self, row: int, precision: str) -> int:
        """A layer that cannot have the precision is in float."""
        rungs = self.rungs[row]
        return next((i for i, rung in enumerate(rungs) if rung.precision == precision), len(rungs) - 1)
