"""Inputs on which torch's kernels differ from float. test_differential.py draws many more."""

import pytest
import torch
from support import assert_close, batches, chain, conv, engine, fc, kernels, reloaded, rows, run, with_each
from torch import nn

import jitquant
from pipeline.tools import (
    ENGINES,
    compiled,
    dynamic,
    layers,
    ops_run,
    precisions,
    static,
    tensor_bytes,
    tracks,
    tuned,
)

pytestmark = pytest.mark.usefixtures("untimed", "toy_layers_as_large")


@pytest.fixture(params=ENGINES)
def loaded(request):
    """Loads a module that was made under the default engine under each one."""

    def load(module):
        torch.backends.quantized.engine = request.param
        return reloaded(module)

    with engine(request.param):
        pass  # skips an engine that this build lacks
    return load


def between_convs(code):
    return compiled(f"y = self.a(x); return self.b({code})", a=conv(1, 0), b=conv(1, 0))


RIGHT = {
    "upsampling one position": ("F.interpolate(y + x, scale_factor=2.0)", (1, 1)),
    "upsampling by a fraction": ("F.interpolate(y, scale_factor=2.2)", (4, 4)),
    "padded pool of one position": ("F.avg_pool2d(y + x, 2, 1, 1)", (1, 1)),
    "padding that is not counted": ("F.avg_pool2d(y.relu(), 3, 1, 1, count_include_pad=False)", (3, 3)),
    "dilated and padded pool": ("F.max_pool2d(y, 3, 1, 1, 2)", (5, 5)),
    "lists of one number": ("F.max_pool2d(y, [3], [2], [1])", (5, 5)),
    "norm of one position": ("F.group_norm(y + x, 1, eps=0.1)", (1, 1)),
}


@pytest.mark.parametrize("case", RIGHT)
def test_op_between_convs(loaded, case):
    code, size = RIGHT[case]
    model, inputs = between_convs(code), batches(3, 4, *size) + batches(3, 4, 6, 6)
    quantized = loaded(static(model, inputs))
    assert_close(run(model, inputs), run(quantized, inputs), 18)
    assert kernels(quantized)["quantized::conv2d"] + kernels(quantized)["quantized::conv2d_relu"] == 2


WRONG_IN_ONEDNN = {
    "padding beyond the window": (lambda: nn.Conv2d(16, 16, 1, padding=(1, 0), groups=16), (16, 3, 1)),
    "a window around the input": (lambda: nn.Conv2d(16, 16, 2, padding=1, dilation=2), (16, 3, 1)),
    "a volume of one plane": (lambda: nn.Conv3d(1, 8, 3, padding=(2, 1, 1)), (1, 1, 4, 7)),
    "a result of one column": (lambda: nn.Conv2d(8, 16, 3, (1, 2), 1, groups=8), (8, 6, 2)),
}


@pytest.mark.parametrize("case", WRONG_IN_ONEDNN)
def test_convolutions_that_onednn_gets_wrong(loaded, case):
    make, shape = WRONG_IN_ONEDNN[case]
    model, inputs = chain(make()), batches(2, *shape)
    with pytest.warns(UserWarning, match="oneDNN"):
        quantized = loaded(static(model, inputs))
    assert_close(run(model, inputs), run(quantized, inputs), 25)


def test_a_pool_with_lists_of_one_number_stays_in_int8():
    model, inputs = between_convs(RIGHT["lists of one number"][0]), batches(2, 4, 6, 6)
    assert "aten::quantized_max_pool2d" in ops_run(static(model, inputs), *inputs[0])


def test_a_line_is_upsampled_by_a_fraction_as_in_float():
    model = compiled("return F.interpolate(self.a(x), scale_factor=1.1)", a=nn.Conv1d(4, 4, 1))
    tracks(model, static(model, batches(2, 4, 6)), batches(2, 4, 6))


def test_group_norm_of_rows():
    model, inputs = chain(fc(), nn.GroupNorm(2, 8), fc()), rows()
    assert precisions(tracks(model, static(model, inputs), inputs))["1"] == "static"


