"""One call from a float model to the fastest, smallest one that is still accurate."""

from __future__ import annotations

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch.jit import ScriptModule
from torch.jit._fuser import optimized_execution

from jitquant._backend.torch import using_engine
from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core
from jitquant._base.modules import MODES, unwrap, unwrap_callable, wrap, wrap_for_calibration
from jitquant._base.notes import Notes, quietly
from jitquant._files.models import load_model
from jitquant._judging import measure
from jitquant._quantizing import choices as _choices
from jitquant._quantizing import search
from jitquant._quantizing.calibrate import calibrate
from jitquant._quantizing.choices import Choices
from jitquant._quantizing.dropin import explain
from jitquant._quantizing.samples import Signature
from jitquant._reports.recipe import read_recipe
from jitquant._reports.report import Layer, Report

_LOG = logging.getLogger("jitquant")
_TIMING_NOISE = 1.05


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
    min_sqnr: float | None = 12.0,
    metric: Callable[[ScriptModule], float] | None = None,
    max_drop: float | None = None,
    recipe: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> Result:
    """Quantizes each layer in the way that suits it, and measures the result against float.

    `inputs` yields tensors, tuples of arguments or dicts of keyword arguments, and is read once.
    Layers go back to float until the SQNR is `min_sqnr` dB or more, and `metric` (higher is better)
    has dropped by `max_drop` or less. `skip` and `recipe` fix the precision of single layers.
    """
    choices = _choices.from_recipe(read_recipe(recipe)) if recipe is not None else {}
    _check_options(mode, inputs, min_sqnr, metric, max_drop, choices)
    if isinstance(model, str | os.PathLike):
        model = load_model(model)[0]
    module = unwrap_callable(model)

    notes = Notes()
    with using_engine(engine) as engine:
        job = _Job(module, MODES["dynamic" if inputs is None else mode], choices, skip, engine, notes)
        samples = job.calibrate(inputs)
        reference = _in_eval_mode(model if isinstance(model, ScriptModule) else wrap(module))
        judge = search.Judge(reference, samples, min_sqnr, metric, max_drop)
        quantized, sqnr, errors = job.search(judge)
        if samples and sqnr is None and metric is None and min_sqnr is not None:
            notes.add("the model has no float output, so its accuracy was not checked: pass a metric")
        layers = [
            replace(layer, sqnr=errors.get(layer.name)) if layer.kernel else layer
            for layer in explain(quantized)
        ]
        for text in _choices.unmet(job.choices, layers):
            notes.add(text)
        report = _measured(Report(layers, engine, 0, 0, sqnr=sqnr), reference, quantized, samples, notes)
    for text in notes:
        warnings.warn(text, stacklevel=2)
    return Result(quantized, replace(report, warnings=list(notes)), job.qdq_module)


def preview(model: ScriptModule) -> list[Layer]:
    """What `quantize` would do, given inputs that reach every layer."""
    with quietly():
        return [Layer(*row) for row in core.preview(core.prepare_tuned(unwrap(model), MODES["auto"], {}))]


