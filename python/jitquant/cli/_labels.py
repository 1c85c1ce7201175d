"""The true classes of the inputs, from a file or from the names of folders."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._base.state import preserved
from jitquant._judging.outputs import Outputs
from jitquant._judging.reference import Reference
from jitquant._judging.tasks import Assignment
from jitquant._judging.top_one import Answers
from jitquant._reports.scores import Score
from jitquant.cli._classes import Classes, LabelledSample
from jitquant.cli._inputs import Inputs
from jitquant.cli._label_files import read_labels
from jitquant.cli._terminal import Terminal


class Labels:
    def __init__(self, inputs: Inputs, outputs: Outputs, path: Path | None = None) -> None:
        """Without a file, the samples bring their labels."""
        self.inputs, self.outputs, self.path = inputs, outputs, path
        self.listed = read_labels(path, inputs.file_of_each()) if path else None

    def accuracy(self, reference: Reference, module: nn.Module, samples: Iterable[Sample]) -> Score:
        """`samples` are from the inputs. Raises if the labels do not fit the module's answers."""
        top_one = TopOne(self)
        with preserved(module) as running:
            for sample in samples:
                top_one.add(sample, reference.checked_call(running, sample))
        return top_one.accuracy()


class TopOne:
    """Gathers one model's answers call by call, and finds the label of each."""

    def __init__(self, labels: Labels) -> None:
        self._labels, self._answers = labels, Answers(labels.outputs)
        self._own: list[int] = []
        self._places: list[range] = []  # in a file that also has labels for the rows that fill no batch
        self._answers_a_row = 1

    def add(self, sample: Sample, result: Any) -> None:
        if self._labels.listed is None and not _labels_of(sample):
            return
        start, count = len(self._answers), self._answers.add(sample, result)
        self._own += _labels_of(sample)[:count]
        if count:
            self._answers_a_row = max(count // self._labels.inputs.batch_size, 1)
            start += self._labels.inputs.unused_rows * self._answers_a_row
            self._places.append(range(start, start + count))

    def accuracy(self) -> Score:
        listed = self._labels.listed
        if listed is None:
            return self._answers.accuracy(torch.tensor(self._own), "the folder")
        return self._answers.accuracy(self._of_used_rows(listed), str(self._labels.path))

    def _of_used_rows(self, listed: Tensor) -> Tensor:
        unused = self._labels.inputs.unused_rows * self._answers_a_row
        if not unused or len(listed) == len(self._answers):
            return listed
        if len(listed) != len(self._answers) + unused:
            raise QuantizationError(
                f"{self._labels.path} has {len(listed)} labels, but the inputs need "
                f"{len(self._answers) + unused}"
            )
        return torch.cat([listed[place.start : place.stop] for place in self._places])


def find_labels(
    term: Terminal, reference: Reference, inputs: Inputs, tasks: Sequence[Assignment], path: Path | None
) -> Labels | None:
    """Subfolders need not be classes, so they count only if they fit the model. Says which is the case."""
    outputs = Outputs(reference.facts_of({sample.method for sample in inputs.firsts}), tasks)
    if path or inputs.classes is None:
        return Labels(inputs, outputs, path) if path else None
    misfit = _misfit(inputs.classes, reference, outputs, inputs)
    term.note("Labels", f"none, as {misfit}" if misfit else str(inputs.classes))
    return None if misfit else Labels(inputs, outputs)


def _misfit(
    subfolders: Classes, reference: Reference, outputs: Outputs, samples: Iterable[Sample]
) -> str | None:
    with preserved(reference.module) as running:
        results = ((sample, reference.checked_call(running, sample)) for sample in samples)
        sample, result = next(pair for pair in results if _labels_of(pair[0]))
    answers = Answers(outputs)
    try:
        fits = answers.add(sample, result) == len(_labels_of(sample))
    except QuantizationError:  # its output is no classes
        fits = False
    return subfolders.misfit(answers.classes) if fits else "the model does not give one class for each input"


def _labels_of(sample: Sample) -> tuple[int, ...]:
    return sample.labels if isinstance(sample, LabelledSample) else ()
