"""Streams the inputs through a prepared module, and keeps a few to measure with."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.jit import ScriptModule

from jitquant._base.errors import QuantizationError, gist
from jitquant._base.notes import Notes
from jitquant._base.trees import copied, tensors_in
from jitquant._judging.measure import Sample, call

_LOG = logging.getLogger("jitquant")
_MOST_KEPT, _MOST_KEPT_BYTES = 16, 64 << 20
_LOGGED_EVERY = 16


def calibrate(
    prepared: ScriptModule, samples: Iterable[Sample], has_probes: bool, notes: Notes
) -> list[Sample]:
    """Returns copies of the first samples. Without probes, only those are read."""
    kept: list[Sample] = []
    poisoned: list[int] = []
    room = _MOST_KEPT_BYTES
    with torch.no_grad():
        for number, sample in enumerate(samples, 1):
            if number % _LOGGED_EVERY == 1:
                _LOG.info("Calibrating on input %d", number)
            output = _run(prepared, sample, number)
            wanted = room > 0 and len(kept) < _MOST_KEPT
            if wanted and _is_poisoned(sample, output):
                poisoned.append(number)
            elif wanted:
                # An iterator may fill one buffer again and again.
                kept.append(Sample(*copied((sample.args, sample.kwargs))))
                room -= sum(tensor.numel() * tensor.element_size() for tensor in _tensors(sample))
            if not has_probes and (room <= 0 or len(kept) == _MOST_KEPT):
                break
    if poisoned and not kept:
        raise QuantizationError("every input holds values that are not finite (NaN or Inf)")
    if poisoned:
        notes.add(
            f"input {poisoned[0]} holds values that are not finite (NaN or Inf); such inputs are not measured"
        )
    if not kept:
        raise QuantizationError(
            "inputs is empty, so there is nothing to calibrate on; pass None to do without"
        )
    return kept


def _tensors(sample: Sample) -> list[Tensor]:
    return tensors_in((sample.args, sample.kwargs))


def _is_poisoned(sample: Sample, output: object) -> bool:
    """Minus infinity is how masks are written, so it counts only if it makes the output NaN."""
    floats = [tensor for tensor in _tensors(sample) if tensor.is_floating_point() and not tensor.is_sparse]
    if all(tensor.isfinite().all() for tensor in floats):
        return False
    results = tensors_in(output)
    return any(tensor.isposinf().any() for tensor in floats) or any(t.isnan().any() for t in floats + results)


def _run(prepared: ScriptModule, sample: Sample, number: int) -> object:
    try:
        return call(prepared, sample)
    except (RuntimeError, torch.jit.Error, TypeError, IndexError, ValueError) as error:
        given = ", ".join(f"{str(t.dtype).removeprefix('torch.')} {list(t.shape)}" for t in _tensors(sample))
        cause = gist(error)
        raise QuantizationError(
            f"the model rejects input {number} ({given or 'no tensors'}): {cause}"
        ) from None
