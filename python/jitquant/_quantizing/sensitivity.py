"""How much each layer adds to the output's error, in few runs: classes first, then blocks, then layers."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from jitquant._judging.judge import Judge
from jitquant._judging.target import DEFAULT_MIN_SQNR
from jitquant._quantizing.progress import Progress
from jitquant._quantizing.trial import Plan, Trial, Unit

_PARTS = 4  # into which a group is split
_NEGLIGIBLE = 0.01  # a group with less of the total is not looked into
_MOST_CANDIDATES = 32  # samples of a method, among which those to rank on are sought
_OUTLIER = 10  # times the median error; a sample near a tie stays below that
_WIDE_SPREAD = 3  # the largest error over the least
_CALLS_IN_ORDER = 32
_GROSS_NOISE = 5e-3  # 23 dB below a layer's signal
_MOST_LOAD = 1e6
# Effort follows from shapes, so that the same model and inputs always give the same file.
_WORK_OF_RUN, _LEAST_CALLS, _MOST_CALLS = 8e9, 2, 4
_WORK_OF_RANKING, _LEAST_RUNS, _MOST_RUNS = 1e12, 16, 64


class Sensitivity:
    """`harms` has, for each rung of each unit, the share of the allowed error that it is expected to use."""

    def __init__(self, trial: Trial, judge: Judge, progress: Progress) -> None:
        self._trial, self._judge, self._progress = trial, judge, progress
        work = max(trial.work, 1)
        self._calls = max(_LEAST_CALLS, min(_MOST_CALLS, int(_WORK_OF_RUN / work)))
        self.runs = max(_LEAST_RUNS, min(_MOST_RUNS, int(_WORK_OF_RANKING / (work * self._calls))))
        self.harms = {unit: [0.0] * len(unit.rungs) for unit in trial.units}
        # Each layer's own SQNR, by the precision that it stepped to; "" for none.
        self.errors = {"": trial.layer_errors(spread_samples(judge, self._calls))}

    def measure(self, plan: Plan, load: float) -> None:
        """Shares out `load`, which the plan has, among the units that it leaves quantized."""
        trial, progress = self._trial, self._progress
        rungs = {unit: rung for unit in trial.units if (rung := plan.get(unit, 0)) + 1 < len(unit.rungs)}
        progress.expect(run=self.runs)
        picks = samples_to_rank_on(self._judge, self._calls, lambda picks: trial.error(plan, picks))
        errors = {
            precision: trial.layer_errors(picks, precision) for precision in ("", "per_row", "weight_only")
        }
        self.errors = errors | self.errors
        noises = {unit: _noises(unit, errors) for unit in rungs}

        def harm_of(group: list[Unit]) -> float:
            with progress.timing("run"):
                harm = trial.harm({unit: rungs[unit] for unit in group}, picks)
            progress.show("Ranking layers by sensitivity")
            return harm

        own = {unit: noises[unit][rung] for unit, rung in rungs.items()}
        measured = measure_harm(own, harm_of, self.runs, progress.is_late)
        progress.expect(run=0)
        total = sum(measured.values())
        for unit, rung in rungs.items():
            harm = measured[unit] / total * min(load, _MOST_LOAD) if total else 0
            # So noisy a layer does harm on other inputs, even if a few runs did not show it.
            if (noise := own[unit] / len(unit.names) / self._judge.target.slack) > _GROSS_NOISE:
                harm = max(harm, noise / 10 ** (-DEFAULT_MIN_SQNR / 10))
            above = [max(earlier, harm) for earlier in self.harms[unit][:rung]]
            self.harms[unit] = above + [harm * noise / own[unit] for noise in noises[unit][rung:]]


def _noises(unit: Unit, errors: Mapping[str, Mapping[str, float]]) -> list[float]:
    """The noise over the signal of the unit's own output, at each rung. It is positive but for float."""
    noises: list[float] = []
    for rung in unit.rungs[:-1]:
        sqnrs = errors[rung.precision if noises else ""]
        known = [10 ** (-sqnrs[name] / 10) for name in unit.names if name in sqnrs]
        noise = max(sum(known), 1e-30)
        noises.append(noise if not noises else min(noise, noises[-1]) if known else noises[-1] / 2)
    return [*noises, 0.0]


def spread_samples(judge: Judge, calls: int) -> list[int]:
    """The positions of up to `calls` samples of each method, or for a model with state of the first ones."""
    groups = _by_method(judge, range(len(judge.samples)))
    if judge.reference.has_state and groups:
        last_start = max(group[0] for group in groups)
        return list(range(min(last_start + max(calls, _CALLS_IN_ORDER), len(judge.samples))))
    return [index for group in groups for index in group[:: -(-len(group) // calls)]]


def samples_to_rank_on(judge: Judge, calls: int, error_on: Callable[[list[int]], float]) -> list[int]:
    """Like `spread_samples`, but chosen by their errors.

    They go evenly from small errors to large ones, since a layer may harm only some inputs. Where the errors
    differ widely, each sample says less, so there are twice as many. If a few stand far out, as where a layer
    clips, they are those.
    """
    groups = _by_method(judge, spread_samples(judge, _MOST_CANDIDATES))
    if judge.reference.has_state or all(len(group) <= calls for group in groups):
        return spread_samples(judge, calls)
    picks = []
    for group in groups:
        errors = {index: error_on([index]) for index in group}
        ordered = sorted(group, key=errors.__getitem__)
        if errors[ordered[-1]] > _OUTLIER * statistics.median_low(errors.values()):
            picks += ordered[-calls:]
            continue
        count = 2 * calls if errors[ordered[-1]] > _WIDE_SPREAD * errors[ordered[0]] else calls
        picks += {ordered[(2 * part + 1) * len(ordered) // (2 * count)] for part in range(count)}
    return sorted(picks)


def _by_method(judge: Judge, positions: Sequence[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in positions:
        groups[judge.samples[index].method].append(index)
    return list(groups.values())


def measure_harm(
    noises: Mapping[Unit, float],
    harm_of: Callable[[list[Unit]], float],
    runs: int,
    is_late: Callable[[], bool],
) -> dict[Unit, float]:
    """Splits the most harmful group next. The units of one that was not split share its harm by `noises`."""
    classes = defaultdict(list)
    for unit in noises:
        classes[unit.op].append(unit)
    pending, measured = list(classes.values()), []
    while pending:
        measured += [(harm_of(group), group) for group in pending]
        runs -= len(pending)
        total = sum(harm for harm, _ in measured)
        splittable = [entry for entry in measured if len(entry[1]) > 1 and entry[0] > _NEGLIGIBLE * total]
        if runs < _PARTS or not splittable or is_late():
            break
        worst = max(splittable, key=lambda entry: entry[0])
        measured.remove(worst)
        size = -(-len(worst[1]) // _PARTS)
        pending = [worst[1][start : start + size] for start in range(0, len(worst[1]), size)]

    harms = {}
    for harm, group in measured:
        total = sum(noises[unit] for unit in group)
        harms.update({unit: harm * noises[unit] / total for unit in group})
    return harms
