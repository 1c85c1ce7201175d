"""Accuracy control: steps layers down, the best bargains first, until the target is met."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from torch.jit import ScriptModule
from torch.jit._fuser import optimized_execution

from jitquant._base.notes import Notes
from jitquant._judging.judge import Judge, Verdict
from jitquant._judging.target import DEFAULT_MIN_SQNR
from jitquant._quantizing.choices import Choices
from jitquant._quantizing.dropin import explain
from jitquant._quantizing.job import Job
from jitquant._quantizing.progress import Progress
from jitquant._quantizing.sensitivity import TrialRunner, Unit, measure_harm, own_noise
from jitquant._reports.report import Layer

_MARGIN = 0.8  # of the allowed error, about 1 dB, so that the target holds on other inputs
_PRICE_OF_SIZE = 4  # as the result has a quarter of float's size
_LEAST_SLOWING = 0.1  # the estimates of time are too rough to call any step free
_GROSS_NOISE = 5e-3  # 23 dB below a layer's signal
_TOO_SENSITIVE = "it is too sensitive: the accuracy target needs it in float"
# Effort follows from shapes, so that the same model and inputs always give the same file.
_RANKING_WORK, _LEAST_RUNS, _MOST_RUNS = 4e11, 16, 64
_LARGE_BYTES, _MANY_LAYERS, _ATTEMPTS_IF_LARGE, _ATTEMPTS = 100e6, 1000, 4, 10
_RUNS_PER_ATTEMPT = 6  # what an attempt costs, for the progress bar


@dataclass(frozen=True)
class Step:
    unit: Unit
    precision: str
    gain: float  # the harm that it is expected to remove
    price: float  # in shares of float's time and size


@dataclass
class Outcome:
    module: ScriptModule
    verdict: Verdict
    choices: Choices = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)


class Search:
    def __init__(self, job: Job, judge: Judge, deadline: float) -> None:
        self._job, self._judge, self._progress = job, judge, Progress(deadline)
        self._errors: dict[str, dict[str, float]] = {}  # by the precision that layers stepped to; "" for none
        self._harms: dict[Unit, float] = {}
        self.ran_out_of_time = False

    def run(self) -> Outcome:
        # Optimizing an attempt takes longer than judging it, by the square of its constants. That is worth
        # it only for a small first attempt, which is mostly the result. Any other is made anew, since a
        # module that first ran without optimization keeps its calls; see csrc/ir/execution.h.
        is_small = len(self._job.planned) < _MANY_LAYERS
        with nullcontext() if is_small else optimized_execution(False):
            first = self._attempt([])
        best = self._improve(first)
        return best if is_small and best is first else replace(best, module=self._job.convert(best.choices))

    def _improve(self, first: Outcome) -> Outcome:
        if not self._judge.samples and first.verdict.load <= 1:
            return first
        runner = TrialRunner(self._job.trial({}), self._judge)
        self._errors[""] = runner.layer_errors()
        units = runner.units(self._job.fixed)
        if first.verdict.load <= _MARGIN or not units or self._judge.target.unmeasured(first.verdict.methods):
            return first
        if self._is_late():
            return first

        is_large = len(units) >= _MANY_LAYERS or sum(unit.rungs[-1].size for unit in units) > _LARGE_BYTES
        attempts = _ATTEMPTS_IF_LARGE if is_large else _ATTEMPTS
        runs = max(_LEAST_RUNS, min(_MOST_RUNS, int(_RANKING_WORK / max(runner.work, 1))))
        self._progress.plan(runs + (attempts + 2) * _RUNS_PER_ATTEMPT)
        self._progress.advance(0, f"The target needs more accuracy ({first.verdict})")
        harms = measure_harm(units, runner, self._errors[""], runs, self._after_ranking_run)
        del runner
        total = sum(harms.values())
        self._harms = {
            unit: harm / total * min(first.verdict.load, 1e6) if total else 0 for unit, harm in harms.items()
        }
        for unit in units:
            # So noisy a layer does harm on other inputs, even if a few runs did not show it.
            noise = own_noise(unit, self._errors[""]) / len(unit.names) / self._judge.target.slack
            if noise > _GROSS_NOISE:
                self._harms[unit] = max(self._harms[unit], noise / 10 ** (-DEFAULT_MIN_SQNR / 10))
        self._progress.plan((attempts + 2) * _RUNS_PER_ATTEMPT)
        for precision in ("per_row", "weight_only"):
            self._measure_errors_at(precision, units)
        with optimized_execution(False):
            return self._descend(first, _best_bargains(units, self._harms, self._errors), attempts)

    def layers(self, outcome: Outcome) -> list[Layer]:
        """With each one's own error and, if it stepped down, what staying would have cost."""
        units = {name: unit for unit in self._harms for name in unit.names}
        layers = []
        for layer in explain(outcome.module):
            stepped = layer.name in outcome.choices
            if layer.kernel:
                layer = replace(
                    layer, sqnr=self._errors.get(layer.precision if stepped else "", {}).get(layer.name)
                )
            if stepped:
                unit = units[layer.name]
                layer = replace(layer, stepped_from=unit.rungs[0].precision, harm=self._harms[unit])
            layers.append(layer)
        return layers

    def _is_late(self) -> bool:
        self.ran_out_of_time |= self._progress.out_of_time
        return self.ran_out_of_time

    def _after_ranking_run(self) -> bool:
        self._progress.advance(1, "Ranking layers by sensitivity")
        return not self._is_late()

    def _measure_errors_at(self, precision: str, units: Sequence[Unit]) -> None:
        names = [
            name
            for unit in units
            if precision in [rung.precision for rung in unit.rungs[1:]]
            for name in unit.names
        ]
        if names and not self._is_late():
            self._errors[precision] = TrialRunner(
                self._job.trial(dict.fromkeys(names, (precision, ""))), self._judge
            ).layer_errors()
        self._progress.advance(_RUNS_PER_ATTEMPT, "Measuring the slower precisions")

    def _attempt(self, steps: Sequence[Step]) -> Outcome:
        choices = {name: (step.precision, _TOO_SENSITIVE) for step in steps for name in step.unit.names}
        notes = Notes()
        module = self._job.convert(choices, notes)
        outcome = Outcome(module, self._judge.verdict(module), choices, notes)
        if steps:
            self._progress.advance(
                _RUNS_PER_ATTEMPT, "Stepping layers down", f": with {len(choices)}, {outcome.verdict}"
            )
        return outcome

    def _descend(self, first: Outcome, steps: Sequence[Step], attempts: int) -> Outcome:
        """Finds a short start of `steps` that passes, and then takes back what it can of that."""
        total = sum(step.gain for step in steps)
        left = [total - gained for gained in itertools.accumulate((step.gain for step in steps), initial=0.0)]
        failing, nearest = 0, first
        while True:
            # Each miss shows by how much the estimates are off, and the stride grows, so that this ends soon.
            wanted = left[failing] * 0.9 * _MARGIN / nearest.verdict.load
            enough = next((count for count, harm in enumerate(left) if harm <= wanted), len(steps))
            count = min(max(enough, failing + 1 + failing // 4), len(steps))
            if failing and left[failing] <= 1e-9 * total:
                count = min(2 * failing, len(steps))
            best = self._attempt(steps[:count])
            attempts -= 1
            if best.verdict.load <= _MARGIN:
                break
            if count == len(steps) or self._is_late():
                # What is left is not ours to change, so a result that just meets the target will do.
                return nearest if nearest.verdict.load <= 1 else best
            failing, nearest = count, best

        while count - failing > 1 and attempts > 0 and not self._progress.out_of_time:
            middle, attempts = (failing + count) // 2, attempts - 1
            if (outcome := self._attempt(steps[:middle])).verdict.load <= _MARGIN:
                count, best = middle, outcome
            else:
                failing, nearest = middle, outcome
        if nearest.verdict.load <= 1 and all(layer.precision == "float" for layer in explain(best.module)):
            return nearest
        return self._take_back(best, list(steps[:count]), attempts)

    def _take_back(self, best: Outcome, steps: list[Step], attempts: int) -> Outcome:
        """The last step is needed, but the estimates may have been wrong about those before it."""
        last_steps = [step for step in {step.unit: step for step in steps}.values() if step is not steps[-1]]
        for step in sorted(last_steps, key=lambda step: step.gain / step.price)[: max(attempts, 0)]:
            if self._progress.out_of_time:
                break
            fewer = [other for other in steps if other is not step]
            if (outcome := self._attempt(fewer)).verdict.load <= _MARGIN:
                best, steps = outcome, fewer
        return best


def _best_bargains(
    units: Sequence[Unit], harms: dict[Unit, float], errors: dict[str, dict[str, float]]
) -> list[Step]:
    """All steps down to float, each time the one that removes the most harm for its price."""
    float_time, float_size = (
        max(sum(values), 1) for values in zip(*(unit.rungs[-1][1:] for unit in units), strict=True)
    )

    def harm_at(unit: Unit, rung: int) -> float:
        precision, before = unit.rungs[rung].precision, own_noise(unit, errors[""])
        if precision == "float":
            return 0
        known = rung > 0 and before > 0 and precision in errors
        return harms[unit] * (min(own_noise(unit, errors[precision]) / before, 1) if known else 0.5**rung)

    def best_from(index: int, rung: int) -> tuple[float, int, int, Step]:
        unit, offers = units[index], []
        now = unit.rungs[rung]
        for lower in range(rung + 1, len(unit.rungs)):
            then = unit.rungs[lower]
            slower = max(then.time - now.time, _LEAST_SLOWING * now.time) / float_time
            price = slower + _PRICE_OF_SIZE * (then.size - now.size) / float_size + 1e-6
            step = Step(unit, then.precision, max(harm_at(unit, rung) - harm_at(unit, lower), 0), price)
            offers.append((-step.gain / price, index, lower, step))
        return min(offers)

    queue = [best_from(index, 0) for index in range(len(units))]
    heapq.heapify(queue)
    steps = []
    while queue:
        _, index, rung, step = heapq.heappop(queue)
        steps.append(step)
        if rung + 1 < len(step.unit.rungs):
            heapq.heappush(queue, best_from(index, rung))
    return steps
