"""A KV cache repeats all its rows in each step, so storing or comparing it whole has quadratic cost."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from jitquant._judging.sequences import is_plain

_LEAST_ELEMENTS = 1 << 14  # with fewer, the old rows cost less than finding them


class Appended(NamedTuple):
    axis: int
    start: int

    def rows_of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(self.axis, self.start, tensor.size(self.axis) - self.start)


def appended_to(old: object, new: Tensor) -> Appended | None:
    """Where the new rows begin, if `new` is a large float tensor that starts with all of `old`."""
    if not (isinstance(old, Tensor) and is_plain(old) and is_plain(new) and new.is_floating_point()):
        return None
    if old.numel() < _LEAST_ELEMENTS or (old.dtype, old.ndim) != (new.dtype, new.ndim):
        return None
    axes = [axis for axis in range(new.ndim) if old.size(axis) != new.size(axis)]
    if len(axes) != 1 or new.size(axes[0]) < old.size(axes[0]):
        return None
    found = Appended(axes[0], old.size(axes[0]))
    return found if torch.equal(new.narrow(found.axis, 0, found.start), old) else None
