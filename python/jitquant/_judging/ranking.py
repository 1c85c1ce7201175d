"""The rank correlation of candidates' scores with float's, and whether the best stays the best."""

from __future__ import annotations

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._judging.batches import Batch
from jitquant._judging.intervals import Ratio
from jitquant._judging.outputs import has_axis, outline
from jitquant._judging.tasks import Task
from jitquant._reports.scores import Score


class Rankings:
    """A call scores the candidates of one query, or holds a row of them for each query."""

    def __init__(self, task: Task) -> None:
        self._axis = task.axis
        self._correlation, self._best = Ratio(), Ratio()

    def add(self, want: Tensor, got: Tensor, batch: Batch) -> None:
        if want.numel() < 2:  # a lone candidate has no rank
            return
        axis = self._candidate_axis(want)
        want, got = want.movedim(axis, -1), got.movedim(axis, -1)
        samples = batch.samples_of(want.shape[:-1]).expand(want.shape[:-1]).flatten()
        want, got = (side.reshape(-1, side.size(-1)).nan_to_num(-torch.inf) for side in (want, got))
        has_order = want.amax(1) > want.amin(1)
        want, got, samples = want[has_order], got[has_order], samples[has_order]
        self._best.add(samples, want.gather(1, got.argmax(1, True))[:, 0] == want.amax(1))
        spearman = torch.cosine_similarity(_centred_ranks(want), _centred_ranks(got))
        self._correlation.add(samples, spearman.clamp(-1, 1))

    def scores(self) -> dict[str, Score]:
        found = {"rank_correlation": self._correlation.mean(), "best_kept": self._best.share()}
        return {name: score for name, score in found.items() if score}

    def _candidate_axis(self, want: Tensor) -> int:
        if self._axis is not None:
            if not has_axis(want, self._axis):
                raise QuantizationError(f"{outline(want)} has no axis {self._axis} for its candidates")
            return self._axis
        if want.ndim == 2 and want.size(1) == 2 and len(want) > 2:
            raise QuantizationError(
                f"{outline(want)} may hold two classes for each candidate, or two candidates for each "
                "query: give the axis of the candidates"
            )
        return max(axis for axis, size in enumerate(want.shape) if size > 1)


def _centred_ranks(rows: Tensor) -> Tensor:
    """Equal scores share the mean of their ranks."""
    rows = rows.contiguous()
    ordered = rows.sort(1).values
    doubled = torch.searchsorted(ordered, rows) + torch.searchsorted(ordered, rows, right=True)
    return (doubled - rows.size(1)).double()
