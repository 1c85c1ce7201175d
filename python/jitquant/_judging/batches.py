"""Whether the inputs come in batches, whose rows the float model treats apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._base.trees import tensors_in
from jitquant._judging.reference import Reference


def come_in_batches(reference: Reference, samples: Sequence[Sample]) -> bool:
    """Sequence models may have their batch second. One call of each method is tried for each axis."""
    for axis in (0, 1):
        candidates = {sample.method: sample for sample in reversed(samples) if _size(sample, axis) > 1}
        if any(_is_batch(reference, sample, axis) for sample in candidates.values()):
            return True
    return False


def _size(sample: Sample, axis: int) -> int:
    """Of the first tensor. An axis can be a batch only if another follows, or if it is one of ids."""
    first = next(iter(tensors_in((sample.args, sample.kwargs))), None)
    if (
        first is None
        or first.ndim < 2
        or (axis == 1 and (len(first) == 1 or (first.ndim == 2 and first.is_floating_point())))
    ):
        return 0
    return first.size(axis)


def _is_batch(reference: Reference, sample: Sample, axis: int) -> bool:
    """The last row alone gives what it gives among the others, which a later step in time would not."""
    size = _size(sample, axis)

    def last_row(tensor: Tensor) -> Tensor:
        own = next((dim for dim in (axis, 1 - axis) if tensor.shape[dim : dim + 1] == (size,)), None)
        return tensor if own is None else tensor.narrow(own, size - 1, 1)

    args, kwargs = tree_map_only(Tensor, last_row, (sample.args, sample.kwargs))
    try:
        together = tensors_in(reference.results([sample]))
    except QuantizationError:  # it needs the state that earlier calls leave
        return axis == 0
    try:
        alone = tensors_in(reference.results([replace(sample, args=args, kwargs=kwargs)]))
    except QuantizationError:  # as when it was traced with one batch size
        return axis == 0 and any(tensor.shape[:1] == (size,) for tensor in together)
    return any(_is_last_row(row, whole) for row, whole in zip(alone, together, strict=False))


def _is_last_row(row: Tensor, whole: Tensor) -> bool:
    if row.ndim != whole.ndim or row.layout != torch.strided or not row.numel():
        return False
    axes = [axis for axis in range(row.ndim) if row.size(axis) != whole.size(axis)]
    if len(axes) != 1 or row.size(axes[0]) > whole.size(axes[0]):
        return False
    length = row.size(axes[0])
    want, got = (
        t.to(torch.complex128).nan_to_num(0, 0, 0) for t in (whole.narrow(axes[0], -length, length), row)
    )
    return bool((want - got).norm() <= 1e-2 * want.norm())
