"""Pairs up the rows of outputs whose number or order depends on the data, such as boxes and their scores."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_ROWS = 4096  # the distances take the square of this
_FARTHEST = 0.5  # in standard deviations of a column, on average
_ROUNDS = 16


def match_rows(want: Sequence[Tensor], got: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], float]:
    """The rows that both sides have, of tensors about the same things, and a side's mean number of rows."""
    if _has_batch_axis(want, got):
        parts = [_match([t[i] for t in want], [t[i] for t in got]) for i in range(len(want[0]))]
        ours, theirs, counts = zip(*parts, strict=True)
        return (
            list(map(torch.cat, zip(*ours, strict=True))),
            list(map(torch.cat, zip(*theirs, strict=True))),
            sum(counts),
        )
    return _match(want, got)


def can_match(want: Tensor, got: Tensor) -> bool:
    by_rows = want.shape[1:] == got.shape[1:]
    within_batch = want.shape[:1] == got.shape[:1] and want.shape[2:] == got.shape[2:]
    return want.ndim == got.ndim > 0 and (by_rows or within_batch)


def _has_batch_axis(want: Sequence[Tensor], got: Sequence[Tensor]) -> bool:
    if min(t.ndim for t in want) < 2 or not len(want[0]) == len(got[0]) > 0:
        return False
    if len({t.size(1) for t in want}) > 1 or len({t.size(1) for t in got}) > 1:
        return False
    return want[0].size(1) != got[0].size(1) or any(t.ndim > 2 or not t.is_floating_point() for t in want)


def _match(want: Sequence[Tensor], got: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], float]:
    ours, theirs = (
        torch.cat([t[:_MOST_ROWS].unsqueeze(-1).flatten(1).double().nan_to_num(0, 0, 0) for t in side], 1)
        for side in (want, got)
    )
    rows = columns = torch.zeros(0, dtype=torch.long)
    if ours.numel() and theirs.numel():
        scale = torch.maximum(ours.std(0, correction=0), 0.1 * ours.abs().mean(0)).clamp(min=1e-12)
        distances = torch.cdist(ours / scale, theirs / scale) / ours.size(1) ** 0.5
        rows, columns = _pairs(distances)
    return [t[rows] for t in want], [t[columns] for t in got], (len(ours) + len(theirs)) / 2


def _pairs(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Rows that are each other's nearest, again and again among those that are left."""
    ours, theirs = torch.arange(distances.size(0)), torch.arange(distances.size(1))
    distances = distances + 1e-7 * (ours[:, None] - theirs).abs()  # equal rows pair up in order
    found = []
    for _ in range(_ROUNDS):
        least, nearest = distances.min(1)
        rows = ours[(distances.argmin(0)[nearest] == ours) & (least < _FARTHEST)]
        found.append(torch.stack([rows, nearest[rows]]))
        if not len(rows):
            break
        distances[rows] = torch.inf
        distances[:, nearest[rows]] = torch.inf
    pairs = torch.cat(found, 1)
    return pairs[0], pairs[1]
