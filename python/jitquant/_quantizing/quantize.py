"""One call from a float model to the fastest, smallest one that is still accurate."""

from __future__ import annotations

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch.jit import ScriptModule

from jitquant._backend.choice import Backend
from jitquant._backend.torch import using_engine
from jitquant._base.calls import Call, Sample, find_method
from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core
from jitquant._base.modules import MODES, unwrap, wrap
from jitquant._base.notes import Notes, quietly
from jitquant._files.models import load_model
from jitquant._judging.batches import come_in_batches
from jitquant._judging.judge import Judge
from jitquant._judging.target import DEFAULT_MIN_SQNR, SLACK_OF_4_BITS, Target
from jitquant._quantizing import choices
from jitquant._quantizing.holdout import Holdout
from jitquant._quantizing.job import Job
from jitquant._quantizing.reporting import make_report, note_accuracy, note_worth
from jitquant._quantizing.search import Search
from jitquant._quantizing.signature import read_samples
from jitquant._reports.recipe import read_recipe
from jitquant._reports.report import Layer, Report, layers_from
from jitquant._reports.tables import fusion_rows

_LOG = logging.getLogger("jitquant")
_MOST_VALIDATION_INPUTS = 2000


@dataclass(frozen=True)
class Result:
    module: ScriptModule
    report: Report
    _qdq: Callable[[], ScriptModule] = field(repr=False, compare=False)

    def qdq_module(self) -> ScriptModule:
        """The same decisions as quantize and dequantize nodes around float ops, for export."""
        return self._qdq()


def quantize(
    model: ScriptModule | str | os.PathLike[str],
    inputs: Iterable[Any] | None = None,
    *,
    mode: Literal["auto", "static", "dynamic"] = "auto",
    engine: str | None = None,
    skip: str | Iterable[str] = (),
    min_sqnr: float | None = DEFAULT_MIN_SQNR,
    metric: Callable[[ScriptModule], float] | None = None,
    max_drop: float | None = None,
    recipe: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    keep: str | Iterable[str] = (),
    validation: Iterable[Any] | None = None,
    min_agreement: float | None = None,
    max_seconds: float | None = None,
    backend: Literal["torch", "native", "xnnpack"] = "torch",
    weight_bits: int = 8,
    cache_in_place: bool = False,
) -> Result:
    """Quantizes each layer in the way that suits it, and measures the result against float.

    `inputs` yields tensors, tuples of arguments, dicts of keyword arguments or `Call`s, and is read once.
    The result is judged on `validation`, or else on some of `inputs`. Layers step down to slower precisions
    until it meets the default target, or those that are given: `min_sqnr` in dB, `min_agreement` as a share
    of decisions, and `max_drop` of `metric`, for which higher is better. `skip` and `recipe` fix the
    precision of single layers. `keep` names submodules that stay callable, and attributes that stay settable.
    The `"native"` backend needs `jitquant.runtime` where the result runs, and can give linear layers 4-bit
    weights. With `cache_in_place`, a decoder's step appends to its KV cache and does not copy it.
    """
    started = time.monotonic()
    kernels = Backend(backend, engine, weight_bits, cache_in_place)
    decisions = read_recipe(recipe) if recipe is not None else {}
    target = Target(min_sqnr, min_agreement, max_drop, SLACK_OF_4_BITS if weight_bits == 4 else 1)
    _check_options(mode, inputs is not None, target, metric, max_seconds, decisions)
    if isinstance(model, str | os.PathLike):
        model = load_model(model)[0]
    source = model if isinstance(model, ScriptModule) else wrap(unwrap(model))
    kept = [*_paths(keep), *_submodules_called(source, inputs), *_submodules_called(source, validation)]
    if not all(isinstance(path, str) for path in kept):
        raise QuantizationError(f"keep takes the paths of submodules or attributes, not {keep!r}")

    notes = Notes()
    with using_engine(engine) as engine:
        kernels = kernels if kernels.is_native else replace(kernels, engine=engine)
        job = Job(source, mode, kernels, decisions, _paths(skip), kept, inputs is not None, notes)
        samples, measured_on = _calibrate(job, source, inputs, validation, notes)
        judge = Judge(job.reference, samples, target, metric, notes)
        batched = come_in_batches(job.reference, judge.samples)
        if batched and mode == "auto":
            linears = (
                layer for layer in job.planned if layer.precision == "dynamic" and layer.op == "aten::linear"
            )
            job.defaults = {layer.name: ("per_row", "") for layer in linears}

        _LOG.info("Quantizing")
        search = Search(job, judge, math.inf if max_seconds is None else started + max_seconds)
        outcome = search.run()
        report = make_report(source, outcome.module, search.layers(outcome), engine, judge, outcome.verdict)

    for text in [*outcome.notes, *choices.unmet(job.fixed, report.layers)]:
        notes.add(text)
    note_accuracy(report, target, outcome.verdict, search.ran_out_of_time, notes)
    note_worth(report, batched and mode == "auto", notes)
    if cache_in_place and not report.cache_in_place:
        notes.add(
            "cache_in_place has no effect, as no quantized method extends a KV cache that can grow in place"
            + "".join(f" ({note})" for _, note in fusion_rows(report) if note.startswith("KV cache"))
        )
    for text in notes:
        warnings.warn(text, stacklevel=2)
    steps = outcome.choices
    report = replace(report, measured_on=measured_on, warnings=list(notes))
    return Result(
        outcome.module, report, _refuse_qdq if kernels.is_native else lambda: job.convert(steps, debug=True)
    )


