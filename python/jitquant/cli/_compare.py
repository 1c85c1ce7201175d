"""`jitquant compare`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch.jit import ScriptModule

from jitquant._backend.torch import using_engine
from jitquant._base.calls import Sample, find_method
from jitquant._base.errors import QuantizationError, gist
from jitquant._base.state import preserved
from jitquant._files.models import load_model
from jitquant._judging.batches import batch_axis
from jitquant._judging.comparison import Comparison
from jitquant._judging.evidence import caveats
from jitquant._judging.own_caches import OwnCaches
from jitquant._judging.reference import Reference
from jitquant._judging.sequences import SequenceMarker
from jitquant._judging.summary import summarize
from jitquant._judging.target import Target
from jitquant._judging.tasks import assignments
from jitquant._judging.top_one import with_top_one
from jitquant._judging.worst import WorstCalls
from jitquant._quantizing.ranges import describe_excess, out_of_range
from jitquant._reports import scores, tables, text
from jitquant._reports.report import Report, describe_fidelity, output_name
from jitquant.cli import _options, _preprocessing
from jitquant.cli._inputs import Inputs, owners_of, sources_of
from jitquant.cli._labels import Labels, TopOne, find_labels
from jitquant.cli._layout import Layout
from jitquant.cli._reading import Reading
from jitquant.cli._signature import describe
from jitquant.cli._tables import show_figures
from jitquant.cli._tasks import TaskOption, read_tasks
from jitquant.cli._terminal import ExitCode, log, terminal

_KEPT_FOR_TIMING = 8
_PROGRESS_EVERY = 100
_FIGURES = (
    "backend",
    "engine",
    "isa",
    "cpu",
    "threads",
    "float_bytes",
    "quantized_bytes",
    "float_latency_ms",
    "quantized_latency_ms",
    "sqnr",
    "agreement",
    "agreement_interval",
    "decisions",
    "scores",
    "divergence",
    "float_top1",
    "quantized_top1",
    "float_top1_interval",
    "quantized_top1_interval",
    "labelled",
    "methods",
    "warnings",
)


def compare(
    reference: Annotated[Path, typer.Argument(metavar="FLOAT", help="The float TorchScript file.")],
    candidate: Annotated[Path, typer.Argument(metavar="QUANTIZED", help="The quantized one, by any tool.")],
    inputs: _options.InputsOption = None,
    call: _options.CallOption = None,
    labels: _options.LabelsOption = None,
    layout: _options.LayoutOption = Layout.auto,
    batch_size: _options.BatchSizeOption = None,
    keys: _options.KeysOption = None,
    preset: _preprocessing.PresetOption = None,
    size: _preprocessing.SizeOption = None,
    crop: _preprocessing.CropOption = None,
    mean: _preprocessing.MeanOption = None,
    std: _preprocessing.StdOption = None,
    sample_rate: _preprocessing.SampleRateOption = None,
    window: _preprocessing.WindowOption = None,
    task: TaskOption = None,
    min_sqnr: Annotated[
        str, typer.Option(metavar="DB", help="Exit with 1 if the outputs are not this close.")
    ] = "off",
    min_agreement: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Exit with 1 if fewer of the decisions are float's.")
    ] = None,
    engine: _options.EngineOption = None,
    threads: _options.ThreadsOption = None,
    as_json: _options.JsonOption = False,
) -> None:
    """Measure the size, latency and fidelity of a quantized model beside float.

    Use inputs that calibration did not see. With --task, it exits with 1 if the task's target is missed.
    """
    tasks = assignments(read_tasks(task))
    target = Target(_options.threshold(min_sqnr), _options.share(min_agreement), tasks=tasks)
    with terminal(as_json) as term, using_engine(engine.value if engine else None) as engine_name:
        if not inputs and not call:
            raise QuantizationError("compare needs --inputs PATH or --call METHOD PATH")
        _options.use_threads(threads)
        decoders = _preprocessing.decoders(term, preset, size, crop, mean, std, sample_rate, window)
        reading = Reading(layout, batch_size, keys, decoders)
        reading.files_read([inputs, *_options.called_paths(call)])
        log.info("Loading the models")
        original, module = (load_model(path)[0].eval() for path in (reference, candidate))
        sources = sources_of(original, inputs, call)
        _require_methods(module, candidate, [method for method, _ in sources])
        Reference(module)  # refuses a model past the size limits, whose first call would not end
        model = Reference(original, owners_of(sources))
        samples = Inputs(sources, model, reference, reading)
        term.note("Inputs", str(samples))
        truth = find_labels(term, model, samples, tasks, labels)

        log.info("Comparing outputs")
        run = _Run(model, samples, target, truth)
        run.compare((model.module, reference), (module, candidate))
        methods = target.noted_in(run.comparison.figures())
        if reason := target.unmeasured(methods):
            raise QuantizationError(f"the target cannot be checked: {reason}")

        top_one = [side.accuracy() for side in run.top_one]
        suspects = run.timed if model.has_state else run.worst.samples  # state needs the calls in order
        excess = out_of_range(original, module, owners_of(sources), suspects)
        warnings = [*([describe_excess(excess)] if excess else []), *caveats(methods, target)]

        log.info("Timing")
        sizes = reference.stat().st_size, candidate.stat().st_size
        report = summarize(model, module, run.timed, methods, engine_name, sizes)
        report = with_top_one(report, *top_one) if top_one else report
        if report.sqnr is None and report.agreement is None:
            warnings.append("on these inputs the models gave nothing to compare")
        report = replace(report, target_met=target.load(methods) <= 1, warnings=warnings)
        document, calls = json.loads(report.to_json()), run.calls.total()
        term.json(
            {
                "format": "jitquant-comparison",
                "version": 1,
                "calls": calls,
                **{key: document[key] for key in _FIGURES},
                "out_of_range": excess,
                "min_sqnr": target.min_sqnr,
                "min_agreement": target.min_agreement,
                "passed": report.target_met,
            }
        )
        for warning in warnings:
            term.warn(warning)
        show_figures(term, report)
        for line in tables.task_remarks(report):
            term.line(line)
        kernels = f"Backend: native, on {report.isa}" if report.isa else f"Engine: {report.engine}"
        term.line(f"Calls: {calls}. {kernels}. Threads: {report.threads}. CPU: {report.cpu}.")
        if not report.target_met:
            term.error(why_missed(report, target))
            raise typer.Exit(ExitCode.BELOW_THRESHOLD)


class _Run:
    """One pass of both models over the inputs."""

    def __init__(self, model: Reference, inputs: Inputs, target: Target, labels: Labels | None) -> None:
        self._model, self._inputs = model, inputs
        self._methods = {sample.method for sample in inputs.firsts}
        self.comparison = Comparison(
            model.facts_of(self._methods),
            target.min_agreement is not None,
            target.tasks,
            batch_axis(model, inputs.firsts),
        )
        self.top_one = [TopOne(labels), TopOne(labels)] if labels else []
        self.calls: Counter[str] = Counter()
        self.timed: list[Sample] = []
        self.worst = WorstCalls()

    def compare(self, original: tuple[ScriptModule, Path], candidate: tuple[ScriptModule, Path]) -> None:
        marker, caches = SequenceMarker(self._model.has_state), OwnCaches()
        with preserved(original[0]) as first, preserved(candidate[0]) as second:
            for sample in self._inputs:
                with torch.random.fork_rng(devices=[]):  # so that both draw the same numbers
                    want = _run(self._model, first, original[1], sample)
                got = _run(self._model, second, candidate[1], caches.put_into(sample))
                caches.record(sample.method, want, got)
                self.comparison.add(sample.method, want, got, marker.mark(sample))
                self.worst.add(sample, want, got)
                for side, result in zip(self.top_one, (want, got), strict=False):
                    side.add(sample, result)
                self._count(sample)

    def _count(self, sample: Sample) -> None:
        self.calls[sample.method] += 1
        if self.calls[sample.method] == 1 and self.calls.keys() == self._methods:
            self.comparison.outputs.require_tasks_used()
        if self.calls[sample.method] <= _KEPT_FOR_TIMING:
            self.timed.append(sample)
        if self.calls.total() % _PROGRESS_EVERY == 0:
            log.info("Compared %d calls", self.calls.total())


def why_missed(report: Report, target: Target) -> str:
    if reason := target.unmeasured(report.methods):
        return f"the target cannot be checked: {reason}"
    if miss := next(_missed_limits(report, target), None):
        return miss
    if report.sqnr is not None and target.min_sqnr is not None and report.sqnr < target.min_sqnr:
        return f"the SQNR ({text.decibels(report.sqnr)}) is below --min-sqnr {target.min_sqnr:g}"
    return f"the accuracy target is missed ({describe_fidelity(report.methods)})"


def _missed_limits(report: Report, target: Target) -> Iterator[str]:
    """Those that the user asked for, with a flag or with a task."""
    for method, output in ((each, output) for each in report.methods for output in each.outputs):
        for measure, (least, is_default) in target.limits(output).items():
            value = output.scores[measure].value
            if value < least and (output.has_named_task or not is_default):
                subject = f"{scores.in_prose(measure)} of {output_name(method.name, output.position)}"
                limit = f"its target of {scores.figure(measure, least)}"
                limit = f"--min-agreement {least:g}" if least == target.min_agreement else limit
                yield f"the {subject} ({scores.figure(measure, value)}) is below {limit}"


def _require_methods(module: ScriptModule, path: Path, methods: list[str]) -> None:
    for method in methods:
        try:
            find_method(module._c, method)
        except QuantizationError as error:
            raise QuantizationError(f"{path}: {error}") from None


def _run(model: Reference, module: ScriptModule, path: Path, sample: Sample) -> Any:
    try:
        return model.call(module, sample)
    except Exception as error:  # a model can raise anything
        raise QuantizationError(
            f"{path} rejects {describe(sample.args)} from {sample.origin}: {gist(error)}"
        ) from None
