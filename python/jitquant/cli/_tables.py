"""A report, shortened for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from jitquant._reports import tables, text
from jitquant._reports.report import Layer, Report
from jitquant.cli._terminal import Terminal

_STEPS_SHOWN = 8


def show_report(term: Terminal, report: Report) -> None:
    for warning in report.warnings:
        term.warn(warning)
    _show_float_layers(term, report.layers)
    if fusions := tables.fusion_rows(report):
        term.table(tables.FUSION_COLUMNS, fusions)
    if steps := tables.step_rows(report):
        rest = len(steps) - _STEPS_SHOWN
        term.table(
            tables.STEP_COLUMNS, steps[:_STEPS_SHOWN] + [(f"and {rest} more", "", "", "")] * (rest > 0)
        )
    show_figures(term, report)
    term.line(tables.headline(report))
    if report.layers:
        term.line(f"Precisions: {count_precisions(report.layers)}.")
    for line in tables.remarks(report):
        term.line(line)


def show_figures(term: Terminal, report: Report) -> None:
    if rows := tables.output_rows(report):
        term.table(tables.OUTPUT_COLUMNS, rows, right=(2, 4, 6))
    if rows := tables.method_rows(report):
        term.table(tables.METHOD_COLUMNS, rows, right=(1, 2, 3))
    term.table(tables.SUMMARY_COLUMNS, tables.summary_rows(report), right=(1, 2))


def count_precisions(layers: Sequence[Layer]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(x.precision for x in layers).most_common())


def _show_float_layers(term: Terminal, layers: Sequence[Layer]) -> None:
    by_reason: dict[str, list[str]] = {}
    for layer in layers:
        if layer.precision == "float":
            by_reason.setdefault(layer.reason, []).append(layer.name)
    if by_reason:
        term.table(
            ("Left in float", "Why"), [(text.some(names), reason) for reason, names in by_reason.items()]
        )
