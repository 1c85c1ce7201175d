"""The ops that only move data, called directly and as the compiler emits them."""

import math
import random

import pytest
import torch
from pipeline.tools import compiled, ops_run
from support import assert_close, batches, run
from torch import nn

import jitquant.runtime  # noqa: F401
from native.tools import calls, native, torch_ops, traced

pytestmark = pytest.mark.usefixtures("untimed")

ops = torch.ops.jitquant


def factored(count, draw):
    """Sizes whose product is `count`. One of them may be -1."""
    sizes = []
    while count > 1 and len(sizes) < 4:
        sizes.append(draw.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= sizes[-1]
    return [*sizes, draw.choice([count, -1])]


def random_step(x, draw):
    """The numbers of a step of `rearrange`, and what torch makes of x by it."""
    first, second = sorted(draw.choices(range(x.dim()), k=2))
    kind = draw.randrange(6)
    if kind == 0:
        numbers = factored(x.numel(), draw)
        y = x.reshape(numbers)
    elif kind == 1:
        numbers = draw.sample(range(x.dim()), x.dim())
        y = x.permute(numbers)
    elif kind < 4:
        numbers = [first, second - x.dim()]
        y = x.transpose(*numbers) if kind == 2 else x.flatten(*numbers)
    elif kind == 4:
        numbers = [first, *factored(x.size(first), draw)]
        y = x.unflatten(first, numbers[1:])
    else:
        numbers = [draw.randint(-9, 9), draw.randint(-9, 9), first, second]
        y = x.roll(numbers[:2], numbers[2:])
    return [kind, len(numbers), *numbers], y


def test_random_rearrangements():
    draw = random.Random(0)
    for _ in range(600):
        sizes = draw.choices([1, 2, 3, 4, 6], k=draw.randint(1, 4))
        x = torch.arange(2 * math.prod(sizes)).to(draw.choice([torch.float32, torch.int16, torch.int64]))
        x = x[::2].view(sizes).transpose(0, -1) if draw.random() < 0.5 else x[: math.prod(sizes)].view(sizes)
        steps, want = [], x
        for _ in range(draw.randint(1, 6)):
            numbers, want = random_step(want, draw)
            steps += numbers
        got = ops.rearrange(x, steps)
        assert got.is_contiguous() and got.dtype == x.dtype and torch.equal(got, want), (x.shape, steps)


def test_rearranging_nothing():
    assert ops.rearrange(torch.ones(0, 6), [5, 2, 1, 1, 0, 3, 2, 0, 3, 2, 2, 0, 2]).shape == (3, 0, 2)


@pytest.mark.parametrize(
    "steps",
    [[0], [0, 3, 1], [0, 1, 5], [0, 2, -1, -1], [1, 2, 0, 0], [2, 2, 0, 2], [3, 2, 1, 0], [5, 1, 1], [6, 0]],
)
def test_steps_that_do_not_fit_are_refused(steps):
    with pytest.raises(RuntimeError):
        ops.rearrange(torch.ones(2, 3), steps)


def test_gather():
    x, index = torch.randn(3, 9, 5).transpose(1, 2), torch.randint(9, (4, 7)).expand(2, 4, 7)
    assert torch.equal(ops.gather(x, index + 3, 3), x.gather(-1, index))
    assert torch.equal(ops.gather(x, index.int(), 0), x.gather(-1, index))
    for bad in (index + 9, index - 9, index[0], index.float(), index[:1].expand(4, 4, 7)):
        with pytest.raises(RuntimeError):
            ops.gather(x, bad, 0)


def test_shifted_windows_take_one_copy_each_way():
    body = """b, h, w, c = x.shape
y = self.a(x).roll([-2, -2], [1, 2]).view(b, h // 4, 4, w // 4, 4, c).transpose(2, 3).reshape(-1, 16, c)
y = self.b(y).view(b, h // 4, w // 4, 4, 4, c).transpose(2, 3).contiguous().view(b, h, w, c)
return y.roll([2, 2], [1, 2])"""
    inputs, others = batches(2, 24, 24, 8), batches(1, 4, 12, 8)
    model = traced(body, inputs[0])
    result = native(model, inputs)
    assert calls(result) == {"linear": 2, "rearrange": 2}
    assert "aten::copy_" not in ops_run(result, *inputs[0])
    assert_close(run(model, others), run(result, others), 28)


def test_patches_go_from_nhwc_to_nhwc():
    body = """y = self.first(x)
b, c, h, w = y.shape
y = y.reshape(-1, 2, w // 2, 2).transpose(1, 2).reshape(b, c, -1, 4).transpose(1, 3).reshape(b * 4, -1, c)
y = self.a(y).view(b, 4, -1, c).transpose(1, 3).reshape(-1, w // 2, 2, 2).transpose(1, 2).reshape(b, c, h, w)
return self.last(y)"""
    inputs, others = batches(2, 8, 24, 24), batches(3, 8, 2, 6)
    model = traced(body, inputs[0], first=nn.Conv2d(8, 8, 1), last=nn.Conv2d(8, 8, 1))
    result = native(model, inputs, 25)
    assert calls(result) == {"conv": 2, "linear": 1, "rearrange": 2}
    assert_close(run(model, others), run(result, others), 22)


def test_relative_positions_need_only_the_columns_that_they_pick():
    body = """n = x.size(1)
index = (torch.arange(n)[:, None] - torch.arange(n) + 400).clamp(0, 799)
scores = torch.bmm(self.a(x), self.table.repeat(x.size(0), 1, 1).transpose(1, 2))
return scores.gather(-1, index.expand(x.size(0), n, n))"""
    inputs, others = batches(1, 300, 32), batches(2, 3, 32) + batches(1, 450, 32)[:1] + batches(1, 0, 32)[:1]
    model = traced(body, inputs[0], a=nn.Linear(32, 32), table=torch.randn(1, 800, 32))
    result = native(model, inputs)
    assert_close(run(model, others), run(result, others), 28)
    assert "gather" not in torch_ops(result)
    with torch.profiler.profile(record_shapes=True) as profile:
        result(*inputs[0])
    shapes = {event.name: event.input_shapes for event in profile.events()}
    assert shapes["jitquant::gather"][0] == [1, 300, 599]
    assert "aten::repeat" not in shapes


def test_a_relative_shift_is_a_view_if_it_reads_no_padding():
    body = """b, t = x.shape[:2]
n = table.size(1)
scores = F.pad(torch.bmm(self.a(x), table.transpose(1, 2)), [1, 0])
return scores.view(b, n + 1, t)[:, 1:].view(b, t, n)[:, :, :t] * 0.5"""
    model = compiled(body, "x, table", a=nn.Linear(32, 32))
    inputs, *others = (
        [(torch.randn(2, t, 32), torch.randn(2, n, 32))] for t, n in ((140, 279), (1, 1), (4, 9), (5, 8))
    )
    result = native(model, inputs)
    assert "aten::pad" not in ops_run(result, *inputs[0])
    for other in others:
        assert_close(run(model, other), run(result, other), 28)
