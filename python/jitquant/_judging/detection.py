"""The F1 of a detector's confident boxes against float's, matched by label and IoU."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._judging.batches import Batch
from jitquant._judging.box_layouts import Candidates, Tensors, find_layouts, has_centres
from jitquant._judging.intervals import Ratio
from jitquant._judging.tasks import Task
from jitquant._reports.scores import Score

_MOST_BOXES = 1000  # of an image, the most confident; their overlaps take the square of this
_NMS_IOU = 0.45


class Detections:
    def __init__(self, task: Task) -> None:
        self._threshold, self._iou = task.threshold or 0.5, task.iou or 0.5
        self._matched = Ratio()
        self.description = ""

    def add(self, want: Tensors, got: Tensors, batch: Batch) -> None:
        counts = []
        for layout in find_layouts(want):
            try:
                sides = layout.read(want), layout.read(got)
            except (KeyError, IndexError):
                raise QuantizationError("the two models lay out their detections differently") from None
            centred = has_centres(sides[0].boxes)
            images = (
                [self._confident(each, centred, layout.needs_nms) for each in _images(side)] for side in sides
            )
            for ours, theirs in zip(*images, strict=False):
                counts.append((self._matches(ours, theirs), (len(ours.boxes) + len(theirs.boxes)) / 2))
            if sides[0].boxes.numel() or not self.description:
                self.description = (
                    f"{layout.description}, counted from a score of {self._threshold:g}"
                    f"{' after NMS' * layout.needs_nms}, and matched at an IoU of {self._iou:g}"
                )
        matched, boxes = torch.tensor(counts, dtype=torch.float64).view(-1, 2).T
        self._matched.add(batch.samples_of(matched.shape), matched, boxes)

    def scores(self) -> dict[str, Score]:
        return {"f1": f1} if (f1 := self._matched.share()) else {}

    def _confident(self, image: Candidates, centred: bool, needs_nms: bool) -> Candidates:
        """As corners, the most confident first."""
        rows = (image.scores > self._threshold).nonzero()[:, 0]
        rows = rows[image.scores[rows].argsort(descending=True, stable=True)[:_MOST_BOXES]]
        boxes = image.boxes[rows].double()
        if centred:
            boxes = torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)
        found = Candidates(boxes, image.scores[rows], image.labels[rows])
        if not needs_nms:
            return found
        suppresses = (_overlaps(found, found) > _NMS_IOU).triu(1)
        stays = torch.ones(len(rows), dtype=torch.bool)
        for row in suppresses.any(1).nonzero()[:, 0].tolist():
            if stays[row]:
                stays &= ~suppresses[row]
        return Candidates(*(part[stays] for part in found))

    def _matches(self, want: Candidates, got: Candidates) -> int:
        """Each of float's boxes in turn takes the free one that overlaps it most."""
        overlaps, matched = _overlaps(want, got), 0
        for row in overlaps if overlaps.numel() else ():
            best, column = row.max(0)
            if best >= self._iou:
                overlaps[:, column] = 0
                matched += 1
        return matched


def _images(found: Candidates) -> Iterator[Candidates]:
    if found.boxes.ndim == 2:
        yield found
    else:
        yield from (Candidates(*parts) for parts in zip(*found, strict=True))


def _overlaps(first: Candidates, second: Candidates) -> Tensor:
    """The IoU of each pair with the same label, and else 0."""
    a, b = first.boxes[:, None], second.boxes[None]
    shared = (
        (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0).prod(-1)
    )
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    iou = (shared / union).nan_to_num(0).where((a != b).any(-1), 1)  # equal boxes match even without area
    return iou.where(first.labels[:, None] == second.labels[None], 0)
