"""Accuracy control: converts the model, and steps layers down until the target is met."""

from __future__ import annotations

import itertools
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from torch.jit import ScriptModule
from torch.jit._fuser import optimized_execution

from jitquant._base.notes import Notes
from jitquant._judging.judge import Judge, Verdict
from jitquant._quantizing.choices import Choices
from jitquant._quantizing.dropin import explain
from jitquant._quantizing.job import Job
from jitquant._quantizing.planner import MARGIN, Candidate, Planner, penalty
from jitquant._quantizing.prices import Prices
from jitquant._quantizing.progress import Progress
from jitquant._quantizing.sensitivity import Sensitivity
from jitquant._quantizing.trial import Plan, Trial
from jitquant._reports import text
from jitquant._reports.report import Layer

_TOO_SENSITIVE = "it is too sensitive: the accuracy target needs it in float"
_MANY_LAYERS = 1000
# A converted module's load may differ from the trial's by this factor before the plan is fitted again.
_TOLERANCE = 1.25


@dataclass
class Outcome:
    module: ScriptModule
    verdict: Verdict
    choices: Choices = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    plan: Plan = field(default_factory=dict)


class Search:
    def __init__(self, job: Job, judge: Judge, deadline: float) -> None:
        self._job, self._judge, self._progress = job, judge, Progress(deadline)
        self._has_many_layers = len(job.planned) >= _MANY_LAYERS
        self._errors: dict[str, dict[str, float]] = {}  # see Sensitivity
        self._harms: dict[str, tuple[str, float]] = {}  # by layer: its planned precision, and its harm there

    @property
    def ran_out_of_time(self) -> bool:
        return self._progress.ran_out_of_time

    def run(self) -> Outcome:
        best = self._improve(self._convert({}))
        # A module that first ran without optimization keeps its calls; see csrc/ir/execution.h.
        return replace(best, module=self._job.convert(best.choices)) if self._has_many_layers else best

    def layers(self, outcome: Outcome) -> list[Layer]:
        """With each one's own error and, if it stepped down, what staying would have cost."""
        layers = []
        for layer in explain(outcome.module):
            stepped = layer.name in outcome.choices
            if layer.kernel:
                layer = replace(
                    layer, sqnr=self._errors.get(layer.precision if stepped else "", {}).get(layer.name)
                )
            if stepped:
                planned, harm = self._harms[layer.name]
                layer = replace(layer, stepped_from=planned, harm=harm)
            layers.append(layer)
        return layers

    def _improve(self, first: Outcome) -> Outcome:
        judge, progress = self._judge, self._progress
        if not judge.samples and first.verdict.load <= 1:
            return first
        searches = (
            first.verdict.load > MARGIN
            and not judge.target.unmeasured(first.verdict.methods)
            and any(
                layer.name not in self._job.fixed for layer in self._job.planned if layer.precision != "float"
            )
            and not progress.is_late()
        )
        if searches:
            progress.show(f"The target needs more accuracy ({first.verdict})")
        trial = Trial(self._job.trial(searches), judge, self._job.fixed)
        sensitivity = Sensitivity(trial, judge, progress)
        self._errors = sensitivity.errors
        if not searches or not trial.units:
            return first

        prices = Prices(trial)
        best = self._fit(first, Planner(trial, sensitivity, prices, progress), prices)
        self._errors = sensitivity.errors
        self._harms = {
            name: (unit.rungs[0].precision, sensitivity.harms[unit][0])
            for unit in best.plan
            for name in unit.names
        }
        if best.verdict.load <= 1:
            _note_lost_gain(best, prices)
        return best

    def _fit(self, first: Outcome, planner: Planner, prices: Prices) -> Outcome:
        """The trial lacks the fusions between layers, so each plan that it passes is converted and judged."""

        def better(earlier: Outcome, later: Outcome) -> Outcome:
            return min(later, earlier, key=lambda one: prices.of_plan(one.plan) + penalty(one.verdict.load))

        best, last = first, Candidate(first.plan, first.verdict.load)
        for misses in itertools.count():
            self._progress.expect(conversion=1)
            tried = planner.descend(last, least=4 ** max(misses - 1, 0))
            outcome = self._convert(tried.plan)
            best, last = better(best, outcome), Candidate(tried.plan, outcome.verdict.load)
            planner.correct(tried, last.load)
            if last.load <= min(max(_TOLERANCE * tried.load, MARGIN), 1) or (
                misses and best.verdict.load <= 1
            ):
                break
            if planner.is_exhausted(last.plan) or self._progress.is_late():
                return best
        if _TOLERANCE * last.load < tried.load and last.load <= 1 and not self._progress.is_late():
            self._progress.expect(conversion=1)
            if (fewer := planner.take_back(last, {})) is not last:
                best = better(best, self._convert(fewer.plan))
        return best

    def _convert(self, plan: Plan) -> Outcome:
        choices = {
            name: (unit.rungs[rung].precision, _TOO_SENSITIVE)
            for unit, rung in plan.items()
            for name in unit.names
        }
        notes = Notes()
        if plan:
            self._progress.show("Converting the model with these steps")
        # Optimizing takes time by the square of a module's constants. That is worth it only for a module with
        # few layers, which then is the result as it stands.
        with (
            self._progress.timing("conversion"),
            optimized_execution(False) if self._has_many_layers else nullcontext(),
        ):
            module = self._job.convert(choices, notes)
            return Outcome(module, self._judge.verdict(module), choices, notes, plan)


def _note_lost_gain(outcome: Outcome, prices: Prices) -> None:
    """Warns if the result's time or size is nearer to float's, as a ratio, than to that without steps."""
    plan = outcome.plan
    if all(layer.precision == "float" for layer in explain(outcome.module)):
        return  # which has a warning of its own
    losses = [
        f"{whole / now:.1f}x {word} than float in place of {whole / least:.1f}x"
        for word, whole, now, least in (
            ("faster", prices.float_time, prices.time(plan), prices.time({})),
            ("smaller", prices.float_size, prices.size(plan), prices.size({})),
        )
        if whole > _TOLERANCE * least and now * now > whole * least
    ]
    if losses:
        dearest = sorted(plan, key=lambda unit: -prices.of_step(plan, unit, 0, plan[unit]))
        outcome.notes.add(
            "the accuracy target costs most of the gain: by an estimate from their shapes, the layers are "
            f"{' and '.join(losses)}, mainly because {text.some([unit.names[0] for unit in dearest])} "
            "stepped down; a lower target, or more calibration inputs, may need fewer steps"
        )
