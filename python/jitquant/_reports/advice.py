"""What to try next, from the figures of a report and of its result's profile."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jitquant._reports import text
from jitquant._reports.profile import Profile
from jitquant._reports.report import Layer, Report

_NOTABLE_SHARE = 0.05  # of the time
_DOMINANT_ERROR = 6  # dB below every other layer, which is twice their amplitude
_WIDE_INTERVAL = 0.05
_MOSTLY = 0.8  # of the weights
_CACHED_ATTENTION = "jitquant::cached_attention"


@dataclass(frozen=True)
class Step:
    action: str
    reason: str
    flags: str = ""  # what to add to the command


def what_to_try(report: Report, profile: Profile | None) -> list[Step]:
    """Accuracy first, and then speed and size."""
    steps = [*_for_evidence(report), *_for_accuracy(report, profile)]
    if report.target_met is not False:
        steps += [*_for_speed(report, profile), *_for_size(report)]
    if report.methods and report.target_met:
        steps.append(
            Step(
                "Measure it where it will run.",
                "Speed depends on the CPU and the threads. Use inputs that calibration did not see.",
                "jitquant compare FLOAT QUANTIZED --inputs PATH",
            )
        )
    return steps


def _for_evidence(report: Report) -> Iterator[Step]:
    if not report.methods:
        yield Step(
            "Give sample inputs.",
            "Without them no convolution is quantized, and neither accuracy nor speed is measured.",
            "--inputs PATH",
        )
        return
    outputs = [output for method in report.methods for output in method.outputs]
    if not any(output.has_named_task for output in outputs):
        guess = next((output.task for output in outputs if output.is_guessed), "")
        yield Step(
            "Name the task.",
            f"The outputs were judged as {f'{guess}, which is a guess' if guess else 'plain values'}. "
            "With a task, the report and the search use that task's own measure.",
            f"--task {guess or 'NAME'}",
        )
    low, high = report.agreement_interval or (0, 0)
    if high - low >= _WIDE_INTERVAL:
        yield Step(
            "Judge it on more samples.",
            f"From {report.decisions:,} decisions, the share that is kept can be anywhere from "
            f"{text.percent(low)} to {text.percent(high)}.",
            "--validation PATH",
        )


def _for_accuracy(report: Report, profile: Profile | None) -> Iterator[Step]:
    if not report.methods:
        return
    if not report.target_met:
        yield Step(
            "Find out why the target is not met.",
            "Check that the inputs are typical and preprocessed as in production, that no recipe fixes a "
            "harmful layer, and that --max-seconds did not end the search.",
        )
    errors = sorted((layer.sqnr, layer.name) for layer in report.layers if layer.sqnr is not None)
    if len(errors) > 2 and errors[0][0] + _DOMINANT_ERROR <= errors[1][0]:
        (sqnr, name), (following, _) = errors[:2]
        cost = f" It takes {text.percent(_share_of([name], profile))} of the time." if profile else ""
        yield Step(
            f"For more accuracy, leave {name} in float.",
            f"Its own SQNR is {text.decibels(sqnr)}, and the next lowest {text.decibels(following)}.{cost}",
            f"--skip {shlex.quote(name)}",
        )


def _for_speed(report: Report, profile: Profile | None) -> Iterator[Step]:
    if report.backend == "torch":
        outside = profile.share_outside_kernels if profile else None
        found = f"{text.percent(outside)} of the time is outside torch's int8 kernels. " if outside else ""
        yield Step(
            "Try the native backend, if its runtime can ship with the model.",
            f"{found}The native kernels take in the norms, activations and sums around a layer.",
            "--backend native",
        )
    if not profile:
        return
    stepped = [layer.name for layer in report.layers if layer.stepped_from]
    if (share := _share_of(stepped, profile)) >= _NOTABLE_SHARE:
        yield Step(
            "Loosen the accuracy target, if the task allows it.",
            f"To meet it, {text.some(stepped, 1)} stepped down to slower precisions, which take "
            f"{text.percent(share)} of the time.",
        )
    cached = sum(op.share for op in profile.ops if op.op == _CACHED_ATTENTION)
    if cached >= _NOTABLE_SHARE and not report.cache_in_place:
        yield Step(
            "Let the KV cache grow in place.",
            f"Attention, which copies the cache at each step, takes {text.percent(cached)} of the time.",
            "--cache-in-place",
        )
    # The native runtime runs float layers too, so there they are not among the ops outside the kernels.
    in_float = [layer for layer in report.layers if layer.precision == "float" and not layer.stepped_from]
    for reason in dict.fromkeys(layer.reason for layer in in_float if layer.weight_bytes):
        names = [layer.name for layer in in_float if layer.reason == reason]
        if report.backend == "native" and (share := _share_of(names, profile)) >= _NOTABLE_SHARE:
            yield Step(
                f"Look at {text.some(names, 1)}.",
                f"That is {text.percent(share)} of the time, in float: {reason}.",
            )
    for entry in profile.not_fused[:2]:
        if entry.share >= _NOTABLE_SHARE and not set(entry.names) <= set(stepped):
            yield Step(
                f"Look at {entry.op}, which takes {text.percent(entry.share)} of the time.",
                f"In {text.some(entry.names, 1)}, it runs outside the backend's kernels: {entry.reason}.",
            )


def _for_size(report: Report) -> Iterator[Step]:
    def is_8_bit_linear(layer: Layer) -> bool:
        return layer.op == "aten::linear" and layer.precision in ("static", "per_row")

    total = sum(layer.weight_bytes for layer in report.layers)
    linear = sum(layer.weight_bytes for layer in report.layers if is_8_bit_linear(layer))
    if report.backend == "native" and total and linear >= _MOSTLY * total:
        yield Step(
            "For a smaller file, try 4-bit weights.",
            f"Linear layers with 8 bits have {linear / total:.0%} of the weights. It costs accuracy.",
            "--weight-bits 4",
        )


def _share_of(names: Sequence[str], profile: Profile) -> float:
    wanted = set(names)
    return sum(entry.share for entry in profile.layers if wanted.intersection(entry.layers))
