"""What is measured, on which inputs, and what the user is told."""

import math

import pytest
import torch
from pipeline.tools import checked, compiled, weighted
from support import assert_close, chain, script, sqnr
from torch import nn

import jitquant
from jitquant._base.calls import Sample
from jitquant._judging.comparison import Comparison
from jitquant._judging.holdout import Holdout
from jitquant._judging.reference import OutputFacts

pytestmark = [pytest.mark.usefixtures("untimed"), pytest.mark.filterwarnings("ignore::UserWarning")]

UNITS = torch.tensor([60.0, 120000.0, 4.0, 0.4])  # features in their own units


def records(count):
    return (2 * torch.rand(count, 4) - 1) * UNITS


@torch.no_grad()
def tabular(classes):
    net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, classes))
    net[0].weight /= UNITS / 4
    return net


def figures(want, got, **facts):
    comparison = Comparison([OutputFacts("forward", **facts)])
    comparison.add("forward", want, got)
    return comparison.figures()[0].outputs[0]


def test_an_offset_is_no_signal():
    want, noise = torch.randn(256, 8), 0.1 * torch.randn(256, 8)
    assert figures(want + 100, want + 100 + noise).sqnr == pytest.approx(20, abs=1)


def test_the_shift_that_softmax_ignores_is_no_signal():
    want, noise, shift = torch.randn(256, 64), 0.1 * torch.randn(256, 64), 50 * torch.randn(256, 1)
    assert figures(want + shift, want + shift + noise, kind="logits").sqnr == pytest.approx(20, abs=1)


@pytest.mark.parametrize("mask", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_masked_entries_are_no_signal(mask):
    want, masked = torch.randn(256, 8), torch.rand(256, 8) < 0.3
    got = want + 0.1 * torch.randn(256, 8)
    assert figures(want.masked_fill(masked, mask), got.masked_fill(masked, mask)).sqnr == pytest.approx(
        20, abs=1
    )


def test_large_columns_do_not_hide_a_small_one():
    want = torch.randn(256, 5) * torch.tensor([300, 300, 300, 300, 0.2])
    assert figures(want, want * torch.tensor([1, 1, 1, 1, 0])).sqnr < 8


def test_agreement_and_divergence():
    want, got = torch.tensor([[0.8, 0.2], [0.6, 0.4]]), torch.tensor([[0.8, 0.2], [0.4, 0.6]])
    for found in (
        figures(want, got),
        figures(want.log(), got.log()),
        figures(want.log() + 3, got.log(), kind="logits"),
    ):
        assert (found.agreement, found.decisions) == (0.5, 2)
        assert found.divergence == pytest.approx(0.1 * math.log(1.5), rel=1e-4)


def test_one_row_more_in_another_order_is_still_a_match():
    want = 100 * torch.rand(19, 4)
    found = figures(want, torch.cat([want.flip(0) + 0.1, torch.full((1, 4), 500.0)]), is_selected=True)
    assert found.agreement == pytest.approx(19 / 19.5) and found.sqnr > 40


def test_a_detector_that_filters_by_score_is_quantized():
    net = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 5, 1)
    )
    images = list(torch.randn(16, 1, 3, 96, 96))
    model = compiled(
        "cells = self.net(x)[0].flatten(1).t(); kept = cells[cells[:, 4] > self.least]\n"
        "return kept[:, :4] * 100, kept[:, 4].sigmoid()",
        net=net,
        least=net(images[0])[0, 4].quantile(0.95).item(),
    )
    _, report = checked(model, images)
    assert set(weighted(report).values()) == {"static"}
    assert 0.8 < report.agreement < 1 and report.target_met


def test_empty_outputs_are_not_exact():
    model = compiled("y = self.a(x).flatten(); return y[y > 99]", a=nn.Conv2d(3, 16, 3))
    _, report = checked(model, [torch.randn(1, 3, 16, 16)])
    assert report.sqnr is None
    assert any("nothing to compare" in text for text in report.warnings)


def test_blank_inputs_at_the_start_do_not_decide():
    model = chain(tabular(10))
    result, report = checked(model, [torch.zeros(1, 4)] * 16 + list(records(200)[:, None]))
    x = records(100)
    measured = sqnr(model(x), torch.cat([result(row) for row in x[:, None]]))
    assert measured > 20 and 12 < report.sqnr < measured + 6
    assert report.measured_on == "32 of 216 inputs, held out of calibration"


@pytest.mark.parametrize(("count", "held_out"), [(15, 0), (16, 4), (1000, 32)])
def test_inputs_are_held_out_from_the_whole_stream(count, held_out):
    holdout = Holdout(in_order=False)
    seen = {sample.args[0] for sample in holdout.for_calibration(Sample((i,)) for i in range(count))}
    judged = {sample.args[0] for sample in holdout.samples}
    assert seen | judged == set(range(count)) and len(judged - seen) == held_out
    assert min(judged) < count / 4 and max(judged) >= count * 3 / 4


def test_a_log_softmax_does_not_hide_wrong_labels():
    model, x = chain(tabular(1000), nn.LogSoftmax(-1)), records(500)
    result, report = checked(model, [records(8) for _ in range(32)])
    assert (model(x).argmax(1) == result(x).argmax(1)).float().mean() > 0.9
    assert report.agreement > 0.85


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"min_sqnr": 40}, "no floating-point output"), ({"min_agreement": 0.9, "inputs": None}, "no inputs")],
)
def test_a_target_that_cannot_be_measured_is_not_met(options, reason):
    model = compiled("return self.a(x).argmax(-1)", a=tabular(10))
    _, report = checked(model, **{"inputs": [records(64)], **options})
    assert report.target_met is False
    assert any(reason in text for text in report.warnings)


def test_validation_inputs_are_not_calibrated_on():
    model, x = chain(nn.Conv2d(3, 16, 3)), torch.randn(1, 3, 16, 16)
    result, report = checked(model, [x], validation=iter([100 * x]))
    assert report.measured_on == "1 validation inputs"
    assert report.layers[0].stepped_from == "static"
    assert_close(model(100 * x), result(100 * x))


def test_nan_that_float_makes_is_no_crash():
    model, x = (
        compiled("return self.a(x / x.norm(2, -1, keepdim=True))", a=nn.Linear(16, 4)),
        torch.randn(8, 1, 16),
    )
    x[5] = 0
    result, report = checked(model, list(x))
    assert report.sqnr > 20
    assert_close(model(x), result(x))


def test_a_ruined_result_has_a_warning_whatever_the_target():
    model = compiled("return (300 * self.a(x)).sin()", a=nn.Linear(64, 64))
    _, report = checked(model, [torch.randn(1, 64)], min_sqnr=None)
    assert any("far from float" in text for text in report.warnings)


def test_drift_over_a_long_run_is_seen():
    def forward(self, x):
        self.phase += self.a(x)
        return self.phase.sin()

    model, x = script(forward, a=nn.Linear(64, 64), phase=torch.zeros(1, 64)), torch.randn(1, 64)
    stream = list(x + torch.randn(800, 1, 64) / 2)
    short, long = (jitquant.quantize(model, stream[:calls], min_sqnr=None).report.sqnr for calls in (16, 800))
    assert long < short - 15
