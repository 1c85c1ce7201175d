"""The limits of each engine's kernels: a layer is right on a kernel, or in float with a reason."""

import pytest
import torch
from support import assert_close, batches, bn, chain, conv, engine, fc, images, kernels, rows, run, saved
from torch import nn
from torch.ao import quantization as aq

import jitquant
from pipeline.tools import (
    ENGINES,
    assert_accounted_for,
    compiled,
    dynamic,
    layers,
    precisions,
    static,
    tracks,
)


@pytest.fixture(params=ENGINES)
def name(request):
    with engine(request.param):
        yield request.param


CONVS = {
    "1d": (nn.Conv1d, 4, 6, 3, {"stride": 2, "padding": 1}),
    "1d depthwise dilated": (nn.Conv1d, 8, 8, 3, {"groups": 8, "dilation": 2}),
    "grouped": (nn.Conv2d, 16, 16, 3, {"groups": 4, "padding": 1}),
    "grouped strided": (nn.Conv2d, 16, 16, 3, {"groups": 2, "padding": 1, "stride": 2}),
    "depthwise": (nn.Conv2d, 8, 8, 5, {"groups": 8, "padding": 2, "stride": 2}),
    "depthwise widening": (nn.Conv2d, 8, 16, 5, {"groups": 8, "padding": 2}),
    "dilated": (nn.Conv2d, 4, 6, (3, 2), {"dilation": (2, 3), "padding": (0, 3), "bias": False}),
    "same, even window": (nn.Conv2d, 4, 4, (2, 4), {"padding": "same"}),
    "3d": (nn.Conv3d, 2, 4, (1, 3, 2), {"stride": (2, 1, 1), "padding": (0, 1, 1)}),
    "3d depthwise": (nn.Conv3d, 8, 8, 3, {"groups": 8, "padding": 1}),
    "transposed 1d": (nn.ConvTranspose1d, 4, 6, 4, {"stride": 2, "padding": 1}),
    "transposed 1d by 8": (nn.ConvTranspose1d, 8, 8, 2, {"stride": 2}),
    "transposed widening": (nn.ConvTranspose2d, 3, 7, 3, {}),
    "transposed narrowing": (nn.ConvTranspose2d, 8, 2, 4, {"stride": 2, "padding": 1}),
    "transposed 2x2": (nn.ConvTranspose2d, 16, 8, 2, {"stride": 2}),
    "transposed 2x2 no bias": (nn.ConvTranspose2d, 8, 8, 2, {"stride": 2, "bias": False}),
    "transposed 2x6": (nn.ConvTranspose2d, 8, 8, (2, 6), {"stride": (1, 2)}),
    "transposed with gaps": (nn.ConvTranspose2d, 4, 4, 2, {"stride": (1, 3)}),
    "transposed output padding": (nn.ConvTranspose2d, 4, 6, 3, {"stride": 2, "output_padding": (1, 0)}),
    "transposed grouped dilated": (nn.ConvTranspose2d, 4, 8, 3, {"groups": 2, "dilation": 2}),
    "transposed depthwise": (nn.ConvTranspose2d, 8, 8, 3, {"groups": 8, "padding": 1, "stride": 2}),
    "transposed 3d": (nn.ConvTranspose3d, 4, 2, 2, {"stride": 2}),
}


def conv_case(case):
    kind, channels, *sizes, options = CONVS[case]
    layer = kind(channels, *sizes, **options)
    return chain(layer, nn.ReLU()), batches(2, channels, *(7, 8, 5)[: layer.weight.dim() - 2])


def with_odd_batches(inputs):
    """Also a batch of one, an empty one, and an input without a batch dimension."""
    (x,) = inputs[0]
    return [inputs[1], (x[:1],), (x[:0],), (x[0],)]


@pytest.mark.parametrize("case", CONVS)
@pytest.mark.may_warn("nothing was quantized")
@pytest.mark.may_warn("with even kernel lengths")
def test_conv(name, case):
    model, inputs = conv_case(case)
    quantized = tracks(model, static(model, inputs, "per_channel"), with_odd_batches(inputs))
    assert_accounted_for(quantized)
    excused = (name == "qnnpack" and "3d" in case) or (name == "onednn" and "transposed" in case)
    assert precisions(quantized) == {"0": "float" if excused else "static"}
    assert not excused or name in layers(quantized)["0"].reason


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 4, 1, padding=2),
        nn.Conv2d(4, 6, 2, dilation=3, padding=2),
        nn.Conv2d(4, 8, 5, groups=4, padding=2, stride=2),
    ],
    ids=["padded past the window", "dilated past the input", "widening with a stride"],
)
def test_a_conv_that_onednn_gets_wrong_stays_in_float_under_any_engine(name, layer):
    model, inputs = chain(layer, nn.Conv2d(layer.out_channels, 4, 1)), batches(2, 4, 7, 8)
    quantized = tracks(model, static(model, inputs, "per_channel"), with_odd_batches(inputs))
    assert precisions(quantized) == {"0": "float", "1": "static"}
    assert "oneDNN" in layers(quantized)["0"].reason


