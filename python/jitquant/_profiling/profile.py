"""`jitquant.profile`."""

from __future__ import annotations

import logging
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.jit import ScriptModule

from jitquant._backend import native
from jitquant._backend.torch import using_engine
from jitquant._base.calls import Sample, public_methods
from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core
from jitquant._base.modules import unwrap, wrap
from jitquant._base.notes import Notes
from jitquant._files.models import load_model
from jitquant._judging import measure
from jitquant._judging.reference import Reference
from jitquant._profiling.reasons import is_kernel, why_outside
from jitquant._profiling.timing import TimedOp, time_ops
from jitquant._quantizing.signature import read_samples
from jitquant._reports.profile import LayerTime, MethodTime, NotFused, OpTime, Profile
from jitquant._reports.report import Layer, layers_from

_LOG = logging.getLogger("jitquant")
_SAMPLES_OF_A_METHOD = 8
_COSTLY_SHARE = 0.01
_NO_NAMES = (
    "the file does not record which layer each op belongs to, as it is from an older jitquant or from "
    "jitquant.passes: quantize the model again to see the layers"
)
_Key = TypeVar("_Key", bound=Hashable)


def profile(
    model: ScriptModule | str | os.PathLike[str], inputs: Iterable[Any], *, engine: str | None = None
) -> Profile:
    """Measures the time of each layer and op of a float or quantized model, under the model's own names.

    `inputs` takes the forms that `quantize` takes, and the first eight calls of each method are timed.
    `engine` selects torch's quantized kernels for a model that is given as a path.
    """
    notes = Notes()
    with using_engine(engine) as engine:
        if isinstance(model, str | os.PathLike):
            model = load_model(model)[0]
        module = model if isinstance(model, ScriptModule) else wrap(unwrap(model))
        samples = read_samples(module._c, inputs, notes.add)
        # A stream may be a whole data set, which need not be decoded unless it can call other methods.
        only_forward = [name for name in public_methods(module._c) if "." not in name] == ["forward"]
        found = profile_of(module, samples, engine, only_forward and not isinstance(inputs, Sequence))
    found = replace(found, warnings=[*notes, *found.warnings])
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)
    return found


def profile_of(module: ScriptModule, stream: Iterable[Sample], engine: str, only_forward: bool) -> Profile:
    """`engine` is the one in force. With `only_forward`, the stream is read no further than is needed."""
    samples, counts = _first_samples(stream, only_forward)
    reference = Reference(module, dict.fromkeys(sample.owner for sample in samples if sample.owner))
    _LOG.info("Timing each op")
    ops, between, samples = time_ops(reference, samples, counts)
    _LOG.info("Timing whole calls")
    latencies = measure.latencies([reference.module], samples, reference.differentiates)

    is_ours = module._c.hasattr("_jitquant_report")
    layers = {layer.name: layer for layer in layers_from(core.explain(module._c))} if is_ours else {}
    is_native = native.is_needed_by(module) or any(op.op.startswith(native.KERNEL_PREFIX) for op in ops)
    is_float = not any(map(is_kernel, ops)) and all(layer.precision == "float" for layer in layers.values())
    backend = "native" if is_native else "float" if is_float else "torch"
    lacks_names = is_ours and not module._c.hasattr("_jitquant_origins")

    total = sum(op.ms for op in ops) + between
    methods = [MethodTime(name, count, latencies[name][0]) for name, count in counts.items()]
    return Profile(
        backend=backend,
        engine=engine if backend == "torch" else "",
        isa=native.isa() if is_native else "",
        cpu=measure.cpu_name(),
        threads=torch.get_num_threads(),
        latency_ms=sum(method.latency_ms * method.calls for method in methods) / counts.total(),
        timed_ms=total,
        between_ops_ms=between,
        share_outside_kernels=None if backend == "float" else (_outside(ops) + between) / total,
        methods=methods,
        layers=[_layer_time(group, layers, total) for group in _grouped(ops, lambda op: op.name).values()],
        ops=_by_kind(ops, total),
        not_fused=[] if backend == "float" else _not_fused(ops, layers, is_native, total),
        warnings=[_NO_NAMES] if lacks_names else [],
    )


def _first_samples(stream: Iterable[Sample], only_forward: bool) -> tuple[list[Sample], Counter[str]]:
    """The calls to time, in their order, and how often each method is called."""
    samples: list[Sample] = []
    counts: Counter[str] = Counter()
    for sample in stream:
        counts[sample.method] += 1
        if counts[sample.method] <= _SAMPLES_OF_A_METHOD:
            samples.append(sample.copy())
        if only_forward and counts == {"forward": _SAMPLES_OF_A_METHOD}:
            break
    if not samples:
        raise QuantizationError("inputs is empty, so there is nothing to time")
    return samples, counts


def _grouped(ops: Iterable[TimedOp], key: Callable[[TimedOp], _Key]) -> dict[_Key, list[TimedOp]]:
    groups: dict[_Key, list[TimedOp]] = {}
    for op in ops:
        groups.setdefault(key(op), []).append(op)
    return groups


def _spent(ops: Iterable[TimedOp]) -> float:
    return sum(op.ms for op in ops)


def _outside(ops: Iterable[TimedOp]) -> float:
    return _spent(op for op in ops if not is_kernel(op))


def _by_kind(ops: Sequence[TimedOp], total: float) -> list[OpTime]:
    kinds = [
        OpTime(kind, sum(op.calls for op in group), _spent(group), _spent(group) / total, _outside(group))
        for kind, group in _grouped(ops, lambda op: op.op).items()
    ]
    return sorted(kinds, key=lambda kind: -kind.ms)


def _layer_time(ops: Sequence[TimedOp], layers: Mapping[str, Layer], total: float) -> LayerTime:
    names = list(dict.fromkeys(name for op in ops for name in op.layers))
    return LayerTime(
        name=ops[0].name,
        layers=names,
        precision=layers[names[0]].precision if names and names[0] in layers else "",
        result=max(ops, key=lambda op: op.ms).result,
        ms=_spent(ops),
        share=_spent(ops) / total,
        ms_outside_kernels=_outside(ops),
        ops=_by_kind(ops, total),
    )


def _not_fused(
    ops: Sequence[TimedOp], layers: Mapping[str, Layer], is_native: bool, total: float
) -> list[NotFused]:
    outside = sorted((op for op in ops if not is_kernel(op)), key=lambda op: -op.ms)
    groups = _grouped(outside, lambda op: (op.op, why_outside(op, layers, is_native)))
    entries = [
        NotFused(*key, list(dict.fromkeys(op.name for op in group)), _spent(group), _spent(group) / total)
        for key, group in groups.items()
    ]
    return sorted((entry for entry in entries if entry.share >= _COSTLY_SHARE), key=lambda entry: -entry.ms)
