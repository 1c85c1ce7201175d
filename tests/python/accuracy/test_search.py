"""Layers step down until the target is met."""

import pytest
import torch
from pipeline.tools import checked, compiled, weighted
from support import assert_identical, chain, sqnr
from torch import nn
from torch.jit.mobile import _load_for_lite_interpreter

import jitquant

pytestmark = [pytest.mark.usefixtures("untimed"), pytest.mark.filterwarnings("ignore::UserWarning")]


def convs():
    return chain(*(layer for _ in range(4) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())))


def images(count=4):
    return list(torch.randn(count, 1, 32, 8, 8))


def test_weights_stay_in_8_bits_while_that_is_enough():
    model, inputs = convs(), images()
    plain = checked(model, inputs)[1]
    result, report = checked(model, inputs, min_sqnr=plain.sqnr + 3)
    assert "weight_only" in weighted(report).values() and "float" not in weighted(report).values()
    assert report.target_met and report.quantized_bytes < 1.1 * plain.quantized_bytes
    stepped = [layer for layer in report.layers if layer.stepped_from]
    assert stepped and all(layer.stepped_from == "static" and layer.harm > 0 for layer in stepped)
    x = images(1)[0]
    assert sqnr(model(x), result(x)) > plain.sqnr + 3
    assert_identical(result(x), checked(model, inputs, recipe=report.recipe)[0](x))


def test_only_the_sensitive_layer_steps_down():
    layers = {name: nn.Linear(64, 64) for name in "abc"}
    model = compiled("return self.a(x) + (500 * self.b(x)).sin() + self.c(x)", **layers)
    _, report = checked(model, [torch.randn(1, 64) for _ in range(4)])
    assert weighted(report) == {"a": "dynamic", "b": "float", "c": "dynamic"}
    assert "Stepped" in str(report) or "stepped" in str(report)
    assert jitquant.Report.from_json(report.to_json()) == report


def test_min_agreement():
    model, inputs = chain(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1000)), [torch.randn(1, 512, 64)]
    assert checked(model, inputs, task="classification")[1].agreement < 0.995
    result, report = checked(model, inputs, min_agreement=0.995)
    assert report.target_met and report.agreement >= 0.995
    assert (model(*inputs).argmax(-1) == result(*inputs).argmax(-1)).float().mean() >= 0.995


@pytest.mark.parametrize("min_sqnr", [12, 45])
def test_a_model_of_many_layers_gives_the_same_result(monkeypatch, tmp_path, min_sqnr):
    model, inputs = convs(), images()
    few = jitquant.quantize(model, inputs, min_sqnr=min_sqnr)
    monkeypatch.setattr("jitquant._quantizing.search._MANY_LAYERS", 1)
    many = jitquant.quantize(model, inputs, min_sqnr=min_sqnr)
    assert many.report.target_met
    many.module._save_for_lite_interpreter(str(tmp_path / "many.ptl"))
    lite = _load_for_lite_interpreter(str(tmp_path / "many.ptl"))
    assert_identical(lite(inputs[0]), few.module(inputs[0]))


def test_running_out_of_time_is_said():
    _, report = checked(convs(), images(), min_sqnr=60, max_seconds=0)
    assert report.target_met is False and set(weighted(report).values()) == {"static"}
    assert any("max_seconds" in text for text in report.warnings)


def test_a_result_that_gains_nothing_is_not_worth_deploying(untimed):
    untimed[:] = [1.0, 1.0]
    _, report = checked(convs(), images(), skip=["0", "2", "4"])
    assert any("not worth deploying" in text for text in report.warnings)


@pytest.mark.parametrize("options", [{"min_agreement": 98}, {"max_seconds": -1}, {"validation": []}])
def test_bad_options(options):
    with pytest.raises(jitquant.QuantizationError, match=next(iter(options))):
        jitquant.quantize(convs(), images(), **options)