@pytest.mark.parametrize("case", ["1d", "depthwise", "transposed widening", "transposed 2x2"])
@pytest.mark.parametrize("maker", ENGINES)
@pytest.mark.may_warn("nothing was quantized")
def test_file_loads_under_the_other_engines(maker, case):
    model, inputs = conv_case(case)
    with engine(maker):
        file = saved(static(model, inputs, "per_channel"))
    for loader in ENGINES:
        if loader == "onednn" and "transposed" in case:
            continue  # which has no sound kernel for them, and so is never given one
        with engine(loader):
            file.seek(0)
            assert_close(run(model, inputs), run(torch.jit.load(file), inputs))


BETWEEN = {
    "max pool padded": "F.max_pool2d(y, 3, 2, 1)",
    "max pool ceil": "F.max_pool2d(y, 3, 2, ceil_mode=True)",
    "max pool padded ceil": "F.max_pool2d(y, 2, 2, 1, ceil_mode=True)",
    "max pool dilated": "F.max_pool2d(y, 2, 1, 0, 2)",
    "max pool of one": "F.max_pool2d(y, 1, 2)",
    "max pool 1d": "F.max_pool1d(y.flatten(-2), 3, 2, 1, ceil_mode=True).unsqueeze(-1)",
    "max pool 3d": "F.max_pool3d(y.unsqueeze(-1), [2, 2, 1], ceil_mode=True).squeeze(-1)",
    "avg pool padded": "F.avg_pool2d(y, 3, 2, 1)",
    "avg pool padding not counted": "F.avg_pool2d(y, 3, 2, 1, count_include_pad=False)",
    "avg pool ceil": "F.avg_pool2d(y, 3, 2, 1, ceil_mode=True)",
    "avg pool of one": "F.avg_pool2d(y, 1)",
    "avg pool divisor": "F.avg_pool2d(y, 2, divisor_override=1)",
    "avg pool 1d": "F.avg_pool1d(y.flatten(-2), 3, 2, 1).unsqueeze(-1)",
    "avg pool 3d": "F.avg_pool3d(y.unsqueeze(-1), [2, 2, 1]).squeeze(-1)",
    "adaptive pool": "F.adaptive_avg_pool2d(y, [3, 5])",
    "adaptive pool of the same size": "F.adaptive_avg_pool2d(y, [7, 8])",
    "global pool": "F.adaptive_avg_pool2d(y.relu(), [1, 1])",
    "mean": "y.relu().mean([-2, -1], keepdim=True)",
    "add": "(y + self.c(x)).relu()",
    "add broadcast": "y + F.max_pool2d(self.c(x), [7, 8])",
    "mul": "y * self.c(x).sigmoid()",
    "cat": "torch.cat([y, self.c(x)], -1)",
    "scalars": "(y + 0.5) * 2.0",
    "pad": "F.pad(y, [1, 0, 2, 1])",
    "clamp": "y.clamp(-0.5, 1.0)",
    **{op: f"F.{op}(y)" for op in ("hardswish", "hardsigmoid", "tanh", "elu", "leaky_relu", "relu6")},
    "layer norm": "F.layer_norm(y, [8])",
}


@pytest.mark.parametrize("case", BETWEEN)
def test_op_between_convs(name, case):
    model = compiled(f"y = self.a(x); return self.b({BETWEEN[case]})", a=conv(), b=conv(1, 0), c=conv())
    inputs = batches(2, 4, 7, 8)
    quantized = tracks(model, static(model, inputs), with_odd_batches(inputs))
    assert_accounted_for(quantized)
    assert kernels(quantized).total() >= 2


@pytest.mark.parametrize("view", ["y[0].unsqueeze(0)", "y[1:]", "y[:, :, 1:, ::2]", "y.transpose(2, 3)"])
def test_kernels_read_views_of_channels_last_memory(name, view):
    ops = "F.max_pool2d(v, 2), F.avg_pool2d(v, 2), F.hardswish(v), v + v, torch.cat([v, v], 2), v.relu(), v"
    code = f"y = self.a(x); v = {view}; return [self.b(z) for z in ({ops})]"
    model, inputs = compiled(code, a=conv(), b=conv()), images()
    assert_accounted_for(tracks(model, static(model, inputs), inputs))


