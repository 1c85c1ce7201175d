"""How near one output is to float's, over all the calls so far."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitquant._judging.batches import Batch
from jitquant._judging.classes import ClassScores, Decisions, guess_scores, named_scores
from jitquant._judging.detection import Detections
from jitquant._judging.embedding import Embeddings
from jitquant._judging.image import Pictures
from jitquant._judging.ranking import Rankings
from jitquant._judging.reference import OutputFacts
from jitquant._judging.segmentation import Masks
from jitquant._judging.sequences import Choice, Sequences
from jitquant._judging.signal import Signal, unmasked
from jitquant._judging.tasks import CLASS_TASKS, TASKS, Task
from jitquant._reports.report import OutputFigures
from jitquant._reports.scores import Score, main_measure

_MEASURED_APART: dict[str, type[Embeddings | Rankings | Pictures]] = {
    "embedding": Embeddings,
    "ranking": Rankings,
    "image": Pictures,
}
_DECIDING_TASKS = (*CLASS_TASKS, "segmentation")


class OutputTally:
    def __init__(self, facts: OutputFacts, task: Task | None = None, must_decide: bool = False) -> None:
        """Without a task, `must_decide` takes a float output for class scores wherever it could be."""
        self._facts, self._task, self._must_decide = facts, task, must_decide
        self._name = task.name if task else ""
        self._kind: str | None = None
        self._class_scores: ClassScores | None = None
        self._signal, self._shiftless = Signal(), Signal()
        self._decisions = Decisions()
        self._divergence = self._distributions = 0.0
        self._masks = Masks() if self._name == "segmentation" else None
        self._own = _MEASURED_APART[task.name](task) if task and task.name in _MEASURED_APART else None
        self.detections: Detections | None = None  # of all the outputs that make up a detector's result
        self.sequences = Sequences()

    @property
    def is_signal(self) -> bool:
        """Whether integers are values, as pixels and PCM samples are, and no labels."""
        return self._name in (*_MEASURED_APART, "audio")

    @property
    def has_fixed_order(self) -> bool:
        """Whether its task compares element by element, even if the code sorts or filters on the way."""
        return self.is_signal or self._masks is not None

    def add_floats(self, want: Tensor, got: Tensor, batch: Batch) -> Choice | None:
        """Returns the last decision of each row, if it is one among classes."""
        if not want.numel():
            return None
        want, got = want.double(), got.double()
        valid = unmasked(want, got)
        self._signal.add(want, got, valid)
        if self._kind is None:
            self._class_scores = self._read(want, batch)
            self._kind = self._class_scores.kind if self._class_scores else "values"
        if self._own:
            self._own.add(want, got, batch)
        scores = self._class_scores
        if scores is None or not scores.fits(want):
            return None
        if not self._task and scores.axis is not None and batch.lies_along(want.shape, scores.axis):
            return None
        return self._add_scores(want, got, valid, scores, batch)

    def add_labels(self, want: Tensor, got: Tensor, batch: Batch) -> None:
        self._kind = self._kind or "labels"
        if want.numel():
            self._add_decisions(want, got, batch.samples_of(want.shape))

    def add_sequence(self, want: Sequence[Any], got: Sequence[Any], batch: Batch) -> None:
        """Such as tokens, of which one more or less does not make all the rest wrong."""
        self._kind = self._kind or "labels"
        blocks = difflib.SequenceMatcher(None, want, got, autojunk=False).get_matching_blocks()
        self._decisions.all.add(batch.first, sum(block.size for block in blocks), (len(want) + len(got)) / 2)

    def add_matched(self, want: Tensor, got: Tensor, rows: float, batch: Batch) -> None:
        """The rows that both sides have, out of `rows`."""
        self._kind = "selection"
        matched = len(want)
        if not want.is_floating_point():
            matched = int((want == got).unsqueeze(-1).flatten(1).all(1).sum())
        elif want.numel():
            self._signal.add(want.double(), got.double(), unmasked(want.double(), got.double()))
        self._decisions.all.add(batch.first, matched, rows)

    def add_mismatch(self) -> None:
        self._signal.add_mismatch()

    def figures(self, position: str) -> OutputFigures:
        ratios = [ratio for signal in (self._signal, self._shiftless) if (ratio := signal.sqnr) is not None]
        sqnr = min(ratios, default=None)
        scores, length = self._scores(sqnr), None
        if "agreement" in scores and (whole := self.sequences.figures(scores["agreement"])):
            scores["whole_sequences"], length = whole
        main = scores.get(main_measure(scores))
        guess = self._class_scores.task if self._class_scores and not self._task else ""
        return OutputFigures(
            position,
            self._kind or "values",
            sqnr=sqnr,
            agreement=main.value if main else None,
            decisions=main.count if main else 0,
            divergence=self._divergence / self._distributions if self._distributions else None,
            agreement_interval=main.interval if main else None,
            task=self._name or guess,
            is_guessed=bool(guess),
            task_target=self._task.target if self._task else None,
            scores=scores,
            read_as=self._description(),
            sequence_length=length,
            banding=self._own.banding if isinstance(self._own, Pictures) else None,
        )

    def _scores(self, sqnr: float | None) -> dict[str, Score]:
        if self._name == "detection":
            return self.detections.scores() if self.detections else {}
        if self._masks:
            pixels = self._decisions.all.share()
            return self._masks.scores() | ({"agreement": pixels} if pixels else {})
        scores = self._decisions.scores() | (self._own.scores() if self._own else {})
        if self._name and TASKS[self._name].measure == "sqnr" and sqnr is not None:
            scores["sqnr"] = Score(sqnr, None, self._signal.count)
        return scores

    def _description(self) -> str:
        if self.detections:
            return self.detections.description
        return f"pictures with a range of {self._own.peak:.4g}" if isinstance(self._own, Pictures) else ""

    def _read(self, want: Tensor, batch: Batch) -> ClassScores | None:
        if self._task is None:
            return guess_scores(want, self._facts, batch, self._must_decide)
        return named_scores(want, self._facts, batch, self._task) if self._name in _DECIDING_TASKS else None

    def _add_scores(
        self, want: Tensor, got: Tensor, valid: Tensor, scores: ClassScores, batch: Batch
    ) -> Choice | None:
        if (
            scores.are_logits and scores.axis is not None
        ):  # softmax ignores what a row's logits have in common
            rows = [t.movedim(scores.axis, -1).reshape(-1, t.size(scores.axis)) for t in (want, got, valid)]
            count = rows[2].sum(1, keepdim=True)
            ours, theirs = (t - t.where(rows[2], 0).sum(1, keepdim=True) / count for t in rows[:2])
            self._shiftless.add(ours, theirs, rows[2])

        ours, theirs = (scores.logits(side).log_softmax(-1) for side in (want, got))
        chosen, other = scores.decisions(want), scores.decisions(got)
        samples = batch.samples_of(chosen.shape)
        if (usable := ~ours.isnan().any(-1)).all():
            self._add_decisions(chosen, other, samples)
        elif usable.any():  # decisions where float has no scores count for nothing
            self._add_decisions(chosen[usable], other[usable], samples.expand(chosen.shape)[usable])
        shares = ours.exp()
        divergence = float((shares * (ours - theirs)).where(shares > 0, 0).sum())
        self._divergence += math.inf if math.isnan(divergence) else max(divergence, 0)
        self._distributions += int(usable.sum())

        if scores.axis is None or self._masks or chosen.ndim > 2:
            return None
        if chosen.ndim == 2:
            tokens = 1 if batch.axis == 0 or chosen.size(1) != batch.size else 0
            chosen, other = chosen.select(tokens, -1), other.select(tokens, -1)
        return Choice(torch.atleast_1d(chosen), torch.atleast_1d(chosen == other))

    def _add_decisions(self, want: Tensor, got: Tensor, samples: Tensor) -> None:
        if self._masks:
            self._masks.add(want, got, samples)
            self._decisions.all.add(samples, want == got)
        else:
            self._decisions.add(want, got, samples)
