"""Each guard of the op table keeps its op in float, right, and with the reason on record."""

import pytest
import torch
from support import assert_close, bag_inputs, batches, bn, chain, fc, kernels, kinds, rows, run
from torch import nn
from torch.ao import quantization as aq

from pipeline.tools import assert_accounted_for, compiled, dynamic, layers, static, tracks

pytestmark = pytest.mark.filterwarnings("ignore:nothing was quantized")


def only_reason(quantized):
    assert_accounted_for(quantized)
    (reason,) = {layer.reason for layer in layers(quantized).values() if layer.precision == "float"}
    return reason


def spoiled(tensor, value):
    tensor.view(-1)[0] = value
    return tensor


WEIGHTED = {
    "weight from the input": ("F.linear(x, x)", None, "not constant"),
    "bias from the input": ("F.linear(x, self.w, x[0])", lambda: torch.randn(8, 8), "bias is not constant"),
    "complex": (
        "F.linear(x.to(torch.cfloat), self.w).abs()",
        lambda: torch.randn(8, 8, dtype=torch.cfloat),
        "not float32",
    ),
    "sparse": ("F.linear(x, self.w)", lambda: torch.randn(8, 8).relu().to_sparse(), "dense"),
    "empty": ("F.linear(x, self.w)", lambda: torch.randn(0, 8), "empty"),
    "infinite weight": ("F.linear(x, self.w)", lambda: spoiled(torch.randn(8, 8), torch.inf), "not finite"),
    "NaN weight": ("F.linear(x, self.w)", lambda: spoiled(torch.randn(8, 8), torch.nan), "not finite"),
    "infinite bias": ("F.linear(x, self.w, self.w[0] / 0)", lambda: torch.randn(8, 8), "not finite"),
    "vector": ("F.linear(x, self.w)", lambda: torch.randn(8), "not a matrix"),
    "broadcast bias": (
        "F.linear(x, self.w, self.w[0, :1])",
        lambda: torch.randn(8, 8),
        "one value a channel",
    ),
}


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("case", WEIGHTED)
def test_linear(case, mode):
    code, weight, words = WEIGHTED[case]
    model, inputs = compiled(f"return {code}, self.a(x)", w=weight and weight()), rows()
    quantized = static(model, inputs) if mode == "static" else dynamic(model)
    assert words in only_reason(tracks(model, quantized, inputs))


def test_conv_with_a_stride_from_the_input():
    model = compiled("return F.conv1d(x, self.w, None, [n])", "x, n: int", w=torch.randn(4, 4, 3))
    inputs = [(torch.randn(2, 4, 9), n) for n in (1, 2)]
    assert "stride" in only_reason(tracks(model, static(model, inputs), inputs, 100))


def test_float16_overflow():
    layer = fc().requires_grad_(False)
    layer.weight[0, 0] = 1e5
    model = chain(layer)
    assert "too large" in only_reason(tracks(model, dynamic(model, "float16"), rows(), 100))


def test_recurrent_weights_from_the_input():
    code = "return torch.gru(x, torch.zeros(1, 3, 8), weights, False, 1, 0.0, False, False, False)[0]"
    model = compiled(code, "x, weights: list[Tensor]")
    inputs = [(torch.randn(5, 3, 8), [torch.randn(24, 8), torch.randn(24, 8)])]
    assert "not constant" in only_reason(tracks(model, dynamic(model), inputs, 100))


def test_cell_weights_from_the_input():
    model = compiled("return torch.rnn_tanh_cell(x, x, self.w, x[:8])", w=torch.randn(8, 8))
    assert "not constant" in only_reason(tracks(model, dynamic(model), rows(), 100))


def test_recurrent_dropout():
    code = "return torch.gru(x, torch.zeros(1, 3, 8), [self.w, self.w], False, 1, 0.5, True, False, False)[0]"
    model = compiled(code, w=torch.randn(24, 8))
    assert "dropout" in only_reason(tracks(model, dynamic(model), batches(5, 3, 8), 100))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("F.embedding_bag(ids, self.w, starts, mode='max')", "max"),
        ("F.embedding_bag(ids, self.w, starts, padding_idx=2)", "padding_idx"),
        ("torch.embedding_bag(self.w, ids, starts, False, 1)[:3]", "auxiliary"),
        ("F.embedding(ids, self.w.long())", "not float32"),
        ("F.embedding(ids, self.w.roll(int(starts[1])))", "not constant"),
    ],
)
def test_table(code, words):
    model = compiled(f"return {code}", "ids, starts", w=torch.randn(10, 16))
    assert words in only_reason(tracks(model, dynamic(model, "weight_only8"), bag_inputs(), 100))


@pytest.mark.parametrize(
    ("code", "norm", "words"),
    [
        ("torch.add(y, self.c(x), alpha=2)", None, "alpha"),
        ("torch.add(y, 0.5, alpha=2)", None, "alpha"),
        ("self.norm(y)", lambda: bn(nn.BatchNorm1d, track_running_stats=False), "statistics of the batch"),
        ("F.batch_norm(y, x[0, :, 0], x[0, :, 0].cosh())", None, "needs a weight"),
        ("self.norm(y)", lambda: bn(nn.InstanceNorm1d, track_running_stats=True), "running statistics"),
    ],
)
def test_op_with_a_kernel(code, norm, words):
    model = compiled(f"y = self.a(x).tanh(); return self.b({code})", c=fc(), norm=norm and norm())
    inputs = batches(3, 4, 8)
    assert words in only_reason(tracks(model, static(model, inputs), inputs))


@pytest.mark.parametrize(
    "code",
    [
        "F.avg_pool2d(y, [3, 1], divisor_override=1)",
        "F.pad(y, [0, 0, 1, 1], value=9.0)",
        "F.pad(y, [0, 0, 1, 1], mode='reflect')",
        "F.pad(y, [0, 0, 1, 1], mode='circular')",
        "y.mean([1], dtype=torch.float64).float()",
        "F.leaky_relu(y, 5.0)",
        "F.leaky_relu(y, -5.0)",
    ],
)
def test_op_that_cannot_keep_its_input_range(code):
    model, inputs = compiled(f"y = self.a(x); return self.b({code})"), batches(2, 3, 6, 8)
    quantized = tracks(model, static(model, inputs), inputs, 25)
    assert kernels(quantized) == {"quantized::linear": 2}
    assert kinds(quantized)["aten::quantize_per_tensor"] == 2


@pytest.mark.parametrize("op", ["dropout", "feature_dropout"])
@pytest.mark.may_warn("training mode is fixed")
def test_dropout_that_is_always_on(op):
    model, inputs = compiled(f"return self.b(torch.{op}(self.a(x), 0.5, True))"), rows()
    quantized = static(model, inputs * 8)
    results = []
    for each in (model, quantized):
        torch.manual_seed(1)
        results.append(run(each, inputs))
    assert_close(*results, 15)


@pytest.mark.parametrize(
    ("activation", "weight", "words"),
    [
        (aq.MinMaxObserver.with_args(dtype=torch.qint8), aq.default_weight_observer, "quint8"),
        (aq.default_observer, aq.default_observer, "qint8"),
        (aq.default_observer, aq.default_per_channel_weight_observer.with_args(ch_axis=1), "axis 0"),
    ],
)
def test_qconfig_that_no_kernel_takes(activation, weight, words):
    model, inputs = chain(fc()), rows()
    assert words in only_reason(
        tracks(model, static(model, inputs, aq.QConfig(activation, weight)), inputs, 100)
    )
