"""Gives a decoder's step the caches that it made itself, so that their errors count as they do in use."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from jitquant._base.calls import Sample
from jitquant._base.trees import tensors_in
from jitquant._judging.sequences import is_plain, takes_tokens

_ROUNDING = 1e-3  # the caller's float run may have used other kernels than ours


class OwnCaches:
    """The calls were recorded with the float model, so they hold what float returned earlier."""

    def __init__(self) -> None:
        self._latest: dict[str, dict[torch.Size, list[tuple[Tensor, Tensor]]]] = {}

    def record(self, method: str, want: Any, got: Any) -> None:
        self._latest[method] = defaultdict(list)
        for ours, theirs in zip(tensors_in(want), tensors_in(got), strict=False):
            if (
                _may_be_cache(ours)
                and is_plain(theirs)
                and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            ):
                self._latest[method][ours.shape].append((ours, theirs))

    def put_into(self, sample: Sample) -> Sample:
        """The tokens stay float's, so that one changed token does not spoil the later steps."""
        if not takes_tokens(sample):
            return sample
        args, kwargs = tree_map_only(Tensor, self._own, (sample.args, sample.kwargs))
        return replace(sample, args=args, kwargs=kwargs)

    def _own(self, given: Tensor) -> Tensor:
        if not _may_be_cache(given) or given.requires_grad:
            return given
        last_row = (-1,) * (given.ndim - 1)  # a quick test first, as each layer has a cache of this shape
        pairs = (pair for by_shape in self._latest.values() for pair in by_shape.get(given.shape, ()))
        for ours, theirs in pairs:
            if (
                ours.dtype == given.dtype
                and _is_near(ours[last_row], given[last_row])
                and _is_near(ours, given)
            ):
                return theirs
        return given


def _may_be_cache(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_floating_point() and tensor.ndim > 1 and tensor.numel() > 0


def _is_near(first: Tensor, second: Tensor) -> bool:
    return bool(torch.dist(first, second) <= _ROUNDING * first.norm())
