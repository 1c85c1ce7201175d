"""`jitquant quantize`."""

from __future__ import annotations

import itertools
import json
import os
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import typer
from torch.jit import ScriptModule

import jitquant
from jitquant import ondevice
from jitquant._backend.torch import using_engine
from jitquant._base.calls import public_methods
from jitquant._base.errors import QuantizationError
from jitquant._base.state import attributes
from jitquant._files.models import load_model
from jitquant._files.writing import check_destination, staged
from jitquant._judging.reference import Reference
from jitquant._judging.target import DEFAULT_MIN_SQNR, Target
from jitquant._reports import text as _text
from jitquant._reports.recipe import make_recipe, read_recipe
from jitquant._reports.report import Report
from jitquant.cli import _options
from jitquant.cli._compare import why_missed
from jitquant.cli._formats import Format, choose_format, write, write_mobile
from jitquant.cli._html import render
from jitquant.cli._inputs import Inputs, Reading, owners_of, sources_of
from jitquant.cli._labels import TopOne
from jitquant.cli._layout import Layout
from jitquant.cli._tables import show_report
from jitquant.cli._terminal import ExitCode, Terminal, log, terminal

_BUNDLED_INPUTS = 4


class Mode(str, Enum):
    auto = "auto"
    static = "static"
    dynamic = "dynamic"


def quantize(
    model: _options.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The file to write.")],
    inputs: _options.InputsOption = None,
    call: _options.CallOption = None,
    validation: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Inputs to judge on, in place of some held out of the others.",
            rich_help_panel="Inputs",
        ),
    ] = None,
    labels: _options.LabelsOption = None,
    layout: _options.LayoutOption = Layout.auto,
    batch_size: _options.BatchSizeOption = None,
    keys: _options.KeysOption = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Leave the submodules with this path in float. Can be repeated."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="Keep this submodule callable, or attribute settable. Can be repeated."
        ),
    ] = None,
    min_sqnr: Annotated[
        str | None,
        typer.Option(metavar="DB", help="Step layers down until every output is this close, or off."),
    ] = None,
    min_agreement: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Step layers down until this share of the decisions is float's."),
    ] = None,
    max_seconds: Annotated[
        float | None, typer.Option(min=0, metavar="S", help="Stop the accuracy search after this long.")
    ] = None,
    mode: Annotated[
        Mode, typer.Option("--mode", metavar="MODE", help="static, dynamic, or auto to choose by layer.")
    ] = Mode.auto,
    engine: _options.EngineOption = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take each layer's precision from this recipe.")
    ] = None,
    save_recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the decisions as a recipe, to edit.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report: .html, .json, or else plain text.")
    ] = None,
    file_format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="torchscript, mobile (.ptl), exported (.pt2), onnx (.onnx), or ondevice for a float mobile "
            "file that quantizes itself on the device. By default, from the suffix of OUT.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    as_json: _options.JsonOption = False,
) -> None:
    """Quantize a model to int8.

    With --inputs, convolutions are quantized too, and the result is measured against the float model.
    """
    target = Target(
        DEFAULT_MIN_SQNR if min_sqnr is None else _options.threshold(min_sqnr), _options.share(min_agreement)
    )
    reading = Reading(layout, batch_size, keys)
    with terminal(as_json) as term:
        chosen = choose_format(file_format, output, inputs is not None)
        tuning = (
            skip,
            keep,
            call,
            validation,
            labels,
            min_agreement,
            max_seconds,
            engine,
            recipe,
            save_recipe,
            report,
        )
        if chosen is Format.ondevice and (any(tuning) or target.min_sqnr != DEFAULT_MIN_SQNR):
            raise QuantizationError(
                "--format ondevice leaves quantizing to the device, so --skip, --keep, --call, --engine and "
                "the options for accuracy, recipes and reports do not apply"
            )
        if not (inputs or call or validation):
            if reading != Reading() or labels:
                raise QuantizationError("--layout, --batch-size, --keys and --labels need --inputs")
            if target.unmeasured([]):
                asker = "--min-sqnr" if min_agreement is None else "--min-agreement"
                raise QuantizationError(f"{asker} needs --inputs, to measure the result with")
        called = [Path(pair.partition("=")[2]) for pair in call or ()]
        _check_destinations(
            [output, report, save_recipe], [model, inputs, validation, labels, *called], force
        )
        top_one = TopOne(labels) if labels else None
        decisions = make_recipe(read_recipe(recipe)) if recipe else None

        log.info("Loading %s", model)
        module, extra_files = load_model(model)
        if any(slot.name == "training" and slot.owner.getattr(slot.name) for slot in attributes(module._c)):
            # Before the inputs are tried on it, which dropout would confuse.
            term.warn("the model was saved in training mode; the result behaves as in eval mode")
            module.eval()
        sources = sources_of(module, inputs, call)
        kept = [*(keep or ()), *owners_of(sources)]
        reference = Reference(module, kept)
        samples = Inputs(sources, reference, model, reading) if sources else None
        held_out = (
            Inputs(_validation_sources(module, sources, validation), reference, model, reading)
            if validation
            else None
        )
        if samples:
            term.note("Inputs", str(samples))
        if chosen is Format.ondevice:
            _write_ondevice(term, module, extra_files, mode, samples, output, force)
            return

        result = jitquant.quantize(
            module,
            samples,
            mode=mode.value,
            engine=engine.value if engine else None,
            skip=skip or (),
            min_sqnr=target.min_sqnr,
            recipe=decisions,
            keep=kept,
            validation=held_out,
            min_agreement=target.min_agreement,
            max_seconds=max_seconds,
        )
        if top_one:
            log.info("Measuring top-1 accuracy")
            with using_engine(result.report.engine):
                top_one.measure(reference, result.module, held_out or samples or ())
            result = replace(result, report=top_one.added_to(result.report))
        failed = not result.report.target_met

        # No file gets its name until all are written.
        with ExitStack() as stack:
            if report:
                text = _report_text(result.report, report.suffix.lower(), model.name)
                stack.enter_context(staged(report, force=force)).write_text(text + "\n", "utf-8")
            if save_recipe:
                text = json.dumps(result.report.recipe, indent=2, ensure_ascii=False)
                stack.enter_context(staged(save_recipe, force=force)).write_text(text + "\n", "utf-8")
            if not failed:
                log.info("Writing %s", output)
                temporary = stack.enter_context(staged(output, force=force))
                write(chosen, result, next(iter(samples)).args if samples else (), temporary, extra_files)

        show_report(term, result.report)
        term.json({**json.loads(result.report.to_json()), "output": None if failed else str(output)})
        if failed:
            term.error(f"{why_missed(result.report, target)}, so {output} was not written")
            raise typer.Exit(ExitCode.BELOW_THRESHOLD)
        if chosen in (Format.exported, Format.onnx):
            term.line("These figures are for the TorchScript form of the result.")
        term.line(f"Wrote {output} ({_text.size(output.stat().st_size)}).")


