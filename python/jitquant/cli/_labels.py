"""Top-1 accuracy, against the true classes in a file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.jit import ScriptModule

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._base.state import preserved
from jitquant._base.trees import tensors_in
from jitquant._judging.reference import Reference
from jitquant._reports.report import Report
from jitquant.cli._arrays import read_file


class TopOne:
    """Counts the right answers of the float model and of another, call by call."""

    def __init__(self, path: Path) -> None:
        self._path, self._labels = path, _read_labels(path)
        self._used, self._right = 0, [0, 0]

    def add(self, want: Any, got: Any) -> None:
        if not tensors_in(want):
            return
        for side, result in enumerate((want, got)):
            answers = self._answers(tensors_in(result)[0])
            labels = self._labels[self._used : self._used + len(answers)]
            self._right[side] += int((answers[: len(labels)] == labels).sum())
        self._used += len(answers)

    def measure(self, reference: Reference, module: ScriptModule, samples: Iterable[Sample]) -> None:
        with preserved(reference.module) as first, preserved(module) as second:
            for sample in samples:
                self.add(reference.checked_call(first, sample), reference.checked_call(second, sample))

    def added_to(self, report: Report) -> Report:
        if self._used != len(self._labels):
            raise QuantizationError(
                f"{self._path} has {len(self._labels)} labels, but the model gave {self._used} answers"
            )
        return replace(
            report, float_top1=self._right[0] / self._used, quantized_top1=self._right[1] / self._used
        )

    def _answers(self, output: Tensor) -> Tensor:
        if not output.is_floating_point():
            return output.flatten().long()
        axis = 1 if output.ndim > 3 else -1
        classes = output.size(axis) if output.ndim else 1
        if classes < 2:
            raise QuantizationError(
                "--labels needs a model whose first output is labels, or scores for two classes or more"
            )
        if self._labels.max() >= classes:
            raise QuantizationError(
                f"{self._path} has the label {int(self._labels.max())}, but the model's classes go "
                f"from 0 to {classes - 1}"
            )
        return output.argmax(axis).flatten()


def _read_labels(path: Path) -> Tensor:
    content = (
        _read_text(path)
        if path.suffix.lower() not in (".npy", ".npz", ".safetensors", ".pt", ".pth")
        else read_file(path)
    )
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
    if not len(labels) or (labels != labels.round()).any() or labels.min() < 0:
        raise QuantizationError(f"{path} must hold class numbers, one for each input, counted from 0")
    return labels.long()


def _read_text(path: Path) -> list[str]:
    try:
        words = re.findall(r"[^\s,;\[\]\"]+", path.read_text("utf-8-sig"))
    except OSError as error:
        raise QuantizationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise QuantizationError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    return words[1:] if words and words[0].isidentifier() else words  # a column's heading
