"""Reads an output as scores for classes, and counts the decisions that are float's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._judging.batches import Batch
from jitquant._judging.intervals import GROUPS, Ratio, share_of
from jitquant._judging.outputs import CLASS_KINDS, has_axis, outline
from jitquant._judging.reference import OutputFacts
from jitquant._judging.tasks import Task
from jitquant._reports.scores import Score

_LEAST_PROBABILITY = 1e-9
_ROUNDING = 0.02  # of a sum of probabilities in half precision
_PROOF = 1e-3  # a sum this close to 1 shows a softmax that is spelled in other ops
_DOMINANT_SHARE = 0.7
_TRACKED_CLASSES = 256  # a class that dominates is among the first to appear
_BOX = 4


@dataclass(frozen=True)
class ClassScores:
    """How an output holds its scores."""

    kind: str  # as in OutputFigures
    axis: int | None  # of the classes; None if each element is a yes-or-no decision
    threshold: float = 0.5

    @property
    def task(self) -> str:
        return "binary" if self.axis is None else "classification"

    @property
    def are_logits(self) -> bool:
        return self.kind not in ("probabilities", "odds")

    def fits(self, scores: Tensor) -> bool:
        return self.axis is None or has_axis(scores, self.axis)

    def logits(self, scores: Tensor) -> Tensor:
        """With the classes last."""
        if self.axis is not None:
            scores = scores.movedim(self.axis, -1)
        else:
            scores = torch.stack([torch.zeros_like(scores) if self.are_logits else 1 - scores, scores], -1)
        return scores if self.are_logits else scores.clamp(min=_LEAST_PROBABILITY).log()

    def decisions(self, scores: Tensor) -> Tensor:
        if self.axis is not None:
            return scores.argmax(self.axis)
        least = math.log(self.threshold / (1 - self.threshold)) if self.are_logits else self.threshold
        return (scores > least).long()


def guess_scores(want: Tensor, facts: OutputFacts, batch: Batch, must_decide: bool) -> ClassScores | None:
    """Where the code shows classes. With `must_decide`, wherever they are possible."""
    if facts.kind == "odds":
        # With several a row, they may as well be pixels or the coordinates of a box.
        is_single = want.ndim < 2 or (want.ndim < 4 and want.size(-1) == 1)
        may_decide = must_decide and want.shape[-1:] != (_BOX,)
        return ClassScores("odds", None) if (is_single or may_decide) and _are_probabilities(want) else None
    axis = facts.axis
    if not has_axis(want, axis) or want.size(axis) < 2 or batch.lies_along(want.shape, axis):
        return None
    is_shown = facts.kind in CLASS_KINDS
    if normalized := _normalized_kind(want, axis, _ROUNDING if is_shown else _PROOF):
        return ClassScores(normalized, axis)
    # With more dimensions, a linear layer's output is split into heads.
    if must_decide or facts.kind == "channel_logits" or (facts.kind == "logits" and want.ndim <= 3):
        return ClassScores("channel_logits" if axis == 1 and want.ndim > 2 else "logits", axis)
    return None


def named_scores(want: Tensor, facts: OutputFacts, batch: Batch, task: Task) -> ClassScores:
    """For the tasks classification, binary and segmentation."""
    axis = _class_axis(want, facts, task)
    if task.name == "binary":
        is_pair = want.ndim > 1 and want.size(axis) == 2 and facts.kind != "odds"
        if not is_pair or batch.lies_along(want.shape, axis):
            return _yes_or_no(want, facts, task)
        if task.threshold is not None:
            raise QuantizationError(
                f"a threshold needs one score for each decision, and {outline(want)} has two"
            )
    elif not has_axis(want, axis):
        raise QuantizationError(f"{outline(want)} has no axis {axis} for its classes")
    elif task.name == "segmentation" and (want.size(axis) == 1 or (want.ndim < 4 and task.axis is None)):
        return _yes_or_no(want, facts, task)
    elif want.size(axis) < 2 or (task.axis is None and batch.lies_along(want.shape, axis)):
        raise QuantizationError(
            f"{outline(want)} has one score for each input, and not one for each class: its task may be "
            "binary or ranking"
        )
    return ClassScores(_normalized_kind(want, axis, _ROUNDING) or "logits", axis)


class Decisions:
    """The share that is float's, also apart from a class that takes most of them, such as "no object"."""

    def __init__(self) -> None:
        self.all = Ratio()
        self._columns: dict[int, int] = {}
        self._both_chose: Tensor | None = None  # for each group and tracked class; the last is for the rest

    def add(self, want: Tensor, got: Tensor, samples: Tensor) -> None:
        want, got, samples = torch.broadcast_tensors(want, got, samples)
        agreed = want == got
        self.all.add(samples, agreed)
        if self._both_chose is None:
            self._both_chose = torch.zeros(GROUPS, _TRACKED_CLASSES + 1, dtype=torch.float64)
        classes, places, counts = want[agreed].long().unique(return_inverse=True, return_counts=True)
        for frequent in classes[counts.argsort(descending=True)][
            : _TRACKED_CLASSES - len(self._columns)
        ].tolist():
            self._columns.setdefault(frequent, len(self._columns))
        columns = torch.tensor([self._columns.get(each, -1) for each in classes.tolist()], dtype=torch.long)
        one = torch.ones((), dtype=torch.float64)
        self._both_chose.index_put_((samples[agreed] % GROUPS, columns[places]), one, accumulate=True)

    def scores(self) -> dict[str, Score]:
        agreement = self.all.share()
        if agreement is None:
            return {}
        if self._both_chose is None:
            return {"agreement": agreement}
        dominant = self._both_chose[:, self._both_chose[:, :-1].sum(0).argmax()]
        totals = self.all.totals - dominant
        if dominant.sum() < _DOMINANT_SHARE * agreement.count or not totals.any():
            return {"agreement": agreement}
        # Exact until a group holds several samples.
        samples = round(agreement.samples * int((totals > 0).sum()) / int((self.all.totals > 0).sum()))
        minority = share_of(self.all.hits - dominant, totals, min(samples, int(totals.sum())))
        return {"agreement": agreement} | ({"minority_agreement": minority} if minority else {})


def _class_axis(want: Tensor, facts: OutputFacts, task: Task) -> int:
    if task.axis is not None:
        return task.axis
    if facts.kind in ("probabilities", "channel_logits") or facts.axis != -1:
        return facts.axis if has_axis(want, facts.axis) else -1
    if task.name == "segmentation" and want.ndim > 3:
        return -1 if _normalized_kind(want, -1, _PROOF) else 1
    return 1 if want.ndim > 3 and facts.kind == "values" else -1


def _yes_or_no(want: Tensor, facts: OutputFacts, task: Task) -> ClassScores:
    are_odds = facts.kind in ("odds", "probabilities") or (
        facts.kind == "values" and _are_probabilities(want)
    )
    return ClassScores("odds" if are_odds else "logits", None, task.threshold or 0.5)


def _normalized_kind(want: Tensor, axis: int, tolerance: float) -> str | None:
    if want.nan_to_num().min() >= 0 and (want.sum(axis) - 1).nan_to_num().abs().max() < tolerance:
        return "probabilities"
    return "logits" if want.logsumexp(axis).nan_to_num().abs().max() < tolerance else None


def _are_probabilities(want: Tensor) -> bool:
    low, high = want.nan_to_num().aminmax()
    return bool(low >= 0 and high <= 1)
