"""The outputs inside a nested result, what the code shows of each, and which has which task."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves_with_path

from jitquant._base.errors import QuantizationError
from jitquant._judging.reference import OutputFacts
from jitquant._judging.tasks import CLASS_TASKS, Assignment, Task
from jitquant._reports import text
from jitquant._reports.report import output_name

Position = tuple[str, ...]
Leaves = dict[Position, Any]

CLASS_KINDS = ("logits", "channel_logits", "probabilities")


class Outputs:
    """`facts` are those of the methods that are called."""

    def __init__(self, facts: Sequence[OutputFacts], tasks: Sequence[Assignment] = ()) -> None:
        self._facts: dict[str, list[OutputFacts]] = defaultdict(list)
        for fact in facts:
            self._facts[fact.method].append(fact)
        self._class_methods = {fact.method for fact in facts if fact.kind in CLASS_KINDS}
        located = [(*entry.locate(list(self._facts)), entry) for entry in tasks]
        # The most specific comes last, and overrides the others.
        self._tasks = sorted(located, key=lambda found: (len(found[1]), found[0] is not None))
        self._unused = dict.fromkeys(tasks)
        self._seen: dict[str, None] = {}

    def leaves_classes_to_others(self, method: str) -> bool:
        """Whether only other methods show class scores, as for the encoder beside a decoder."""
        return bool(self._class_methods) and method not in self._class_methods

    def facts_at(self, method: str, position: Position) -> tuple[OutputFacts, Position]:
        """Also the position of the output's tally, where the items of a growing list count as one."""
        for fact in self._facts[method]:
            pattern = tuple(fact.position)
            if len(pattern) <= len(position) and all(
                a in ("*", b) for a, b in zip(pattern, position, strict=False)
            ):
                is_item = len(pattern) == len(position) and fact.is_selected
                return fact, pattern if is_item else position
        return OutputFacts(), position

    def tasks_of(self, method: str, found: Leaves) -> dict[Position, Task]:
        tasks: dict[Position, Task] = {}
        for owner, prefix, entry in self._tasks:
            if owner not in (None, method):
                continue
            positions = [position for position in found if position[: len(prefix)] == prefix]
            if not prefix:
                positions = self._main_outputs(method, found, entry.task, owner is None)
            if positions or (entry.task.name == "detection" and not found):  # its list may be empty
                self._unused.pop(entry, None)
            tasks |= dict.fromkeys(positions, entry.task)
        if self._unused:
            self._seen |= dict.fromkeys(output_name(method, ".".join(position)) for position in found)
        return tasks

    def require_tasks_used(self) -> None:
        """For when each method has been called."""
        for entry in self._unused:
            subject = f"no output {entry.output!r}" if entry.output else "no output"
            raise QuantizationError(
                f"the task {entry.task.name} is for {subject} that the inputs reach: the outputs are "
                f"{text.some(list(self._seen), 8) or 'none'}"
            )

    def _main_outputs(self, method: str, found: Leaves, task: Task, is_for_model: bool) -> list[Position]:
        """Those that a task covers if it names no position."""
        if task.name in ("detection", "values"):
            return list(found)
        if task.name in (*CLASS_TASKS, "segmentation"):
            if is_for_model and self.leaves_classes_to_others(method):
                return []
            if shown := [at for at in found if self.facts_at(method, at)[0].kind in CLASS_KINDS]:
                return shown[:1]
        return list(found)[:1]


def leaves(result: Any) -> Leaves:
    """Tensors, and sequences of labels."""
    found = {}
    for keys, leaf in tree_leaves_with_path(_unnamed(result), is_leaf=_is_plain_list):
        if isinstance(leaf[0] if isinstance(leaf, list) and leaf else leaf, float):
            leaf = torch.tensor(leaf, dtype=torch.float64)
        if isinstance(leaf, Tensor):
            leaf = _plain(leaf)
        elif isinstance(leaf, int):
            leaf = torch.tensor(leaf)
        elif not isinstance(leaf, list | str):
            continue
        found[tuple(str(getattr(key, "key", getattr(key, "idx", key))) for key in keys)] = leaf
    return found


def outline(leaf: Any) -> str:
    """Such as "float32[1, 3]"."""
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return type(leaf).__name__


def has_axis(tensor: Tensor, axis: int) -> bool:
    return -tensor.ndim <= axis < tensor.ndim


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float | str) for item in value)


def _plain(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    tensor = torch.nested.to_padded_tensor(tensor, 0) if tensor.is_nested else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _unnamed(result: Any) -> Any:
    """The code knows the fields of a named tuple by their places."""
    return tuple(map(_unnamed, result)) if isinstance(result, tuple) else result
