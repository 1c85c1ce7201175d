"""Smoothing, equalization, and the precisions between int8 and float."""

import pytest
import torch
from pipeline.tools import checked, compiled, tensor_bytes, weighted
from support import assert_close, assert_identical, chain, kernels, kinds, recipe_of, reloaded, run, sqnr
from torch import nn

import jitquant

pytestmark = [
    pytest.mark.usefixtures("untimed", "toy_layers_as_large"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def recipe(**layers):
    return recipe_of(layers)


def uneven(channels, most):
    return torch.logspace(0, torch.tensor(float(most)).log10(), channels)[torch.randperm(channels)]


def with_outliers(producer):
    """A few of the producer's channels are huge, and the reader's weights make up for it."""
    reader, factors = nn.Linear(64, 64), torch.ones(64).index_fill(0, torch.tensor([3, 40]), 200)
    for tensor in producer.parameters():
        tensor *= factors.view(-1, *[1] * (tensor.ndim - 1))
    reader.weight /= factors
    return reader


def tokens():
    return [torch.randn(1, 32, 64) for _ in range(4)]


@pytest.mark.parametrize(
    ("producer", "between", "passes"),
    [
        (lambda: nn.LayerNorm(64), "y", 0),
        (lambda: nn.RMSNorm(64), "y", 0),
        (lambda: nn.LayerNorm(64), "y.view(-1, 64)", 0),
        (lambda: nn.Linear(64, 64), "y.relu()", 0),
        (lambda: nn.Linear(64, 64), "F.gelu(y)", 1),
    ],
)
def test_outlier_channels_are_smoothed(producer, between, passes):
    first = producer()
    model = compiled(f"y = self.a(x); return self.b({between})", a=first, b=with_outliers(first))
    result, report = checked(model, tokens(), min_sqnr=None)
    x = tokens()[0]
    assert weighted(report)["b"] == "dynamic" and kernels(result)
    assert sum(kinds(result)[kind] for kind in ("aten::addcmul", "aten::mul", "aten::mul_")) == passes
    assert_close(model(x), result(x), 27)
    assert sqnr(model(x), checked(model)[0](x)) < 15  # without inputs, there is nothing to smooth by


@pytest.mark.parametrize(
    "body",
    [
        "y = self.a(x); return self.b(y), y",
        "y = self.a(x); return self.b(y) + y / 200",
        "y = self.a(x); z = self.b(y); y.neg_(); return z, self.b(y)",
        "return self.b(self.a(x)), self.a(x.flip(1))",
        "y = self.a(x); return self.b(y), self.b(y.flip(1))",
    ],
)
def test_smoothing_leaves_other_readers_alone(body):
    norm = nn.LayerNorm(64)
    model = compiled(body, a=norm, b=with_outliers(norm))
    result, _ = checked(model, tokens(), min_sqnr=None)
    inputs = [(x,) for x in tokens()]
    assert_close(run(model, inputs), run(result, inputs), 27)


def test_inputs_far_off_zero_are_centred():
    layer = nn.Linear(64, 64)
    layer.bias -= 100 * layer.weight.sum(1)
    model, inputs = chain(layer), [x + 100 for x in tokens()]
    assert_close(model(inputs[0]), checked(model, inputs[1:], min_sqnr=None)[0](inputs[0]), 27)


def test_a_recipe_gives_the_same_smoothed_result():
    norm = nn.LayerNorm(64)
    model, inputs = chain(norm, with_outliers(norm), nn.GELU(), nn.Linear(64, 8)), tokens()
    first, report = checked(model, inputs)
    assert_identical(first(inputs[0]), checked(model, inputs, recipe=report.recipe)[0](inputs[0]))


@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize(
    "between", ["y.relu()", "F.max_pool2d(F.leaky_relu(y), 2)", "F.pad(y, [1, 0, 1, 0])"]
)
def test_uneven_channels_are_equalized(between, groups):
    first, second, factors = (
        nn.Conv2d(8, 32, 3),
        nn.Conv2d(32, 32, 3, groups=groups),
        uneven(32, 300 if groups > 1 else 100),
    )
    first.weight *= factors.view(-1, 1, 1, 1)
    first.bias *= factors
    second.weight /= factors.view((1, -1, 1, 1) if groups == 1 else (-1, 1, 1, 1))
    model, images = (
        compiled(f"y = self.a(x); return self.b({between})", a=first, b=second),
        torch.randn(9, 1, 8, 20, 20),
    )
    result, report = checked(model, list(images[1:]), min_sqnr=None)
    assert set(weighted(report).values()) == {"static"}
    assert_close(model(images[0]), result(images[0]), 18)
    plain = jitquant.quantize_jit(
        model, {"": torch.ao.quantization.default_per_channel_qconfig}, run, [[(images[1:, 0],)]]
    )
    assert sqnr(model(images[0]), plain(images[0])) < sqnr(model(images[0]), result(images[0])) - 6


def test_a_score_beside_pixels_survives():
    model = chain(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 5, 1))
    head = getattr(model, "2")
    head.weight[:4] *= 300
    head.bias.copy_(torch.tensor([320, 320, 320, 320, 0.5]))
    result, report = checked(model, list(torch.randn(32, 1, 3, 16, 16)))
    x = torch.randn(8, 3, 16, 16)
    assert_close(model(x)[:, 4], result(x)[:, 4], 25)
    assert set(weighted(report).values()) == {"static"}


def test_rows_of_a_batch_do_not_affect_each_other():
    model, x = chain(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(4, 64)
    result, report = checked(model, [x])
    assert set(weighted(report).values()) == {"per_row"} and report.depends_on_batch is False
    mixed = torch.cat([x[:1], 1e4 * x[1:2], torch.zeros(1, 64)])
    assert_identical(result(x)[0], result(mixed)[0])
    for row in range(3):
        assert_close(model(mixed)[row], result(mixed)[row], 25)
    assert result(x[:0]).shape == (0, 8)


def test_the_report_says_when_a_result_depends_on_its_batch():
    model = compiled("return self.a(x)[0]", a=nn.LSTM(16, 16, batch_first=True))
    _, report = checked(model, [torch.randn(4, 5, 16)])
    assert report.depends_on_batch and any("whole batch" in text for text in report.warnings)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(256, 256), (1, 256)),
        (lambda: nn.Conv1d(128, 128, 3), (1, 128, 8)),
        (lambda: nn.Conv2d(64, 128, 3, groups=2), (1, 64, 8, 8)),
        (lambda: nn.ConvTranspose2d(64, 64, 3), (1, 64, 4, 4)),
    ],
)
def test_weight_only_costs_no_size_and_clips_nothing(layer, shape):
    model, x = compiled("return self.a(x)", a=layer()), torch.randn(shape)
    result, report = checked(model, [x], recipe=recipe(a="weight_only"))
    assert weighted(report) == {"a": "weight_only"}
    assert tensor_bytes(result) < 0.3 * tensor_bytes(model)
    assert_close(model(1e3 * x), result(1e3 * x), 38)


@pytest.mark.parametrize("precision", ["dynamic", "per_row", "weight_only"])
def test_repairs_reach_the_export(precision):
    norm = nn.LayerNorm(64)
    model, inputs = compiled("return self.b(self.a(x))", a=norm, b=with_outliers(norm)), tokens()
    exported = reloaded(jitquant.quantize(model, inputs[1:], recipe=recipe(b=precision)).qdq_module())
    assert not kernels(exported)
    assert 27 < sqnr(model(inputs[0]), exported(inputs[0])) < 60
