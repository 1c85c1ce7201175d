"""Moving data is addressing: views, concatenations, padding and shuffles cost no copy in torch."""

import pytest
import torch
from pipeline.tools import compiled, precisions
from support import assert_close, batches, bn, chain, kinds, run
from torch import nn

from native.tools import calls, native, rounded_results, torch_ops, traced

pytestmark = pytest.mark.usefixtures("untimed")


def pictures():
    return batches(2, 8, 24, 22)


def conv(inputs=8, outputs=8, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def between(body, outputs=8, **parts):
    """Two convolutions with this code between them, which makes z of y. It is also tried at other sizes."""
    parts = {"first": conv(), "last": conv(outputs), **parts}
    model = traced(f"y = self.first(x)\n{body}\nreturn self.last(z)", pictures()[0], **parts)
    result = native(model, pictures(), 25)
    others = batches(1, 8, 10, 14)[:1] + batches(3, 8, 6, 4)[:1]
    assert_close(run(model, others), run(result, others), 20)
    assert result(*others[1]).is_contiguous()
    assert torch_ops(result) == set()
    return result


@pytest.mark.parametrize(
    ("body", "outputs", "ops"),
    [
        ("z = self.prelu(y)", 8, {}),
        ("z = F.mish(y) * self.gain", 8, {}),
        ("z = F.glu(y, 1)", 4, {"elementwise": 1}),
        ("z = y[:, 2:6]", 4, {}),
        ("z = F.pad(y, [1, 2, 0, 1], mode='reflect')", 8, {}),
        ("z = F.pad(y.relu(), [1, 1, 2, 2], mode='replicate')", 8, {}),
        ("z = F.pad(y, [1, 1, 1, 1], mode='circular')", 8, {}),
        ("z = F.pixel_shuffle(y, 2).relu()", 2, {"shuffle": 1}),
        ("z = F.pixel_unshuffle(y, 2)", 32, {"shuffle": 1}),
        ("z = F.channel_shuffle(y, 2)", 8, {"shuffle": 1}),
        (
            "b, c, h, w = y.shape\nz = y.view(b, 2, 4, h, w).transpose(1, 2).contiguous().view(b, c, h, w)",
            8,
            {"shuffle": 1},
        ),
        ("z = F.interpolate(y, scale_factor=1.5)", 8, {"resize": 1}),
        ("z = F.interpolate(y, [9, 31], mode='nearest-exact')", 8, {"resize": 1}),
        ("z = F.interpolate(y, scale_factor=2, mode='bicubic')", 8, {"resize": 1}),
        ("z = F.interpolate(y, scale_factor=0.7, mode='bilinear', antialias=True)", 8, {"resize": 1}),
        ("z = self.norm(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)", 8, {"norm": 1}),
    ],
)
def test_what_lies_between_convolutions_stays_int8(body, outputs, ops):
    prelu = nn.PReLU(8)
    prelu.weight.data.uniform_(-0.5, 0.5)
    last = nn.Conv2d(outputs, 8, 1 if "pad" not in body else 3)
    parts = {"prelu": prelu, "gain": torch.rand(8, 1, 1) + 0.5, "norm": nn.LayerNorm(8), "last": last}
    result = between(body, **parts)
    assert calls(result) == {"conv": 2, **ops}
    assert "2:6" in body or rounded_results(result)[-2:] == [True, False]


def allocating_cats(model):
    with torch.profiler.profile(profile_memory=True) as profile:
        model(*batches(1, 8, 6, 6)[0])
    return sum(event.cpu_memory_usage > 0 for event in profile.events() if event.name == "jitquant::cat")


def test_producers_write_into_their_part_of_a_cat():
    body = "a, b = y.relu().chunk(2, 1)\nc = b + self.inner(b)\nz = torch.cat([a, b, c, self.side(x)], 1)"
    result = between(body, 16, inner=conv(4, 4), side=conv(8, 4))
    assert calls(result) == {"conv": 4, "cat": 1}
    assert rounded_results(result) == [True] * 4 + [False]
    assert allocating_cats(result) == 0


def test_a_dense_block_has_one_buffer():
    body = """parts = [y]
for layer in self.layers:
    parts.append(layer(torch.cat(parts, 1)))
z = torch.cat(parts, 1)"""
    layers = nn.ModuleList(nn.Sequential(bn(channels=8 + i), nn.ReLU(), conv(8 + i, 1)) for i in range(10))
    assert allocating_cats(between(body, 18, layers=layers)) == 0


def test_a_cat_of_many_parts():
    assert calls(between("z = torch.cat([y * i for i in range(1, 11)], 1)", 80))["cat"] == 2


def test_views_of_a_contiguous_copy_read_its_input():
    body = """a, b = self.mix(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous().split([8, 1], 1)
z = self.inner(a) * b"""
    assert "aten::contiguous" not in kinds(between(body, mix=nn.Linear(8, 9), inner=conv()))


def test_a_sum_reaches_a_linear_layer_through_a_reshape():
    body = "y = self.a(x).view(-1, 22, 8)\nreturn y + self.b(y.view(-1, 2, 8).tanh()).view(y.shape)"
    inputs = batches(50, 22, 8)
    assert calls(native(traced(body, inputs[0]), inputs)) == {"linear": 2, "pointwise": 1}


def test_a_pre_activation_block_hands_int8_to_its_convolutions():
    result = between(
        "y = y + self.inner(F.leaky_relu(y, 0.1))\nz = self.bn(y).relu()", inner=conv(), bn=bn(channels=8)
    )
    assert calls(result)["conv"] == 3
    assert rounded_results(result)[-2:] == [True, False]


@pytest.mark.parametrize(
    "code", ["self.last(y[:, :, :4])", "self.last(F.max_pool2d(torch.cat([y, self.side(x)], -3), 11))"]
)
def test_a_reader_of_some_values_does_not_clip_the_others(code):
    parts = {"first": conv(size=1), "side": conv(), "last": conv(16 if "cat" in code else 8)}
    loudness = torch.cat([torch.ones(4, 1), torch.full((20, 1), 30.0)])
    inputs = [(x * loudness,) for (x,) in pictures()]
    model = traced(f"y = self.first(x)\nreturn {code}, F.avg_pool2d(y, 2)", inputs[0], **parts)
    native(model, inputs, skip="first")


def test_a_shortcut_is_int8():
    result = between("z = (self.inner(y.relu()) + self.side(x)).relu()", inner=conv(), side=conv(size=1))
    assert rounded_results(result) == [True, True, True, False]


def test_a_block_that_moves_its_channels_last_and_back():
    body = """t = self.down(F.gelu(self.up(self.norm(y.permute(0, 2, 3, 1))))) * self.gain
z = y + t.permute(0, 3, 1, 2)"""
    result = between(
        body, up=nn.Linear(8, 24), down=nn.Linear(24, 8), norm=nn.LayerNorm(8), gain=torch.rand(8)
    )
    assert calls(result) == {"conv": 2, "linear": 2}


def test_image_ops_after_a_linear_layer():
    body = """b, c, h, w = y.shape
t = self.mix(y.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(b, c, h, w)
z = torch.cat([F.interpolate(F.avg_pool2d(t, 2), [h, w], mode="bilinear"), F.max_pool2d(t, 3, 1, 1)], 1)"""
    result = between(body, 16, mix=nn.Linear(8, 8))
    assert calls(result) == {"conv": 2, "linear": 1, "pool": 2, "resize": 1, "cat": 1}


@pytest.mark.parametrize(
    "code",
    [
        "y.permute(0, 2, 3, 1).contiguous()",
        "y.exp() + 1",
        "y.softmax(1), [y.sum(0)]",
        "F.pixel_shuffle(y, 2).sin()",
    ],
)
def test_results_are_contiguous_where_those_of_float_are(code):
    model = compiled(f"y = self.b(self.a(x))\nreturn {code}", a=conv(), b=conv())
    got = native(model, pictures(), 25)(*pictures()[0])
    assert all(tensor.is_contiguous() for tensor in torch.utils._pytree.tree_leaves(got))


def test_no_rewrite_takes_an_image_without_a_batch_for_a_batch():
    body = (
        "y = self.a(x)\nreturn self.b(torch.cat([y, y.relu()], 1)), y.mean([1, 2]), y.softmax(1), F.glu(y, 1)"
    )
    model = compiled(body, a=conv(), b=nn.MaxPool2d(2))
    result, unbatched = native(model, pictures(), 25), batches(8, 12, 10)
    assert_close(run(model, unbatched), run(result, unbatched), 22)


def test_padding_by_computed_amounts_is_skipped_if_they_are_zero():
    model = compiled(
        "y = self.a(x)\nreturn self.b(F.pad(y, [0, 0, 0, -y.size(2) % 4]) * 2)", a=conv(), b=conv()
    )
    result, odd = native(model, pictures(), 25), batches(1, 8, 9, 9)
    assert_close(run(model, odd), run(result, odd), 22)
    with torch.profiler.profile() as profile:
        result(*pictures()[0])
    assert not [event for event in profile.events() if "pad" in event.name]


def test_the_dynamic_mode_gives_convolutions_a_range_for_each_window():
    model = chain(conv(), nn.ReLU(), conv(size=1))
    assert precisions(native(model, pictures(), mode="dynamic")) == {"0": "per_row", "2": "per_row"}
