"""Warnings of what the figures of a comparison hide: too few samples, a dominant class, or banding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jitquant._judging.intervals import samples_needed
from jitquant._judging.target import Target
from jitquant._reports import scores, text
from jitquant._reports.report import MethodFigures, OutputFigures, output_name
from jitquant._reports.scores import Score

_HIDDEN_LOSS = 0.1  # by which the other decisions must surely fall short of the whole
_VISIBLE_STEP = 1.3  # in levels of 255; at 1.3, about every fourth level is missing


def caveats(methods: Sequence[MethodFigures], target: Target) -> list[str]:
    return [
        warning
        for method in methods
        for output in method.outputs
        for warning in _caveats(output, output_name(method.name, output.position), target)
    ]


def _caveats(output: OutputFigures, name: str, target: Target) -> Iterator[str]:
    for measure, (least, is_default) in target.limits(output).items():
        score = output.scores[measure]
        is_asked_for = not is_default or (output.has_named_task and measure != "minority_agreement")
        if is_asked_for and score.interval and score.interval[0] < least <= score.interval[1]:
            yield _too_few(name, measure, score, least)
    minority = output.scores.get("minority_agreement")
    if minority and minority.interval and minority.interval[1] < (output.agreement or 0) - _HIDDEN_LOSS:
        yield (
            f"one class takes most of the decisions of {name}, so its agreement of "
            f"{text.percent(output.agreement)} hides that only {text.percent(minority.value)} of the "
            f"{minority.count:,} other decisions are float's"
        )
    if output.banding is not None and output.banding >= _VISIBLE_STEP:
        yield (
            f"{name} may show banding: gradients that are smooth in float have steps of "
            f"{output.banding:.1f} levels of 255. Keep the first and last layers in float"
        )


def _too_few(name: str, measure: str, score: Score, least: float) -> str:
    needed = samples_needed(score, least, measure not in scores.SIMILARITIES)
    if needed is not None:
        advice = f"If the figure holds, that takes about {needed - score.samples:,} more samples"
    elif least >= 1:
        advice = "No number of samples can show that nothing ever differs"
    else:
        advice = f"About {3 * score.samples:,} more samples would halve the interval"
    return (
        f"too few samples to be sure of the target of {scores.figure(measure, least)}: the "
        f"{scores.in_prose(measure)} of {name} is {scores.figure(measure, score.value)} (95% interval "
        f"{scores.evidence(measure, score)}). {advice}"
    )
