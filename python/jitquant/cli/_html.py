"""A report as one HTML page, which loads nothing and runs no script."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Sequence

import jinja2
from torch.jit import ScriptModule

from jitquant._backend.torch import using_engine
from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._profiling.profile import profile_of
from jitquant._reports import profile as times
from jitquant._reports import tables, text
from jitquant._reports.advice import what_to_try
from jitquant._reports.profile import Profile, Table
from jitquant._reports.report import Report
from jitquant.cli._chart import columns_of, legend_of, ticks

_WORST_SHOWN, _OPS_SHOWN = 4, 10
_FIGURE = re.compile(r"-|exact|[-<]?\d[\d.e-]*( ?(%|dB|ms|[kMG]?B))?")


def page(report: Report, title: str, module: ScriptModule | None, samples: Iterable[Sample] | None) -> str:
    """With the result and samples to call it on, the page has the time of each layer too."""
    profile = None
    if module is not None and samples is not None:
        only_forward = [method.name for method in report.methods] == ["forward"]
        try:
            with using_engine(report.engine or None) as engine:
                profile = profile_of(module, samples, engine, only_forward)
        except QuantizationError as error:  # the result and the rest of the page are still worth having
            warnings.warn(f"the report has no time for each layer: {error}", stacklevel=2)
    return render(report, title, profile)


def render(report: Report, title: str, profile: Profile | None = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jitquant.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A macro's result is a subclass of str, which is HTML already.
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        decibels=text.decibels, milliseconds=text.milliseconds, percent=text.percent, label=times.label_of
    )
    outputs = [output for method in report.methods for output in method.outputs]
    columns = columns_of(report.layers, profile)
    timed = sorted((column for column in columns if column.time), key=lambda column: -column.ms)
    errors = sorted((bar for column in columns for bar in column.errors), key=lambda bar: -bar.percent)
    return environment.get_template("report.html").render(
        title=title,
        report=report,
        profile=profile,
        headline=tables.headline(report),
        tasks=sorted({output.task for output in outputs if output.has_named_task}),
        remarks=tables.remarks(report),
        summary=tables.summary_rows(report),
        outputs=_table(tables.OUTPUT_COLUMNS, tables.output_rows(report)),
        methods=_table(tables.METHOD_COLUMNS, tables.method_rows(report)),
        fusions=_table(tables.FUSION_COLUMNS, tables.fusion_rows(report)),
        steps=_table(tables.STEP_COLUMNS, tables.step_rows(report)),
        ops=profile and times.op_table(profile, _OPS_SHOWN),
        doubts=times.doubts_of(profile) if profile else [],
        outside=profile and times.not_fused_table(profile),
        rows=[tables.layer_row(layer) for layer in report.layers],
        columns=columns,
        legend=legend_of(columns),
        column_of={row: column for column in columns for row in column.rows},
        error_of={bar.row: bar for bar in errors},
        slowest=timed[:_WORST_SHOWN],
        worst=errors[:_WORST_SHOWN],
        time_ticks=ticks(timed[0].ms if timed else 0),
        error_ticks=ticks(errors[0].percent if errors else 0),
        advice=what_to_try(report, profile),
    )


def _table(columns: tables.Row, rows: Sequence[tables.Row]) -> Table:
    figures = [
        index
        for index in range(1, len(columns))
        if all(not row[index] or _FIGURE.fullmatch(row[index]) for row in rows)
    ]
    return Table(columns, list(rows), figures)