@pytest.mark.filterwarnings("error:An output with one or more elements was resized")
@pytest.mark.parametrize("sign", "+*")
@pytest.mark.parametrize("other", ["x.mean([2, 3], True)", "x.mean(2, True)"])
def test_broadcasts(sign, other):
    code = f"y, z = self.a({other}), self.b(x.mean(3, True)); return y {sign} z, z {sign} torch.stack([y, y])"
    model, inputs = compiled(code, a=conv(1, 0), b=conv(1, 0)), batches(2, 4, 5, 6)
    quantized = tracks(model, static(model, inputs), inputs)
    assert kernels(quantized)["quantized::add" if sign == "+" else "quantized::mul"] == 2


REFUSED = {
    "narrow rows": (fc, (4, 8), (4, 5), "4.*5.*8"),
    "small image": (lambda: nn.Conv2d(4, 4, 3, stride=2), (1, 4, 8, 8), (1, 4, 2, 2), "Kernel size"),
    "other channels": (conv, (1, 4, 8, 8), (1, 6, 8, 8), "to have 4 channels"),
    "small pool": (
        lambda: nn.Sequential(conv(), nn.AvgPool2d(3), conv()),
        (1, 4, 8, 8),
        (1, 4, 2, 2),
        "too small",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_first_call_raises_as_float_does_and_spoils_nothing(loaded, case):
    make, good, bad, message = REFUSED[case]
    model, inputs = chain(make()), batches(*good)
    quantized = loaded(tuned(model, inputs))
    assert kernels(quantized)
    for module in (model, quantized):
        with pytest.raises(RuntimeError, match=message), torch.no_grad():
            module(torch.randn(bad))
    assert_close(run(model, inputs), run(quantized, inputs), 25)


def test_an_empty_batch_keeps_its_shape(loaded):
    assert loaded(dynamic(chain(fc(), fc())))(torch.zeros(0, 3, 8)).shape == (0, 3, 8)


def test_nothing_is_dynamic_for_onednn():
    """Threads that share its dynamic kernel now and then get the scale of another's input."""
    model, inputs = compiled("return self.rnn(self.a(x))[0]", rnn=nn.GRU(8, 8)), batches(5, 3, 8)
    with engine("onednn"):
        chosen = tracks(model, tuned(model, inputs), inputs)
        with pytest.warns(UserWarning, match="when threads share it"):
            assert not kernels(dynamic(model))
    assert precisions(chosen) == {"a": "static", "rnn": "weight_only"}


def test_returns_from_nested_branches():
    code = """if n < 1: return x
h = self.a(x)
if n > 1:
    if n == 3: return self.b(h)
    h = h.cos()
return self.b(h)"""
    model, inputs = compiled(code, "x, n: int"), with_each(rows(), 0, 1, 2, 3)
    assert kernels(tracks(model, static(model, inputs), inputs))["quantized::linear"] == 3


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 3e38])
def test_what_a_mask_hides_does_not_reach_the_result(junk):
    code = "return (self.a(q) @ k.transpose(-2, -1)).masked_fill(hidden, float('-inf')).softmax(-1) @ v"
    model, args = compiled(code, "q, k, v, hidden"), (*torch.randn(3, 1, 64, 8), torch.arange(64) >= 48)
    quantized = tuned(model)
    assert "aten::softmax" not in ops_run(quantized, *args)
    args[1][:, 48:] = junk
    tracks(model, quantized, [args], 25)


@pytest.mark.parametrize("empty", [0, 1])
def test_a_sequence_that_is_all_padding_leaves_the_others_alone(empty):
    model = compiled(
        "return self.m(x, x, x, padding)[0]", "x, padding", m=nn.MultiheadAttention(16, 2, batch_first=True)
    )
    x, padding = torch.randn(2, 6, 16), torch.zeros(2, 6, dtype=torch.bool)
    quantized = tuned(model, [(x, padding)])
    padding[empty] = True
    assert kernels(tracks(model, quantized, [(x, padding)], 25))