def _validation_sources(
    module: ScriptModule, sources: list[tuple[str, Path]], path: Path
) -> list[tuple[str, Path]]:
    """It is for forward, or for the only method that takes inputs."""
    methods = {method for method, source in sources if str(source) != "-"}
    if len(methods) > 1 and "forward" not in methods:
        raise QuantizationError(
            f"--validation could be for any of {', '.join(sorted(methods))}: leave it out, and some "
            "of each one's inputs are held out"
        )
    return [(methods.pop(), path)] if len(methods) == 1 else sources_of(module, path, None)


def _check_destinations(written: list[Path | None], read: list[Path | None], force: bool) -> None:
    sources = {os.path.realpath(path) for path in read if path}
    seen = set()
    for path in filter(None, written):
        real = os.path.realpath(path)
        if real in sources:
            raise QuantizationError(f"{path} is also read by this command: write to another file")
        if real in seen:
            raise QuantizationError(f"{path} is named for two outputs")
        seen.add(real)
        check_destination(path, force=force)


def _report_text(report: Report, suffix: str, title: str) -> str:
    if suffix in (".html", ".htm"):
        return render(report, title)
    return report.to_json() if suffix == ".json" else str(report)


def _write_ondevice(
    term: Terminal,
    module: ScriptModule,
    extra_files: dict[str, bytes],
    mode: Mode,
    samples: Inputs | None,
    output: Path,
    force: bool,
) -> None:
    # The device calibrates on its own data, and every bundled input makes the file larger.
    examples = list(itertools.islice(samples, _BUNDLED_INPUTS)) if samples else None
    kind: Literal["static", "dynamic"] = "static" if mode is Mode.static else "dynamic"
    own = [name for name in public_methods(module._c) if "." not in name]
    prepared = ondevice.prepare(
        module, None, "forward" if "forward" in own or not own else own, mode=kind, example_inputs=examples
    )
    with staged(output, force=force) as temporary:
        write_mobile(prepared, temporary, extra_files)
    methods = prepared._c._method_names()
    term.json({"output": str(output), "mode": kind, "methods": methods})
    term.line(f"Wrote {output} ({_text.size(output.stat().st_size)}), ready for {kind} quantization.")
    term.line(f"Methods: {', '.join(methods)}")
