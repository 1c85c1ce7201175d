"""Decoders with a KV cache: each spelling is found, and each way to use the cache gives what float does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pipeline.tools import compiled, ops_run, tuned
from support import assert_close, function, kinds, module, reloaded
from torch import nn

import jitquant
from native.tools import calls, native, torch_ops

HEADS = """
b, n = x.size(0), x.size(1)
q = self.q(x).view(b, n, 4, 8).transpose(1, 2)
k = self.k(x).view(b, n, 2, 8).transpose(1, 2)
v = self.v(x).view(b, n, 2, 8).transpose(1, 2)
""".lstrip()
EXTEND = "k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], -2)\n"
ATTEND = "y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)\n"
OUT = "self.o(y.transpose(1, 2).reshape(b, n, 32))"
PAIR = "tuple[torch.Tensor, torch.Tensor]"
pytestmark = pytest.mark.filterwarnings("ignore:cache_in_place has no effect")
both_modes = pytest.mark.parametrize("in_place", [False, True], ids=["copied", "in place"])


def layers():
    return {name: nn.Linear(32, 16 if name in "kv" else 32) for name in "qkvo"}


def decoder(body, kind=PAIR, **attributes):
    return compiled(HEADS + body, f"x, past: {kind}" if kind else "x", **layers(), **attributes)


def pair(batch=2, length=5):
    return torch.randn(batch, 2, length, 8), torch.randn(batch, 2, length, 8)


def lowered(model, in_place):
    return reloaded(tuned(model, backend="native", cache_in_place=in_place))


def leaves(tree):
    parts = tree.values() if isinstance(tree, dict) else tree
    return [tree] if isinstance(tree, torch.Tensor) else [leaf for part in parts for leaf in leaves(part)]


def buffers(cache):
    return [part.untyped_storage().data_ptr() for part in leaves(cache)]


def own(cache):
    """A method may assign to a list or a dict."""
    return cache.copy() if isinstance(cache, list | dict) else cache


@torch.no_grad()
def decode(model, in_place, past, batch=2):
    """Runs some steps beside float, and expects the cache to be fused. Returns the result."""
    result = lowered(model, in_place)
    ours, seen = past, []
    for tokens in (3, 1, 1, 12, 1):
        x = torch.randn(batch, tokens, 32)
        want, got = model(x, own(past)), result(x, own(ours))
        past, ours = want[1], got[1]
        assert_close(leaves(want), leaves(got), 28)
        seen.append(ours)
        assert in_place or all(part.is_contiguous() for part in leaves(ours))
    assert (buffers(seen[1]) == buffers(seen[-1])) == in_place
    assert calls(result)["attention" if in_place else "cached_attention"] == 1
    assert not {"aten::cat", "aten::repeat_interleave", "aten::repeat", "aten::index_select"} & set(
        kinds(result)
    )
    return result


def reasons(result):
    return "; ".join(layer.not_fused for layer in jitquant.explain(result) if layer.not_fused)


REPEATS = [
    "X.repeat_interleave(2, 1)",
    "torch.repeat_interleave(X, repeats=2, dim=-3)",
    "X[:, :, None].expand(b, 2, 2, X.size(2), 8).reshape(b, 4, X.size(2), 8)",
    "X.unsqueeze(2).expand(-1, -1, 2, -1, -1).flatten(1, 2)",
    "X.unsqueeze(2).repeat(1, 1, 2, 1, 1).view(b, 4, -1, 8).contiguous()",
    "X.transpose(1, 2)[:, :, :, None].expand(-1, -1, -1, 2, -1).reshape(b, -1, 4, 8).transpose(1, 2)",
    "torch.stack([X, X], 2).flatten(1, 2)",
    "X.index_select(1, torch.arange(4) // 2)",
    "X.repeat(1, 2, 1, 1)",
    "torch.cat([X, X], 1)",
]


@both_modes
@pytest.mark.parametrize("repeat", REPEATS)
def test_a_repeat_of_the_heads_is_not_copied(repeat, in_place):
    result = decode(
        decoder(
            f"{EXTEND}keys, values = {repeat.replace('X', 'k')}, {repeat.replace('X', 'v')}\n"
            "hidden = torch.arange(keys.size(2)) % 4 == 1\n"
            "y = (q @ keys.transpose(2, 3) * 0.3).masked_fill(hidden, -1e9).softmax(-1) @ values\n"
            f"return {OUT}, (k, v)"
        ),
        in_place,
        pair(),
    )
    assert "aten::expand" not in kinds(result)


HOLDERS = {
    "tuple": (PAIR, pair, f"{EXTEND}present = (k, v)\n{ATTEND}return {OUT}, present"),
    "optional": (
        f"{PAIR} | None",
        lambda: None,
        f"if past is not None:\n    {EXTEND}"
        "mask = torch.ones(n, k.size(-2), dtype=torch.bool).tril(k.size(2) - n)\n"
        f"y = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)\nreturn {OUT}, (k, v)",
    ),
    "empty vector": (
        PAIR,
        lambda: (torch.zeros(0), torch.zeros(0)),
        f"{EXTEND}_, _, length, _ = k.shape\nmask = torch.arange(length).to(k.dtype) / 9\n"
        f"y = F.scaled_dot_product_attention(q, k, v, mask[None], enable_gqa=True)\nreturn {OUT}, (k, v)",
    ),
    "new list": (
        "list[torch.Tensor]",
        lambda: list(pair()),
        "new: list[torch.Tensor] = []\nk = torch.cat([past[0], k], 2)\nnew.append(k)\n"
        f"v = torch.cat([past[1], v], 2)\nnew.append(v)\n{ATTEND}return {OUT}, new",
    ),
    "assigned list": (
        "list[torch.Tensor]",
        lambda: list(pair()),
        "past[0] = torch.cat([past[0], k], 2)\npast[1] = torch.cat([past[1], v], 2)\n"
        f"k, v = past[0], past[1]\n{ATTEND}return {OUT}, past",
    ),
    "dict": (
        "dict[str, torch.Tensor]",
        lambda: dict(zip("kv", pair(), strict=True)),
        "k = torch.cat([past['k'], k], 2)\npast['k'] = k\nv = torch.cat([past['v'], v], 2)\npast['v'] = v\n"
        f"{ATTEND}return {OUT}, past",
    ),
    "stack": (
        "torch.Tensor",
        lambda: torch.stack(pair()),
        f"{EXTEND}new = torch.stack((k, v))\n{ATTEND}return {OUT}, new",
    ),
    "stack of stacks": (
        "torch.Tensor",
        lambda: torch.stack(pair(), 1)[None],
        f"past = past[0].transpose(0, 1)\n{EXTEND}{ATTEND}"
        f"return {OUT}, torch.stack([torch.stack([k, v], 1)])",
    ),
    "sequence first": (
        PAIR,
        lambda: tuple(part.transpose(1, 2) for part in pair()),
        "new = torch.cat([past[0], k.transpose(1, 2)], 1), torch.cat([past[1], v.transpose(1, 2)], 1)\n"
        f"k, v = new[0].transpose(1, 2), new[1].permute(0, 2, 1, 3)\n{ATTEND}return {OUT}, new",
    ),
    "joined heads": (
        PAIR,
        lambda: (torch.randn(2, 5, 16), torch.randn(2, 5, 16)),
        "k, v = k.transpose(1, 2).reshape(b, n, 16), v.transpose(1, 2).reshape(b, n, 16)\n"
        "new = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)\n"
        "k, v = new[0].view(b, -1, 2, 8).transpose(1, 2), new[1].unflatten(2, (2, 8)).transpose(1, 2)\n"
        f"{ATTEND}return {OUT}, new",
    ),
    "bmm": (
        PAIR,
        pair,
        f"{EXTEND}scores = torch.bmm(q.reshape(b * 2, 2 * n, 8), k.view(b * 2, -1, 8).transpose(1, 2))\n"
        f"y = torch.bmm(scores.softmax(-1), v.flatten(0, 1)).view(b, 4, n, 8)\nreturn {OUT}, (k, v)",
    ),
    "grouped queries": (
        PAIR,
        pair,
        f"{EXTEND}scores = q.reshape(b, 2, 2, n, 8) @ k.unsqueeze(2).transpose(-1, -2)\n"
        f"y = (scores.softmax(-1) @ v[:, :, None]).flatten(1, 2)\nreturn {OUT}, (k, v)",
    ),
}


@both_modes
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_cache_is_found_however_it_is_held(holder, in_place):
    kind, first, body = HOLDERS[holder]
    assert not reasons(decode(decoder(body, kind), in_place, first()))


@both_modes
@torch.no_grad()
def test_a_traced_decoder_serves_any_batch(in_place):
    lines = "".join(f"    {line}\n" for line in f"{HEADS}{EXTEND}{ATTEND}return {OUT}, (k, v)".splitlines())
    source = module(function(f"def forward(self, x, past):\n{lines}"), **layers())
    decode(torch.jit.trace(source, (torch.randn(2, 1, 32), pair())), in_place, pair(5, 600), batch=5)


@both_modes
@pytest.mark.parametrize(
    "update",
    [
        "self.keys = torch.cat([self.keys, k], 2)\nself.values = torch.cat([self.values, v], 2)",
        "if self.keys.numel() == 0:\n    self.keys, self.values = k, v\nelse:\n"
        "    self.keys, self.values = torch.cat([self.keys, k], 2), torch.cat([self.values, v], 2)",
    ],
)
@torch.no_grad()
def test_a_cache_in_attributes(update, in_place):
    body = f"{update}\nk, v = self.keys, self.values\n{ATTEND}return {OUT}"
    model = decoder(body, None, keys=torch.zeros(0), values=torch.zeros(0))
    result, seen = lowered(model, in_place), []
    for step, tokens in enumerate((4, 1, 1, 2, 1, 1, 1)):
        x = torch.randn(2, tokens, 32)
        assert_close([model(x), model.keys, model.values], [result(x), result.keys, result.values], 28)
        seen.append(result.keys)
        result = reloaded(result) if step == 3 else result
    assert "aten::cat" not in kinds(result)
    assert (buffers(seen[1]) == buffers(seen[3]), buffers(seen[4]) == buffers(seen[6])) == (
        in_place,
        in_place,
    )


@both_modes
@torch.no_grad()
def test_a_loop_carries_the_cache(in_place):
    step = "".join(f"    {line}\n" for line in f"{HEADS}{EXTEND}{ATTEND}x, past = {OUT}, (k, v)".splitlines())
    model = compiled(f"for _ in range(steps):\n{step}return x", f"x, past: {PAIR}, steps: int", **layers())
    result, args = lowered(model, in_place), (torch.randn(2, 1, 32), pair(), 40)
    assert_close([model(*args)], [result(*args)], 25)
    assert "aten::cat" not in ops_run(result, *args)


DECLINED = {
    "stored transposed": (
        "k, v = torch.cat([past[0].mT, k.transpose(2, 3)], 3), torch.cat([past[1], v], 2)\n"
        "y = (q[:, :2] @ k).softmax(-1) @ v\nreturn y, (k.transpose(2, 3), v)",
        True,
    ),
    "reads all of it": (f"{EXTEND}k, v = k[:, :, -4:], v[:, :, -4:]\n{ATTEND}return y, (k, v)", True),
    "before its attention": (
        f"{EXTEND}q = q + float(k.mean())\n{ATTEND}return y, (k, v)",
        True,
    ),
    "changed in place": (f"{EXTEND}{ATTEND}k[:, :, 0] = 0\nv[:, :, 0] = 0\nreturn y, (k, v)", False),
    "depends on the strides": (f"{EXTEND}{ATTEND}return y * k.stride(1) * v.stride(1), (k, v)", False),
    "more than two parts": (
        f"k, v = torch.cat([past[0], k, k], 2), torch.cat([past[1], v, v], 2)\n{ATTEND}return y, (k, v)",
        False,
    ),
}


@both_modes
@pytest.mark.parametrize("reason", DECLINED)
@torch.no_grad()
def test_what_cannot_be_fused_stays_right_and_says_why(reason, in_place):
    body, appends = DECLINED[reason]
    model, past = decoder(body), pair()
    result, ours = lowered(model, in_place), past
    for _ in range(3):
        x, before = torch.randn(2, 1, 32), [part.clone() for part in ours]
        want, got = model(x, past), result(x, ours)
        assert_close(leaves(want), leaves(got), 28)
        assert all(map(torch.equal, before, ours))
        past, ours = want[1], got[1]
    assert ("append_cache" in calls(result)) == (in_place and appends)
    assert (reason in reasons(result)) != (in_place and appends)


@pytest.fixture(scope="module")
def twins():
    """One decoder without the option and with it. They give the same bits."""
    model = decoder(f"{EXTEND}{ATTEND}return {OUT}, (k, v)")
    return lowered(model, False), lowered(model, True)


def step(twins, past):
    x = torch.randn(len(past[0]), 1, 32)
    want, got = twins[0](x, tuple(part.clone() for part in past)), twins[1](x, tuple(past))
    assert all(map(torch.equal, leaves(want), leaves(got)))
    return got[1]


def test_continuing_twice_leaves_the_first_continuation_alone(twins):
    start = step(twins, pair())
    first = step(twins, start)
    before = [part.clone() for part in first]
    second = step(twins, start)
    assert buffers(first) == buffers(start) != buffers(second) == buffers(step(twins, second))
    assert all(map(torch.equal, before, first)) and buffers(step(twins, first)) == buffers(start)


@pytest.mark.parametrize(
    "change",
    [
        lambda part: part[[2, 0, 0]],
        lambda part: part[1:2].expand(3, -1, -1, -1),
        lambda part: part[:, :, :-2],
        lambda part: part[:, :, 2:],
        lambda part: part.half(),
    ],
    ids=["beams", "expanded", "sliced back", "window", "half"],
)
def test_a_caller_may_rearrange_the_cache(twins, change):
    cache, kept = pair(3), []
    for _ in range(4):
        cache = step(twins, step(twins, [change(part) for part in cache]))
        kept += [(part, part.clone()) for part in cache]
    assert all(part.equal(before) for part, before in kept)


def test_a_write_reaches_the_next_step_and_the_caches_that_share_the_rows(twins):
    start = step(twins, pair(3))
    cache, apart = step(twins, start), step(twins, start)
    before = apart[0].clone()
    for part in cache:
        part.copy_(part[[1, 1, 0]])
    assert buffers(step(twins, cache)) == buffers(start)
    assert start[0].equal(cache[0][:, :, :-1]) and apart[0].equal(before)


def test_threads_share_the_module_and_a_cache(twins):
    start = step(twins, pair())

    def generate(_):
        caches = [start]
        for _ in range(40):
            caches.append(step(twins, caches[-1]))
        return [(cache[0], cache[0].clone()) for cache in caches]

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(generate, range(8)))
    assert all(part.equal(run[-1][1][:, :, : part.size(2)]) for run in runs for part, _ in run)


def test_the_option_is_checked_and_reported():
    model, inputs = decoder(f"{EXTEND}{ATTEND}return {OUT}, (k, v)"), [(torch.randn(2, 1, 32), pair())] * 2
    result = jitquant.quantize(model, inputs, backend="native", cache_in_place=True)
    assert str(result.module.forward.schema).partition(",")[2] == str(model.forward.schema).partition(",")[2]
    assert jitquant.Report.from_json(result.report.to_json()).cache_in_place
    assert "grows in place" in str(result.report)
    assert not jitquant.quantize(model, backend="native").report.cache_in_place
    with pytest.raises(jitquant.QuantizationError, match="needs backend='native'"):
        jitquant.quantize(model, cache_in_place=True)
    with pytest.raises(jitquant.QuantizationError, match="True or False"):
        jitquant.quantize(model, backend="native", cache_in_place="no")
    with pytest.warns(UserWarning, match="cache_in_place has no effect.*changed in place"):
        jitquant.quantize(decoder(DECLINED["changed in place"][0]), backend="native", cache_in_place=True)


@pytest.mark.parametrize("outlier", [1, 100])
def test_a_projection_of_flattened_rows_keeps_its_epilogue(outlier):
    """As GPT-2 spells it, after a reshape whose width is not proved. An outlier brings in SmoothQuant."""
    body = "b, n = x.size(0), x.size(1)\nreturn self.a(x.reshape(b, n, -1).view(-1, 8)).view(b, n, 8).relu()"
    x = torch.randn(4, 30, 2, 4)
    x[..., 0, 0] *= outlier
    result = native(compiled(body), [(x,)])
    assert calls(result) == {"linear": 1} and not torch_ops(result)
