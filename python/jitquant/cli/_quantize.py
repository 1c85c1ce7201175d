"""`jitquant quantize`."""

from __future__ import annotations

import itertools
import json
from contextlib import ExitStack, nullcontext
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from torch.jit import ScriptModule

import jitquant
from jitquant._backend.choice import Backend
from jitquant._backend.torch import using_engine
from jitquant._base.errors import QuantizationError
from jitquant._base.notes import quietly
from jitquant._base.state import attributes
from jitquant._base.weights import require_room_to_save
from jitquant._files.models import load_model, write_model
from jitquant._files.writing import check_destinations, staged
from jitquant._judging.reference import Reference
from jitquant._judging.target import DEFAULT_MIN_SQNR, Target
from jitquant._judging.tasks import assignments
from jitquant._judging.top_one import with_top_one
from jitquant._reports import text as _text
from jitquant._reports.recipe import make_recipe, read_recipe
from jitquant.cli import _options, _preprocessing
from jitquant.cli._compare import why_missed
from jitquant.cli._exports import report_on
from jitquant.cli._formats import Format, choose_format, make_export, write_mobile
from jitquant.cli._html import page
from jitquant.cli._inputs import Inputs, owners_of, sources_of
from jitquant.cli._labels import find_labels
from jitquant.cli._layout import Layout
from jitquant.cli._ondevice import write_for_device
from jitquant.cli._reading import Reading
from jitquant.cli._tables import show_report
from jitquant.cli._tasks import TaskOption, read_tasks
from jitquant.cli._terminal import ExitCode, log, terminal


class Mode(str, Enum):
    auto = "auto"
    static = "static"
    dynamic = "dynamic"


