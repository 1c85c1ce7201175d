"""Whether the inputs come in batches, whose rows the float model treats apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._base.trees import tensors_in
from jitquant._judging.reference import Reference


@dataclass(frozen=True)
class Batch:
    """The samples that one call holds."""

    first: int = 0  # the number of the first, among those of its method
    size: int = 1
    axis: int = 0
    leading: int = 0  # the length of the first input, which may be a batch even if that was not proved

    @classmethod
    def of(cls, sample: Sample, axis: int | None, first: int = 0) -> Batch:
        """`axis` is from `batch_axis`."""
        given = next(iter(tensors_in((sample.args, sample.kwargs))), None)
        leading = 0
        if given is not None and (given.ndim > 1 or (given.ndim == 1 and not given.is_floating_point())):
            leading = given.size(0)
        return cls(first, 1 if axis is None else max(_size(sample, axis), 1), axis or 0, leading)

    def samples_of(self, shape: Sequence[int]) -> Tensor:
        """The sample that each element of such a tensor belongs to, in a shape that broadcasts to it."""
        for axis in (self.axis, 0):
            if tuple(shape[axis : axis + 1]) == (self.size,):
                return torch.arange(self.first, self.first + self.size).view(
                    -1, *[1] * len(shape[axis + 1 :])
                )
        return torch.tensor(self.first)

    def lies_along(self, shape: Sequence[int], axis: int) -> bool:
        """Whether that axis of an output runs across the batch."""
        axis %= len(shape)
        if len(shape) == 1:  # it may be flattened
            return any(rows > 1 and shape[0] % rows == 0 for rows in (self.size, self.leading))
        if axis == 0:
            return shape[0] in (self.size, self.leading)
        return shape[axis] == self.size and self.size not in (*shape[:axis], *shape[axis + 1 :])


def batch_axis(reference: Reference, samples: Sequence[Sample]) -> int | None:
    """Of the first input, if any. Sequence models may have it second. One call of each method is tried."""
    for axis in (0, 1):
        candidates = {sample.method: sample for sample in reversed(samples) if _size(sample, axis) > 1}
        if any(_is_batch(reference, sample, axis) for sample in candidates.values()):
            return axis
    return None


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
