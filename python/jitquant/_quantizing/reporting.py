"""The report of a result, and the warnings that follow from its figures."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.jit import ScriptModule

from jitquant._base.calls import public_methods, submodules
from jitquant._base.notes import Notes
from jitquant._base.state import attributes
from jitquant._judging import measure
from jitquant._judging.evidence import caveats
from jitquant._judging.judge import Judge, Verdict
from jitquant._judging.summary import summarize
from jitquant._judging.target import Target
from jitquant._reports import text
from jitquant._reports.repeats import is_tracers_copy, split_repeats
from jitquant._reports.report import Layer, MethodFigures, Report

_LOG = logging.getLogger("jitquant")
_TIMING_NOISE = 1.05
_RUINED = 2  # times the error that the default target allows
_LEAST_SHRINKING, _LEAST_SPEEDUP = 1.33, 1.2
_LITTLE_SPEEDUP, _LEAST_TIMED_MS = 1.5, 1.0
_TRY_NATIVE = '; try backend="native" (--backend native), whose kernels fuse more and are mostly faster'


def make_report(
    model: ScriptModule,
    result: ScriptModule,
    layers: list[Layer],
    engine: str,
    judge: Judge,
    verdict: Verdict,
) -> Report:
    _LOG.info("Measuring size and latency")
    sizes = measure.saved_size(judge.reference.module), measure.saved_size(result)
    listed, repeated = split_repeats(layers, [method.name for method in verdict.methods])
    timed = judge.samples if verdict.methods and verdict.ran else []
    return replace(
        summarize(judge.reference, result, timed, verdict.methods, engine, sizes),
        layers=listed,
        repeated_layers=repeated,
        float_metric=judge.float_metric,
        quantized_metric=verdict.metric,
        target_met=verdict.load <= 1 and not judge.target.unmeasured(verdict.methods),
        depends_on_batch=any(layer.precision == "dynamic" for layer in layers),
        dropped=_dropped(model._c, result._c),
    )


def note_accuracy(report: Report, target: Target, verdict: Verdict, out_of_time: bool, notes: Notes) -> None:
    stepped = [layer for layer in report.layers if layer.stepped_from]
    if reason := target.unmeasured(verdict.methods):
        notes.add(f"the accuracy target cannot be met, as it cannot be measured: {reason}")
    elif verdict.load > 1 and out_of_time:
        notes.add(f"the accuracy target was not met ({verdict}) when max_seconds ran out")
    elif verdict.load > 1:
        notes.add(
            f"the accuracy target cannot be met ({verdict}), even with every layer in float that the "
            "recipe leaves open"
        )
    elif Target(slack=target.slack).load(_without_targets(verdict.methods)) > _RUINED:
        notes.add(f"the result is far from float ({verdict}), by the standards of the default target")
    elif stepped and all(layer.precision == "float" for layer in report.layers):
        notes.add("the accuracy target cannot be met with any layer quantized, so all stay in float")
    if verdict.methods:
        _note_unchecked(report, notes)
    for caveat in caveats(verdict.methods, target):
        notes.add(caveat)


def note_worth(report: Report, batched: bool, notes: Notes, suggests_native: bool = True) -> None:
    """An export cannot use the native backend, so it does not suggest that."""
    if batched and report.depends_on_batch:
        names = text.some([layer.name for layer in report.layers if layer.precision == "dynamic"])
        notes.add(
            f"the inputs come in batches, and in {names} one range serves a whole batch, so a row's "
            "result depends a little on the others"
        )
    before, after = report.float_latency_ms, report.quantized_latency_ms
    if before is None or after is None:
        return
    hint = _TRY_NATIVE if report.backend == "torch" and suggests_native else ""
    times = f"{after:.3g} ms against {before:.3g} ms"
    is_slower = after > _TIMING_NOISE * before
    if is_slower:
        notes.add(f"the result is slower than float on this machine: {times}{hint}")
    if report.float_bytes < _LEAST_SHRINKING * report.quantized_bytes and before < _LEAST_SPEEDUP * after:
        size = text.gain(report.float_bytes, report.quantized_bytes, "smaller", "larger")
        notes.add(
            f"the result is not worth deploying: it is {size} than float and "
            f"{text.gain(before, after, 'faster', 'slower')}{'' if is_slower else hint}"
        )
    elif hint and not is_slower and _LEAST_TIMED_MS <= before < _LITTLE_SPEEDUP * after:
        notes.add(f"the default backend gains little on this machine: {times} in float{hint}")


def _without_targets(methods: Sequence[MethodFigures]) -> list[MethodFigures]:
    return [
        replace(method, outputs=[replace(output, task_target=None) for output in method.outputs])
        for method in methods
    ]


def _note_unchecked(report: Report, notes: Notes) -> None:
    called = {method.name for method in report.methods}
    quantized = dict.fromkeys(layer.method for layer in report.layers if layer.precision != "float")
    if unchecked := [method for method in quantized if method not in called]:
        notes.add(
            f"no input called {text.some(unchecked, 8)}, so the result is unchecked there: pass "
            f"jitquant.Call({unchecked[0]!r}, ...), or --call on the command line"
        )
    for method in report.methods:
        blank = [output for output in method.outputs if output.sqnr is None and output.agreement is None]
        if method.name in quantized and len(blank) == len(method.outputs) and (blank or len(called) == 1):
            notes.add(
                f"the accuracy of {method.name} was not checked: on these inputs it gave nothing to compare"
            )


def _dropped(model: Any, result: Any) -> list[str]:
    def interface(module: Any) -> Sequence[str]:
        slots = (
            slot
            for slot in attributes(module)
            if not slot.is_parameter and not slot.name.startswith("_") and slot.name != "training"
        )
        return [*public_methods(module), *(f"{slot.module_path}.{slot.name}".lstrip(".") for slot in slots)]

    kept = {*interface(result), *submodules(result)}
    return [name for name in interface(model) if name not in kept and not is_tracers_copy(name)]
