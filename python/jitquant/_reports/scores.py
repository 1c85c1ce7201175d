"""The measures of a task, and how they are written."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from jitquant._reports import text

Interval = tuple[float, float]

# Each measure's title, and what it counts.
MEASURES = {
    "f1": ("F1", "boxes"),
    "mean_iou": ("Mean IoU", "pixels"),
    "agreement": ("Agreement", "decisions"),
    "minority_agreement": ("Minority agreement", "decisions"),
    "whole_sequences": ("Whole sequences", "sequences"),
    "cosine": ("Cosine similarity", "vectors"),
    "neighbours_kept": ("Neighbours kept", "vectors"),
    "rank_correlation": ("Rank correlation", "queries"),
    "best_kept": ("Best candidate kept", "queries"),
    "psnr": ("PSNR", "values"),
    "sqnr": ("SQNR", "values"),
}
IN_DECIBELS = ("psnr", "sqnr")
SIMILARITIES = ("cosine", "rank_correlation")
# The first of these that an output has is its `agreement`.
MAIN_SHARES = ("f1", "mean_iou", "agreement", "neighbours_kept", "best_kept")


@dataclass(frozen=True)
class Score:
    """One measure of an output against float's. Higher is closer."""

    value: float
    interval: Interval | None = None  # 95% confidence; None for a figure in dB
    count: int = 0  # of the decisions, boxes or the like; 0 if the value is derived from another share
    samples: int = 0  # the inputs that these came from, such as images or sequences
    target: float | None = None  # the least value that was required


def main_measure(scores: Container[str]) -> str:
    """The one that is an output's `agreement`; empty if it has none."""
    return next((name for name in MAIN_SHARES if name in scores), "")


def title(measure: str) -> str:
    """A newer release may have measures that this one does not know."""
    return MEASURES.get(measure, (measure,))[0]


def in_prose(measure: str) -> str:
    name = title(measure)
    return name if name.isupper() else name[:1].lower() + name[1:]


def figure(measure: str, value: float) -> str:
    if measure in IN_DECIBELS:
        return text.decibels(value)
    return f"{value:.4f}" if measure in SIMILARITIES else text.percent(value)


def span(measure: str, interval: Interval) -> str:
    return " to ".join(figure(measure, end) for end in interval)


def evidence(measure: str, score: Score) -> str:
    """Such as "91.2% to 99.0%, of 200 decisions in 25 samples". Empty if there is no interval."""
    if score.interval is None:
        return ""
    if not score.count:
        return f"{span(measure, score.interval)}, estimated from the tokens"
    words = f"{span(measure, score.interval)}, of {score.count:,} {MEASURES.get(measure, ('', 'items'))[1]}"
    if 0 < score.samples < score.count:
        words += f" in {score.samples:,} sample{'s' * (score.samples > 1)}"
    return words
