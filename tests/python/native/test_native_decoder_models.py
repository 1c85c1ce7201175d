"""Whole decoders as people script them, with several layers."""

import pytest
import torch
import torch.nn.functional as F
from pipeline.tools import compiled, ops_run, tuned
from support import assert_close, kinds, reloaded
from torch import Tensor, nn

from native.test_native_decoders import both_modes, buffers, leaves, lowered, reasons

LAYERS = 3


def repeat_heads(x: Tensor, times: int) -> Tensor:
    batch, heads, length, width = x.shape
    return (
        x[:, :, None].expand(batch, heads, times, length, width).reshape(batch, heads * times, length, width)
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)

    def project(self, x: Tensor):
        b, n, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).split([32, 16, 16], -1)
        return (
            q.view(b, n, 4, 8).transpose(1, 2),
            k.view(b, n, 2, 8).transpose(1, 2),
            v.view(b, n, 2, 8).transpose(1, 2),
        )

    def attend(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor):
        k, v = repeat_heads(k, 2), repeat_heads(v, 2)
        scores = q @ k.transpose(-2, -1) / k.size(-1) ** 0.5
        hidden = torch.ones(q.size(2), k.size(2), dtype=torch.bool).triu(k.size(2) - q.size(2) + 1)
        y = F.softmax(scores.masked_fill(hidden, float("-inf")), -1) @ v
        return x + self.out(y.transpose(1, 2).contiguous().view(x.size(0), x.size(1), 32))

    def forward(self, x: Tensor, past: tuple[Tensor, Tensor] | None):
        q, k, v = self.project(x)
        if past is not None:
            k, v = torch.cat((past[0], k), dim=2), torch.cat((past[1], v), dim=2)
        return self.attend(x, q, k, v), (k, v)


class StatefulBlock(Block):
    keys: Tensor | None
    values: Tensor | None

    def __init__(self):
        super().__init__()
        self.keys = self.values = None

    def forward(self, x: Tensor):
        q, k, v = self.project(x)
        keys, values = self.keys, self.values
        if keys is None or values is None:
            self.keys, self.values = k, v
        else:
            self.keys, self.values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        keys, values = self.keys, self.values
        assert keys is not None and values is not None
        return self.attend(x, q, keys, values)


MODELS = {
    "list of pairs": (
        "list[tuple[Tensor, Tensor]] | None",
        """new: list[tuple[Tensor, Tensor]] = []
for i, block in enumerate(self.blocks):
    x, own = block(x, past[i] if past is not None else None)
    new.append(own)
return x, new""",
    ),
    "one tensor": (
        "Tensor | None",
        """new: list[Tensor] = []
for i, block in enumerate(self.blocks):
    x, own = block(x, (past[i, 0], past[i, 1]) if past is not None else None)
    new.append(torch.stack(own))
return x, torch.stack(new)""",
    ),
}


def assert_fused(result, in_place, *args):
    ran = ops_run(result, *args)
    assert ran["jitquant::attention" if in_place else "jitquant::cached_attention"] == LAYERS, reasons(result)
    assert not {"aten::cat", "aten::softmax"} & set(kinds(result))


@both_modes
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_prompt_and_then_steps(name, in_place):
    kind, body = MODELS[name]
    model = compiled(body, f"x, past: {kind}", blocks=nn.ModuleList(Block() for _ in range(LAYERS)))
    result, past, caches = lowered(model, in_place), None, [None]
    for tokens in (20, 1, 1, 2):
        x = torch.randn(3, tokens, 32)
        (want, past), (got, cache) = model(x, past), result(x, caches[-1])
        assert_close([want, *leaves(past)], [got, *leaves(cache)], 30)
        caches.append(cache)
    assert (buffers(caches[-3]) == buffers(caches[-1])) == in_place
    assert_fused(result, in_place, x, cache)


@both_modes
@torch.no_grad()
def test_each_layer_keeps_its_cache_in_optional_attributes(in_place):
    model = torch.jit.script(nn.Sequential(*(StatefulBlock() for _ in range(LAYERS))).eval())
    result = reloaded(tuned(model, [torch.randn(3, 4, 32)] * 3, backend="native", cache_in_place=in_place))
    for tokens in (20, 1, 1, 2):
        x = torch.randn(3, tokens, 32)
        assert_close([model(x)], [result(x)], 30)
    assert_fused(result, in_place, x)
