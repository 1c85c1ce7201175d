"""Top-1 accuracy: a model's answers, against the true classes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._base.state import preserved
from jitquant._judging.batches import Batch
from jitquant._judging.classes import guess_scores, named_scores
from jitquant._judging.intervals import Ratio
from jitquant._judging.outputs import CLASS_KINDS, Outputs, leaves
from jitquant._judging.reference import Reference
from jitquant._judging.tasks import CLASS_TASKS, Task
from jitquant._reports.report import Report
from jitquant._reports.scores import Score


class Answers:
    """The classes that one model chooses, in order. They take as much memory as the labels do."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._chosen: list[int] = []
        self._samples: list[int] = []  # the number of each answer's sample
        self.classes: int | None = None  # known if the model gives scores

    def __len__(self) -> int:
        return len(self._chosen)

    def add(self, sample: Sample, result: Any) -> int:
        """Returns the number of answers in the result."""
        chosen = self._read(sample, result)
        if chosen is None or not chosen.numel():
            return 0
        rows = len(chosen := torch.atleast_1d(chosen))
        first = self._samples[-1] + 1 if self._samples else 0
        self._samples += torch.arange(first, first + rows).repeat_interleave(chosen.numel() // rows).tolist()
        self._chosen += chosen.flatten().long().tolist()
        return int(chosen.numel())

    def accuracy(self, labels: Tensor, source: str) -> Score:
        """Raises if the labels do not fit the answers. `source` names them in the message."""
        if len(labels) != len(self):
            raise QuantizationError(
                f"{source} has {len(labels)} class numbers, but the model gave {len(self)} answers"
            )
        if self.classes is not None and labels.max() >= self.classes:
            raise QuantizationError(
                f"{source} has the label {int(labels.max())}, but the model's classes go from 0 to "
                f"{self.classes - 1}"
            )
        right = Ratio()
        right.add(torch.tensor(self._samples), torch.tensor(self._chosen) == labels)
        return right.share() or Score(0.0)

    def _read(self, sample: Sample, result: Any) -> Tensor | None:
        """From the output whose task has classes or, if none is named, from the first that shows some."""
        found = {at: leaf for at, leaf in leaves(result).items() if isinstance(leaf, Tensor)}
        tasks = self._outputs.tasks_of(sample.method, found)
        facts = {at: self._outputs.facts_at(sample.method, at)[0] for at in found}
        named = [at for at, task in tasks.items() if task.name in (*CLASS_TASKS, "segmentation")]
        unnamed = [at for at in found if at not in tasks]
        shown = [at for at in unnamed if facts[at].kind in CLASS_KINDS]
        position = next(iter(named or shown or unnamed), None)
        if position is None or not found[position].is_floating_point() or not found[position].numel():
            return None if position is None else found[position]
        output, batch = found[position], Batch.of(sample, None)
        try:
            scores = None if named else guess_scores(output, facts[position], batch, False)
            scores = scores or named_scores(
                output, facts[position], batch, tasks.get(position, Task("classification"))
            )
        except QuantizationError as error:
            raise QuantizationError(f"labels need a model that chooses classes, but its {error}") from None
        self.classes = 2 if scores.axis is None else output.size(scores.axis)
        return scores.decisions(output)


def accuracy_on(
    reference: Reference, outputs: Outputs, module: nn.Module, samples: Iterable[Sample], labels: Tensor
) -> Score:
    answers = Answers(outputs)
    with preserved(module) as running:
        for sample in samples:
            answers.add(sample, reference.checked_call(running, sample))
    return answers.accuracy(labels, "labels")


def class_numbers(labels: Any) -> Tensor:
    """Reads the `labels` argument of `quantize`."""
    wanted = "labels takes class numbers from 0, as a tensor, or as a list of numbers or of tensors"
    try:
        parts = [labels] if hasattr(labels, "shape") else list(labels)
        numbers = torch.cat([torch.as_tensor(part).flatten().double() for part in parts])
    except (TypeError, ValueError, RuntimeError):
        raise QuantizationError(wanted) from None
    if not len(numbers) or ((numbers != numbers.long()) | (numbers < 0)).any():
        raise QuantizationError(wanted)
    return numbers.long()


def with_top_one(report: Report, before: Score, after: Score) -> Report:
    return replace(
        report,
        float_top1=before.value,
        quantized_top1=after.value,
        float_top1_interval=before.interval,
        quantized_top1_interval=after.interval,
        labelled=after.count,
    )