def preview(model: ScriptModule, backend_name: str = "torch") -> list[Layer]:
    """What `quantize` would do, given inputs that reach every layer."""
    with quietly(), Backend(backend_name).in_use() as backend:
        prepared = core.prepare_tuned(unwrap(model), MODES["auto"], {}, [], True, backend)
        return layers_from(core.preview(prepared, backend))


def _refuse_qdq() -> ScriptModule:
    raise QuantizationError(
        "a result of the native backend has no Q/DQ form: to export, quantize with backend='torch'"
    )


def _calibrate(
    job: Job, model: ScriptModule, inputs: Any, validation: Any, notes: Notes
) -> tuple[list[Sample], str]:
    """Returns the samples to judge on, and a description of them."""
    holdout = Holdout(job.reference.has_state, holds_out=validation is None)
    if inputs is not None:
        job.calibrate(holdout.for_calibration(read_samples(model._c, inputs, notes.add)))
        if not holdout.samples:
            raise QuantizationError(
                "inputs is empty, so there is nothing to calibrate on; pass None to do without"
            )
    samples, measured_on = holdout.samples, "" if inputs is None else str(holdout)
    if validation is not None:
        stream = read_samples(model._c, validation, notes.add, "validation input")
        samples = [sample.copy() for sample, _ in zip(stream, range(_MOST_VALIDATION_INPUTS), strict=False)]
        if not samples:
            raise QuantizationError(
                "validation is empty, so there is nothing to judge on; pass None to do without"
            )
        measured_on = (
            f"{'the first ' * (len(samples) == _MOST_VALIDATION_INPUTS)}{len(samples)} validation inputs"
        )
    for sample in samples:
        job.make_callable(sample.owner)
    job.limit_attention_to(samples)
    return samples, measured_on


def _paths(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _submodules_called(model: ScriptModule, inputs: Any) -> list[str]:
    """As far as that shows without using up an iterator."""
    names = (
        dict.fromkeys(item.method for item in inputs if isinstance(item, Call))
        if isinstance(inputs, Sequence)
        else {}
    )
    return [owner for name in names if (owner := find_method(model._c, name)[0].rpartition(".")[0])]


def _check_options(
    mode: str,
    has_inputs: bool,
    target: Target,
    metric: object,
    max_seconds: float | None,
    recipe: Mapping[str, str],
) -> None:
    if mode not in MODES:
        raise QuantizationError(f"mode must be 'auto', 'static' or 'dynamic', not {mode!r}")
    if not has_inputs and (mode == "static" or "static" in recipe.values()):
        asker = "mode 'static'" if mode == "static" else "the recipe has static layers, and so"
        raise QuantizationError(f"{asker} needs inputs to calibrate on")
    if (metric is None) != (target.max_drop is None) or not (metric is None or callable(metric)):
        raise QuantizationError(
            "metric, a function of a module, and max_drop, how far it may fall, go together"
        )
    for name, value in {**vars(target), "max_seconds": max_seconds}.items():
        if value is not None and (not isinstance(value, int | float) or math.isnan(value)):
            raise QuantizationError(f"{name} must be a number or None, not {value!r}")
    if not 0 <= (target.min_agreement or 0) <= 1:
        raise QuantizationError(
            f"min_agreement is a share from 0 to 1, such as 0.98, not {target.min_agreement}"
        )
    if (max_seconds or 0) < 0:
        raise QuantizationError(f"max_seconds cannot be negative, as {max_seconds} is")
