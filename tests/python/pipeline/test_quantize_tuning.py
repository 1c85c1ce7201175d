"""jitquant.quantize: the rewrites around the kernels change the speed, and nothing that a caller can see."""

import pytest
import torch
from support import (
    batches,
    chain,
    engine,
    fc,
    kernels,
    kinds,
    rows,
)
from torch import nn

from jitquant import quantize
from pipeline.tools import (
    ENGINES,
    assert_accounted_for,
    compiled,
    layers,
    ops_run,
    precisions,
    records,
    tracks,
    tuned,
)

pytestmark = pytest.mark.usefixtures("untimed", "toy_layers_as_large")


# Short 1-D convolutions

GEOMETRIES = [
    {"kernel_size": 1},
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": 4, "stride": 2, "padding": 2, "bias": False},
    {"kernel_size": 3, "dilation": 2, "padding": 2},
    {"kernel_size": 1, "stride": 3},
]


def lengths(channels):
    return [
        (torch.randn(shape),)
        for shape in [(1, channels, 2), (3, channels, 51), (channels, 9), (0, channels, 4)]
    ]


@pytest.mark.parametrize("name", [name for name in ENGINES if name != "onednn"])
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.may_warn("one range serves a whole batch")
def test_a_conv1d_with_an_output_or_two_is_dynamic_and_right_at_any_length(geometry, name):
    model = compiled("return self.a(x).relu().view(-1)", a=nn.Conv1d(6, 5, **geometry))
    with engine(name):
        quantized = tracks(model, tuned(model, batches(8, 6, 1)), lengths(6), 30)
    assert precisions(quantized) == {"a": "dynamic"}
    assert kernels(quantized) == {"quantized::linear_dynamic": 1}


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.may_warn("one range serves a whole batch")
def test_a_short_float_conv1d_becomes_a_product_that_is_right_at_any_length(geometry):
    model = chain(nn.Conv1d(3, 5, **geometry), nn.ReLU(), nn.Conv1d(5, 5, 1))
    quantized = tuned(model, batches(2, 3, 6), skip="0")
    assert "aten::conv1d" not in kinds(quantized)
    with pytest.warns(UserWarning, match="nothing was quantized"):
        tracks(model, tuned(model, batches(2, 3, 6), skip="*"), lengths(3), 100)


@pytest.mark.may_warn("one range serves a whole batch")
def test_a_recipe_with_short_convs_gives_the_same_file():
    model, inputs = chain(nn.Conv1d(3, 5, 3), nn.ReLU(), nn.Conv1d(5, 5, 3, stride=2)), batches(8, 3, 7)
    first = quantize(model, inputs, skip="0")
    assert precisions(first.module) == {"0": "float", "2": "dynamic"}
    again = quantize(model, inputs, recipe=first.report.recipe, skip="0")
    assert records(again.module) == records(first.module)
    assert kinds(quantize(model, inputs, recipe=first.report.recipe).module) == kinds(first.module)
    tracks(model, first.qdq_module(), batches(2, 3, 30), 30)


def test_a_long_or_forced_conv1d_stays_static():
    model = chain(nn.Conv1d(4, 4, 3))
    assert precisions(tuned(model, batches(8, 4, 5))) == {"0": "static"}
    assert precisions(tuned(model, batches(8, 4, 3), mode="static")) == {"0": "static"}


# Constant factors


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "code",
    [
        "self.a(x) * 0.125",
        "self.a(x) / -3",
        "self.gain * self.a(x)",
        "self.a(x).mul_(self.gain)",
        "self.a(x) / (self.gain + 9)",
    ],
)
def test_a_constant_factor_moves_into_the_weights(code, bias):
    gain = torch.tensor([1e-3, -2, 0, 1, 3, 0.5, -0.1, 4])
    model = compiled(f"return {code}", a=nn.Linear(8, 8, bias=bias), gain=gain)
    result = quantize(model, rows(), mode="dynamic")
    quantized = tracks(model, result.module, [*rows(), (torch.randn(8),)], 30)
    assert not {"aten::mul", "aten::mul_", "aten::div"} & set(kinds(quantized))
    assert_accounted_for(quantized)
    assert list(layers(quantized)) == list(layers(result.qdq_module()))


