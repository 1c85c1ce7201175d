"""Affine maps of channels fold into the layer before or after them, and only where that is right."""

import re

import pytest
import torch
from support import assert_close, batches, bn, chain, conv, fc, images, kinds, module, recipe_of, rows, run
from torch import nn

import jitquant
from pipeline.tools import compiled, ops_run, precisions, tensor_bytes, tracks, tuned

pytestmark = [
    pytest.mark.usefixtures("untimed", "toy_layers_as_large"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.parametrize("backend", ["torch", "native"]),
]


def channels(*shape):
    return torch.rand(shape) + 0.5


def quantized(model, inputs, backend, others=(), **options):
    return tracks(model, tuned(model, inputs, backend=backend, **options), [*inputs, *others], 25)


class FrozenBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "mean", "variance"):
            self.register_buffer(name, channels(4))

    def forward(self, x):
        scale = self.weight.reshape(1, -1, 1, 1) * (self.variance.reshape(1, -1, 1, 1) + 1e-5).rsqrt()
        return x * scale + (self.bias.reshape(1, -1, 1, 1) - self.mean.reshape(1, -1, 1, 1) * scale)


def frozen_network():
    return nn.Sequential(*(part for _ in range(2) for part in (conv(), FrozenBatchNorm(), nn.ReLU()))).eval()


@pytest.mark.parametrize("traced", [True, False])
def test_a_frozen_batch_norm(backend, traced):
    inputs = images()
    model = torch.jit.trace(frozen_network(), inputs[0]) if traced else torch.jit.script(frozen_network())
    # Without a batch dimension, the norm's constants add one.
    result = quantized(model, inputs, backend, [] if traced else [(inputs[0][0][0],)])
    assert precisions(result) == {"0": "static", "3": "static"}
    with pytest.raises((RuntimeError, torch.jit.Error)):
        result(torch.randn(4, 8))


def test_folded_layers_keep_their_names_in_recipes(backend):
    model = compiled("y = self.a(x) * self.c + self.c\nreturn y * self.b(y)", c=channels(8))
    layers = {":mul": "static", ":add": "float", ":mul#2": "float"}
    recipe = recipe_of(layers)
    result = jitquant.quantize(model, rows(), backend=backend, recipe=recipe, skip=[":add"], min_sqnr=None)
    assert list(result.report.recipe["layers"]) == ["a", "b", ":mul#2"]


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "self.c * y",
            "y / self.c - 0.5",
            "1.5 - y",
            "-y",
            "self.c - y * 2",
            "torch.rsub(y, self.c, alpha=2)",
        ),
        *(
            "torch.add(self.c, y, alpha=3)",
            "torch.addcmul(self.c, self.c, y, value=0.5)",
            "y.mul_(self.c).sub_(1)",
        ),
        *(
            "F.dropout(y, 0.5, False) * self.c",
            "y.transpose(-1, -2) * self.c[:, None]",
            "y.reshape(-1, 4, 2) * 0.3",
        ),
        *("y.permute(1, 0) + self.c[:, None]", "y.view(2, -1, 8) * self.c[None, None]"),
    ],
)
def test_spellings_after_a_linear_layer(backend, expression):
    model = compiled(f"y = self.a(x)\nreturn {expression}", c=channels(8))
    result = quantized(model, rows(), backend, mode="static")
    assert list(precisions(result)) == ["a"]
    assert not [kind for kind in kinds(result) if re.search("add|sub|mul|div|neg|pointwise", kind)]


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "y * self.c[:, None]",
            "y * self.c[None, None]",
            "self.c / (y + 9)",
            "y * self.c + y",
            "y * self.c.double()",
        ),
        *("y.transpose(-1, -2) * self.c", "y.reshape(-1, 8, 4) * self.c[:, None]", "y / (self.c * 0)"),
        "torch.div(y + 3, 100, rounding_mode='floor')",
    ],
)
def test_what_is_no_map_of_the_channels_keeps_its_meaning(backend, expression):
    model = compiled(f"y = self.a(x)\nreturn {expression}", c=channels(8))
    quantized(model, batches(8, 8), backend, batches(3, 8, 8))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 6, 3, groups=2, bias=False),
        lambda: nn.ConvTranspose2d(4, 6, 3, groups=2),
        lambda: nn.Conv2d(4, 6, 1),
    ],
)
def test_a_layer_scale_after_a_convolution(backend, layer):
    model = compiled("return self.c * self.a(x) + self.c", a=layer(), c=channels(6, 1, 1))
    assert precisions(quantized(model, images(), backend, mode="static")) == {"a": "static"}


