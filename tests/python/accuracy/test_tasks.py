"""Each task's measures, on outputs whose right figures are known."""

import pytest
import torch

from jitquant import QuantizationError, Task
from jitquant._base.calls import Sample
from jitquant._judging.comparison import Comparison
from jitquant._judging.evidence import caveats
from jitquant._judging.reference import OutputFacts
from jitquant._judging.target import Target
from jitquant._judging.tasks import assignments


def compared(task, *pairs, rows=1, kind="values", axis=-1, needs_decisions=False):
    facts = [OutputFacts("forward", kind=kind, axis=axis)]
    comparison = Comparison(facts, needs_decisions, assignments(task), batch_axis=0)
    for want, got in pairs:
        comparison.add("forward", want, got, Sample((torch.zeros(rows, 3),)))
    comparison.outputs.require_tasks_used()
    return comparison.figures()


def first(*arguments, **options):
    return compared(*arguments, **options)[0].outputs[0]


def values(output):
    return {name: pytest.approx(score.value, abs=1e-4) for name, score in output.scores.items()}


def test_classification_counts_each_row_of_a_batch_as_a_sample():
    want = torch.eye(8)[:, None].repeat(1, 5, 1)
    got = torch.cat([want[:6], want[:2]])
    score = first("classification", (want, got), rows=8).scores["agreement"]
    assert (score.value, score.count, score.samples) == (0.75, 40, 8)
    assert score.interval[0] < 0.45  # as for 6 of 8; 30 of 40 would give 0.6


@pytest.mark.parametrize(("kind", "squash"), [("odds", torch.sigmoid), ("projection", lambda x: x)])
def test_binary_takes_probabilities_and_logits(kind, squash):
    pair = [squash(torch.tensor(side)) for side in ([-1, 0.1, 0.2, 3], [-1, -0.1, 0.3, 2])]
    assert first("binary", pair, rows=4, kind=kind).agreement == 0.75
    assert first(Task("binary", threshold=0.9), pair, rows=4, kind=kind).scores["agreement"].value == 0.75
    assert first(Task("binary", threshold=0.3), pair, rows=4, kind=kind).agreement == 1


@pytest.mark.parametrize(
    ("shape", "axis"), [((8,), -1), ((8, 1), -1), ((8, 5), 0), ((5, 8), -1), ((40,), -1)]
)
def test_no_argmax_runs_across_a_batch(shape, axis):
    pair = torch.randn(shape), torch.randn(shape)
    assert first(None, pair, rows=8, kind="logits", axis=axis, needs_decisions=True).agreement is None
    with pytest.raises(QuantizationError, match="binary or ranking"):
        compared("classification", pair, rows=8, kind="logits", axis=axis)


def test_the_decisions_apart_from_a_dominant_class_are_checked():
    want = torch.zeros(50, 100, dtype=torch.long)
    want[:, :2] = 7
    got = want.clone()
    got[:, 0] = 0
    methods = compared(None, (want, got), rows=50)
    assert values(methods[0].outputs[0]) == {"agreement": 0.99, "minority_agreement": 0.5}
    assert Target(min_agreement=0.98).load(methods) > 1 and Target().load(methods) > 1
    assert "only 50.0% of the 100 other decisions" in caveats(methods, Target())[0]


MASK = torch.tensor([[[0, 0, 1, 1], [0, 0, 1, 1]]])
SHIFTED = torch.tensor([[[0, 0, 0, 1], [0, 0, 0, 1]]])


@pytest.mark.parametrize(
    "form",
    [
        lambda mask: mask,
        lambda mask: mask.bool(),
        lambda mask: 4.0 * mask[:, None] - 2,
        lambda mask: 0.1 + 0.8 * mask,
        lambda mask: 3.0 * torch.eye(3)[mask].movedim(-1, 1),
        lambda mask: torch.eye(3)[mask].softmax(-1),
    ],
)
def test_segmentation(form):
    output = first("segmentation", (form(MASK), form(SHIFTED)))
    assert values(output) == {"mean_iou": (4 / 6 + 2 / 4) / 2, "agreement": 0.75}
    assert output.agreement == output.scores["mean_iou"].value