class _Job:
    """One prepared module, converted again from the same statistics for each plan that is tried."""

    def __init__(
        self,
        module: torch._C.ScriptModule,
        mode: int,
        choices: Choices,
        skip: str | Iterable[str],
        engine: str,
        notes: Notes,
    ) -> None:
        _LOG.info("Reading the model")
        self._engine, self._notes = engine, notes
        with notes.from_core():
            self._prepared = core.prepare_tuned(module, mode, choices)
        self._planned = [Layer(*row) for row in core.preview(self._prepared)]
        paths = [path for path, _ in wrap(module).named_modules()] if skip else []
        self.choices = choices | _choices.from_skip(skip, self._planned, paths)
        self._reverted: Choices = {}

    def calibrate(self, inputs: Iterable[Any] | None) -> list[measure.Sample]:
        if inputs is None:
            return []
        precisions = [layer.precision for layer in self._planned] + [
            wish for wish, _ in self.choices.values()
        ]
        has_probes = "static" in precisions
        return calibrate(
            wrap_for_calibration(self._prepared),
            Signature(self._prepared, "forward", self._notes.add).samples(inputs),
            has_probes,
            self._notes,
        )

    def search(self, judge: search.Judge) -> tuple[ScriptModule, float | None, dict[str, float]]:
        """The module, its SQNR, and that of each layer."""
        _LOG.info("Quantizing")
        module = self._convert(self._notes)
        score = judge.score(module)
        if score.passes and not judge.samples:
            return module, None, {}
        trial = core.Trial(self._prepared, self._reverted | self.choices)
        with optimized_execution(False):  # or the last record, which nothing reads, counts as dead code
            errors = search.layer_errors(trial, judge.samples)
        if score.passes:
            return module, score.sqnr, errors

        def passes(names: list[str]) -> bool:
            tried = judge.score(self._convert(Notes(), _too_sensitive(names)))
            search.progress(f"With {len(names)} more layers in float: {tried}")
            return tried.passes

        search.progress(f"The target is missed ({score}), so sensitive layers go back to float")
        ranked = search.rank(
            trial, [name for name in trial.layers if name not in self.choices], errors, judge
        )
        chosen = search.fewest_in_float(ranked, passes)
        self._reverted |= _too_sensitive(ranked if chosen is None else chosen)
        module = self._convert(self._notes)
        score = judge.score(module)
        if chosen is None:
            self._notes.add(
                f"the accuracy target cannot be met ({score}), "
                "even with every layer in float that the recipe leaves open",
            )
        elif len(chosen) == len(trial.layers):
            self._notes.add(
                "the accuracy target cannot be met with any layer quantized, so all stay in float",
            )
        return module, score.sqnr, errors

    def qdq_module(self) -> ScriptModule:
        with using_engine(self._engine):
            return self._convert(Notes(), debug=True)

    def _convert(self, notes: Notes, extra: Choices | None = None, debug: bool = False) -> ScriptModule:
        choices = self._reverted | (extra or {}) | self.choices
        with notes.from_core():
            return wrap(core.convert(self._prepared, MODES["static"], debug, [], choices))


def _too_sensitive(names: Iterable[str]) -> Choices:
    return dict.fromkeys(names, ("float", "it is too sensitive: the accuracy target needs it in float"))


def _check_options(
    mode: str, inputs: object, min_sqnr: object, metric: object, max_drop: object, choices: Choices
) -> None:
    if mode not in MODES:
        raise QuantizationError(f"mode must be 'auto', 'static' or 'dynamic', not {mode!r}")
    if inputs is None and (
        mode == "static" or any(precision == "static" for precision, _ in choices.values())
    ):
        asker = "mode 'static'" if mode == "static" else "the recipe has static layers, and so"
        raise QuantizationError(f"{asker} needs inputs to calibrate on")
    if (metric is None) != (max_drop is None) or not (metric is None or callable(metric)):
        raise QuantizationError(
            "metric, a function of a module, and max_drop, how far it may fall, go together"
        )
    for name, value in (("min_sqnr", min_sqnr), ("max_drop", max_drop)):
        if value is not None and (not isinstance(value, int | float) or math.isnan(value)):
            raise QuantizationError(f"{name} must be a number or None, not {value!r}")


def _in_eval_mode(model: ScriptModule) -> ScriptModule:
    parts: list[Any] = [unwrap(part) for part in model.modules()]
    if not any(part.hasattr("training") and part.getattr("training") for part in parts):
        return model
    return wrap(model._c.__deepcopy__({})).eval()


def _measured(
    report: Report,
    model: ScriptModule,
    quantized: ScriptModule,
    samples: Sequence[measure.Sample],
    notes: Notes,
) -> Report:
    _LOG.info("Measuring size and latency")
    report = replace(
        report, float_bytes=measure.saved_size(model), quantized_bytes=measure.saved_size(quantized)
    )
    if not samples:
        return report
    before, after = measure.latencies([model, quantized], samples)
    if after > _TIMING_NOISE * before:
        notes.add(
            f"the result is slower than float on this machine: {after:.3g} ms against {before:.3g} ms",
        )
    return replace(report, float_latency_ms=before, quantized_latency_ms=after)
