"""Expand, depthwise and project run as one call, and large results come from a pool."""

import pytest
import torch
from support import assert_close, batches, run
from torch import nn

from native.tools import calls, native, traced

pytestmark = pytest.mark.usefixtures("untimed")


def inverted_residual(body, stride=1):
    layers = {
        "expand": nn.Conv2d(16, 96, 1),
        "depthwise": nn.Conv2d(96, 96, 3, stride, 1, groups=96),
        "project": nn.Conv2d(96, 16, 1),
    }
    pictures = batches(2, 16, 20, 18)
    model = traced(f"y = F.silu(self.depthwise(F.relu6(self.expand(x))))\n{body}", pictures[0], **layers)
    return model, native(model, pictures, 25)


@pytest.mark.parametrize(
    ("body", "stride", "ops"),
    [
        ("return x + self.project(y)", 1, {"conv_block": 1}),
        ("return self.project(y).sigmoid() * 3", 2, {"conv_block": 1}),
        (
            "return self.project(y * y.mean((2, 3), True).sigmoid())",
            1,
            {"conv_block": 1, "resize": 1, "elementwise": 1, "conv": 1},
        ),
    ],
)
def test_a_block_runs_at_any_size(body, stride, ops):
    model, result = inverted_residual(body, stride)
    assert calls(result) == ops
    # In many bands, in several images at a time, and with a window that is mostly padding.
    for sizes in ((2, 16, 150, 97), (40, 16, 14, 14), (1, 16, 1, 1)):
        others = batches(*sizes)[:1]
        assert_close(run(model, others), run(result, others), 20)
    assert result(torch.zeros(0, 16, 8, 8)).shape == model(torch.zeros(0, 16, 8, 8)).shape


def test_a_large_result_keeps_its_memory_until_it_is_dropped():
    _, result = inverted_residual("return self.project(y)")
    first, second = torch.randn(2, 1, 16, 80, 80)
    kept = result(first)[0, 1:]
    want = kept.clone()
    dropped = result(second).data_ptr()
    assert result(second).data_ptr() == dropped
    assert torch.equal(kept, want)