# Corners, score and label. One box is kept, one changes its label, one moves away and one fades.
WANT = torch.tensor(
    [[10, 10, 30, 30, 0.9, 0], [40, 40, 60, 60, 0.9, 1], [70, 10, 90, 30, 0.8, 2], [5, 70, 25, 90, 0.7, 0]]
)
GOT = torch.tensor(
    [[85, 10, 99, 30, 0.8, 2], [11, 10, 31, 30, 0.9, 0], [40, 40, 60, 60, 0.9, 2], [5, 70, 25, 90, 0.3, 0]]
)


def centred(rows):
    return torch.cat([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]], 1)


def class_scores(rows, classes=3):
    return torch.eye(classes)[rows[:, 5].long()] * rows[:, 4:5]


def padded(rows, background):
    """With a duplicate of the first row, for NMS to remove, and many rows of background."""
    return torch.cat([rows, rows[:1], torch.tensor(background).repeat(20, 1)])[None]


def with_background(rows, place=1):
    parts = [class_scores(rows), 1 - rows[:, 4:5]]
    scores = torch.cat(parts[::place], 1)
    return torch.cat([scores, torch.eye(4)[[3 if place == 1 else 0] * 8]])[None]


def query_boxes(boxes):
    return torch.cat([boxes, boxes, boxes])[None]


LAYOUTS = {
    "detr": lambda r: (with_background(r).clamp(min=1e-4).log() + 5, query_boxes(centred(r)) / 100),
    "detr by name": lambda r: {"pred_boxes": query_boxes(centred(r)), "logits": with_background(r)},
    "ssd": lambda r: (query_boxes(r[:, :4]), with_background(r, -1)),
    "focal": lambda r: (
        torch.cat([class_scores(r), torch.zeros(8, 3)])[None].logit(1e-3),
        query_boxes(centred(r)),
    ),
    "columns": lambda r: (r[:, :4], r[:, 5].long(), r[:, 4]),
    "float labels": lambda r: (r[None, :, 5], r[None, :, :4], r[None, :, 4]),
    "torchvision": lambda r: (
        {},
        [{"boxes": k[:, :4], "labels": k[:, 5].long(), "scores": k[:, 4]} for k in [r[r[:, 4] > 0.5], r[:0]]],
    ),
    "lists": lambda r: ([r[:, :4], r[:0, :4]], [r[:, 4], r[:0, 4]], [r[:, 5].long(), r[:0, 5].long()]),
    "rows": lambda r: [r[r[:, 4] > 0.5], r[:0]],
    "yolov5": lambda r: (
        padded(
            torch.cat([centred(r), r[:, 4:5], torch.eye(3)[r[:, 5].long()]], 1),
            [9, 9, 2, 2, 0.0, 0.5, 0.2, 0.1],
        ),
        [torch.ones(1, 3, 4, 4, 8)],
    ),
    "yolov8": lambda r: padded(torch.cat([centred(r), class_scores(r)], 1), [9.0, 9, 2, 2, 0, 0, 0]).mT,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_detection(layout):
    pair = LAYOUTS[layout](WANT), LAYOUTS[layout](GOT)
    outputs = compared("detection", pair)[0].outputs
    assert [output.agreement for output in outputs if output.agreement is not None] == [pytest.approx(2 / 7)]
    assert first(Task("detection", threshold=0.85), pair).agreement == 0.5


def test_a_detector_that_finds_nothing_does_not_pass():
    nothing = WANT * torch.tensor([1, 1, 1, 1, 0.1, 1])
    assert first("detection", (WANT, nothing)).agreement == 0
    assert "confident box" in Target().unmeasured(compared("detection", (nothing, nothing)))


@pytest.mark.parametrize(
    ("task", "result", "message"),
    [
        ("detection", torch.full((1, 85, 8, 8), 2.0), r"takes boxes .* gives float32\[1, 85, 8, 8\]"),
        ("detection", (-torch.arange(40.0).view(1, 10, 4), torch.ones(1, 10, 3)), "offsets from anchors"),
        ("embedding", torch.ones(4, 1), "forward does not suit the task embedding"),
        ("ranking", torch.ones(10, 2), "axis of the candidates"),
        ("image", torch.ones(9), "no picture"),
        (
            {"boxes": "values"},
            (torch.ones(2), torch.ones(2)),
            r"no output 'boxes'.* forward\[0\], forward\[1\]",
        ),
    ],
)
def test_an_output_that_does_not_suit_its_task(task, result, message):
    with pytest.raises(QuantizationError, match=message):
        compared(task, (result, result))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("detect", {}, "the tasks are classification"),
        ("detection", {"target": 90}, "from 0 to 1"),
        ("image", {"iou": 0.5}, "no option iou"),
        ("binary", {"threshold": "high"}, "finite number"),
    ],
)
def test_a_bad_task(name, options, message):
    with pytest.raises(QuantizationError, match=message):
        Task(name, **options)


