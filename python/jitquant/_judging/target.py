"""How far from float a result may be."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitquant._judging.tasks import CLASS_TASKS, TASKS, Assignment
from jitquant._reports.report import MethodFigures, OutputFigures, output_name
from jitquant._reports.scores import IN_DECIBELS, SIMILARITIES, in_prose, main_measure


class _Default(float):
    """The default has limits on decisions too, so it is not the same as asking for its number."""

    def __repr__(self) -> str:
        return "<the default target>"


DEFAULT_MIN_SQNR: float = _Default(12.0)

SLACK_OF_4_BITS = 3

_MOST_DIVERGENCE = 0.05  # in nats, which is about 5% of perplexity
# In a confident model, each of a few changed decisions diverges hugely. So agreement excuses some divergence.
_EXCUSING_AGREEMENT, _MANY_DECISIONS, _MOST_EXCUSED = 0.96, 200, 3
_LEAST_AGREEMENT = {"labels": 0.9, "selection": 0.8}
_LEAST_OF_SCORES = _LEAST_OF_MINORITY = 0.75
_LEAST_DECISIONS = 32  # with fewer, one near tie among scores would decide


class Limit(NamedTuple):
    least: float
    is_default: bool


@dataclass(frozen=True)
class Target:
    min_sqnr: float | None = DEFAULT_MIN_SQNR
    min_agreement: float | None = None
    max_drop: float | None = None
    slack: float = 1  # times the error that the default allows
    tasks: tuple[Assignment, ...] = ()

    @property
    def is_default(self) -> bool:
        """Whatever the user asks for takes the place of our limits on decisions."""
        return isinstance(self.min_sqnr, _Default) and self.min_agreement is None and self.max_drop is None

    def load(self, methods: Sequence[MethodFigures], drop: float | None = None) -> float:
        """The share of the allowed error that the worst measure uses. The target is met up to 1."""
        loads = [load for method in methods for output in method.outputs for load in self._loads(output)]
        if drop is not None and self.max_drop is not None:
            if self.max_drop > 0 and not math.isnan(drop):
                loads.append(max(drop, 0) / self.max_drop)
            else:
                loads.append(0 if drop <= self.max_drop else math.inf)
        return max(loads, default=0)

    def strain(self, methods: Sequence[MethodFigures]) -> float:
        """Like `load`, but it changes smoothly, so that small errors can be ranked."""
        outputs = (output for method in methods for output in method.outputs)
        return max((load for output in outputs for load in self._smooth_loads(output)), default=0)

    def unmeasured(self, methods: Sequence[MethodFigures]) -> str | None:
        """Why a target that was asked for cannot be checked."""
        outputs = [output for method in methods for output in method.outputs]
        if not methods and (self._asks_sqnr or self.min_agreement is not None or self.tasks):
            return "there are no inputs to measure it on"
        if self._asks_sqnr and all(output.sqnr is None for output in outputs):
            return "the model gave no floating-point output, so it has no SQNR"
        for method in methods:
            if reason := _unmeasured_task(method):
                return reason
        if self.min_agreement is not None and all(output.agreement is None for output in outputs):
            return "the model gave no scores for classes and no labels, so it has no agreement: name its task"
        return None

    def limits(self, output: OutputFigures) -> dict[str, Limit]:
        """For each of the output's scores that has one."""
        limits = {}
        main = main_measure(output.scores)
        if output.has_named_task:
            measure, default, _ = TASKS[output.task]
            if measure != "sqnr" or not self._asks_sqnr:
                limits[measure] = Limit(self._loosened(measure, default), True)
        elif self.is_default or (output.kind == "selection" and self.min_sqnr is not None):
            # The SQNR of a selection says nothing of the rows that it lacks.
            if output.kind in _LEAST_AGREEMENT:
                limits[main] = Limit(self._loosened(main, _LEAST_AGREEMENT[output.kind]), True)
            elif output.task == "classification":
                limits[main] = Limit(self._loosened(main, _LEAST_OF_SCORES), True)
        if self.min_agreement is not None:
            limits[main] = Limit(self.min_agreement, False)
        if output.task_target is not None:
            limits[TASKS[output.task].measure] = Limit(output.task_target, False)
        if "agreement" in limits and not limits["agreement"].is_default:
            limits["minority_agreement"] = limits["agreement"]
        elif self.is_default or output.has_named_task:
            limits["minority_agreement"] = Limit(self._loosened("agreement", _LEAST_OF_MINORITY), True)
        return {name: limit for name, limit in limits.items() if name in output.scores}

    def noted_in(self, methods: Sequence[MethodFigures]) -> list[MethodFigures]:
        """The same figures, with its target in each score that has one."""

        def noted(output: OutputFigures) -> OutputFigures:
            limits = self.limits(output).items()
            targets = {name: replace(output.scores[name], target=limit.least) for name, limit in limits}
            return replace(output, scores=output.scores | targets)

        return [replace(method, outputs=list(map(noted, method.outputs))) for method in methods]

    @property
    def _asks_sqnr(self) -> bool:
        return self.min_sqnr is not None and not isinstance(self.min_sqnr, _Default)

    def _loosened(self, measure: str, least: float) -> float:
        if self.slack == 1:
            return least
        if measure in IN_DECIBELS:
            return least - 10 * math.log10(self.slack)
        # Decisions change in proportion to the error's amplitude, and similarities to its energy.
        return 1 - (1 - least) * (self.slack if measure in SIMILARITIES else math.sqrt(self.slack))

    def _loads(self, output: OutputFigures) -> Iterator[float]:
        slack = self.slack if self.is_default else 1
        # A named task takes the place of the default limits. Class scores keep them, as agreement is coarse.
        has_defaults = not output.has_named_task or (
            output.task in CLASS_TASKS and output.task_target is None
        )
        if output.sqnr == -math.inf and (self.min_agreement is not None or output.has_named_task):
            yield _load("sqnr", output.sqnr, 0)
        if output.sqnr is not None and self.min_sqnr is not None and (has_defaults or self._asks_sqnr):
            yield _load("sqnr", output.sqnr, self.min_sqnr) / slack
        if self.is_default and has_defaults and output.divergence is not None:
            load = output.divergence / _MOST_DIVERGENCE
            if output.agreement is not None and output.decisions >= _MANY_DECISIONS:
                excuse = (1 - output.agreement) / (1 - _EXCUSING_AGREEMENT)
                load = min(load, max(excuse, load / _MOST_EXCUSED))
            yield load / slack
        for name, limit in self.limits(output).items():
            score = output.scores[name]
            is_counted = output.divergence is not None or name not in ("agreement", *SIMILARITIES)
            if limit.is_default and is_counted and score.interval and score.count < _LEAST_DECISIONS:
                yield _load(name, score.interval[1], limit.least)  # only a sure miss counts
            else:
                yield _load(name, score.value, limit.least)

    def _smooth_loads(self, output: OutputFigures) -> Iterator[float]:
        limits = self.limits(output)
        if output.sqnr is not None:
            is_lower = self.min_sqnr is None or self.min_agreement is not None
            least = max(self.min_sqnr or -math.inf, DEFAULT_MIN_SQNR) if is_lower else self.min_sqnr
            yield _load("sqnr", output.sqnr, least or 0) / (1 if self._asks_sqnr else self.slack)
        if output.divergence is not None and (not self._asks_sqnr or self.min_agreement is not None):
            yield output.divergence / _MOST_DIVERGENCE / self.slack
        for name in limits.keys() & {"cosine", *IN_DECIBELS}:
            yield _load(name, output.scores[name].value, limits[name].least)
        if output.kind in _LEAST_AGREEMENT and output.agreement is not None:  # it has no smoother measure
            yield _load("agreement", output.agreement, self._loosened("", _LEAST_AGREEMENT[output.kind]))


def _load(measure: str, value: float, least: float) -> float:
    if measure in IN_DECIBELS:
        return 0 if value == math.inf else 10 ** min((least - value) / 10, 100)
    return (1 - value) / max(1 - least, 1e-9)


def _unmeasured_task(method: MethodFigures) -> str | None:
    named = [output for output in method.outputs if output.has_named_task and output.task != "values"]
    for output in named:
        measure = TASKS[output.task].measure
        parts = [other for other in named if other.task == "detection"] if measure == "f1" else [output]
        if any(measure in part.scores or part.sqnr == -math.inf for part in parts):
            continue
        if measure == "f1":
            return (
                f"neither model found a confident box in these inputs ({parts[0].read_as}): use other "
                "inputs, or a lower threshold"
            )
        name = output_name(method.name, output.position)
        hint = ": each call must score several candidates" if output.task == "ranking" else ""
        return f"on these inputs {name} has no {in_prose(measure)}{hint}"
    return None
