"""A report as rows of text, for the terminal, a text file and the HTML page."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitquant._reports import text
from jitquant._reports.report import Layer, MethodFigures, Report

Row = tuple[str, ...]

LAYER_COLUMNS = ("Layer", "Op", "Precision", "Weights", "SQNR", "Kernel, or why it stays in float")
SUMMARY_COLUMNS = ("", "Float", "Quantized", "")
OUTPUT_COLUMNS = ("Output", "Kind", "SQNR", "Agreement", "Divergence")
METHOD_COLUMNS = ("Method", "Calls", "Float", "Quantized", "")
STEP_COLUMNS = ("Stepped down", "From", "To", "Share of the allowed error that staying would have used")
FUSION_COLUMNS = ("Not fused, at or after", "What, and why")
_OUTPUTS_SHOWN = 4  # of each method, which may return a cache of dozens


def as_text(report: Report) -> str:
    tables = [
        (LAYER_COLUMNS, [layer_row(layer) for layer in report.layers]),
        (FUSION_COLUMNS, fusion_rows(report)),
        (STEP_COLUMNS, step_rows(report)),
        (OUTPUT_COLUMNS, output_rows(report)),
        (METHOD_COLUMNS, method_rows(report)),
        (SUMMARY_COLUMNS, summary_rows(report)),
    ]
    parts = [align([columns, *rows]) for columns, rows in tables if rows]
    parts.append("\n".join(map(text.printable, [headline(report), *remarks(report)])))
    return "\n\n".join(parts + [f"Warning: {text.printable(warning)}" for warning in report.warnings])


def layer_row(layer: Layer) -> Row:
    return (
        layer.name,
        layer.op.removeprefix("aten::"),
        layer.precision,
        text.size(layer.weight_bytes) if layer.weight_bytes else "-",
        text.decibels(layer.sqnr),
        layer.kernel or layer.reason,
    )


def fusion_rows(report: Report) -> list[Row]:
    """One row for each reason, as the blocks of a model mostly share theirs."""
    names: dict[str, list[str]] = {}
    for layer in report.layers:
        for note in filter(None, layer.not_fused.split("; ")):
            names.setdefault(note, []).append(layer.name)
    return [(text.some(layers, 2), note) for note, layers in names.items()]


def step_rows(report: Report) -> list[Row]:
    """The most harmful first."""
    stepped = sorted(
        (layer for layer in report.layers if layer.stepped_from), key=lambda layer: -(layer.harm or 0)
    )
    return [(layer.name, layer.stepped_from, layer.precision, f"{layer.harm or 0:.0%}") for layer in stepped]


def output_rows(report: Report) -> list[Row]:
    """Empty if the summary says it all."""
    if sum(len(method.outputs) for method in report.methods) < 2:
        return []
    return [row for method in report.methods for row in _worst_outputs(method)]


def method_rows(report: Report) -> list[Row]:
    if [method.name for method in report.methods] == ["forward"]:
        return []
    return [(method.name, str(method.calls), *_latency_cells(method)) for method in report.methods]


def summary_rows(report: Report) -> list[Row]:
    sizes = report.float_bytes, report.quantized_bytes
    rows: list[Row] = [("Size", *map(text.size, sizes), text.gain(*sizes, "smaller", "larger"))]
    if report.float_latency_ms is not None and report.quantized_latency_ms is not None:
        rows.append(("Latency", *_latency_cells(report)))
    if report.sqnr is not None:
        rows.append(("SQNR", "", text.decibels(report.sqnr), ""))
    if report.agreement is not None:
        rows.append(("Agreement", "", text.percent(report.agreement), ""))
    if report.divergence is not None:
        rows.append(("Divergence", "", text.nats(report.divergence), ""))
    if report.float_top1 is not None:
        rows.append(("Top-1", text.percent(report.float_top1), text.percent(report.quantized_top1), ""))
    return rows


def headline(report: Report) -> str:
    count = sum(layer.precision != "float" for layer in report.layers)
    return f"Quantized {count} of {len(report.layers)} layers for {kernels_of(report)}."


def kernels_of(report: Report) -> str:
    if report.delegation:
        return "ExecuTorch's XNNPACK delegate"
    if report.backend == "native":
        return f"the native backend, which runs on {report.isa} here"
    return f"the {report.engine} engine"


def remarks(report: Report) -> list[str]:
    lines = []
    if report.measured_on:
        lines.append(f"Measured on {report.measured_on}. CPU: {report.cpu}. Threads: {report.threads}.")
    if report.delegation:
        lines.append(str(report.delegation))
    if report.depends_on_batch:
        lines.append("A row's result depends a little on the rest of its batch, through the dynamic layers.")
    if report.cache_in_place:
        lines.append(
            "The KV cache grows in place: a step's cache shares memory with the one that it extends."
        )
    if report.dropped:
        outermost = sorted(report.dropped, key=lambda name: name.count("."))
        lines.append(f"No longer in the module, besides its weights: {text.some(outermost, 4)}.")
    return lines


def _latency_cells(figures: Report | MethodFigures) -> Row:
    times = figures.float_latency_ms, figures.quantized_latency_ms
    return (*map(text.milliseconds, times), text.gain(*times, "faster", "slower"))


def _worst_outputs(method: MethodFigures) -> list[Row]:
    ranked = sorted(
        method.outputs,
        key=lambda output: (output.agreement is None, math.inf if output.sqnr is None else output.sqnr),
    )
    rows: list[Row] = [
        (
            f"{method.name}[{output.position}]" if output.position else method.name,
            output.kind.replace("_", " "),
            text.decibels(output.sqnr),
            text.percent(output.agreement),
            text.nats(output.divergence),
        )
        for output in method.outputs
        if output in ranked[:_OUTPUTS_SHOWN]
    ]
    rest = len(method.outputs) - len(rows)
    return rows + [(f"and {rest} more of {method.name}", "", "", "", "")] * (rest > 0)


def align(rows: Sequence[Sequence[str]]) -> str:
    cells = [[text.printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
