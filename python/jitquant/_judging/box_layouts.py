"""Recognizes how a detector lays out its boxes, scores and labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._judging.outputs import Position, outline
from jitquant._reports import text

Tensors = Mapping[Position, Tensor]

_MOST_QUERIES = 1000  # more rows are a grid of anchors, whose boxes overlap
_LEAST_CLASS_SCORE = 0.02  # beside an objectness, class scores are not near zero on the background
_LAYOUTS = (
    "boxes [..., N, 4] with class scores [..., N, C]; boxes with scores and labels [..., N], also as one "
    "dict for each image; rows [..., N, 6] of corners, score and label; or YOLO's [B, N, 5 + C] and "
    "[B, 4 + C, N]"
)


class Candidates(NamedTuple):
    """Of one image or of a batch, with the rows last."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


class Layout(NamedTuple):
    description: str
    read: Callable[[Tensors], Candidates]
    needs_nms: bool = False


def find_layouts(want: Tensors) -> list[Layout]:
    """One for each image or batch in float's result. The other side's is read in the same way."""
    for groups in _groupings(want):
        found = (_several_tensors(group) for group in groups)
        if layouts := [layout for layout in found if layout]:
            return layouts
    # One tensor, or a list with one for each image. Tensors beside it, such as feature maps, are left out.
    singles = {at: layout for at, tensor in want.items() if (layout := _one_tensor(at, tensor))}
    if singles:
        first = next(iter(singles))
        return [singles[at] for at in singles if at[:-1] == first[:-1] and want[at].ndim == want[first].ndim]
    given = text.some([outline(tensor) for tensor in want.values()], 6)
    raise QuantizationError(f"the task detection takes {_LAYOUTS}. The model gives {given or 'no tensors'}")


def has_centres(boxes: Tensor) -> bool:
    """Whether these are centres and sizes. Otherwise they are corners."""
    rows = boxes.reshape(-1, 4)
    if not len(rows) or (rows[:, 2:] < rows[:, :2]).any(1).double().mean() <= 0.01:
        return False
    if (rows[:, 2:] < 0).any(1).double().mean() > 0.01:
        raise QuantizationError(
            "the task detection takes boxes as corners, or as centres and sizes. These have negative sizes, "
            "as offsets from anchors do: decode them in the model, or give the task values"
        )
    return True


def _groupings(tensors: Tensors) -> Iterator[list[Tensors]]:
    """By container, as in a list of dicts; then by index, as in a tuple of lists; then all together."""
    for part in (slice(-1), slice(-1, None), slice(0)):
        groups: dict[Position, dict[Position, Tensor]] = defaultdict(dict)
        for position, tensor in tensors.items():
            groups[position[part]][position] = tensor
        yield list(groups.values())


def _several_tensors(group: Tensors) -> Layout | None:
    shaped = [at for at, t in group.items() if t.ndim in (2, 3) and t.size(-1) == 4]
    if not shaped:
        return None

    def likeness(at: Position) -> tuple[bool, int, bool, bool]:
        """Scores have that shape too if there are four classes or four boxes."""
        tensor = group[at]
        return "box" in "".join(at).lower(), tensor.ndim, bool((tensor >= 0).all()), not _sum_to_one(tensor)

    boxes = max(reversed(shaped), key=likeness)
    rows = group[boxes].shape[:-1]
    if columns := {at: t for at, t in group.items() if t.shape == rows}:
        return _columns(boxes, columns)
    tables = [at for at, t in group.items() if at != boxes and t.shape[:-1] == rows and t.is_floating_point()]
    # Several of one shape are a list, with one for each image or decoder layer.
    if tables and (len(shaped) == 1 or len(tables) == 1):
        return _class_table(boxes, tables[0], group[tables[0]])
    return None


def _columns(boxes: Position, columns: Tensors) -> Layout:
    floats = [at for at, t in columns.items() if t.is_floating_point()]
    scores = max(
        (at for at in floats if not any(word in "".join(at).lower() for word in ("label", "class"))),
        key=lambda at: (not _are_whole(columns[at]), _are_probabilities(columns[at])),
        default=None,
    )
    labels = next((at for at, t in columns.items() if at != scores and _are_whole(t)), None)
    are_logits = scores is not None and not _are_probabilities(columns[scores])

    def read(side: Tensors) -> Candidates:
        ones = torch.ones(side[boxes].shape[:-1])
        found = ones if scores is None else side[scores].sigmoid() if are_logits else side[scores]
        return Candidates(side[boxes], found, ones if labels is None else side[labels])

    parts = [name for name, at in (("scores", scores), ("labels", labels)) if at is not None]
    count = next(iter(columns.values())).size(-1)
    return Layout(f"boxes with {' and '.join(parts)}", read, count > _MOST_QUERIES)


def _class_table(boxes: Position, at: Position, table: Tensor) -> Layout:
    """As DETR and SSD give it."""
    are_logits = not _are_probabilities(table)
    if table.size(-1) == 1 or not table.numel():
        is_softmax = False
    elif are_logits:  # trained with a focal loss, nearly all logits are negative
        is_softmax = bool(table.amax(-1).median() > 0)
    else:
        is_softmax = _sum_to_one(table)
    is_first = is_softmax and bool((table.argmax(-1) == 0).double().mean() > 0.5)
    classes = slice(1, None) if is_first else slice(-1 if is_softmax else None)

    def read(side: Tensors) -> Candidates:
        scores = side[at].double()
        if are_logits:
            scores = scores.softmax(-1) if is_softmax else scores.sigmoid()
        return Candidates(side[boxes], *scores[..., classes].max(-1))

    scoring = (
        f"a softmax whose {'first' if is_first else 'last'} class is the background"
        if is_softmax
        else "a sigmoid for each class"
    )
    return Layout(f"boxes with {scoring}", read, table.size(-2) > _MOST_QUERIES)


def _one_tensor(at: Position, tensor: Tensor) -> Layout | None:
    if tensor.ndim not in (2, 3) or not tensor.is_floating_point():
        return None
    if tensor.size(-1) == 6 and _are_probabilities(tensor[..., 4]) and _are_whole(tensor[..., 5]):
        return Layout(
            "rows of box, score and label",
            lambda side: Candidates(side[at][..., :4], side[at][..., 4], side[at][..., 5]),
        )
    for is_transposed in sorted((False, True), key=lambda flag: flag != (tensor.size(-2) < tensor.size(-1))):
        rows = tensor.mT if is_transposed else tensor
        if rows.size(-1) > 4 and _are_probabilities(rows[..., 4:]):
            return _yolo(at, rows, is_transposed)
    return None


def _yolo(at: Position, rows: Tensor, is_transposed: bool) -> Layout:
    rest = rows[..., 5:]
    has_objectness = not is_transposed and bool(rest.numel() and rest.amax(-1).median() > _LEAST_CLASS_SCORE)

    def read(side: Tensors) -> Candidates:
        rows = side[at].mT if is_transposed else side[at]
        scores = rows[..., 5:] * rows[..., 4:5] if has_objectness else rows[..., 4:]
        return Candidates(rows[..., :4], *scores.max(-1))

    return Layout(f"YOLO's rows, {'with' if has_objectness else 'without'} objectness", read, True)


def _are_probabilities(values: Tensor) -> bool:
    return not bool(((values < 0) | (values > 1)).any())


def _sum_to_one(rows: Tensor) -> bool:
    return bool(((rows.sum(-1) - 1).abs() < 0.02).all())


def _are_whole(values: Tensor) -> bool:
    return not values.is_floating_point() or bool((values == values.round()).all())
