"""Attention is found by its meaning, however the model spells it."""

import pytest
import torch
from pipeline.tools import compiled, ops_run
from support import assert_close, batches, nodes, run
from torch import nn

from native.tools import calls, native, traced

pytestmark = pytest.mark.usefixtures("untimed")

SPLITS = {
    "unbind": "q, k, v = self.qkv(x).reshape(b, n, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(0)",
    "chunk": "q, k, v = [t.reshape(b, n, 2, 16).transpose(1, 2) for t in self.qkv(x).chunk(3, -1)]",
}
MIXES = {
    "timm": "y = (q @ k.transpose(-2, -1) * 0.25).softmax(-1) @ v",
    "einsum": "y = torch.einsum('bhij,bhjd->bhid', torch.einsum('bhid,bhjd->bhij', q, k).softmax(-1), v)",
    "channels first": "y = (v.transpose(2, 3) @ (q @ k.transpose(2, 3)).softmax(-1).permute(0, 1, 3, 2)).mT",
    "two masks": "y = F.scaled_dot_product_attention(q, k, v, self.bias[:, :n, :n] + x[:, None, None, :, 0])",
    "computed scale": "y = ((q * q.size(-1) ** -0.5) @ k.transpose(-1, -2) / q.size(1)).softmax(-1) @ v",
    "biases": "y = ((q @ k.transpose(2, 3) + self.bias[:, :n, :n]) * 0.3 + q[..., :1]).softmax(3) @ v",
    "windows": """s = q @ k.transpose(-2, -1) + self.bias[:, :n, :n]
s = s.view(-1, 2, 2, n, n) + self.bias[None, :, None, :n, :n].flip(-1)
y = s.view(-1, 2, n, n).softmax(-1) @ v""",
    "heads in the batch": """q, k, v = [t.reshape(b * 2, n, 16) for t in (q, k, v)]
s = torch.bmm(q, k.transpose(1, 2) / (torch.as_tensor(k.size(0)).float() * 3).sqrt())
s = s.view(-1, 2, s.size(-2), s.size(-1)).masked_fill(self.bias[0, :n, :n] > 1, -1e9).softmax(-1)
y = torch.bmm(s.view(-1, s.size(-2), s.size(-1)), v).view(b, 2, n, 16)""",
}


def attention(split, mix, example):
    body = f"b, n = x.shape[:2]\n{SPLITS[split]}\n{MIXES[mix]}\nreturn self.out(y.transpose(1, 2).flatten(2))"
    return traced(body, example, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32), bias=torch.randn(2, 140, 140))


@pytest.mark.parametrize(("split", "mix"), [("chunk", "timm"), *(("unbind", mix) for mix in MIXES)])
def test_a_spelling(split, mix):
    inputs = batches(2, 9, 32)
    model = attention(split, mix, inputs[0])
    result = native(model, inputs)
    assert calls(result)["attention"] == 1
    assert "aten::softmax" not in ops_run(result, *inputs[0])
    others = [(torch.randn(4, 1, 32),), (torch.randn(6, 130, 32),)]
    assert_close(run(model, others), run(result, others), 28)


@pytest.mark.parametrize("is_traced", [False, True])
@torch.no_grad()
def test_multihead_attention_whose_weights_nobody_reads(is_traced):
    body = "return self.mix(x + 1, x + 1, x, key_padding_mask=x[:, :, 0].t() > 1.5)[0]"
    inputs, mix = batches(20, 2, 32), nn.MultiheadAttention(32, 4)
    result = native(traced(body, inputs[0], mix=mix) if is_traced else compiled(body, mix=mix), inputs)
    assert ops_run(result, *inputs[0])["jitquant::attention"] == 1


@pytest.mark.parametrize(
    ("length", "judged_length", "may_round"),
    [(127, 0, False), (128, 0, True), (130, 9, False), (130, 128, True)],
)
def test_int8_products_run_only_if_they_were_judged(length, judged_length, may_round):
    inputs, judged = batches(1, length, 32), batches(1, judged_length, 32) if judged_length else None
    result = native(attention("chunk", "timm", inputs[0]), inputs, validation=judged)
    (call,) = (node for node in nodes(result.graph) if node.kind() == "jitquant::attention")
    assert call.inputsAt(9).toIValue() is may_round


def test_a_returned_result_is_contiguous():
    inputs = batches(2, 9, 32)
    model = traced(
        f"b, n = x.shape[:2]\n{SPLITS['unbind']}\n{MIXES['timm']}\nreturn y", inputs[0], qkv=nn.Linear(32, 96)
    )
    assert native(model, inputs)(*inputs[0]).is_contiguous()


def test_a_mask_in_a_branch():
    body = """y = self.a(x).view(x.size(0), -1, 2, 4).transpose(1, 2)
scores = y @ y.transpose(2, 3) / 2
if x.size(0) > 1:
    scores = scores.masked_fill(x[:, None, None, :, 0] > 1, -1e9)
return scores.softmax(-1) @ y"""
    inputs = batches(2, 9, 8) + batches(1, 5, 8)
    result = native(compiled(body), inputs)
    assert [ops_run(result, *inputs[i])["jitquant::attention"] for i in (0, -1)] == [1, 1]
