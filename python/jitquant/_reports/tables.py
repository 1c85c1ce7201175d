"""A report as rows of text, for the terminal, a text file and the HTML page."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitquant._reports import scores, text
from jitquant._reports.report import Layer, MethodFigures, OutputFigures, Report, output_name

Row = tuple[str, ...]

LAYER_COLUMNS = ("Layer", "Op", "Precision", "Weights", "SQNR", "Kernel, or why it stays in float")
SUMMARY_COLUMNS = ("", "Float", "Quantized", "")
OUTPUT_COLUMNS = ("Output", "Task", "SQNR", "Measure", "Score", "95% interval", "Divergence")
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
    return [
        (layer.name, layer.stepped_from, layer.precision, _harm_cell(layer.harm or 0)) for layer in stepped
    ]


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
    if report.agreement is not None and not report.scores:  # of an earlier release
        rows.append(("Agreement", "", text.percent(report.agreement), ""))
    for name, score in report.scores.items():
        if name != "sqnr":
            rows.append((scores.title(name), "", _score_cell(name, score), _evidence_cell(name, score)))
    if report.divergence is not None:
        rows.append(("Divergence", "", text.nats(report.divergence), ""))
    if report.float_top1 is not None:
        shares = map(text.percent, (report.float_top1, report.quantized_top1))
        rows.append(("Top-1", *shares, _top_one_evidence(report)))
    if report.float_metric is not None:
        rows.append(("Metric", f"{report.float_metric:.4g}", f"{report.quantized_metric:.4g}", ""))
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
    lines += task_remarks(report)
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


def task_remarks(report: Report) -> list[str]:
    """How the outputs were read."""
    named = [
        (output_name(method.name, output.position), output)
        for method in report.methods
        for output in method.outputs
    ]
    lines = []
    guesses = [f"{output.task} for {name}" for name, output in named if output.is_guessed]
    if guesses:
        lines.append(
            f"Guessed task: {text.some(guesses, 3)}. If that is wrong, name it with task= or --task."
        )
    elif (
        report.sqnr is not None
        and named
        and all(each.kind == "values" and not each.task for _, each in named)
    ):
        lines.append(
            "The outputs are judged as plain values. To judge them by their task, pass task= or --task."
        )
    for name, output in named:
        if output.read_as:
            lines.append(f"Read {name} as {output.read_as}.")
        if minority := output.scores.get("minority_agreement"):
            lines.append(
                f"Both models choose one class in {text.percent(1 - minority.count / output.decisions)} of "
                f"the decisions of {name}. Minority agreement is that of the others."
            )
        if whole := output.scores.get("whole_sequences"):
            lines.append(
                f"{name} generates: with {text.percent(output.agreement)} of the tokens the same, "
                f"{_score_cell('whole_sequences', whole)} of greedy sequences of "
                f"{output.sequence_length:.0f} tokens are the same throughout."
            )
    return lines


def _harm_cell(harm: float) -> str:
    return "<1%" if harm < 0.01 else f"{harm:.0%}"


def _score_cell(name: str, score: scores.Score) -> str:
    """An estimate from few tokens is nearly always 0% or 100%, so only its interval says anything."""
    if score.interval and not score.count:
        return scores.span(name, score.interval)
    return scores.figure(name, score.value)


def _evidence_cell(name: str, score: scores.Score) -> str:
    parts = [f"95% interval {words}"] if (words := scores.evidence(name, score)) else []
    if score.interval and not score.count:
        parts = ["95% interval, estimated from the tokens"]
    return "; ".join(
        parts + ([] if score.target is None else [f"target {scores.figure(name, score.target)}"])
    )


def _top_one_evidence(report: Report) -> str:
    intervals = report.float_top1_interval, report.quantized_top1_interval
    spans = " and ".join(scores.span("agreement", interval) for interval in intervals if interval)
    return f"95% intervals {spans}, of {report.labelled:,} labels" if spans else ""


def _latency_cells(figures: Report | MethodFigures) -> Row:
    times = figures.float_latency_ms, figures.quantized_latency_ms
    return (*map(text.milliseconds, times), text.gain(*times, "faster", "slower"))


def _worst_outputs(method: MethodFigures) -> list[Row]:
    ranked = sorted(
        method.outputs,
        key=lambda output: (
            output.agreement is None and not output.scores,
            math.inf if output.sqnr is None else output.sqnr,
        ),
    )
    shown = [output for output in method.outputs if output in ranked[:_OUTPUTS_SHOWN]]
    rows = [
        row for output in shown for row in _output_rows(output_name(method.name, output.position), output)
    ]
    rest = len(method.outputs) - len(shown)
    return rows + [(f"and {rest} more of {method.name}", *[""] * (len(OUTPUT_COLUMNS) - 1))] * (rest > 0)


def _output_rows(name: str, output: OutputFigures) -> list[Row]:
    """One for each of its scores."""
    cells = [
        (scores.title(measure), _score_cell(measure, score), scores.evidence(measure, score))
        for measure, score in output.scores.items()
        if measure != "sqnr"
    ]
    if not cells:
        cells = [
            ("-", "-", "") if output.agreement is None else ("Agreement", text.percent(output.agreement), "")
        ]
    task = f"{output.task} (guessed)" if output.is_guessed else output.task or output.kind.replace("_", " ")
    first = (name, task, text.decibels(output.sqnr), *cells[0], text.nats(output.divergence))
    return [first, *(("", "", "", *more, "") for more in cells[1:])]


def align(rows: Sequence[Sequence[str]]) -> str:
    cells = [[text.printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