@pytest.mark.parametrize(("weights", "steps"), [([0.3], 1), ([-0.3], 1), ([0.3, -0.3], 3)])
def test_the_zero_point_of_a_transposed_convolution_does_not_saturate_its_sums(weights, steps):
    """With both ends of the grid full, one of them loses a step."""
    layer = nn.ConvTranspose2d(16, 14, 3, 2, bias=False).requires_grad_(False)
    layer.weight[:] = torch.tensor(weights).repeat(14 // len(weights)).view(14, 1, 1)
    x = torch.ones(1, 16, 6, 6)
    result = jitquant.quantize(chain(layer), [x], mode="static", min_sqnr=None)
    want, got = result.qdq_module()(x), reloaded(result.module)(x)
    assert kernels(result.module) == {"quantized::conv_transpose2d": 1}
    assert (want - got).abs().max() <= (steps + 0.1) * (
        want.max().clamp(min=0) - want.min().clamp(max=0)
    ) / 255


SHAPES = {
    "strided transposed": (lambda: nn.ConvTranspose2d(64, 64, 4, 2, 1), "weight_only"),
    "strided transposed line": (lambda: nn.ConvTranspose1d(64, 64, 16, 8, 4), "weight_only"),
    "narrow transposed": (lambda: nn.ConvTranspose2d(64, 32, 3), "weight_only"),
    "narrow dilated": (lambda: nn.Conv1d(64, 32, 5, dilation=2), "weight_only"),
    "narrow dilated with two outputs": (lambda: nn.Conv1d(64, 32, 6, dilation=2), "dynamic"),
    "wide transposed": (lambda: nn.ConvTranspose2d(64, 64, 3), "static"),
    "wide dilated": (lambda: nn.Conv2d(64, 64, 3, dilation=2), "static"),
}


@pytest.mark.parametrize("case", SHAPES)
def test_auto_stores_a_convolution_with_a_slow_kernel_in_8_bits(case):
    make, precision = SHAPES[case]
    layer = make()
    model, inputs = chain(layer), batches(1, 64, *[12] * (layer.weight.dim() - 2))
    quantized = tracks(model, tuned(model, inputs), inputs, 25)
    assert layers(quantized)["0"].precision == precision
    assert bool(kernels(quantized)) == (precision != "weight_only")
    assert tensor_bytes(quantized) < 0.35 * tensor_bytes(model)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_folded_batch_norm_does_not_take_positions_for_channels(backend):
    norm = nn.BatchNorm1d(4)
    norm.running_mean.normal_()
    model, inputs = chain(nn.Conv1d(4, 4, 1), norm), batches(2, 4, 4)
    quantized = tracks(model, tuned(model, inputs, mode="static", backend=backend), inputs, 25)
    with pytest.raises((RuntimeError, torch.jit.Error), match="needs an input with a batch dimension"):
        quantized(torch.randn(4, 4))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_centred_window_refuses_an_input_that_is_too_small(stride):
    model, inputs = chain(nn.Conv2d(16, 16, 3, stride, groups=16)), batches(2, 16, 7, 6)
    quantized = tracks(model, tuned(model, inputs), inputs, 25)
    for size in ((2, 5), (5, 1)):
        with pytest.raises((RuntimeError, torch.jit.Error)):
            quantized(torch.randn(1, 16, *size))


def test_pixel_unshuffle_of_a_volume_with_one_channel():
    model = chain(nn.Conv3d(1, 1, 1, bias=False), nn.PixelUnshuffle(3), nn.Conv3d(1, 2, 1))
    inputs = batches(2, 1, 3, 3, 3)
    tracks(model, tuned(model, inputs, mode="static"), inputs, 25)


def test_upsampling_a_volume_of_one_channel_to_its_own_size():
    model = compiled(
        "y = self.a(x).transpose(1, -1).contiguous()\nreturn self.b(F.interpolate(y, [2, 6, 4]))",
        a=nn.Linear(4, 1),
        b=nn.Linear(4, 4),
    )
    inputs = batches(2, 4, 2, 6, 4)
    tracks(model, static(model, inputs), inputs, 25)
