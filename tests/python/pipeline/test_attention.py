"""The projections of attention and transformer layers, scripted and traced."""

import pytest
import torch
from support import function, kinds, module
from torch import nn

from pipeline.tools import assert_accounted_for, either, layers, tracks

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*nested.tensor")
MODES = ("static", "dynamic")


def sequences(width=16):
    return torch.randn(3, 5, width)


def padding():
    return torch.arange(5) >= torch.tensor([[5], [3], [4]])


def causal():
    return torch.ones(5, 5).triu(1).bool()


def build(layer, code, how, inputs):
    arguments = ", ".join("xmn"[: len(inputs[0])])
    eager = module(function(f"def forward(self, {arguments}):\n    return {code}\n"), layer=layer)
    with torch.no_grad():  # which is when torch takes its fast path
        return torch.jit.script(eager) if how == "scripted" else torch.jit.trace(eager, inputs[0])


def check(model, inputs, least_linears):
    for mode in MODES:
        quantized = tracks(model, either(mode, model, inputs), inputs, 18)
        assert_accounted_for(quantized)
        linears = [layer for layer in layers(quantized).values() if layer.op == "aten::linear"]
        assert sum(layer.precision == mode for layer in linears) >= least_linears
        # A projection may stay in float only in a branch that these inputs do not take.
        assert all("never reached" in layer.reason for layer in linears if layer.precision != mode)
        if mode == "dynamic":
            fused = {"aten::_native_multi_head_attention", "aten::_transformer_encoder_layer_fwd"}
            assert not fused & kinds(quantized).keys()


ATTENTION = {
    "fast path": ({}, "self.layer(x, x, x)", None),
    "weights of each head": ({}, "self.layer(x, x, x, average_attn_weights=False)", None),
    "padding mask": ({}, "self.layer(x, x, x, m, need_weights=False)[0]", padding),
    "causal mask": ({}, "self.layer(x, x, x, attn_mask=m)", causal),
    "float mask": ({}, "self.layer(x, x, x, attn_mask=m)[0]", lambda: causal() * -1e4 + torch.randn(5, 5)),
    "cross": ({}, "self.layer(x, m, m)[0]", sequences),
    "other widths": ({"kdim": 8, "vdim": 8}, "self.layer(x, m, m)[0]", lambda: sequences(8)),
    "no bias": ({"bias": False, "add_zero_attn": True}, "self.layer(x, x, x)[0]", None),
    "bias for keys": ({"add_bias_kv": True}, "self.layer(x, x, x)[0]", None),
    "unbatched": ({}, "self.layer(x[0], x[1], x[2])[0]", None),
}


@pytest.mark.parametrize(
    ("case", "how"),
    # torch cannot script attention without a bias.
    [(case, "scripted") for case in ATTENTION if case != "no bias"]
    + [(case, "traced") for case in ATTENTION],
)
def test_attention(case, how):
    options, code, extra = ATTENTION[case]
    inputs = [(sequences(), extra()) if extra else (sequences(),) for _ in range(3)]
    check(build(nn.MultiheadAttention(16, 2, batch_first=True, **options), code, how, inputs), inputs, 2)


ENCODER = {
    "plain": ({}, "self.layer(x)", ()),
    "norm first": ({"norm_first": True, "activation": "gelu"}, "self.layer(x)", ()),
    "padding mask": ({}, "self.layer(x, None, m)", (padding,)),
    "causal mask": ({}, "self.layer(x, m)", (causal,)),
    "both masks": ({}, "self.layer(x, m, n)", (causal, padding)),
}


@pytest.mark.parametrize("how", ["scripted", "traced"])
@pytest.mark.parametrize("case", ENCODER)
def test_encoder_layer(case, how):
    options, code, masks = ENCODER[case]
    inputs = [(sequences(), *(mask() for mask in masks)) for _ in range(3)]
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options)
    check(build(layer, code, how, inputs), inputs, 4)


@pytest.mark.parametrize("how", ["scripted", "traced"])
def test_encoder_with_padding(how):
    """torch packs such a batch into a nested tensor."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    inputs = [(sequences(), padding()) for _ in range(3)]
    model = build(encoder, "self.layer(x, None, m)[~m]", how, inputs)
    check(model, inputs, 8)


@pytest.mark.parametrize("how", ["scripted", "traced"])
def test_decoder_layer(how):
    inputs = [(sequences(), sequences(), causal()) for _ in range(3)]
    layer = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True)
    check(build(layer, "self.layer(x, m, n)", how, inputs), inputs, 6)
