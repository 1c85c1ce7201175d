"""jitquant.quantize: the rewrites of the tuned path are right at any size, and on any CPU."""

import itertools

import pytest
import torch
from support import assert_close, batches, bn, chain, conv, engine, fc, images, kernels, kinds, rows, run
from torch import nn

from jitquant import quantize
from pipeline.tools import assert_accounted_for, compiled, layers, ops_run, precisions, tracks

pytestmark = pytest.mark.usefixtures("untimed", "toy_layers_as_large")


def sizes(channels, least=7):
    """Odd and even, a batch of two, and no batch."""
    shapes = [(1, channels, least + i, least + j) for i, j in itertools.product((0, 1), (0, 3))]
    return [(torch.randn(shape),) for shape in [*shapes, (2, channels, 12, 11), (channels, 9, 10)]]


def packed(model):
    """The packed weights that the module's convs read, in order."""
    graph = model.inlined_graph
    convs = [node for node in graph.nodes() if node.kind().startswith("quantized::conv")]
    return [node.inputsAt(1).toIValue() for node in convs]


PADS = [(0, 1, 0, 1), (1, 2, 1, 2), (1, 0, 1, 0), (1, 1, 1, 1), (0, 0, 0, 0), (3, 0, 0, 4), (0, 1)]


@pytest.mark.parametrize("pad", PADS, ids=str)
@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (5, 2)])
def test_depthwise_conv_after_padding(window, stride, pad):
    depthwise = nn.Conv2d(8, 8, window, stride, groups=8)
    code = f"return self.b(F.relu6(self.depthwise(F.pad(self.a(x), {list(pad)}))))"
    model = compiled(code, a=nn.Conv2d(4, 8, 1), depthwise=depthwise, b=nn.Conv2d(8, 8, 1))
    quantized = quantize(model, batches(2, 4, 12, 12), min_sqnr=None).module
    assert set(precisions(tracks(model, quantized, sizes(4, window), 22)).values()) == {"static"}
    assert kinds(quantized)["aten::quantize_per_tensor"] == 1
    # FBGEMM's fast path takes only a padding of half the window.
    weights = packed(quantized)[1]
    assert list(weights.padding()) == [size // 2 for size in weights.unpack()[0].shape[2:]]


@pytest.mark.parametrize("pad", PADS, ids=str)
@pytest.mark.parametrize("window", [3, 5])
def test_an_image_is_not_copied_for_one_sided_padding(window, pad):
    model = compiled(f"return self.a(F.pad(x, {list(pad)}))", a=nn.Conv2d(3, 8, window, 2))
    quantized = tracks(model, quantize(model, batches(2, 3, 32, 32)).module, sizes(3), 30)
    assert ("aten::pad" in kinds(quantized)) == (pad == (3, 0, 0, 4))


@pytest.mark.parametrize(
    "code",
    [
        "self.a(F.pad(x, [0, 1, 0, 1], value=2.0))",
        "self.a(F.pad(x, [0, 1, 0, 1], mode='reflect'))",
        "self.a(F.pad(x, [-1, 2, 0, 1]))",
        "self.a(F.pad(x[..., 1:, :, :], [0, 1, 0, 1, 1, 0]))",
        "self.a(F.pad(x, [0, x.size(-1) % 2 + 1, 0, x.size(-2) % 2 + 1]))",
        "self.a(F.pad(x, [0, 1, 0, 1])).view(-1)",
        "self.a(F.pad(x, [0, 1, 0, 1])).add_(1).relu_()",
        "[(self.a(p), p) for p in [F.pad(x, [0, 1, 0, 1])]]",
    ],
)
def test_padding_that_must_keep_its_meaning(code):
    model, inputs = compiled(f"return {code}", a=nn.Conv2d(8, 8, 3, 2, groups=8)), sizes(8)
    assert_accounted_for(tracks(model, quantize(model, inputs, min_sqnr=None).module, inputs, 28))


def test_traced_same_padding_follows_the_input_size():
    class Same(nn.Conv2d):
        def forward(self, x):
            height, width = (2 - (size + 1) % 2 for size in x.shape[-2:])
            margins = [width // 2, width - width // 2, height // 2, height - height // 2]
            return super().forward(nn.functional.pad(x, margins))

    inputs = sizes(8)[:-1]
    model = torch.jit.trace(nn.Sequential(Same(8, 8, 3, 2, groups=8), bn(channels=8)).eval(), inputs[0])
    assert_accounted_for(tracks(model, quantize(model, inputs[:1] * 2 + inputs).module, inputs, 28))


@pytest.mark.parametrize("activation", [nn.ReLU6(), nn.ReLU6(inplace=True), nn.Hardtanh(0.0, 6.0)], ids=str)
@pytest.mark.parametrize("gain", [0.1, 20])
def test_relu6_is_left_to_saturation(activation, gain):
    model = chain(conv(), activation, conv())
    inputs = [(x * gain,) for (x,) in images()]
    quantized = tracks(model, quantize(model, inputs).module, inputs, 25)
    assert not [
        kind for kind in kinds(quantized) if kind.startswith(("aten::hardtanh", "aten::relu", "aten::clamp"))
    ]


@pytest.mark.parametrize(("low", "high"), [(0, 6), (-1, 1), (0.5, 2), (-3, -1), (-0.3, 100)])
def test_clamp_keeps_its_bounds_on_inputs_beyond_calibration(low, high):
    model, inputs = chain(conv(), nn.Hardtanh(float(low), float(high))), [(x * 10,) for (x,) in images()]
    quantized = tracks(model, quantize(model, inputs).module, inputs, 22)
    result, step = quantized(inputs[0][0] * 100), (max(high, 0) - min(low, 0)) / 255
    assert low - step <= result.min() and result.max() <= high + step


def test_unclamped_value_with_a_second_reader():
    model = compiled("y = self.a(x); return self.b(F.relu6(y)), y", a=conv(), b=conv())
    inputs = [(x * 10,) for (x,) in images()]
    assert_accounted_for(tracks(model, quantize(model, inputs).module, inputs, 22))


@pytest.mark.parametrize("name", ["x86", "fbgemm", "qnnpack"])
def test_weights_are_small_enough_that_no_cpu_saturates(name):
    with engine(name):
        quantized = quantize(chain(conv(), conv()), images()).module
        weights = [each.unpack()[0].int_repr() for each in packed(quantized)]
    ordered = torch.cat(weights).flatten(1).int().sort().values
    # Without VNNI, any two products of a channel may be added in 16 bits.
    pairs = torch.maximum(ordered[:, -2:].sum(1), -ordered[:, :2].sum(1))
    assert len(pairs) == 8 and 64 < pairs.min() <= pairs.max() <= 32767 // 255


@pytest.mark.parametrize("kind", ["linear", "lstm", "gru cell"])
def test_dynamic_layers_survive_the_worst_sums(kind):
    """Products that are all near the largest overflow the 16-bit sums of CPUs without VNNI."""
    layer = {"linear": nn.Linear, "lstm": nn.LSTM, "gru cell": nn.GRUCell}[kind](64, 8).requires_grad_(False)
    for weight in layer.parameters():
        weight.uniform_(0.009, 0.01)
    model, inputs = compiled("return self.a(x)", a=layer), [(1 - torch.rand(4, 64) / 20,)]
    with engine("fbgemm"):
        assert precisions(tracks(model, quantize(model).module, inputs, 30)) == {"a": "dynamic"}


def test_dynamic_linear_uses_all_eight_bits_of_its_input():
    layer = fc().requires_grad_(False)
    layer.weight.copy_(torch.eye(8))
    model, ramp = chain(layer), torch.linspace(0, 1, 4096).view(-1, 8)
    assert quantize(model).module(ramp)[:, 0].unique().numel() > 200


def test_ranges_ignore_a_rare_outlier():
    model, inputs = chain(conv()), batches(16, 4, 64, 64)
    spiked = inputs[0][0].clone()
    spiked[0, 0, 0, 0] = 30
    widest = quantize(model, [(spiked[:1, :, :4, :4],)]).module
    chosen = quantize(model, [(spiked,), *inputs * 8]).module
    errors = [(each(*inputs[1]) - model(*inputs[1])).norm() for each in (chosen, widest)]
    assert errors[0] < errors[1]


def test_residual_block_stays_in_int8():
    code = (
        "y = F.max_pool2d(self.a(x).relu(), 2); y = (self.b(y) + y).relu(); return self.c(F.avg_pool2d(y, 2))"
    )
    model, inputs = compiled(code, a=conv(), b=conv(), c=conv()), sizes(4)
    quantized = tracks(model, quantize(model, inputs).module, inputs)
    assert kernels(quantized)["quantized::add_relu"] == 1
    ops = ops_run(quantized, *inputs[0])
    assert (ops["aten::quantize_per_tensor"], ops["aten::dequantize"]) == (1, 1)


def test_no_round_trip_for_ops_between_dynamic_layers():
    model = compiled("y = self.norm(self.a(x) + x); return self.b(F.hardswish(y) * y)", norm=nn.LayerNorm(8))
    quantized = quantize(model, rows()).module
    assert "aten::quantize_per_tensor" not in kinds(quantized)
    assert_accounted_for(quantized)


def test_grouped_conv_without_a_fast_kernel_stays_in_float():
    model, inputs = chain(nn.Conv2d(6, 6, 3, groups=6, dilation=2), nn.Conv2d(6, 4, 1)), sizes(6)
    quantized = quantize(model, inputs).module
    assert "slower" in layers(quantized)["0"].reason
    assert_close(run(model, inputs), run(quantized, inputs), 25)


@pytest.mark.may_warn("nothing was quantized")
def test_values_that_span_orders_of_magnitude_stay_in_float():
    model = chain(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1))
    inputs = [(2 * torch.randn(2, 4, 32, 32)).exp() for _ in range(4)]
    first = quantize(model, inputs, min_sqnr=None).report.layers[0]
    assert first.precision == "float" and "too wide a range" in first.reason


def test_bias_correction_removes_the_mean_error_of_rounded_weights():
    model = chain(nn.Conv2d(64, 16, 3))
    inputs = [1 + 0.1 * torch.randn(2, 64, 12, 12) for _ in range(4)]
    error = quantize(model, inputs).module(inputs[0]) - model(inputs[0])
    assert error.mean((0, 2, 3)).abs().max() < 0.002