@pytest.mark.parametrize("mode", ["static", "dynamic", "dynamic_per_channel", "float16"])
@pytest.mark.may_warn("nothing was quantized")
def test_linear_takes_any_leading_shape(name, mode):
    model, inputs = chain(fc(), nn.ReLU(), fc()), rows()
    quantized = static(model, inputs) if mode == "static" else dynamic(model, mode)
    (x,) = inputs[0]
    tracks(
        model,
        quantized,
        [(x,), (x[0],), (x[:0],), (x.view(4, 4, 8)[:0],), (x.view(2, 2, 4, 8).transpose(0, 2),)],
    )
    assert_accounted_for(quantized)
    lacks_kernel = (name == "onednn" and mode != "static") or (name == "qnnpack" and mode == "float16")
    assert ("float" in precisions(quantized).values()) == lacks_kernel


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.may_warn("nothing was quantized")
def test_recurrent(name, kind):
    model, inputs = compiled("return self.rnn(x)[0]", rnn=kind(8, 8)), batches(5, 3, 8)
    assert precisions(tracks(model, dynamic(model), inputs)) == {
        "rnn": "float" if name == "onednn" else "dynamic"
    }


@pytest.mark.parametrize("gain", [1e-6, 1e6])
def test_add_of_very_different_scales(name, gain):
    other = fc().requires_grad_(False)
    other.weight *= gain
    other.bias *= gain
    model, inputs = compiled("return self.c(self.a(x) + self.b(x))", b=other, c=fc()), rows()
    assert_accounted_for(tracks(model, static(model, inputs), inputs))


def test_add_whose_result_is_tiny_beside_its_inputs(name):
    """The sum is lost in the inputs' rounding, but qnnpack must not abort on the ratio of the scales."""
    first, second = fc().requires_grad_(False), fc().requires_grad_(False)
    second.weight.copy_(-first.weight * 0.9999)
    second.bias.copy_(-first.bias)
    model, inputs = compiled("return self.c(self.a(x) + self.b(x))", a=first, b=second, c=fc()), rows()
    assert_accounted_for(tracks(model, static(model, inputs), inputs))


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("gain", [0, 1e-9])
@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_dead_channel_with_a_large_bias(name, kind, gain, tuned):
    layer, inputs = (fc(), rows()) if kind == "linear" else (conv(), images())
    layer.requires_grad_(False)
    layer.weight[1] *= gain
    layer.bias[1] = 4
    model = chain(layer)
    if tuned:
        quantized = jitquant.quantize(model, inputs, mode="static", min_sqnr=None).module
    else:
        quantized = static(model, inputs, "per_channel")
    assert precisions(tracks(model, quantized, inputs, 25)) == {"0": "static"}


def test_layer_whose_output_is_always_zero(name):
    layer = conv().requires_grad_(False)
    layer.bias.fill_(-100)
    model, inputs = chain(layer, nn.ReLU(), conv()), images()
    assert_accounted_for(tracks(model, static(model, inputs), inputs))


@pytest.mark.may_warn("nothing was quantized")
def test_asymmetric_weights(name):
    qconfig = aq.QConfig(aq.default_qconfig.activation, aq.MinMaxObserver.with_args(dtype=torch.qint8))
    model, inputs = chain(conv(), fc()), images()
    quantized = tracks(model, static(model, inputs, qconfig), inputs)
    assert_accounted_for(quantized)
    assert set(precisions(quantized).values()) == {"float" if name == "onednn" else "static"}


def test_batch_norm_of_each_rank(name):
    for kind, shape in [
        (nn.BatchNorm1d, (4, 8)),
        (nn.BatchNorm2d, (4, 3, 8)),
        (nn.BatchNorm3d, (4, 2, 3, 8)),
    ]:
        model, inputs = chain(fc(), nn.Tanh(), bn(kind), nn.ReLU(), fc()), batches(3, *shape)
        assert_accounted_for(tracks(model, static(model, inputs), [*inputs, (inputs[0][0][:0],)]))


@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_shared_layer_whose_calls_differ_only_in_their_output_range(name, kind):
    """qnnpack keeps the output scale of one call in the packed weight until the input scale changes."""
    layer, inputs = (fc(), rows()) if kind == "linear" else (conv(), images())
    model = compiled("y = self.a(x); return self.b(y), self.b(y).relu(), self.b(y[:1])", a=layer, b=layer)
    assert_accounted_for(tracks(model, static(model, inputs), inputs))
    with engine("x86"):
        file = saved(static(model, inputs))
    assert_close(run(model, inputs), run(torch.jit.load(file), inputs))