def test_a_batch_norm_after_a_linear_layer_assumes_no_rank(backend):
    """On three dimensions, its channels are not the layer's."""
    model = chain(fc(), bn(nn.BatchNorm1d, 8), nn.ReLU(), fc())
    result = quantized(model, rows(), backend, batches(2, 8, 8))
    assert list(precisions(result)) == ["0", "3"]
    assert "aten::batch_norm" not in ops_run(result, *rows()[0])


def test_a_batch_norm_between_transpositions(backend):
    body = "y = self.a(x.view(2, -1, 8))\nreturn self.norm(y.transpose(1, 2)).view(2, -1)"
    result = quantized(compiled(body, norm=bn(nn.BatchNorm1d, 8)), rows(), backend)
    assert list(precisions(result)) == ["a"]


@pytest.mark.parametrize(("padding", "groups"), [(0, 1), (0, 2), (1, 1)])
def test_a_batch_norm_before_a_convolution_folds_unless_that_pads(backend, padding, groups):
    model = chain(conv(), nn.ReLU(), bn(), conv(3, padding, groups=groups))
    assert ("2" in precisions(quantized(model, images(), backend, mode="static"))) == bool(padding)


def test_a_scale_folds_into_a_padded_convolution(backend):
    model = compiled("return self.b(self.a(x).relu() * self.c)", a=conv(), b=conv(), c=channels(4, 1, 1))
    assert list(precisions(quantized(model, images(), backend))) == ["a", "b"]


def test_a_batch_norm_that_balances_raw_inputs_stays(backend):
    norm, spread = nn.BatchNorm2d(4), torch.tensor([1e-2, 1, 1e2, 1])
    norm.running_mean[3], norm.running_var = 500, spread**2
    inputs = [(x * spread.view(4, 1, 1) + norm.running_mean.view(4, 1, 1),) for (x,) in images()]
    assert "0" in precisions(quantized(chain(norm, conv(1, 0)), inputs, backend))


def test_a_mask_stays_out_of_the_range_of_a_static_layer(backend):
    model = compiled("return (self.a(x) + self.c).softmax(-1)", c=torch.tensor([0, -1e9] * 4))
    quantized(model, rows(), backend, mode="static")


def test_a_shared_weight_is_stored_once(backend):
    def sizes(body):
        return tensor_bytes(tuned(compiled(body, a=nn.Linear(128, 128)), batches(4, 128), backend=backend))

    once = sizes("return self.a(x)")
    assert sizes("return self.a(self.a(x) * 2.0) * 3.0") < 1.2 * once
    assert sizes("return self.a(self.a(x) * 2.0) * 2.0") < 1.2 * once


def test_a_kept_attribute_is_not_folded(backend):
    def forward(self, x):
        return self.a(x) * self.c

    model = torch.jit.script(module(forward, c=channels(8)))
    result = tuned(model, rows(), backend=backend, keep=["c"])
    model.c = result.c = -channels(8)
    inputs = rows()
    assert_close(run(model, inputs), run(result, inputs), 25)


@pytest.mark.parametrize("is_result", [False, True])
def test_a_tiny_gain_folds_unless_the_caller_reads_its_channel(backend, is_result):
    gains = torch.tensor([1, 1e-20, 1, 1]).view(4, 1, 1)
    body = "y = self.a(x) * self.c\nreturn " + ("y" if is_result else "self.b(y.relu())")
    result = quantized(compiled(body, a=conv(), b=conv(), c=gains), images(), backend)
    assert (":mul" in precisions(result)) == is_result
