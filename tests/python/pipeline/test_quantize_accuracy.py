"""jitquant.quantize: accuracy control, and the report."""

import json
import logging
import math

import pytest
import torch
from support import (
    assert_close,
    chain,
    conv,
    fc,
    images,
    kernels,
    reloaded,
    rows,
    run,
    saved,
    sqnr,
    unchanged,
)
from torch import nn

from jitquant import Report, quantize
from pipeline.tools import compiled, layers, precisions, tracks

pytestmark = pytest.mark.usefixtures("untimed", "toy_layers_as_large")


class Fragile(nn.Module):
    """Its layer ignores one direction, in which its input is huge. No rounding of either survives that."""

    def __init__(self):
        super().__init__()
        self.layer, direction = faithful(), nn.functional.normalize(torch.randn(8), dim=0)
        self.layer.weight -= torch.outer(self.layer.weight @ direction, direction)
        self.register_buffer("outlier", direction * 1e3)

    def forward(self, x):
        return self.layer(torch.addcmul(x, x[..., :1], self.outlier))


def faithful():
    """A layer that neither fades the signal nor drowns it in a bias."""
    layer = nn.Linear(8, 8, bias=False).requires_grad_(False)
    nn.init.orthogonal_(layer.weight)
    return layer


def stack(depth=6, fragile=(3,)):
    return chain(*(Fragile() if i in fragile else faithful() for i in range(depth)))


def reverted(result):
    return [layer.name for layer in result.report.layers if layer.stepped_from]


def measured(model, quantized, inputs):
    with torch.no_grad():
        return sqnr(*(torch.cat([each(*args) for args in inputs]) for each in (model, quantized)))


@pytest.mark.parametrize("mode", ["auto", "static"])
@pytest.mark.parametrize("fragile", [(0,), (5,), (1, 4)])
def test_only_the_sensitive_layers_go_back(mode, fragile):
    model, inputs = stack(fragile=fragile), rows()
    result = quantize(model, inputs, mode=mode)
    assert reverted(result) == [f"{i}.layer" for i in fragile]
    assert measured(model, reloaded(result.module), inputs) >= 12
    assert all("sensitive" in layer.reason for layer in result.report.layers if not layer.kernel)


@pytest.mark.warns("far from float")
def test_none_turns_the_control_off():
    result = quantize(stack(), rows(), min_sqnr=None)
    assert not reverted(result) and result.report.sqnr < 12
    assert [layer.sqnr > 30 for layer in result.report.layers[:4]] == [True, True, True, False]


@pytest.mark.filterwarnings("ignore:the accuracy target costs most of the gain")
def test_higher_targets_cost_more_layers():
    model, inputs = stack(fragile=()), rows()
    plain = quantize(model, inputs)
    counts = [len(reverted(plain))]
    for target in (plain.report.sqnr + 1, plain.report.sqnr + 5):
        result = quantize(model, inputs, min_sqnr=target)
        assert measured(model, result.module, inputs) >= target
        counts.append(len(reverted(result)))
    assert 0 == counts[0] < counts[1] < counts[2] <= 6


@pytest.mark.filterwarnings("ignore:the accuracy target costs most of the gain")
def test_the_worst_output_decides():
    model = compiled("return {'loud': self.a(x) * 1e3, 'quiet': [self.b(x)]}", b=Fragile())
    assert "b.layer" in reverted(quantize(model, rows()))


def agreement(model, inputs):
    """A metric: the share of decisions that are those of the float model."""
    x = torch.cat([x for (x,) in inputs])
    labels = model(x).argmax(1)
    return lambda candidate: (candidate(x).argmax(1) == labels).float().mean()


@pytest.mark.parametrize("with_inputs", [True, False])
def test_metric(with_inputs):
    model, inputs = stack(), rows()
    metric = agreement(model, inputs)
    result = quantize(model, inputs if with_inputs else None, min_sqnr=None, metric=metric, max_drop=0.2)
    assert reverted(result) == ["3.layer"] and metric(result.module) >= 0.8


def test_model_without_a_float_output():
    model, inputs = compiled("return self.a(x).argmax(1)", a=stack()), rows()
    result = quantize(model, inputs)
    assert result.report.sqnr is None and result.report.agreement >= 0.9
    assert reverted(result) == ["a.3.layer"]
    (x,), labels = inputs[0], model(*inputs[0])
    result = quantize(model, inputs, metric=lambda each: (each(x) == labels).float().mean(), max_drop=0.2)
    assert reverted(result) == ["a.3.layer"]


def test_search_is_bounded_and_shows_progress(caplog):
    model, inputs, calls = stack(32, (5, 20)), rows(), []
    metric = agreement(model, inputs)
    with caplog.at_level(logging.INFO, "jitquant"):
        result = quantize(model, inputs, metric=lambda each: calls.append(1) or metric(each), max_drop=0.5)
    assert reverted(result) == ["5.layer", "20.layer"]
    assert len(calls) <= 16
    assert "sensitivity" in caplog.text