@pytest.mark.parametrize(
    ("code", "gain"),
    [
        ("self.a(x) * self.gain", torch.rand(16, 1)),
        ("self.a(x) * self.gain", torch.rand(8).double()),
        ("self.a(x) * self.gain", torch.full((8,), 1e-14)),
        ("[(y * self.gain, y) for y in [self.a(x)]]", torch.rand(8)),
        ("self.a(x) * self.gain.mul_(2)", torch.rand(8)),
        ("self.a(x) * self.gain, self.a(-x)", torch.rand(8)),
    ],
)
def test_a_factor_that_must_stay(code, gain):
    model = compiled(f"return {code}", a=fc(), gain=gain)
    assert "aten::mul" in kinds(tracks(model, tuned(model), rows(), 30))


# Activations, pools and idle ops


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(),
        nn.GELU(),
        nn.SiLU(),
        nn.Mish(),
        nn.Tanh(),
        nn.Sigmoid(),
        nn.ELU(),
        nn.LeakyReLU(),
        nn.Hardswish(),
    ],
    ids=str,
)
def test_an_activation_overwrites_the_result_of_a_kernel(activation):
    model = chain(fc(), nn.Dropout(), activation)
    quantized = tracks(model, tuned(model), [*rows(), (torch.randn(8),)], 30)
    assert [kind for kind in kinds(quantized) if kind.endswith("_")]
    assert "aten::dropout" not in kinds(quantized)


@pytest.mark.parametrize(
    "code",
    [
        "y = self.a(x); return F.gelu(y), y",
        "y = self.a(x); z = y.view(-1); return F.gelu(z), y",
        "y = self.a(x); return [F.gelu(y) for _ in range(x.size(0))]",
        "y = self.a(x) if x.size(0) > 99 else x; return F.gelu(y)",
        "return self.a(x), x.dequantize().relu()",
        "y = self.a(x); z = y[:]; z.unsqueeze_(0); return y, z",
    ],
)
def test_a_result_that_is_read_again_is_kept(code):
    model = compiled(code, a=fc())
    tracks(model, tuned(model), rows(), 30)


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("capture", ["script", "trace"])
@pytest.mark.may_warn("already a ScriptModule")
def test_1d_convs_hand_on_their_layout(capture, name):
    code = "y = F.gelu(self.b(F.gelu(self.a(x)))).transpose(-1, -2); return y + 1"
    model = compiled(code, a=nn.Conv1d(4, 6, 3), b=nn.Conv1d(6, 5, 3, stride=2))
    inputs = batches(2, 4, 40) + batches(1, 4, 5)
    model = torch.jit.trace(model, inputs[0]) if capture == "trace" else model
    with engine(name):
        quantized = tracks(model, tuned(model, inputs, mode="static"), [*inputs, (torch.randn(4, 9),)], 25)
        assert quantized(*inputs[0]).is_contiguous()
    assert kernels(quantized) == {"quantized::conv1d": 2}


@pytest.mark.parametrize("size", [1, (2, 3), (7, 1)], ids=str)
def test_average_pool_after_a_conv(size):
    model = chain(nn.Conv2d(4, 8, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(size))
    inputs = [*batches(2, 4, 9, 8), (torch.randn(4, 7, 7),), (torch.randn(0, 4, 7, 7),)]
    assert "aten::_adaptive_avg_pool2d" in kinds(tracks(model, tuned(model, inputs[:3]), inputs, 25))


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_large_image_is_interleaved_by_a_shuffle(channels, name):
    model, image = chain(nn.Conv2d(channels, 4, 3, 2)), torch.randn(1, channels, 97, 101)
    others = [image[0], image.repeat(2, 1, 1, 1), image.mT, image.to(memory_format=torch.channels_last)]
    with engine(name):
        quantized = tracks(
            model,
            tuned(model, [image]),
            [(x,) for x in [image, *others, image.view(1, channels, -1, 1).expand(-1, -1, -1, 3)]],
            30,
        )
        assert "aten::channel_shuffle" in ops_run(quantized, image)
        assert torch.equal(quantized(image), quantized(others[-1]))


# Residuals


def test_a_file_with_residuals_runs_the_same_kernels_under_every_engine():
    parts = {"a": nn.Conv2d(16, 16, 1), "b": nn.Conv2d(16, 16, 3, padding=1), "c": nn.Conv2d(16, 8, 1)}
    model, inputs = (
        compiled("y = self.a(x); return self.c((self.b(y) + y).relu())", **parts),
        batches(2, 16, 9, 9),
    )
    quantized = tuned(model, inputs, engine="onednn")
    assert kinds(quantized) == kinds(tuned(model, inputs, engine="x86"))
    for loader in ENGINES:
        with engine(loader):
            assert "quantized::add_relu" in ops_run(tracks(model, quantized, inputs, 25), *inputs[0])
