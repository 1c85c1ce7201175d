"""The tasks that a user can name, and the outputs that each name is for."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from jitquant._base.errors import QuantizationError
from jitquant._reports.scores import IN_DECIBELS


class TaskRules(NamedTuple):
    measure: str  # the one that its target is for
    default_target: float
    options: tuple[str, ...] = ()


TASKS = {
    "classification": TaskRules("agreement", 0.9, ("axis",)),
    "binary": TaskRules("agreement", 0.9, ("threshold",)),
    "segmentation": TaskRules("mean_iou", 0.8, ("axis", "threshold")),
    "detection": TaskRules("f1", 0.9, ("threshold", "iou")),
    "embedding": TaskRules("cosine", 0.99, ("axis",)),
    "ranking": TaskRules("rank_correlation", 0.95, ("axis",)),
    "image": TaskRules("psnr", 35.0, ("peak",)),
    "audio": TaskRules("sqnr", 20.0),
    "values": TaskRules("sqnr", 12.0),
}
CLASS_TASKS = ("classification", "binary")
OPTIONS = ("threshold", "iou", "axis", "peak")


@dataclass(frozen=True)
class Task:
    """What an output is for, which decides how it is measured against float.

    Args:
        name: "classification", "binary", "segmentation", "detection", "embedding", "ranking", "image",
            "audio" or "values".
        target: The least value of the task's measure, in place of its default. In the order of the names,
            the measures are agreement (twice), mean IoU, F1, cosine similarity, rank correlation, PSNR in
            dB, and SQNR in dB (twice).
        threshold: The probability from which a box counts, or a binary score or one-channel mask is
            positive. The default is 0.5.
        iou: The overlap from which two boxes match. The default is 0.5.
        axis: The axis of the classes, of an embedding's features, or of a ranking's candidates.
        peak: The range of an image's values, such as 1 or 255. By default it follows from float's output.
    """

    name: str
    target: float | None = None
    _: KW_ONLY
    threshold: float | None = None
    iou: float | None = None
    axis: int | None = None
    peak: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in TASKS:
            raise QuantizationError(f"there is no task {self.name!r}: the tasks are {', '.join(TASKS)}")
        rules = TASKS[self.name]
        for option in ("target", *OPTIONS):
            if (value := getattr(self, option)) is None:
                continue
            if option not in ("target", *rules.options):
                taken = ", ".join(("target", *rules.options))
                raise QuantizationError(f"the task {self.name} has no option {option}: it takes {taken}")
            if wanted := _misfit(option, value, rules):
                raise QuantizationError(f"the {option} of the task {self.name} is {wanted}, not {value!r}")


TaskArgument = str | Task | Sequence[str | Task | None] | Mapping[Any, str | Task]


class Assignment(NamedTuple):
    output: str  # such as "0", "boxes", "step" or "step[0]"; empty for the whole model
    task: Task

    def locate(self, methods: Sequence[str]) -> tuple[str | None, tuple[str, ...]]:
        """The method, or None for any, and the indices and keys within its result."""
        indexed = re.fullmatch(r"(.*?)((?:\[[^\[\]]+\])+)", self.output)
        name, indices = indexed.groups() if indexed else (self.output, "")
        position = tuple(re.findall(r"[^\[\].]+", indices))
        if method := next((full for full in (name, f"{name}.forward") if full in methods), None):
            return method, position
        return None, (*filter(None, name.split(".")), *position)


def assignments(task: TaskArgument | None) -> tuple[Assignment, ...]:
    """Reads the `task` argument of `quantize`."""
    if task is None:
        return ()
    entries: list[tuple[str, Any]]
    if isinstance(task, Mapping):
        entries = [(str(output), named) for output, named in task.items()]
    elif isinstance(task, list | tuple):
        entries = [(str(index), named) for index, named in enumerate(task) if named is not None]
    else:
        entries = [("", task)]
    return tuple(
        Assignment(output, named if isinstance(named, Task) else Task(named)) for output, named in entries
    )


def _misfit(option: str, value: object, rules: TaskRules) -> str | None:
    """What the option must be, if the value is not that."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return "a finite number"
    if option == "axis":
        return None if isinstance(value, int) else "a whole number"
    if option == "peak":
        return None if value > 0 else "a positive number"
    if option == "target":
        return None if rules.measure in IN_DECIBELS or 0 <= value <= 1 else "a number from 0 to 1"
    return None if 0 < value < 1 else "a number between 0 and 1"
