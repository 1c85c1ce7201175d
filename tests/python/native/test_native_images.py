"""Convolutional networks on the native backend, which stay in int8 from their first layer to their last."""

import itertools

import pytest
import torch
from pipeline.tools import compiled, precisions
from support import (
    assert_close,
    assert_identical,
    batches,
    bn,
    chain,
    conv,
    function,
    kinds,
    module,
    run,
)
from torch import nn

from native.tools import calls, native, rounded_results

pytestmark = pytest.mark.usefixtures("untimed")


def pictures(channels=4):
    return batches(2, channels, 13, 12)


LAYERS = {
    "1d": lambda: nn.Conv1d(6, 9, 4, 2, 3, 2),
    "1d depthwise": lambda: nn.Conv1d(6, 6, 7, padding=3, groups=6),
    "1d transposed": lambda: nn.ConvTranspose1d(6, 5, 8, 4, 2),
    "2d same": lambda: nn.Conv2d(6, 20, (2, 3), padding="same"),
    "2d reflected": lambda: nn.Conv2d(6, 8, 3, padding=1, padding_mode="reflect"),
    "2d grouped": lambda: nn.Conv2d(6, 9, 3, 2, 1, groups=3, bias=False),
    "2d depthwise": lambda: nn.Conv2d(6, 6, 5, 2, 2, groups=6),
    "2d multiplied": lambda: nn.Conv2d(6, 12, 3, dilation=2, groups=6),
    "2d transposed": lambda: nn.ConvTranspose2d(6, 4, (3, 2), (2, 3), (1, 0), (1, 2), groups=2),
    "3d": lambda: nn.Conv3d(6, 7, 3, (1, 2, 1), 1),
    "3d depthwise": lambda: nn.Conv3d(6, 6, 3, padding=1, groups=6),
    "3d transposed": lambda: nn.ConvTranspose3d(6, 3, 2, 2),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_convolution(name):
    model, shape = chain(LAYERS[name]()), [6, 13, 10, 9][: 1 + int(name[0])]
    result = native(model, batches(3, *shape))
    assert calls(result) == {"conv": 1}
    x = torch.randn(2, *shape)
    others = [(x[0],), (x[:0],), (x.transpose(1, -1).contiguous().transpose(1, -1),), (x[..., 1:],)]
    assert_close(run(model, others), run(result, others), 25)
    assert result(x).is_contiguous()
    for bad in (x[:, 1:], x[0, 0], x.double(), x[..., :0]):
        with pytest.raises(RuntimeError):
            result(bad)


@pytest.mark.parametrize(
    "activation",
    ["ReLU", "ReLU6", "SiLU", "GELU", "Hardswish", "Hardsigmoid", "Sigmoid", "Tanh", "LeakyReLU"],
)
def test_an_activation_is_part_of_its_layer(activation):
    result = native(chain(conv(), bn(), getattr(nn, activation)(), conv()), pictures())
    assert calls(result) == {"conv": 2}
    assert rounded_results(result) == [True, False]


@pytest.mark.parametrize(
    ("code", "op"),
    [
        ("F.max_pool2d(y, 3, 2, 1, ceil_mode=True)", "pool"),
        ("F.avg_pool2d(y, 3, 2, 1, True, False)", "pool"),
        ("F.avg_pool2d(y, 2, 2, 1, True)", "pool"),
        ("F.adaptive_avg_pool2d(y, [5, 7])", "resize"),
        ("F.interpolate(y, scale_factor=2.0)", "resize"),
        ("F.interpolate(y, [20, 7], mode='bilinear')", "resize"),
        ("F.interpolate(y, [20, 7], mode='bilinear', align_corners=True)", "resize"),
        ("torch.cat([y, self.side(x)], 1)", "cat"),
        ("y * torch.sigmoid(self.side(y.mean([2, 3], keepdim=True)))", "elementwise"),
        ("torch.relu(self.side(y) + y)", "conv"),
        ("F.silu(self.norm(y))", "group_norm"),
        ("F.instance_norm(y)", "group_norm"),
        ("self.fixed(y).relu()", "group_norm"),
    ],
)
def test_what_lies_between_convolutions(code, op):
    last = nn.Conv2d(8 if "cat" in code else 4, 4, 3, padding=1)
    parts = {"first": conv(), "side": conv(1, 0), "last": last, "norm": nn.GroupNorm(2, 4), "fixed": bn()}
    model = module(
        function(f"def forward(self, x):\n    y = self.first(x).relu()\n    return self.last({code})\n"),
        **parts,
    )
    result = native(torch.jit.trace(model, pictures()[0]), pictures())
    assert op in calls(result)
    assert not [kind for kind in kinds(result) if kind.startswith("aten::")]
    assert rounded_results(result)[-2:] == [True, False]


@pytest.mark.parametrize(
    "arguments",
    [
        "scale_factor=2.0",
        "size=9",
        "scale_factor=3.0, mode='bilinear'",
        "x.shape[2:], mode='bilinear', align_corners=True",
    ],
)
def test_scripted_upsampling(arguments):
    model = compiled(
        f"return self.b(F.interpolate(self.a(x).relu(), {arguments}))", a=conv(stride=2), b=conv()
    )
    result = native(model, pictures())
    assert calls(result) == {"conv": 2, "resize": 1}
    assert not [kind for kind in kinds(result) if "upsample" in kind]
    unbatched = [(torch.randn(4, 13, 12),)]
    if "bilinear" in arguments:
        with pytest.raises((RuntimeError, torch.jit.Error)):
            run(result, unbatched)
    else:
        assert_close(run(model, unbatched), run(result, unbatched), 20)


def test_scripted_upsampling_of_a_line():
    model = chain(nn.Conv1d(4, 4, 3), nn.Upsample(scale_factor=2.0), nn.Conv1d(4, 4, 3))
    assert calls(native(model, batches(2, 4, 70))) == {"conv": 2, "resize": 1}


def test_scripted_upsampling_by_a_fraction():
    model = compiled("return self.b(F.interpolate(self.a(x), scale_factor=1.5))", a=conv(), b=conv())
    assert calls(native(model, pictures())) == {"conv": 2, "resize": 1}


def test_a_convolution_that_stays_in_float_still_hands_int8_on():
    model = chain(conv(), nn.ReLU(), conv())
    result = native(model, pictures(), skip="0")
    assert (precisions(result)["0"], rounded_results(result)) == ("float", [True, False])
    first = native(chain(conv(), nn.Flatten(), nn.Linear(624, 3)), pictures(), skip="2")
    assert calls(first) == {"conv": 1, "linear": 1}


def test_a_wide_layer_on_a_sequence_follows_its_loudness():
    model = chain(nn.Conv1d(16, 256, 3, 2, bias=False))
    gains = torch.logspace(-2, 1, 16).view(-1, 1)
    model.state_dict()["0.weight"].div_(gains)
    result = native(model, [(torch.randn(1, 16, 400) * gains,) for _ in range(3)], 25)
    quiet = torch.randn(1, 16, 50) * gains * 1e-4
    assert precisions(result) == {"0": "per_row"}
    assert_close(run(model, [(quiet,)]), run(result, [(quiet,)]), 25)


def test_padding_is_not_copied():
    result = native(chain(conv(), nn.ZeroPad2d((0, 1, 2, 3)), conv(padding=0, stride=2)), pictures())
    assert not [kind for kind in kinds(result) if "pad" in kind]


def test_channels_of_very_different_ranges_each_get_a_grid():
    first, second = conv(), conv(groups=4)
    gains = torch.tensor([0.3, 1, 10, 30])
    first.weight.data *= gains.view(-1, 1, 1, 1)
    first.bias.data *= gains
    second.weight.data /= gains.view(-1, 1, 1, 1)
    assert set(precisions(native(chain(first, nn.SiLU(), second), pictures())).values()) == {"static"}


def test_a_rarely_active_channel_has_room_for_larger_values():
    first, second = nn.Conv2d(16, 16, 1, bias=False), nn.Conv2d(16, 16, 1, bias=False)
    first.weight.data = torch.eye(16).view(16, 16, 1, 1)
    second.weight.data[:, 0] *= 10  # so that this channel is worth a fine grid
    model, inputs = chain(first, nn.ReLU(), second), 10 * torch.rand(8, 1, 16, 16, 16)
    inputs[:, :, 0] = 0
    inputs[::2, :, 0, 0, 0] = 1.5
    result = native(model, [(x,) for x in inputs])
    inputs[0, 0, 0] = 7
    assert_close(model(inputs[0]), result(inputs[0]), 30)


def test_an_image_depends_on_neither_its_batch_nor_the_threads():
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32), nn.MaxPool2d(2)
    result = native(chain(*layers, nn.Conv2d(32, 48, 3)), batches(2, 3, 64, 64))
    x = torch.randn(3, 3, 64, 64)
    alone = result(x[2:])
    x[0, 0, 5, 5], x[1] = torch.nan, 1e9
    for threads, rows in itertools.product((2, 1), (x, x[1:])):
        torch.set_num_threads(threads)
        assert_identical(alone, result(rows)[-1:])
