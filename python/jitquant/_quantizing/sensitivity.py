"""How much each layer adds to the output's error, in few runs: classes first, then blocks, then layers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.jit._fuser import optimized_execution

from jitquant._base.extension import core
from jitquant._base.modules import wrap
from jitquant._judging.judge import Judge

_PARTS = 4  # into which a group is split
_NEGLIGIBLE = 0.01  # a group with less of the total is not looked into
_QUICK_WORK, _MOST_QUICK_CALLS = 8e9, 4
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


class TrialRunner:
    """A trial: a module in which each layer can be switched between float and its precision."""

    def __init__(self, trial: core.Trial, judge: Judge) -> None:
        self._trial, self._judge, self._module = trial, judge, wrap(trial.module)
        self._ladders = trial.ladders()
        methods = {sample.method for sample in judge.samples}
        called = [
            rungs for name, _, _, rungs in self._ladders if (name.rpartition("/")[0] or "forward") in methods
        ]
        self.work = sum(rungs[-1][1] + _WORK_OF_SWITCH for rungs in called)  # of one call of each method
        self._calls = max(1, min(_MOST_QUICK_CALLS, int(_QUICK_WORK / max(self.work, 1))))
        self.work *= self._calls

    def units(self, fixed: Iterable[str]) -> list[Unit]:
        units: dict[int, Unit] = {}
        left_alone = set(fixed)
        for row, (name, op, weight, rungs) in enumerate(self._ladders):
            if name in left_alone:
                continue
            unit = units.setdefault(weight, Unit("conv" if "conv" in op else op))
            unit.names.append(name)
            unit.rows.append(row)
            times = {precision: time for precision, time, _ in rungs}
            unit.rungs = [
                rung._replace(time=rung.time + times.get(rung.precision, 0)) for rung in unit.rungs
            ] or [Rung(*rung) for rung in rungs]
        return list(units.values())

    def harm(self, rows: Iterable[int]) -> float:
        """The strain with only these layers quantized."""
        self._trial.select(list(rows))
        with optimized_execution(False):  # or the last record, which nothing reads, counts as dead code
            return min(self._judge.strain(self._module, self._calls), _MOST_HARM)

    def layer_errors(self) -> dict[str, float]:
        """The SQNR of each layer that is reached, against the same layer in float on the same input."""
        self.harm(range(len(self._ladders)))
        return {
            ladder[0]: 10 * math.log10(signal / noise) if noise else math.inf
            for ladder, (signal, noise) in zip(self._ladders, self._trial.energies(), strict=True)
            if signal > 0
        }


def own_noise(unit: Unit, errors: dict[str, float]) -> float:
    return sum(10 ** (-errors[name] / 10) for name in unit.names if name in errors)


def measure_harm(
    units: Sequence[Unit], runner: TrialRunner, errors: dict[str, float], runs: int, step: Callable[[], bool]
) -> dict[Unit, float]:
    """Splits the most harmful group next. `step` is called after each run, and says whether to go on.

    The layers of a group that was not split share its harm by their own errors.
    """
    classes = defaultdict(list)
    for unit in units:
        classes[unit.op].append(unit)
    pending, measured = list(classes.values()), []
    while pending:
        for group in pending:
            measured.append((runner.harm(row for unit in group for row in unit.rows), group))
            runs = runs - 1 if step() else 0
        total = sum(harm for harm, _ in measured)
        splittable = [entry for entry in measured if len(entry[1]) > 1 and entry[0] > _NEGLIGIBLE * total]
        if runs < _PARTS or not splittable:
            break
        worst = max(splittable, key=lambda entry: entry[0])
        measured.remove(worst)
        size = -(-len(worst[1]) // _PARTS)
        pending = [worst[1][start : start + size] for start in range(0, len(worst[1]), size)]

    harms = {}
    for harm, group in measured:
        noises = [own_noise(unit, errors) + 1e-30 for unit in group]
        total = sum(noises)
        harms.update({unit: harm * noise / total for unit, noise in zip(group, noises, strict=True)})
    return harms
