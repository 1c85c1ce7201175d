"""Keeps the calls of a stream on which a module is farthest from float."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from typing import Any

import torch

from jitquant._base.calls import Sample
from jitquant._judging.outputs import leaves

_KEPT = 4  # of each method


class WorstCalls:
    def __init__(self) -> None:
        self._heaps: dict[str, list[tuple[float, int, Sample]]] = defaultdict(list)
        self._count = 0

    def add(self, sample: Sample, want: Any, got: Any) -> None:
        self._count += 1
        found = leaves(got)
        error = max((_relative_error(leaf, found.get(at)) for at, leaf in leaves(want).items()), default=0)
        heap = self._heaps[sample.method]
        (heapq.heappush if len(heap) < _KEPT else heapq.heappushpop)(heap, (error, -self._count, sample))

    @property
    def samples(self) -> list[Sample]:
        return [sample for heap in self._heaps.values() for *_, sample in heap]


def _relative_error(want: Any, got: Any) -> float:
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        return float(type(want) is not type(got) or want != got)
    if want.shape != got.shape:
        return math.inf
    want, got = (side.double().nan_to_num(0, 0, 0) for side in (want, got))
    return float((want - got).norm() / want.norm().clamp(min=1e-30))
