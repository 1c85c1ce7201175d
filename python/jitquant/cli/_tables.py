"""A report, shortened for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from jitquant._reports.report import SUMMARY_COLUMNS, Layer, Report, headline, summary_rows
from jitquant.cli._terminal import Terminal

_NAMES_SHOWN = 2


def show_report(term: Terminal, report: Report) -> None:
    for warning in report.warnings:
        term.warn(warning)
    _show_float_layers(term, report.layers)
    term.table(SUMMARY_COLUMNS, summary_rows(report), right=(1, 2))
    term.line(headline(report))
    if report.layers:
        term.line(f"Precisions: {count_precisions(report.layers)}.")


def count_precisions(layers: Sequence[Layer]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(x.precision for x in layers).most_common())


def _show_float_layers(term: Terminal, layers: Sequence[Layer]) -> None:
    by_reason: dict[str, list[str]] = {}
    for layer in layers:
        if layer.precision == "float":
            by_reason.setdefault(layer.reason, []).append(layer.name)
    if by_reason:
        term.table(("Left in float", "Why"), [(_some(names), reason) for reason, names in by_reason.items()])


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
