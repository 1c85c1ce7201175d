"""A report as one HTML page, which loads nothing and runs no script."""

from __future__ import annotations

import math
from dataclasses import dataclass

import jinja2

from jitquant._reports import tables, text
from jitquant._reports.report import Layer, Report

_WORST_SHOWN = 5


@dataclass(frozen=True)
class _Bar:
    row: int
    layer: Layer
    percent: float  # the error's amplitude, relative to the signal's


def render(report: Report, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jitquant.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if isinstance(value, str) else value,
    )
    environment.filters["decibels"] = text.decibels
    bars = [
        # Noise as strong as the signal is the end of the scale.
        _Bar(row, layer, 100 * 10 ** (-max(layer.sqnr, 0) / 20))
        for row, layer in enumerate(report.layers)
        if layer.sqnr is not None
    ]
    return environment.get_template("report.html").render(
        title=title,
        report=report,
        headline=tables.headline(report),
        remarks=tables.remarks(report),
        summary=tables.summary_rows(report),
        sections=[
            ("Outputs", tables.OUTPUT_COLUMNS, tables.output_rows(report)),
            ("Methods", tables.METHOD_COLUMNS, tables.method_rows(report)),
            ("What was not fused", tables.FUSION_COLUMNS, tables.fusion_rows(report)),
            ("Layers that stepped down", tables.STEP_COLUMNS, tables.step_rows(report)),
        ],
        columns=tables.LAYER_COLUMNS,
        rows=[tables.layer_row(layer) for layer in report.layers],
        bars=bars,
        worst=sorted(bars, key=lambda bar: -bar.percent)[:_WORST_SHOWN],
        ticks=_ticks(max((bar.percent for bar in bars), default=0)),
    )


def _ticks(highest: float) -> list[float]:
    """Round values from 0 to just past `highest`."""
    highest = max(highest, 0.01)
    magnitude = 10 ** math.floor(math.log10(highest / 5))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if 5 * magnitude * factor >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]
