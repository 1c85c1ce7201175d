"""One call from a float model to the fastest, smallest one that is still accurate."""

from __future__ import annotations

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch.jit import ScriptModule

from jitquant._backend.choice import Backend
from jitquant._backend.oldest_torch import why_newer_torch_is_needed
from jitquant._backend.torch import using_engine
from jitquant._base.calls import Call, Sample, find_method
from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core
from jitquant._base.modules import MODES, unwrap, wrap
from jitquant._base.notes import Notes, quietly
from jitquant._files.models import load_model
from jitquant._judging.holdout import Holdout
from jitquant._judging.judge import Judge
from jitquant._judging.target import DEFAULT_MIN_SQNR, SLACK_OF_4_BITS, Target
from jitquant._judging.tasks import TaskArgument, assignments
from jitquant._judging.top_one import accuracy_on, class_numbers, with_top_one
from jitquant._judging.validation import Validation
from jitquant._quantizing import choices
from jitquant._quantizing.job import Job
from jitquant._quantizing.progress import Throttle
from jitquant._quantizing.ranges import store_ranges
from jitquant._quantizing.reporting import make_report, note_accuracy, note_worth
from jitquant._quantizing.search import Search
from jitquant._quantizing.signature import read_samples
from jitquant._reports.recipe import read_recipe
from jitquant._reports.repeats import split_repeats
from jitquant._reports.report import Layer, Report, layers_from
from jitquant._reports.scores import Score
from jitquant._reports.tables import fusion_rows

_LOG = logging.getLogger("jitquant")


@dataclass(frozen=True)
class Result:
    """The quantized module, and the report on it."""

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
    task: TaskArgument | None = None,
    labels: Iterable[Any] | None = None,
) -> Result:
    """Quantizes each layer in the way that suits it, and measures the result against float.

    Layers step down to slower precisions until the result meets the default target, or those that are given.

    Args:
        model: A float TorchScript module, or the path of its file. It is left as it is.
        inputs: What to calibrate on: tensors, tuples of arguments, dicts of keyword arguments or `Call`s. It
            is read once. Without `validation`, the result is judged on some of these.
        mode: "static" or "dynamic" for all layers, or "auto" to choose for each.
        engine: The quantized engine of torch that the result is for. By default, the current one.
        skip: Paths or globs of the submodules and layers to leave in float.
        min_sqnr: The least SQNR of every float output, in dB. None turns the default limits off.
        metric: Scores a module, higher being better. The report has its score for both models.
        max_drop: How far the score of `metric` may fall.
        recipe: The precision of single layers, as in `Report.recipe`: a dict, its JSON, or a file.
        keep: Paths of the submodules that stay callable, and of the attributes that stay settable.
        validation: What to judge on, in the forms of `inputs`. All of it is used, in memory that does not
            grow with it. It may be read several times; an iterator is kept in a temporary file for that.
        min_agreement: The least share of decisions that are float's, from 0 to 1. With `task`, it is for the
            task's own share, such as the F1 of detections.
        max_seconds: Stops the search after this long, with the best result so far.
        backend: "torch" gives a file for stock PyTorch. "native" gives a faster one, which needs
            `jitquant.runtime` where it runs. "xnnpack" plans for `export_executorch`, and judges that plan on
            torch's kernels.
        weight_bits: 8, or 4 for the linear layers of the native backend.
        cache_in_place: A decoder's step appends to its KV cache and does not copy it. Native backend only.
        task: What the outputs are for, which decides their measures and default targets. A task's name or a
            `Task` is for the model's main output. A list has one, or None, for each output. A dict has them
            by output, such as 0, "boxes", "step" or "step[0]". Without it, an output is taken for class
            scores only if the model's code shows that, and else for plain values.
        labels: The true class of each decision on `validation`, in order, for the top-1 accuracy of both
            models: a tensor, or a list of numbers or of tensors.

    Returns:
        The quantized module and its report. If the target is missed, `report.target_met` is false.
    """
    started = time.monotonic()
    kernels = Backend(backend, engine, weight_bits, cache_in_place)
    decisions = read_recipe(recipe) if recipe is not None else {}
    slack = SLACK_OF_4_BITS if weight_bits == 4 else 1
    target = Target(min_sqnr, min_agreement, max_drop, slack, assignments(task))
    if labels is not None and validation is None:
        raise QuantizationError("labels are those of the validation inputs, so they need validation")
    classes = None if labels is None else class_numbers(labels)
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
        _LOG.info("Reading the model")
        job = Job(source, mode, kernels, decisions, _paths(skip), kept, inputs is not None, notes)
        samples, held_out, measured_on = _calibrate(job, source, inputs, validation, notes)
        judge = Judge(job.reference, samples, target, metric, notes, held_out)

        def top_one(module: ScriptModule) -> Score | None:
            if held_out is None or classes is None:
                return None
            return accuracy_on(job.reference, judge.comparison().outputs, module, held_out, classes)

        float_top_one = top_one(job.reference.module)  # before the search, as the labels may not fit
        batched = judge.batch_axis is not None
        if batched and mode == "auto":
            job.keep_rows_apart()

        _LOG.info("Quantizing")
        search = Search(job, judge, math.inf if max_seconds is None else started + max_seconds)
        outcome = search.run()
        verdict, layers = judge.completed(outcome.module, outcome.verdict), search.layers(outcome)
        store_ranges(outcome.module, job, layers)
        report = make_report(source, outcome.module, layers, engine, judge, verdict)
        if float_top_one and verdict.ran and (quantized_top_one := top_one(outcome.module)):
            report = with_top_one(report, float_top_one, quantized_top_one)

    for text in [*outcome.notes, *choices.unmet(job.fixed, layers)]:
        notes.add(text)
    note_accuracy(report, target, verdict, search.ran_out_of_time, notes)
    note_worth(report, batched and mode == "auto", notes, suggests_native=backend == "torch")
    if reason := why_newer_torch_is_needed(source._c, outcome.module._c):
        notes.add(reason)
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
        return split_repeats(layers_from(core.preview(prepared, backend)))[0]


