"""Compares whole results, which may be nested, for each method."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._base.trees import tensors_in
from jitquant._judging.appended import appended_to
from jitquant._judging.batches import Batch
from jitquant._judging.detection import Detections
from jitquant._judging.matching import can_match, match_rows
from jitquant._judging.output import OutputTally
from jitquant._judging.outputs import CLASS_KINDS, Leaves, Outputs, Position, leaves
from jitquant._judging.reference import OutputFacts
from jitquant._judging.sequences import Choice, Step, takes_tokens
from jitquant._judging.tasks import TASKS, Assignment, Task
from jitquant._reports.report import MethodFigures, output_name
from jitquant._reports.scores import IN_DECIBELS

_STEPS_TOGETHER = 32  # of a longer sequence, each such stretch counts as a sample


class Comparison:
    def __init__(
        self,
        facts: Sequence[OutputFacts] = (),
        needs_decisions: bool = False,
        tasks: Sequence[Assignment] = (),
        batch_axis: int | None = None,
    ) -> None:
        """If decisions are needed and no named task has any, more outputs are taken for class scores."""
        self.outputs = Outputs(facts, tasks)
        self._needs_decisions = needs_decisions and all(
            TASKS[task.name].measure in IN_DECIBELS for _, task in tasks
        )
        self._batch_axis = batch_axis
        self._tallies: dict[str, dict[Position, OutputTally]] = defaultdict(dict)
        self._detections: dict[str, Detections] = {}
        self._calls: Counter[str] = Counter()
        self._batches: dict[str, tuple[object, Batch]] = {}  # each method's latest, and its stretch
        self._last_choice: tuple[str, Choice] | None = None

    def add(self, method: str, want: Any, got: Any, sample: Sample | None = None) -> None:
        """Without the `sample`, the call counts as one sample and as no step of a sequence."""
        self._calls[method] += 1
        batch = self._next_batch(method, sample)
        wanted, found = leaves(want), leaves(got)
        tasks = self.outputs.tasks_of(method, wanted | found)
        undecided = self._taken_for_scores(method, wanted)
        before, self._last_choice = self._last_choice, None
        selections = defaultdict(list)
        for position in wanted | found:
            facts, pooled = self.outputs.facts_at(method, position)
            if pooled not in self._tallies[method]:
                self._tallies[method][pooled] = OutputTally(facts, tasks.get(position), position in undecided)
            tally = self._tallies[method][pooled]
            ours, theirs = wanted.get(position), found.get(position)
            if (
                isinstance(ours, Tensor)
                and isinstance(theirs, Tensor)
                and _are_rows(ours, theirs, facts, tally)
            ):
                selections[position[:-1], len(ours), len(theirs)].append((tally, ours, theirs))
                continue
            if (ours is None or theirs is None) and pooled != position:
                tally.add_matched(
                    torch.zeros(0), torch.zeros(0), 0.5, batch
                )  # one item more or less in a list
                continue
            is_later_step = isinstance(sample, Step) and sample.place > 0 and position not in tasks
            pair = _new_rows(ours, theirs, sample) if sample and is_later_step else (ours, theirs)
            try:
                choice = _add_pair(tally, *pair, batch)
            except QuantizationError as error:
                name = output_name(method, ".".join(position))
                raise QuantizationError(
                    f"{name} does not suit the task {tasks[position].name}: {error}"
                ) from None
            if choice and isinstance(sample, Step) and takes_tokens(sample):
                others = [leaf for leaf in wanted.values() if isinstance(leaf, Tensor) and leaf is not ours]
                tally.sequences.add(
                    sample, choice, others, before[1] if before and before[0] != method else None
                )
            if choice:
                self._last_choice = self._last_choice or (method, choice)
        for group in selections.values():
            _add_selection(group, batch)
        self._add_detections(method, wanted, found, tasks, batch)

    def add_failure(self, method: str) -> None:
        """The call raised where float's did not."""
        self._calls[method] += 1
        self._tallies[method].setdefault((), OutputTally(OutputFacts())).add_mismatch()

    def figures(self) -> list[MethodFigures]:
        return [
            MethodFigures(
                method, calls, [tally.figures(".".join(key)) for key, tally in self._tallies[method].items()]
            )
            for method, calls in self._calls.items()
        ]

    def _next_batch(self, method: str, sample: Sample | None) -> Batch:
        """The steps of one sequence belong to the same samples."""
        stretch = (sample.sequence, sample.place // _STEPS_TOGETHER) if isinstance(sample, Step) else object()
        earlier, latest = self._batches.get(method, (None, Batch(0, 0)))
        first = latest.first if stretch == earlier else latest.first + latest.size
        batch = Batch.of(sample, self._batch_axis, first) if sample else Batch(first)
        self._batches[method] = stretch, batch
        return batch

    def _taken_for_scores(self, method: str, wanted: Leaves) -> list[Position]:
        """The outputs of last layers or, if the method gives no decisions at all, its first."""
        if not self._needs_decisions or self.outputs.leaves_classes_to_others(method):
            return []
        facts = {position: self.outputs.facts_at(method, position)[0] for position in wanted}
        has_decisions = any(
            facts[at].is_selected
            or facts[at].kind in CLASS_KINDS
            or not isinstance(leaf, Tensor)
            or not leaf.is_floating_point()
            for at, leaf in wanted.items()
        )
        heads = [
            at
            for at, fact in facts.items()
            if isinstance(wanted[at], Tensor)
            # With more dimensions, a linear layer's output is split into attention heads.
            and (
                fact.kind == "odds"
                or (fact.kind == "projection" and (fact.axis == 1 or wanted[at].ndim <= 3))
            )
        ]
        return heads if heads or has_decisions else list(wanted)[:1]

    def _add_detections(
        self, method: str, wanted: Leaves, found: Leaves, tasks: dict[Position, Task], batch: Batch
    ) -> None:
        parts = [position for position in wanted if position in tasks and tasks[position].name == "detection"]
        if not parts:
            return
        if method not in self._detections:
            first = self._tallies[method][self.outputs.facts_at(method, parts[0])[1]]
            self._detections[method] = first.detections = Detections(tasks[parts[0]])
        want, got = (
            {at: side[at] for at in parts if isinstance(side.get(at), Tensor)} for side in (wanted, found)
        )
        self._detections[method].add(want, got, batch)


def _are_rows(want: Tensor, got: Tensor, facts: OutputFacts, tally: OutputTally) -> bool:
    return can_match(want, got) and (
        (facts.is_selected and not tally.has_fixed_order) or want.shape != got.shape
    )


def _new_rows(want: Any, got: Any, step: Sample) -> tuple[Any, Any]:
    """Of a cache that the step extends, the rows that earlier steps have not compared."""
    if isinstance(want, Tensor) and isinstance(got, Tensor) and want.shape == got.shape:
        for given in tensors_in((step.args, step.kwargs)):
            if appended := appended_to(given, want):
                return appended.rows_of(want), appended.rows_of(got)
    return want, got


def _add_pair(tally: OutputTally, want: Any, got: Any, batch: Batch) -> Choice | None:
    if not isinstance(want, Tensor) and not isinstance(got, Tensor):
        tally.add_sequence(want or [], got or [], batch)
    elif not isinstance(want, Tensor) or not isinstance(got, Tensor) or want.shape != got.shape:
        tally.add_mismatch()
    elif want.is_floating_point() or tally.is_signal:
        return tally.add_floats(want, got, batch)
    else:
        tally.add_labels(want, got, batch)
    return None


def _add_selection(group: list[tuple[OutputTally, Tensor, Tensor]], batch: Batch) -> None:
    tallies, want, got = zip(*group, strict=True)
    are_integers, has_same_shape = (
        len(group) == 1 and not want[0].is_floating_point(),
        want[0].shape == got[0].shape,
    )
    second_axes = {(a.shape[1:2], b.shape[1:2]) for a, b in zip(want, got, strict=True)}
    if are_integers and has_same_shape and _is_ranking(want[0]):
        tallies[0].add_labels(want[0], got[0], batch)
    elif are_integers and not has_same_shape and want[0].squeeze(0).ndim <= 1:
        tallies[0].add_sequence(want[0].flatten().tolist(), got[0].flatten().tolist(), batch)
    elif len(second_axes) > 1 and any(a != b for a, b in second_axes):
        for member in group:  # they have a batch in common, but not their rows
            _add_selection([member], batch)
    else:
        ours, theirs, rows = match_rows(want, got)
        for tally, a, b in zip(tallies, ours, theirs, strict=True):
            tally.add_matched(a, b, rows, batch)


def _is_ranking(indices: Tensor) -> bool:
    """It lists every index, so only its order says anything."""
    return bool((indices.long().sort().values == torch.arange(indices.size(-1))).all())
