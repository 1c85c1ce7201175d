"""Checks and measures an ONNX, .pt2 or .pte file itself, whose runtime has other kernels than TorchScript."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError, gist
from jitquant._base.notes import Notes
from jitquant._base.state import preserved
from jitquant._judging.holdout import Holdout
from jitquant._judging.judge import Judge, Verdict
from jitquant._judging.reference import Reference
from jitquant._judging.summary import summarize
from jitquant._judging.target import Target
from jitquant._judging.validation import Validation
from jitquant._quantizing.reporting import note_accuracy, note_worth
from jitquant._reports.report import Report
from jitquant.cli._signature import describe, outline

if TYPE_CHECKING:
    from jitquant._export.loaded import Export


def report_on(
    export: Export,
    report: Report,
    reference: Reference,
    target: Target,
    inputs: Iterable[Sample],
    validation: Iterable[Sample] | None,
) -> Report:
    """`report`, with the export's figures on the same samples in place of the TorchScript form's."""
    _require_all_shapes(export, reference, itertools.chain(inputs, validation or ()))
    judge = _judge_of_forward(reference, target, inputs, validation)
    verdict = judge.completed(export, judge.verdict(export))
    met = verdict.load <= 1 and not target.unmeasured(verdict.methods)
    timed = judge.samples if export.has_int8_kernels and verdict.ran else []
    sizes = report.float_bytes, len(export.content)
    measured = replace(
        summarize(reference, export, timed, verdict.methods, report.engine, sizes),
        layers=report.layers,
        # XNNPACK's dynamic kernel has a range for each row.
        depends_on_batch=report.depends_on_batch and export.delegation is None,
        delegation=export.delegation,
        repeated_layers=report.repeated_layers,
        dropped=report.dropped,
        target_met=met,
        measured_on=f"{report.measured_on}, by running the file in {export.runtime}",
    )
    outdated = _notes_on(report, target)
    note_worth(report, False, outdated)  # as `quantize` words them
    warnings = [text for text in report.warnings if text not in outdated] + list(export.notes)
    return replace(measured, warnings=warnings + (_notes_on(measured, target) if met else []))


def _require_all_shapes(export: Export, reference: Reference, samples: Iterable[Sample]) -> None:
    """Exporting may have fixed a size or a number at that of the first input."""
    tried = set()
    with preserved(export) as running:
        for sample in samples:
            if sample.method == "forward" and outline(sample.args) not in tried:
                tried.add(outline(sample.args))
                try:
                    reference.call(running, sample)
                except RuntimeError as error:
                    raise QuantizationError(
                        f"in {export.runtime}, the export rejects {describe(sample.args)} from "
                        f"{sample.origin}: {gist(error)}"
                    ) from None


def _judge_of_forward(
    reference: Reference, target: Target, inputs: Iterable[Sample], validation: Iterable[Sample] | None
) -> Judge:
    """On the samples that `quantize` judged on. Its choice depends on nothing but the inputs."""

    def of_forward(samples: Iterable[Sample]) -> Iterable[Sample]:
        return (sample for sample in samples if sample.method == "forward")

    methods = [fact.method for fact in reference.outputs]
    tasks = tuple(task for task in target.tasks if task.locate(methods)[0] in (None, "forward"))
    target = replace(target, tasks=tasks)
    if validation is not None:
        held_out = Validation(validation, of_forward, reference.has_state)
        return Judge(reference, held_out.kept, target, None, Notes(), held_out)
    holdout = Holdout(reference.has_state)
    for _ in holdout.for_calibration(inputs):
        pass
    return Judge(reference, list(of_forward(holdout.samples)), target, None, Notes())


def _notes_on(report: Report, target: Target) -> Notes:
    """The warnings that follow from the figures of a report that meets its target."""
    notes = Notes()
    note_accuracy(report, target, Verdict(report.methods, None, target.load(report.methods)), False, notes)
    note_worth(report, False, notes, suggests_native=False)
    return notes
