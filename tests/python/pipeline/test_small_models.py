"""On torch's kernels, `auto` multiplies in float where int8 would be slower, or would band a picture."""

import itertools

import pytest
import torch
from support import assert_close, assert_identical, chain, kernels, recipe_of, reloaded
from torch import nn

import jitquant
from pipeline.tools import compiled, ops_run, tensor_bytes, weighted

pytestmark = [
    pytest.mark.usefixtures("untimed"),
    pytest.mark.filterwarnings("ignore:the result is not worth deploying"),
]


def quantized(model, x, **options):
    """The result after a save and a load, which must track float, and its layers' precisions."""
    result = jitquant.quantize(model, [x], min_sqnr=None, **options)
    loaded = reloaded(result.module)
    assert_close(model(x), loaded(x), 25)
    return loaded, list(weighted(result.report).values())


def mlp(*widths):
    return chain(*[m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())][:-1])


def test_a_small_batched_mlp_does_no_more_than_float():
    model, x = mlp(32, 256, 256, 12), torch.randn(16, 32)
    result, precisions = quantized(model, x)
    assert precisions == ["weight_only"] * 3
    assert tensor_bytes(result) < 0.3 * tensor_bytes(model)
    assert_identical(result(x)[0], result(torch.cat([x[:1], 1e4 * x[1:]]))[0])
    frozen = torch.jit.freeze(model)
    for _ in range(3):  # the executor optimizes in these calls
        frozen(x)
    assert ops_run(result, x) <= ops_run(frozen, x)


@pytest.mark.parametrize(
    ("widths", "shape", "expected"),
    [
        ((384, 384, 2), (2, 8), ["per_row", "weight_only"]),
        ((384, 384, 1536), (8, 64), ["per_row", "per_row"]),
        ((32, 256, 12), (1,), ["dynamic", "dynamic"]),
        ((256, 256, 12), (1, 512), ["dynamic", "weight_only"]),
    ],
)
def test_linear_layers_go_by_their_widths_and_rows(widths, shape, expected):
    assert quantized(mlp(*widths), torch.randn(*shape, widths[0]))[1] == expected


def test_what_is_asked_for_is_given():
    model, x = mlp(32, 32, 32), torch.randn(1, 1024, 32)
    assert quantized(model, x, mode="dynamic")[1] == ["dynamic"] * 2
    assert quantized(model, x, backend="native")[1] == ["per_row"] * 2
    recipe = recipe_of({"0": "per_row"})
    assert quantized(model, x, recipe=recipe)[1] == ["per_row", "weight_only"]


def test_calls_that_share_a_weight_share_a_precision():
    model = compiled("return self.a(x) + self.a(x[:, :1])", a=nn.Linear(32, 32))
    assert quantized(model, torch.randn(1, 1024, 32))[1] == ["dynamic"] * 2


def test_a_small_lookup_skips_the_kernel_and_gives_the_same_rows():
    model, ids = chain(nn.Embedding(100, 64)), torch.randint(100, (2, 1024))
    result, _ = quantized(model, ids)
    (kernel,) = kernels(result)
    assert (ops_run(result, ids)[kernel], ops_run(result, ids[:, :8])[kernel]) == (1, 0)
    assert_close(result(ids)[:, :8], result(ids[:, :8]), 120)
    for few in (ids[0, 0], ids[:0], ids[:, :0], ids[:, :8].int(), ids[:, :8].view(2, 2, 4).mT):
        assert_close(model(few), result(few), 35)
    with pytest.raises(RuntimeError, match="out of range"):
        result(torch.tensor([100]))


@pytest.mark.parametrize(
    ("channels", "length", "expected"),
    [(32, 100, "weight_only"), (64, 100, "static"), (64, 300, "weight_only"), (128, 300, "static")],
)
def test_causal_convolutions_go_by_their_channels_and_length(channels, length, expected):
    model = compiled(
        "return x + self.b(self.a(F.pad(x, [4, 0])).relu())",
        a=nn.Conv1d(channels, channels, 3, dilation=2),
        b=nn.Conv1d(channels, channels, 1),
    )
    result, precisions = quantized(model, torch.randn(1, channels, length))
    assert precisions == [expected] * 2 and bool(kernels(result)) == (expected == "static")


PICTURES = {
    "depth": ("return F.softplus(self.b(y))", 1),
    "residual": ("return (x - self.b(y)).clamp(-9, 9)", 3),
    "shuffled": ("return F.pixel_shuffle(self.b(y), 2)", 12),
    "filtered": ("return self.c(self.b(y))", 3),
    "in a branch": ("z = self.b(y)\nif x.size(0) > 1:\n    z = z * 2\nreturn z", 4),
}


@pytest.mark.parametrize("case", PICTURES)
def test_a_picture_is_not_rounded_to_8_bits(case):
    body, channels = PICTURES[case]
    parts = {"a": nn.Conv2d(3, 16, 3, padding=1), "b": nn.Conv2d(16, channels, 1), "c": nn.Conv2d(3, 3, 1)}
    model, x = compiled(f"y = self.a(x).relu()\n{body}", **parts), torch.rand(1, 3, 32, 32)
    result, precisions = quantized(model, x)
    assert precisions[0] == "static" and set(precisions[1:]) == {"weight_only"}
    assert result(x)[0, 0].unique().numel() > 512 and result(x).is_contiguous()


@pytest.mark.parametrize(
    ("body", "channels", "options"),
    [
        ("return self.b(y)", 21, {}),
        ("return F.adaptive_avg_pool2d(self.b(y), 15)", 2, {}),
        ("return self.b(y)", 1, {"mode": "static"}),
        ("return self.b(y)", 1, {"backend": "native"}),
    ],
)
def test_other_last_convolutions_stay_static(body, channels, options):
    model = compiled(f"y = self.a(x).relu(); {body}", a=nn.Conv2d(3, 16, 3), b=nn.Conv2d(16, channels, 1))
    assert quantized(model, torch.rand(1, 3, 32, 32), **options)[1] == ["static"] * 2