class BackendName(str, Enum):
    torch = "torch"
    native = "native"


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
    validation_call: Annotated[
        list[str] | None,
        typer.Option(
            "--validation-call",
            metavar="METHOD PATH",
            help="Inputs to judge one method on, given as with --call. Can be repeated.",
            rich_help_panel="Inputs",
        ),
    ] = None,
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
    task: TaskOption = None,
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
    backend: Annotated[
        BackendName,
        typer.Option(
            "--backend",
            metavar="BACKEND",
            help="torch: the file loads in stock PyTorch. native: it is faster, and needs our runtime.",
        ),
    ] = BackendName.torch,
    weight_bits: Annotated[
        int, typer.Option(metavar="BITS", help="8, or 4 for the linear layers of the native backend.")
    ] = 8,
    cache_in_place: Annotated[
        bool,
        typer.Option(
            "--cache-in-place", help="A decoder's step appends to its KV cache. Native backend only."
        ),
    ] = False,
    engine: _options.EngineOption = None,
    threads: _options.ThreadsOption = None,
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
            help="torchscript, mobile (.ptl), exported (.pt2), onnx (.onnx), executorch (.pte), or ondevice "
            "for a float mobile file that quantizes itself on the device. By default, from the "
            "suffix of OUT.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    as_json: _options.JsonOption = False,
) -> None:
    """Quantize a model to int8.

    With --inputs, convolutions are quantized too, and the result is measured against the float model.
    """
    tasks = read_tasks(task)
    least_sqnr = DEFAULT_MIN_SQNR if min_sqnr is None else _options.threshold(min_sqnr)
    target = Target(least_sqnr, _options.share(min_agreement), tasks=assignments(tasks))
    with terminal(as_json) as term:
        _options.use_threads(threads)
        decoders = _preprocessing.decoders(term, preset, size, crop, mean, std, sample_rate, window)
        reading = Reading(layout, batch_size, keys, decoders)
        kernels = Backend(backend.value, engine.value if engine else None, weight_bits, cache_in_place)
        chosen = choose_format(file_format, output, inputs is not None, kernels)
        tuning = (
            skip,
            keep,
            call,
            validation,
            validation_call,
            task,
            labels,
            min_sqnr,
            min_agreement,
            max_seconds,
            engine,
            recipe,
            save_recipe,
            report,
        )
        if chosen is Format.ondevice and any(tuning):
            raise QuantizationError(
                "--format ondevice leaves quantizing to the device, so --skip, --keep, --call, --engine and "
                "the options for accuracy, recipes and reports do not apply"
            )
        if not (inputs or call or validation or validation_call):
            if reading != Reading() or labels:
                raise QuantizationError("--labels, and the flags that say how inputs are read, need --inputs")
            if target.unmeasured([]):
                asker = "--task" if tasks else "--min-sqnr" if min_agreement is None else "--min-agreement"
                raise QuantizationError(f"{asker} needs --inputs, to measure the result with")
        read = [
            model,
            labels,
            recipe,
            *reading.files_read(
                [inputs, validation, *_options.called_paths([*(call or ()), *(validation_call or ())])]
            ),
        ]
        check_destinations(filter(None, [output, report, save_recipe]), list(filter(None, read)), force=force)
        decisions = make_recipe(read_recipe(recipe)) if recipe else None

        log.info("Loading %s", model)
        module, extra_files = load_model(model)
        require_room_to_save(module._c)  # the report needs that, after the long work
        if any(slot.name == "training" and slot.owner.getattr(slot.name) for slot in attributes(module._c)):
            # Before the inputs are tried on it, which dropout would confuse.
            term.warn("the model was saved in training mode; the result behaves as in eval mode")
            module.eval()
        sources = sources_of(module, inputs, call)
        judged = _validation_sources(module, sources, validation) + sources_of(module, None, validation_call)
        kept = [*(keep or ()), *owners_of([*sources, *judged])]
        reference = Reference(module, kept)
        samples = Inputs(sources, reference, model, reading) if sources else None
        held_out = Inputs(judged, reference, model, reading) if judged else None
        if samples:
            term.note("Inputs", str(samples))
        if chosen is Format.ondevice:
            write_for_device(
                term, module, extra_files, mode is Mode.static, backend.value, samples, output, force
            )
            return
        labelled = held_out or samples
        if truth := labelled and find_labels(term, reference, labelled, target.tasks, labels):
            log.info("Measuring the float model's top-1 accuracy")  # first, as the labels may not fit
            float_top_one = truth.accuracy(reference, reference.module, truth.inputs)

        # The warnings are in the report too, where an export replaces those about the TorchScript form.
        with quietly() if chosen.is_export else nullcontext():
            result = jitquant.quantize(
                module,
                samples,
                mode=mode.value,
                engine=kernels.engine,
                skip=skip or (),
                min_sqnr=target.min_sqnr,
                recipe=decisions,
                keep=kept,
                validation=held_out,
                min_agreement=target.min_agreement,
                max_seconds=max_seconds,
                backend=chosen.planning_backend(backend.value),
                weight_bits=weight_bits,
                cache_in_place=cache_in_place,
                task=tasks,
            )
        figures, export = result.report, None
        if chosen.is_export and samples and figures.target_met:
            log.info("Exporting")
            example, seen = next(iter(samples)).args, itertools.chain(samples, held_out or ())
            export = make_export(chosen, result.qdq_module(), example, extra_files, seen)
            log.info("Measuring the export in %s", export.runtime)
            figures = report_on(export, figures, reference, target, samples, held_out)
        if truth:
            log.info("Measuring top-1 accuracy")
            with using_engine(kernels.engine):
                answered = (sample for sample in truth.inputs if not export or sample.method == "forward")
                top_one = truth.accuracy(reference, export or result.module, answered)
            figures = with_top_one(figures, float_top_one, top_one)
        failed = not figures.target_met

        # No file gets its name until all are written.
        with ExitStack() as stack:
            if report:
                if report.suffix.lower() in (".html", ".htm"):
                    timed = None if chosen.is_export else result.module  # an export has other kernels
                    text = page(figures, model.name, timed, samples or held_out)
                else:
                    text = figures.to_json() if report.suffix.lower() == ".json" else str(figures)
                stack.enter_context(staged(report, force=force)).write_text(text + "\n", "utf-8")
            if save_recipe:
                text = json.dumps(figures.recipe, indent=2, ensure_ascii=False)
                stack.enter_context(staged(save_recipe, force=force)).write_text(text + "\n", "utf-8")
            if not failed:
                log.info("Writing %s", output)
                temporary = stack.enter_context(staged(output, force=force))
                if export:
                    temporary.write_bytes(export.content)
                else:
                    write = write_mobile if chosen is Format.mobile else write_model
                    write(result.module, temporary, extra_files)

        show_report(term, figures)
        term.json({**json.loads(figures.to_json()), "output": None if failed else str(output)})
        if failed:
            where = f" in {export.runtime}, though not in TorchScript" if export else ""
            term.error(f"{why_missed(figures, target)}{where}, so {output} was not written")
            raise typer.Exit(ExitCode.BELOW_THRESHOLD)
        term.line(f"Wrote {output} ({_text.size(output.stat().st_size)}).")


def _validation_sources(
    module: ScriptModule, sources: list[tuple[str, Path]], path: Path | None
) -> list[tuple[str, Path]]:
    """It is for forward, or for the only method that takes inputs."""
    if path is None:
        return []
    methods = {method for method, source in sources if str(source) != "-"}
    if len(methods) > 1 and "forward" not in methods:
        raise QuantizationError(
            f"--validation could be for any of {', '.join(sorted(methods))}: give each its own "
            "with --validation-call METHOD PATH"
        )
    return [(methods.pop(), path)] if len(methods) == 1 else sources_of(module, path, None)
