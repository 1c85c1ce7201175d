"""The cosine similarity of embeddings with float's, and the nearest neighbours that they keep."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._judging.batches import Batch
from jitquant._judging.intervals import Ratio
from jitquant._judging.outputs import has_axis, outline
from jitquant._judging.tasks import Task
from jitquant._reports.scores import Score

_POOL = 1024  # neighbours are sought among so many vectors, which bounds time and memory
_LEAST_POOL = 3  # of two vectors, each is the other's nearest whatever they hold
_TIE = 1e-6


class Embeddings:
    def __init__(self, task: Task) -> None:
        self._axis = task.axis
        self._cosine, self._kept = Ratio(), Ratio()
        self._pool = torch.zeros(0)  # float's unit vectors, then the other side's
        self._samples = torch.zeros(0, dtype=torch.long)  # of the vectors at its end that are not yet counted

    def add(self, want: Tensor, got: Tensor, batch: Batch) -> None:
        axis = (1 if want.ndim > 3 else -1) if self._axis is None else self._axis
        if not has_axis(want, axis) or want.size(axis) < 2:
            raise QuantizationError(f"{outline(want)} holds no vectors along its axis {axis}")
        if self._pool.numel() and self._pool.size(2) != want.size(axis):
            raise QuantizationError(
                f"its vectors have {self._pool.size(2)} features in one call and {want.size(axis)} in "
                "another: give the axis of the features"
            )
        pair = torch.stack([want.movedim(axis, -1), got.movedim(axis, -1)])
        samples = batch.samples_of(pair.shape[1:-1]).expand(pair.shape[1:-1]).flatten()
        pair = pair.reshape(2, -1, pair.size(-1))
        usable = pair[0].isfinite().all(1) & pair[0].ne(0).any(1)  # padding has no direction
        pair, samples = torch.nn.functional.normalize(pair[:, usable].nan_to_num(), dim=2), samples[usable]
        self._cosine.add(samples, pair.prod(0).sum(1).clamp(-1, 1))
        while len(samples):
            room = _POOL - len(self._samples)
            self._pool = torch.cat([self._pool, pair[:, :room].float()], 1)[:, -_POOL:]
            self._samples = torch.cat([self._samples, samples[:room]])
            pair, samples = pair[:, room:], samples[room:]
            if len(self._samples) == _POOL:
                self._count_neighbours(self._kept)
                self._samples = self._samples[:0]

    def scores(self) -> dict[str, Score]:
        kept = copy.deepcopy(self._kept)
        if len(self._samples) and self._pool.size(1) >= _LEAST_POOL:
            self._count_neighbours(kept)
        found = {"cosine": self._cosine.mean(), "neighbours_kept": kept.share()}
        return {name: score for name, score in found.items() if score}

    def _count_neighbours(self, kept: Ratio) -> None:
        count = len(self._samples)
        similarities = self._pool[:, -count:] @ self._pool.mT
        similarities.diagonal(self._pool.size(1) - count, 1, 2).fill_(-torch.inf)
        ours, theirs = similarities
        kept.add(self._samples, ours.gather(1, theirs.argmax(1, True))[:, 0] >= ours.amax(1) - _TIE)
