"""How near one output is to float's, over all the calls so far."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitquant._judging.reference import OutputFacts
from jitquant._judging.signal import Signal, unmasked
from jitquant._reports.report import OutputFigures

_LEAST_PROBABILITY = 1e-9


class OutputTally:
    def __init__(self, facts: OutputFacts, as_scores: bool) -> None:
        """`as_scores` takes any float output for scores over its last axis."""
        self._facts, self._as_scores = facts, as_scores
        self._kind: str | None = None
        self._signal, self._shiftless = Signal(), Signal()
        self._agreed = self._decisions = self._divergence = self._distributions = 0.0

    def add_floats(self, want: Tensor, got: Tensor) -> None:
        if not want.numel():
            return
        want, got = want.double(), got.double()
        valid = unmasked(want, got)
        self._signal.add(want, got, valid)
        self._kind = self._kind or self._kind_of(want)
        if self._kind == "odds":
            want, got = (
                torch.stack([1 - t, t], -1).flatten(0, -2).clamp(min=_LEAST_PROBABILITY).log()
                for t in (want.flatten(), got.flatten())
            )
            self._add_distributions(want, got)
        elif self._kind != "values" and want.ndim > max(self._facts.axis, -self._facts.axis - 1):
            want, got, valid = (
                t.movedim(self._facts.axis, -1).reshape(-1, t.size(self._facts.axis))
                for t in (want, got, valid)
            )
            if self._kind == "probabilities":
                want, got = (t.clamp(min=_LEAST_PROBABILITY).log() for t in (want, got))
            else:  # softmax ignores what all of a row's logits have in common
                ours, theirs = (
                    t - t.where(valid, 0).sum(1, keepdim=True) / valid.sum(1, keepdim=True)
                    for t in (want, got)
                )
                self._shiftless.add(ours, theirs, valid)
            self._add_distributions(want, got)

    def add_labels(self, want: Tensor, got: Tensor) -> None:
        self._kind = self._kind or "labels"
        self._count(float((want == got).sum()), want.numel())

    def add_sequence(self, want: Sequence[Any], got: Sequence[Any]) -> None:
        """Such as tokens, of which one more or less does not make all the rest wrong."""
        self._kind = self._kind or "labels"
        blocks = difflib.SequenceMatcher(None, want, got, autojunk=False).get_matching_blocks()
        self._count(sum(block.size for block in blocks), (len(want) + len(got)) / 2)

    def add_matched(self, want: Tensor, got: Tensor, rows: float) -> None:
        """The rows that both sides have, out of `rows`."""
        self._kind = "selection"
        if want.is_floating_point():
            self._count(len(want), rows)
            if want.numel():
                self._signal.add(want.double(), got.double(), unmasked(want.double(), got.double()))
        else:
            self._count(float((want == got).unsqueeze(-1).flatten(1).all(1).sum()), rows)

    def add_mismatch(self) -> None:
        self._signal.add_mismatch()

    def figures(self, position: str) -> OutputFigures:
        ratios = [ratio for signal in (self._signal, self._shiftless) if (ratio := signal.sqnr) is not None]
        return OutputFigures(
            position,
            self._kind or "values",
            sqnr=min(ratios, default=None),
            agreement=self._agreed / self._decisions if self._decisions else None,
            decisions=round(self._decisions),
            divergence=self._divergence / self._distributions if self._distributions else None,
        )

    def _count(self, agreed: float, decisions: float) -> None:
        self._agreed += agreed
        self._decisions += decisions

    def _kind_of(self, want: Tensor) -> str:
        kind, axis = self._facts.kind, self._facts.axis
        if kind == "odds":
            return kind if want.nan_to_num().max() <= 1 else "values"
        if want.ndim <= max(axis, -axis - 1) or want.size(axis) < 2:
            return "values"
        if want.nan_to_num().min() >= 0 and (want.sum(axis) - 1).nan_to_num().abs().max() < 0.02:
            return "probabilities"
        if self._as_scores or want.logsumexp(axis).nan_to_num().abs().max() < 0.02:
            return "logits"
        # With more dimensions, a linear layer's output is split into heads.
        return "values" if kind == "probabilities" or (kind == "logits" and want.ndim > 3) else kind

    def _add_distributions(self, want: Tensor, got: Tensor) -> None:
        """Rows of logits. Those where float has none count for nothing."""
        want, got = want.log_softmax(1), got.log_softmax(1)
        if not (usable := ~want.isnan().any(1)).all():
            want, got = want[usable], got[usable]
        shares = want.exp()
        self._count(float((want.argmax(1) == got.argmax(1)).sum()), len(want))
        divergence = float((shares * (want - got).where(shares > 0, 0)).sum())
        self._divergence += math.inf if math.isnan(divergence) else max(divergence, 0)
        self._distributions += len(want)
