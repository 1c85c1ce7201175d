"""`jitquant compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch.jit import ScriptModule

from jitquant._backend.torch import using_engine
from jitquant._base.errors import QuantizationError, gist
from jitquant._base.state import preserved
from jitquant._files.models import load_model
from jitquant._judging.measure import Fidelity, Sample, call, latencies
from jitquant._reports import text as _text
from jitquant._reports.report import SUMMARY_COLUMNS, Report, finite_db, summary_rows
from jitquant.cli import _options
from jitquant.cli._inputs import Inputs
from jitquant.cli._layout import Layout
from jitquant.cli._signature import describe
from jitquant.cli._terminal import ExitCode, log, terminal

_KEPT_FOR_TIMING = 8
_PROGRESS_EVERY = 100


def compare(
    reference: Annotated[Path, typer.Argument(metavar="FLOAT", help="The float TorchScript file.")],
    candidate: Annotated[Path, typer.Argument(metavar="QUANTIZED", help="The quantized one, by any tool.")],
    inputs: Annotated[Path, _options.INPUTS],
    layout: _options.LayoutOption = Layout.auto,
    batch_size: _options.BatchSizeOption = None,
    keys: _options.KeysOption = None,
    min_sqnr: Annotated[
        str, typer.Option(metavar="DB", help="Exit with 1 if the outputs are not this close.")
    ] = "off",
    engine: _options.EngineOption = None,
    as_json: _options.JsonOption = False,
) -> None:
    """Measure the size, latency and fidelity of a quantized model beside float.

    Use inputs that calibration did not see.
    """
    floor = _options.threshold(min_sqnr)
    with terminal(as_json) as term, using_engine(engine.value if engine else None) as engine_name:
        paths = reference, candidate
        log.info("Loading the models")
        modules = [load_model(path)[0].eval() for path in paths]
        samples = Inputs(inputs, modules[0], reference, layout, batch_size, keys)
        term.note("Inputs", str(samples))

        log.info("Comparing outputs")
        fidelity, count = Fidelity(), 0
        timed: list[Sample] = []
        with preserved(modules[0]) as first, preserved(modules[1]) as second, torch.no_grad():
            for count, sample in enumerate(samples, 1):
                want = _run(first, reference, sample, samples.origin)
                fidelity.add(want, _run(second, candidate, sample, samples.origin))
                if count <= _KEPT_FOR_TIMING:
                    timed.append(sample)
                if count % _PROGRESS_EVERY == 0:
                    log.info("Compared %d calls", count)
        sqnr = fidelity.sqnr
        if sqnr is None and floor is not None:
            raise QuantizationError("--min-sqnr cannot be checked: the model has no floating-point output")

        log.info("Timing")
        before, after = latencies(modules, timed)
        sizes = reference.stat().st_size, candidate.stat().st_size
        report = Report([], engine_name, *sizes, before, after, sqnr)
        passed = floor is None or (sqnr is not None and sqnr >= floor)
        threads = torch.get_num_threads()

        term.json(
            {
                "format": "jitquant-comparison",
                "version": 1,
                "engine": report.engine,
                "threads": threads,
                "calls": count,
                "float_bytes": sizes[0],
                "quantized_bytes": sizes[1],
                "float_latency_ms": before,
                "quantized_latency_ms": after,
                "sqnr": finite_db(sqnr),
                "min_sqnr": floor,
                "passed": passed,
            }
        )
        term.table(SUMMARY_COLUMNS, summary_rows(report), right=(1, 2))
        term.line(f"Calls: {count}. Engine: {report.engine}. Threads: {threads}.")
        if not passed:
            term.error(f"the SQNR ({_text.decibels(sqnr)}) is below --min-sqnr {floor:g}")
            raise typer.Exit(ExitCode.BELOW_THRESHOLD)


def _run(module: ScriptModule, path: Path, sample: Sample, origin: str) -> Any:
    try:
        return call(module, sample)
    except Exception as error:  # a model can raise anything
        raise QuantizationError(
            f"{path} rejects {describe(sample.args)} from {origin}: {gist(error)}"
        ) from None
