"""Top-1 accuracy, against the true classes in a file or in the names of folders."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._base.state import preserved
from jitquant._base.trees import tensors_in
from jitquant._judging.reference import Reference
from jitquant._reports.report import Report
from jitquant.cli._arrays import ARRAY_SUFFIXES, read_file
from jitquant.cli._classes import Classes, LabelledSample
from jitquant.cli._inputs import Inputs
from jitquant.cli._terminal import Terminal

_WORD = re.compile(r"[^\s,;\[\]\"]+")


class TopOne:
    """Counts the right answers of the float model and of another, call by call."""

    def __init__(self, path: Path | None = None) -> None:
        """Without a file, the samples bring their labels."""
        self._path, self._listed = path, _read_labels(path) if path else None
        self._used, self._right = 0, [0, 0]

    def add(self, sample: Sample, want: Any, got: Any) -> None:
        if not tensors_in(want) or (self._listed is None and not _labels_of(sample)):
            return
        for side, result in enumerate((want, got)):
            answers, classes = _answers(result)
            labels = self._next_labels(sample, len(answers), classes)
            self._right[side] += int((answers[: len(labels)] == labels).sum())
        self._used += len(answers)

    def measure(self, reference: Reference, module: nn.Module, samples: Iterable[Sample]) -> None:
        with preserved(reference.module) as first, preserved(module) as second:
            for sample in samples:
                self.add(
                    sample, reference.checked_call(first, sample), reference.checked_call(second, sample)
                )

    def added_to(self, report: Report) -> Report:
        if self._listed is not None and self._used != len(self._listed):
            raise QuantizationError(
                f"{self._path} has {len(self._listed)} labels, but the model gave {self._used} answers"
            )
        return replace(
            report, float_top1=self._right[0] / self._used, quantized_top1=self._right[1] / self._used
        )

    def _next_labels(self, sample: Sample, count: int, classes: int | None) -> Tensor:
        if self._listed is None:
            return torch.tensor(_labels_of(sample)[:count])
        if classes is not None and classes < 2:
            raise QuantizationError(
                "--labels needs a model whose first output is labels, or scores for two classes or more"
            )
        if classes is not None and self._listed.max() >= classes:
            raise QuantizationError(
                f"{self._path} has the label {int(self._listed.max())}, but the model's classes go "
                f"from 0 to {classes - 1}"
            )
        return self._listed[self._used : self._used + count]


def from_subfolders(term: Terminal, reference: Reference, inputs: Inputs) -> TopOne | None:
    """Subfolders need not be classes, so they count only if they fit the model. Says which is the case."""
    if inputs.classes is None:
        return None
    misfit = _misfit(inputs.classes, reference, inputs)
    term.note("Labels", f"none, as {misfit}" if misfit else str(inputs.classes))
    return None if misfit else TopOne()


def _misfit(subfolders: Classes, reference: Reference, samples: Iterable[Sample]) -> str | None:
    with preserved(reference.module) as running:
        results = ((_labels_of(sample), reference.checked_call(running, sample)) for sample in samples)
        labels, result = next(pair for pair in results if pair[0])
    if tensors_in(result):
        answers, classes = _answers(result)
        if len(answers) == len(labels) and classes != 1:
            return subfolders.misfit(classes)
    return "the model's first output is not one class for each input"


def _labels_of(sample: Sample) -> tuple[int, ...]:
    return sample.labels if isinstance(sample, LabelledSample) else ()


def _answers(result: Any) -> tuple[Tensor, int | None]:
    """The classes that the first output chooses and, if it is scores, how many it has to choose from."""
    output = torch.atleast_1d(tensors_in(result)[0])
    if not output.is_floating_point():
        return output.flatten().long(), None
    axis = 1 if output.ndim > 3 else -1
    return output.argmax(axis).flatten(), output.size(axis)


def _read_labels(path: Path) -> Tensor:
    content = read_file(path) if path.suffix.lower() in ARRAY_SUFFIXES else _read_text(path)
    if isinstance(content, Mapping):
        named = [key for key in content if len(content) == 1 or str(key).lower() in ("label", "labels")]
        if len(named) != 1:
            raise QuantizationError(f"{path} must hold one array, or one named labels")
        content = content[named[0]]
    try:
        parts = content if isinstance(content, list | tuple) else [content]
        labels = torch.cat([torch.tensor(np.asarray(part, np.float64)).flatten() for part in parts])
    except (ValueError, TypeError, RuntimeError):
        labels = torch.zeros(0)
    if not len(labels) or (labels != labels.long()).any() or labels.min() < 0:
        raise QuantizationError(f"{path} must hold class numbers, one for each input, counted from 0")
    return labels.long()


def _read_text(path: Path) -> list[float]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise QuantizationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise QuantizationError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    words = [(number, word) for number, line in enumerate(lines, 1) for word in _WORD.findall(line)]
    has_heading = bool(words) and words[0][1].isidentifier()
    labels = []
    for number, word in words[has_heading:]:
        try:
            labels.append(float(word))
        except ValueError:
            raise QuantizationError(
                f"line {number} of {path} has {word!r}: it takes only class numbers, under a one-word heading"
            ) from None
    return labels