def test_error_in_the_metric_reaches_the_caller():
    model = stack()
    with unchanged(model), pytest.raises(ZeroDivisionError):
        quantize(model, rows(), metric=lambda _: 1 / 0, max_drop=0.1)


@pytest.mark.filterwarnings("ignore:nothing was quantized")
@pytest.mark.parametrize("options", [{"min_sqnr": 1000}, {"metric": lambda _: 1.0, "max_drop": -1}], ids=len)
def test_target_that_cannot_be_met(options):
    model, inputs = stack(3, ()), rows()
    with pytest.warns(UserWarning, match="cannot be met"):
        result = quantize(model, inputs, **options)
    assert any("cannot be met" in text for text in result.report.warnings)
    tracks(model, result.module, inputs)


@pytest.mark.may_warn("far from float")
def test_recipe_is_followed_even_if_it_misses_the_target():
    model, inputs = stack(), rows()
    recipe = quantize(model, inputs, min_sqnr=None).report.recipe
    with pytest.warns(UserWarning, match="cannot be met"):
        assert quantize(model, inputs, recipe=recipe).report.recipe == recipe


class Accumulator(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.calls = layer, 0
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.calls += 1
        self.total += x.flatten(0, -2).mean(0) + 1
        return self.layer(x + self.total) * (-1) ** self.calls


@pytest.mark.parametrize("kind", ["conv", "fragile"])
@pytest.mark.filterwarnings("ignore:the accuracy target costs most of the gain")
@pytest.mark.may_warn("requires_grad=True to a scalar")
def test_stateful_model_is_compared_from_the_same_state(kind):
    layer, inputs = (conv(), images()) if kind == "conv" else (nn.Sequential(faithful(), Fragile()), rows())
    model = torch.jit.script(Accumulator(layer).eval())
    run(model, inputs[:1])
    with unchanged(model):
        result = quantize(
            model, inputs, min_sqnr=25, metric=lambda each: each(*inputs[0]).std(), max_drop=0.5
        )
    assert model.calls == result.module.calls == 1
    assert kernels(result.module) and result.report.sqnr > 25
    assert_close(run(model, inputs), run(result.module, inputs), 25)


def test_model_that_draws_random_numbers():
    """Noise that the model adds itself is not an error of quantization."""
    model = compiled("y = self.a(x); return self.b(y + torch.randn_like(y))")
    assert precisions(quantize(model, rows()).module).get("a") == "dynamic"


def test_report_agrees_with_the_module():
    model, inputs = chain(conv(), nn.ReLU(), nn.Flatten(), nn.Linear(256, 64), nn.Linear(64, 8)), images()
    result = quantize(model, inputs, skip="4")
    report = result.report
    assert [(layer.path, layer.precision, layer.weight_bytes) for layer in report.layers] == [
        ("0", "static", 4 * 4 * 9 * 4),
        ("3", "per_row", 256 * 64 * 4),
        ("4", "float", 64 * 8 * 4),
    ]
    assert {layer.kernel for layer in report.layers[:2]} == kernels(result.module).keys()
    assert all(25 < layer.sqnr < 60 for layer in report.layers[:2])
    assert "skip" in report.layers[2].reason and layers(result.module).keys() == {"0", "3", "4"}
    assert 20 < report.sqnr < measured(model, result.module, inputs)  # the mean does not count as signal
    assert report.float_bytes == pytest.approx(len(saved(model).getvalue()), rel=0.02)
    assert report.quantized_bytes == pytest.approx(len(saved(result.module).getvalue()), rel=0.02)
    assert (report.float_latency_ms, report.quantized_latency_ms, report.warnings) == (2, 1, [])
    assert Report.from_json(report.to_json()) == report
    assert all((layer.kernel or layer.reason) in str(report) for layer in report.layers)


def test_report_without_inputs():
    report = quantize(chain(conv(), fc())).report
    assert (report.sqnr, report.float_latency_ms, report.quantized_latency_ms) == (None, None, None)
    assert "calibration" in report.layers[0].reason
    assert json.loads(report.to_json())["layers"][1]["precision"] == "dynamic"


def test_slower_result_is_announced(untimed):
    untimed.reverse()
    with pytest.warns(UserWarning, match="slower than float"):
        assert "slower than float" in str(quantize(chain(fc()), rows()).report)


def test_latency_is_measured(monkeypatch):
    monkeypatch.undo()
    report = quantize(chain(fc()), rows()).report
    assert 0 < report.float_latency_ms < math.inf and 0 < report.quantized_latency_ms < math.inf
