"""`jitquant profile`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from jitquant._backend.torch import using_engine
from jitquant._base.errors import QuantizationError
from jitquant._files.models import load_model
from jitquant._judging.reference import Reference
from jitquant._profiling.profile import profile_of
from jitquant._reports.profile import ROWS_SHOWN, summary_of, tables_of
from jitquant.cli import _options, _preprocessing
from jitquant.cli._inputs import Inputs, owners_of, sources_of
from jitquant.cli._layout import Layout
from jitquant.cli._reading import Reading
from jitquant.cli._terminal import log, terminal


def profile(
    model: _options.ModelArgument,
    inputs: _options.InputsOption = None,
    call: _options.CallOption = None,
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
    top: Annotated[
        int, typer.Option(min=0, metavar="N", help="List the N slowest layers and ops, or with 0 all.")
    ] = ROWS_SHOWN,
    engine: _options.EngineOption = None,
    threads: _options.ThreadsOption = None,
    as_json: _options.JsonOption = False,
) -> None:
    """Show where the time of a float or quantized model goes, by layer and by op.

    For a quantized model, show what runs outside the backend's kernels, and why.
    """
    with terminal(as_json) as term, using_engine(engine.value if engine else None) as engine_name:
        if not inputs and not call:
            raise QuantizationError("profile needs --inputs PATH or --call METHOD PATH")
        _options.use_threads(threads)
        decoders = _preprocessing.decoders(term, preset, size, crop, mean, std, sample_rate, window)
        reading = Reading(layout, batch_size, keys, decoders)
        reading.files_read([inputs, *_options.called_paths(call)])
        log.info("Loading %s", model)
        module = load_model(model)[0].eval()
        sources = sources_of(module, inputs, call)
        samples = Inputs(sources, Reference(module, owners_of(sources)), model, reading)
        term.note("Inputs", str(samples))

        found = profile_of(module, samples, engine_name, only_forward=not call)
        for warning in found.warnings:
            term.warn(warning)
        term.json(json.loads(found.to_json()))
        for table in tables_of(found, top or None):
            term.table(*table)
        for line in summary_of(found):
            term.line(line)