@pytest.mark.parametrize(
    "task", [["embedding", None], {0: "embedding"}, {"forward[0]": "embedding"}, {"forward": "embedding"}]
)
def test_a_task_for_one_output(task):
    result = torch.randn(4, 8), torch.randn(4, 8)
    assert [output.task for output in compared(task, (result, result))[0].outputs] == ["embedding", ""]


def test_embedding():
    want = torch.nn.functional.normalize(torch.randn(200, 16), dim=1)
    got = want + 0.03 * torch.randn(200, 16)
    unit = torch.nn.functional.normalize(got, dim=1)
    nearest = [(side @ side.T).fill_diagonal_(-1).argmax(1) for side in (want, unit)]
    assert values(first("embedding", *zip(want.split(4), got.split(4), strict=True), rows=4)) == {
        "cosine": torch.cosine_similarity(want, got).mean().item(),
        "neighbours_kept": (nearest[0] == nearest[1]).float().mean().item(),
    }


def test_more_embeddings_than_one_pool_are_all_counted():
    want = torch.randn(2300, 8)
    score = first("embedding", *((part, 2 * part) for part in want.split(460)), rows=460).scores[
        "neighbours_kept"
    ]
    assert (score.value, score.count, score.samples) == (1, 2300, 2300)


def test_ranking():
    want = torch.tensor([[1.0, 2, 3, 4], [1, 2, 3, 4]])
    got = torch.tensor([[2.0, 1, 3, 4], [1, 2, 4, 3]])
    one_query_a_call = [(a[:, None], b[:, None]) for a, b in zip(want, got, strict=True)]
    for output in (first("ranking", (want, got), rows=2), first("ranking", *one_query_a_call, rows=4)):
        assert values(output) == {"rank_correlation": 0.8, "best_kept": 0.5}
        assert output.scores["best_kept"].samples == 2


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255)])
def test_psnr_is_of_the_range_of_the_picture(low, high):
    want = low + (high - low) * (0.1 + 0.8 * torch.rand(1, 3, 16, 16))
    assert values(first("image", (want, want + 0.01 * (high - low)))) == {"psnr": 40}


def test_banding_is_warned_of_and_noise_is_not():
    ramp = torch.linspace(0, 1, 512).expand(1, 3, 16, 512)

    def warnings(got):
        return caveats(compared("image", (ramp, got)), Target())

    assert "banding" in warnings((ramp * 64).round() / 64)[0]
    assert not warnings((ramp * 255).round() / 255) and not warnings(ramp + 0.004 * torch.randn(ramp.shape))


def test_each_task_has_a_target_that_can_be_set():
    want = torch.randn(1, 1, 4000)
    pair = want, 1.15 * want  # 16.5 dB
    loads = [Target().load(compared(task, pair)) for task in ("values", "audio", Task("audio", 15))]
    assert loads[0] < 1 < loads[1] and loads[2] < 1
    assert Target(min_sqnr=15).load(compared("audio", pair)) < 1