def _refuse_qdq() -> ScriptModule:
    raise QuantizationError(
        "a result of the native backend has no Q/DQ form: to export, quantize with backend='torch'"
    )


def _calibrate(
    job: Job, model: ScriptModule, inputs: Any, validation: Any, notes: Notes
) -> tuple[list[Sample], Validation | None, str]:
    """Returns the samples that are kept to judge on, all of the validation inputs, and a description."""
    holdout = Holdout(job.reference.has_state, holds_out=validation is None)
    if inputs is not None:
        job.calibrate(_with_progress(holdout.for_calibration(read_samples(model._c, inputs, notes.add))))
        if not holdout.samples:
            raise QuantizationError(
                "inputs is empty, so there is nothing to calibrate on; pass None to do without"
            )
    samples, held_out, measured_on = holdout.samples, None, "" if inputs is None else str(holdout)
    if validation is not None:
        held_out = Validation(
            validation,
            lambda given: read_samples(model._c, given, notes.add, "validation input"),
            job.reference.has_state,
        )
        samples, measured_on = held_out.kept, f"{len(held_out)} validation inputs"
    judged = [*samples, *(held_out.largest if held_out else ())]
    for sample in judged:
        job.make_callable(sample.owner)
    job.limit_attention_to(judged)
    return samples, held_out, measured_on


def _with_progress(samples: Iterable[Sample]) -> Iterator[Sample]:
    throttle = Throttle()
    for number, sample in enumerate(samples, 1):
        if throttle.is_due():
            _LOG.info("Calibrating on input %d", number)
        yield sample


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
    numbers = {name: getattr(target, name) for name in ("min_sqnr", "min_agreement", "max_drop")}
    for name, value in {**numbers, "max_seconds": max_seconds}.items():
        if value is not None and (not isinstance(value, int | float) or math.isnan(value)):
            raise QuantizationError(f"{name} must be a number or None, not {value!r}")
    if not 0 <= (target.min_agreement or 0) <= 1:
        raise QuantizationError(
            f"min_agreement is a share from 0 to 1, such as 0.98, not {target.min_agreement}"
        )
    if (max_seconds or 0) < 0:
        raise QuantizationError(f"max_seconds cannot be negative, as {max_seconds} is")
