"""`jitquant compare`."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from torch.jit import ScriptModule

from jitquant._backend.torch import using_engine
from jitquant._base.calls import Sample, find_method
from jitquant._base.errors import QuantizationError, gist
from jitquant._base.state import preserved
from jitquant._files.models import load_model
from jitquant._judging.comparison import Comparison
from jitquant._judging.reference import Reference
from jitquant._judging.summary import summarize
from jitquant._judging.target import Target
from jitquant._reports import text
from jitquant._reports.report import Report, describe_fidelity
from jitquant.cli import _options, _preprocessing
from jitquant.cli._inputs import Inputs, owners_of, sources_of
from jitquant.cli._labels import TopOne, from_subfolders
from jitquant.cli._layout import Layout
from jitquant.cli._reading import Reading
from jitquant.cli._signature import describe
from jitquant.cli._tables import show_figures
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
    "divergence",
    "float_top1",
    "quantized_top1",
    "methods",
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

    Use inputs that calibration did not see.
    """
    target = Target(_options.threshold(min_sqnr), _options.share(min_agreement))
    with terminal(as_json) as term, using_engine(engine.value if engine else None) as engine_name:
        if not inputs and not call:
            raise QuantizationError("compare needs --inputs PATH or --call METHOD PATH")
        _options.use_threads(threads)
        decoders = _preprocessing.decoders(term, preset, size, crop, mean, std, sample_rate, window)
        reading = Reading(layout, batch_size, keys, decoders)
        reading.files_read([inputs, *_options.called_paths(call)])
        top_one = TopOne(labels) if labels else None
        log.info("Loading the models")
        original, module = (load_model(path)[0].eval() for path in (reference, candidate))
        sources = sources_of(original, inputs, call)
        _require_methods(module, candidate, [method for method, _ in sources])
        Reference(module)  # refuses a model past the size limits, whose first call would not end
        model = Reference(original, owners_of(sources))
        samples = Inputs(sources, model, reference, reading)
        term.note("Inputs", str(samples))
        top_one = top_one or from_subfolders(term, model, samples)

        log.info("Comparing outputs")
        comparison, timed = Comparison(model.outputs, target.min_agreement is not None), []
        counts: Counter[str] = Counter()
        with preserved(model.module) as first, preserved(module) as second:
            for sample in samples:
                results = _run(model, first, reference, sample), _run(model, second, candidate, sample)
                comparison.add(sample.method, *results)
                if top_one:
                    top_one.add(sample, *results)
                counts[sample.method] += 1
                if counts[sample.method] <= _KEPT_FOR_TIMING:
                    timed.append(sample)
                if counts.total() % _PROGRESS_EVERY == 0:
                    log.info("Compared %d calls", counts.total())
        methods = comparison.figures()
        if reason := target.unmeasured(methods):
            raise QuantizationError(f"the target cannot be checked: {reason}")

        log.info("Timing")
        report = summarize(
            model, module, timed, methods, engine_name, (reference.stat().st_size, candidate.stat().st_size)
        )
        report = replace(
            top_one.added_to(report) if top_one else report, target_met=target.load(methods) <= 1
        )
        if report.sqnr is None and report.agreement is None:
            term.warn("on these inputs the models gave nothing to compare")
        document = json.loads(report.to_json())
        term.json(
            {
                "format": "jitquant-comparison",
                "version": 1,
                "calls": counts.total(),
                **{key: document[key] for key in _FIGURES},
                "min_sqnr": target.min_sqnr,
                "min_agreement": target.min_agreement,
                "passed": report.target_met,
            }
        )
        show_figures(term, report)
        kernels = f"Backend: native, on {report.isa}" if report.isa else f"Engine: {report.engine}"
        term.line(f"Calls: {counts.total()}. {kernels}. Threads: {report.threads}. CPU: {report.cpu}.")
        if not report.target_met:
            term.error(why_missed(report, target))
            raise typer.Exit(ExitCode.BELOW_THRESHOLD)


def why_missed(report: Report, target: Target) -> str:
    if reason := target.unmeasured(report.methods):
        return f"the target cannot be checked: {reason}"
    if report.sqnr is not None and target.min_sqnr is not None and report.sqnr < target.min_sqnr:
        return f"the SQNR ({text.decibels(report.sqnr)}) is below --min-sqnr {target.min_sqnr:g}"
    if report.agreement is not None and report.agreement < (target.min_agreement or 0):
        return (
            f"the agreement ({text.percent(report.agreement)}) is below --min-agreement "
            f"{target.min_agreement:g}"
        )
    return f"the accuracy target is missed ({describe_fidelity(report.methods)})"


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
