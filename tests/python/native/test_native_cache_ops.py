"""The runtime's ops for a KV cache, called directly and compared with torch's."""

import copy
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitquant.runtime  # noqa: F401

ops = torch.ops.jitquant
PLAIN = 2, 0, [], False


def options(mask=None, causal=False, repeats=1):
    return mask, 1, 0.0, 0.3, causal, repeats, False, None, None, False


def attention(q, k, v, mask, causal, repeats):
    k, v = (
        x.repeat_interleave(repeats, -3) if repeats > 0 else torch.cat([x] * -repeats, -3) for x in (k, v)
    )
    scores = q.double() @ k.double().mT * 0.3 + mask
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v.double()).float()


def buffer_of(tensor):
    return tensor.untyped_storage().data_ptr()


# How each is stored, how attention sees that, and the op's arguments for it.
LAYOUTS = {
    "heads first": (lambda x: x, lambda x, width: x, lambda width: PLAIN),
    "sequence first": (
        lambda x: x.permute(2, 0, 1, 3),
        lambda x, width: x.permute(1, 2, 0, 3),
        lambda width: (0, 0, [1, 2, 0, 3], False),
    ),
    "joined heads": (
        lambda x: x.transpose(1, 2).flatten(2),
        lambda x, width: x.unflatten(2, (-1, width)).transpose(1, 2),
        lambda width: (1, width, [0, 2, 1, 3], False),
    ),
    "merged heads": (lambda x: x, lambda x, width: x.flatten(0, 1), lambda width: (2, 0, [], True)),
    "new dimension": (
        lambda x: x,
        lambda x, width: x[:, :, None],
        lambda width: (-2, 0, [0, 1, -1, 2, 3], False),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cached_attention_is_cat_and_attention(layout):
    stored, seen, view = LAYOUTS[layout]
    for seed in range(40):
        draw = random.Random(seed).choice
        width, repeats, causal = draw([64, 16, 5, 88]), draw([1, 3, 5, -2]), draw([False] * 4 + [True])
        sizes, old, new = (
            (draw([1, 2]), draw([1, 3])),
            draw([0, 1, 30, 511, 512, 1100]),
            draw([1, 1, 2, 8, 20]),
        )
        past, fresh = ([stored(torch.randn(*sizes, n, width)) for _ in "kv"] for n in (old, new))
        if draw([True, False]):
            past = [part.contiguous() for part in past]
        caches = [torch.cat(parts, view(width)[0]) for parts in zip(past, fresh, strict=True)]
        k, v = (seen(cache, width) for cache in caches)
        q, mask = (
            torch.randn(*k.shape[:-3], k.size(-3) * abs(repeats), new, width),
            torch.randn(new, old + new),
        )
        got, *written = ops.cached_attention(*past, *view(width), q, *fresh, *options(mask, causal, repeats))
        assert all(
            one.is_contiguous() and one.equal(other) for one, other in zip(written, caches, strict=True)
        )
        torch.testing.assert_close(got, attention(q, k, v, mask, causal, repeats), atol=5e-5, rtol=0)
        assert got.equal(ops.attention(q, k, v, *options(mask, causal, repeats)))


@pytest.mark.parametrize(
    "past",
    [
        None,
        torch.zeros(0),
        torch.ones(1, 2, 9, 8).half(),
        torch.ones(1, 2, 8, 9).mT,
        torch.ones(9, 1).expand(1, 2, 9, 8),
    ],
)
def test_a_past_is_taken_as_cat_takes_it(past):
    x = torch.randn(1, 2, 1, 8)
    want = x if past is None else torch.cat([past, x], 2)
    got, k, v = ops.cached_attention(past, past, *PLAIN, x, x, x, *options())
    assert k.equal(want) and v.equal(want) and ops.append_cache(past, x, 2).equal(want)
    torch.testing.assert_close(got, attention(x, want, want, 0, False, 1))


def test_what_does_not_fit_is_refused():
    x = torch.randn(1, 2, 1, 8)
    for past, words in ((torch.ones(1, 3, 4, 8), "must match"), (x[0], "must match"), (x.double(), "Double")):
        with pytest.raises(RuntimeError, match=words):
            ops.cached_attention(past, past, *PLAIN, x, x, x, *options())
        with pytest.raises(RuntimeError, match=words):
            ops.append_cache(past, x, 2)
    for view in (
        (1, 0, [], False),
        (2, 0, [0, 0, 2, 3], False),
        (2, 0, [2], False),
        (1, 3, [0, 2, 3, 1, 4], False),
    ):
        with pytest.raises(RuntimeError, match="KV cache"):
            ops.cached_attention(x, x, *view, x, x, x, *options())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ops.cached_attention(x, None, *PLAIN, x, x, x, *options())
    for earlier, axis, count in ((x, 0, 2), (x[None], 0, 1), (None, 4, 2)):
        with pytest.raises(RuntimeError, match="KV caches"):
            ops.stack_cache(earlier, x, axis, count, 3)


def test_a_long_row_may_be_hidden_or_have_nan():
    q, k, v = torch.randn(3, 1, 16), torch.randn(3, 1200, 16), torch.randn(3, 1200, 16)
    mask = torch.ones(3, 1, 1200, dtype=torch.bool)
    mask[0], mask[1, :, :1100], k[2, 600] = False, False, torch.nan
    got = ops.attention(q, k, v, mask, 0, 0.0, None, False, 1, False)
    torch.testing.assert_close(
        got, torch.nn.functional.scaled_dot_product_attention(q, k, v, mask), equal_nan=True
    )


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_appending_copies_only_when_the_buffer_is_full(dim):
    got = want = torch.randn(2, 3, 4, 5)
    history, moves = [], 0
    for _ in range(100):
        x = torch.randn(2, 3, 4, 5).narrow(dim, 0, 1)
        history.append((got, want))
        got, want = ops.append_cache(got, x, dim), torch.cat([want, x], dim)
        moves += buffer_of(got) != buffer_of(history[-1][0])
    assert moves == 4 and all(one.equal(other) for one, other in [*history, (got, want)])


def reloaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


CHANGES = {
    "continued": lambda x: x,
    "reordered": lambda x: x[torch.randperm(len(x))],
    "sliced back": lambda x: x[:, :, : max(1, x.size(2) - 2)],
    "windowed": lambda x: x[:, :, -4:],
    "thinned": lambda x: x[:, :, ::2],
    "one row": lambda x: x[-1:],
    "some heads": lambda x: x[:, ::2],
    "narrowed": lambda x: x[..., :4],
    "expanded": lambda x: x[:1].expand(2, -1, -1, -1),
    "transposed": lambda x: x.transpose(0, 1),
    "square": lambda x: x[:, :, -x.size(3) :].mT,
    "copied": copy.deepcopy,
    "reloaded": reloaded,
}


@pytest.mark.parametrize("seed", range(4))
def test_no_step_changes_another_cache(seed):
    draw = random.Random(seed).choice
    for _ in range(10):
        kept = [(cache := ops.append_cache(None, torch.randn(2, 3, 9, 8), 2), cache.clone())]
        for _ in range(30):
            past = CHANGES[draw([*CHANGES, *["continued"] * 8])](draw(kept[-3:])[0])
            x = torch.randn(*past.shape[:2], draw([0, 1, 1, 3]), past.size(3))
            want = torch.cat([past, x], 2)
            kept.append((ops.append_cache(past, x, 2), want))
        assert all(got.equal(want) for got, want in kept)


@pytest.mark.parametrize("change", ["windowed", "one row", "some heads", "transposed"])
def test_a_view_that_ends_with_the_cache_is_extended_in_place(change):
    past = CHANGES[change](ops.append_cache(None, torch.randn(2, 3, 9, 8), 2))
    assert buffer_of(ops.append_cache(past, past[:, :, :1], 2)) == buffer_of(past)


def test_of_many_threads_one_appends_in_place():
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            past, parts = ops.append_cache(None, torch.randn(1, 1, 200, 64), 2), torch.randn(8, 1, 1, 20, 64)
            results = list(pool.map(ops.append_cache, [past] * 8, parts, [2] * 8))
            assert all(got.equal(torch.cat([past, x], 2)) for got, x in zip(results, parts, strict=True))
            assert sum(buffer_of(got) == buffer_of(past) for got in results) == 1


@pytest.mark.parametrize(("axis", "dim"), [(0, 2), (1, 2), (2, 2), (0, 3)])
def test_stacked_caches_grow_in_one_buffer(axis, dim):
    def step(past, parts):
        stack = None
        for old, new in zip(past.unbind(axis), parts, strict=True):
            stack = ops.stack_cache(stack, ops.append_cache(old, new, dim), axis, len(parts), dim + 1)
        assert stack.equal(torch.cat([past, torch.stack(parts, axis)], dim + 1))
        return stack

    def parts():
        return [torch.randn(2, 3, 4, 4).narrow(dim, 0, 1) for _ in range(3)]

    first = step(torch.stack(parts(), axis), parts())
    second = step(first, parts())
    before = second.clone()
    other, flipped = step(first, parts()), step(second.flip(axis), parts())
    assert buffer_of(first) == buffer_of(second) not in (buffer_of(other), buffer_of(flipped))
    assert second.equal(before) and buffer_of(step(other, parts())) == buffer_of(other)
