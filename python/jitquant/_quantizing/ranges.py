"""The calibrated range of each static layer's input: kept in the result, and checked on other inputs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.jit import ScriptModule

from jitquant._backend import native
from jitquant._backend.choice import Backend
from jitquant._base.calls import Sample
from jitquant._base.notes import Notes
from jitquant._quantizing.job import Job
from jitquant._reports import text
from jitquant._reports.recipe import check_format
from jitquant._reports.report import Layer

_ATTRIBUTE, _FORMAT, _VERSION = "_jitquant_ranges", "jitquant-ranges", 1
# More inputs always bring some larger values, and clipping a few of those is by design.
_WIDER = 1.5


def store_ranges(result: ScriptModule, job: Job, layers: Sequence[Layer]) -> None:
    static = {layer.name for layer in layers if layer.precision == "static" and layer.weight_bytes}
    if static:
        ranges = {
            name: [float(f"{end:.4g}") for end in ends]
            for name, ends in job.input_ranges().items()
            if name in static
        }
        document = json.dumps({"format": _FORMAT, "version": _VERSION, "layers": ranges})
        result._c._register_attribute(_ATTRIBUTE, torch._C.StringType.get(), document)


def out_of_range(
    model: ScriptModule, result: ScriptModule, keep: Iterable[str], samples: Iterable[Sample]
) -> dict[str, float]:
    """How many times its calibrated range each layer's input needs, where that is much more.

    Empty for a file that holds no ranges, as those of other tools and of earlier releases.
    """
    if not result._c.hasattr(_ATTRIBUTE):
        return {}
    document = json.loads(result._c.getattr(_ATTRIBUTE))
    calibrated = check_format(document, _FORMAT, _VERSION, "the table of ranges")["layers"]
    backend = Backend("native" if native.is_needed_by(result) else "torch")
    job = Job(model, "auto", backend, {}, [], keep, True, Notes())
    job.calibrate(samples)
    seen, factors = job.input_ranges(), {}
    for name in (layer.name for layer in job.planned if layer.name in calibrated and layer.name in seen):
        low, high = min(calibrated[name][0], 0), max(calibrated[name][1], 0)
        needed = max(seen[name][1], high) - min(seen[name][0], low)
        if needed > _WIDER * (high - low):
            factors[name] = needed / max(high - low, 1e-9)
    return factors


def describe_excess(factors: Mapping[str, float]) -> str:
    names = [f"{name} ({factor:.3g}x)" for name, factor in factors.items()]
    return (
        f"these inputs take {text.some(names, 6)} beyond the calibrated range, so their values are clipped: "
        "check the preprocessing, or calibrate on inputs like these"
    )
